"""Selects a template: CONV_TEMPLATE, else the model's own, else its adapter's or the fallback."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from llm_core.errors import ModelError, SettingError
from llm_runtime.prompts.chat_template import ChatTemplate
from llm_runtime.prompts.conversation import Conversation
from llm_runtime.prompts.model_adapters import FALLBACK_TEMPLATE, AdapterMatch, match_adapter
from llm_runtime.prompts.registry import get_conv_template, list_template_names
from llm_runtime.prompts.sandbox import compile_template
from llm_runtime.prompts.tokenizer_files import TokenizerFiles

MODEL_TEMPLATE_NAME = "chat_template"
# The templates for a model name that matches no rule, or only "baichuan" or "chatglm".
_GENERIC_TEMPLATE_NAMES = (FALLBACK_TEMPLATE, "zero_shot", "chatglm")
_CHATGLM3_TEMPLATE_SIGNATURE = "{% if loop.first %}[gMASK]<sop><|{{ message['role'] }}|>"


@dataclass(frozen=True)
class TemplateSelection:
    templates: Sequence[ChatTemplate]  # several if the model has a separate one for tools
    reason: str
    conversation: Conversation | None = None
    is_from_model: bool = False


def match_model_adapter(directory: Path, model_id: str, model_path: str) -> AdapterMatch:
    """Match an adapter by the model id, then the directory name, then the full path."""
    # The Hugging Face cache encodes owner/name as models--owner--name.
    path = re.sub(r"models--[^/]+?--", "", str(directory.absolute()))
    return match_adapter(
        model_id, [("the directory name", Path(model_path).name), ("the path", path)]
    )


def select_template(
    name: str | None, files: TokenizerFiles, match: AdapterMatch
) -> TemplateSelection:
    special_tokens = files.tokenizer.special_tokens_map
    if name:
        return load_named_template(name, special_tokens)
    sources = files.read_chat_templates()
    if sources and _CHATGLM3_TEMPLATE_SIGNATURE in sources[0]:
        reason = "the model's own template does not produce the token ids that it was trained on"
        return _select_conversation(get_conv_template("chatglm3"), reason)
    if sources:
        try:
            model_templates = [
                ChatTemplate.from_jinja(MODEL_TEMPLATE_NAME, source, special_tokens)
                for source in sources
            ]
        except TemplateSyntaxError as error:
            raise ModelError(
                f"the chat template in {files.directory} is not valid Jinja: line {error.lineno}: "
                f"{error.message}; fix it, or name another with CONV_TEMPLATE"
            ) from error
        return TemplateSelection(model_templates, "it is the model's own", is_from_model=True)
    reason = f"the model has none of its own, and {match.reason}"
    conversation = match.get_conversation()
    if conversation.name in _GENERIC_TEMPLATE_NAMES and files.family_template:
        conversation = get_conv_template(files.family_template)
        reason += ", but the model's files identify its family"
    return _select_conversation(conversation, reason)


def load_named_template(name: str, special_tokens: Mapping[str, Any]) -> TemplateSelection:
    """Load the registered template `name`, or else the Jinja file at that path."""
    looks_like_path = os.sep in name or name.endswith((".jinja", ".jinja2", ".j2"))
    # Unlike Path.is_file, this does not raise if the name exceeds the file name limit.
    is_file = os.path.isfile(name)  # noqa: PTH113
    if name in list_template_names() or not (looks_like_path or is_file):
        return _select_conversation(get_conv_template(name), "CONV_TEMPLATE names it")
    template = ChatTemplate.from_jinja(name, _read_jinja(name), special_tokens)
    return TemplateSelection([template], "CONV_TEMPLATE names that file")


def _select_conversation(conversation: Conversation, reason: str) -> TemplateSelection:
    return TemplateSelection([ChatTemplate.from_conversation(conversation)], reason, conversation)


def _read_jinja(path: str) -> str:
    try:
        source = Path(path).read_text("utf-8-sig")
        compile_template(source)
    except OSError as error:
        message = f"cannot be read: {error.strerror}; give a template's name or a Jinja file's path"
    except UnicodeError:
        message = "is not UTF-8; save it as UTF-8"
    except TemplateSyntaxError as error:
        message = f"is not valid Jinja: line {error.lineno}: {error.message}"
    else:
        if "messages" in source:
            return source
        message = "never uses `messages`, so it is not a chat template"
    raise SettingError(f"the template file {path} {message}")
