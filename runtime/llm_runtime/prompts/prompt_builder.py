"""Converts a request's messages or text to the token ids that the engine receives."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from llm_runtime.prompts.chat_template import PromptEnding, Tools
from llm_runtime.prompts.control_tokens import ControlTokenLocator
from llm_runtime.prompts.encoder import PromptEncoder
from llm_runtime.prompts.messages import TemplateMessage
from llm_runtime.prompts.model_adapters import BaseModelAdapter
from llm_runtime.prompts.registry import get_model_info
from llm_runtime.prompts.sandbox import find_string_literals
from llm_runtime.prompts.special_tokens import (
    find_control_tokens,
    find_template_stop_token_ids,
    resolve_marker_token_ids,
)
from llm_runtime.prompts.template_selection import (
    TemplateSelection,
    load_named_template,
    match_model_adapter,
    select_template,
)
from llm_runtime.prompts.text_pairs import PairTemplate
from llm_runtime.prompts.tokenizer_files import TokenizerFiles

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RenderedPrompt:
    text: str
    token_ids: list[int]


class PromptBuilder:
    """One model's tokenizer and chat template. It is thread-safe."""

    def __init__(self, files: TokenizerFiles, selection: TemplateSelection) -> None:
        self._template = selection.templates[0]
        self._tool_template = next(
            (template for template in selection.templates if template.supports_tools),
            self._template,
        )
        markers = resolve_marker_token_ids(files, selection.conversation)
        control_token_ids = find_control_tokens(files, self._template)
        self._control_token_locator = ControlTokenLocator(
            [*control_token_ids, *markers],
            find_string_literals(self._template.source)
            | find_string_literals(self._tool_template.source),
        )
        self._encoder = PromptEncoder(files.tokenizer.backend_tokenizer, markers, control_token_ids)
        self._is_model_template = selection.is_from_model

        self.files = files
        self.tokenizer = files.tokenizer
        # The special tokens that the tokenizer adds around a text.
        self.prefix_token_ids = self._encoder.prefix_token_ids
        self.suffix_token_ids = self._encoder.suffix_token_ids
        self.template_name = self._template.name
        self.template_source = self._tool_template.source
        self.stop_strings = selection.conversation.stop_strings if selection.conversation else ()
        self.stop_token_ids = frozenset(
            files.get_eos_token_ids()
            | find_template_stop_token_ids(files, selection, control_token_ids)
        )

        # T5's encoder expects a final EOS. In a decoder-only model it would end the sequence.
        keep_eos_suffix = self.is_encoder_decoder = bool(files.config.get("is_encoder_decoder"))
        self._chat_suffix_token_ids = [
            token_id
            for token_id in self._encoder.suffix_token_ids
            if keep_eos_suffix or token_id not in self.stop_token_ids
        ]

    def build_chat_prompt(
        self,
        messages: Sequence[TemplateMessage],
        *,
        tools: Tools | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
        ending: PromptEnding = "generation_prompt",
        add_special_tokens: bool = False,
    ) -> RenderedPrompt:
        """Render and encode a chat. Control tokens in the arguments are encoded as plain text."""
        template = self._tool_template if tools else self._template
        render = partial(template.render, ending=ending)
        text, split_offsets = self._control_token_locator.render(
            render, messages, tools, template_kwargs
        )
        token_ids = self._encoder.encode_prompt(text, split_offsets)
        # A model's own template writes every special token that the model was trained with.
        if add_special_tokens or not self._is_model_template:
            token_ids = self._encoder.add_prefix(token_ids)
            token_ids += self._chat_suffix_token_ids
        return RenderedPrompt(text, token_ids)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Encode raw text. Control tokens in `text` are encoded as control tokens."""
        token_ids = self._encoder.encode(text)
        if add_special_tokens:
            token_ids = self._encoder.add_prefix(token_ids)
            token_ids += self._encoder.suffix_token_ids
        return token_ids

    def encode_plain_text(self, text: str) -> list[int]:
        """Encode a client's text with no special tokens. Control tokens in it stay plain text."""
        return self._encoder.encode_prompt(*self._control_token_locator.render(str, text))

    @cached_property
    def pair_template(self) -> PairTemplate:
        return PairTemplate.from_tokenizer(
            self.tokenizer.backend_tokenizer,
            has_token_types="token_type_ids" in self.tokenizer.model_input_names,
        )


def validate_template_name(name: str) -> None:
    """Raise a `SettingError` unless `name` is a registered template or a usable Jinja file."""
    load_named_template(name, {})


def load_prompt_builder(
    directory: Path,
    *,
    model_id: str,
    template: str | None,
    trust_remote_code: bool,
    model_path: str,
    base_directory: Path | None = None,
) -> PromptBuilder:
    """Load the tokenizer from the local `directory` and select a template.

    `model_path` is the value that the user configured; it is used only to match an adapter.
    """
    match = match_model_adapter(directory, model_id, model_path)
    _warn_about_unused_hooks(match.adapter)
    files = TokenizerFiles.load(directory, match.adapter, trust_remote_code, base_directory)
    selection = select_template(template, files, match)
    prompt_builder = PromptBuilder(files, selection)
    logger.info("Model: %s", get_model_info(model_id))
    logger.info("Chat template: %s, because %s", prompt_builder.template_name, selection.reason)
    return prompt_builder


def _warn_about_unused_hooks(adapter: BaseModelAdapter) -> None:
    for hook in ("load_model", "load_compress_model", "use_fast_tokenizer"):
        if hasattr(adapter, hook):
            logger.warning(
                "%s.%s is not used: the engine loads the weights, and load_tokenizer the tokenizer",
                type(adapter).__name__,
                hook,
            )
