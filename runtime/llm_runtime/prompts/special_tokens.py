"""Resolves a template's control tokens, stop tokens and role markers to token ids."""

from collections.abc import Mapping

from llm_core.errors import ModelError
from llm_runtime.prompts.chat_template import ChatTemplate
from llm_runtime.prompts.control_tokens import is_symbol
from llm_runtime.prompts.conversation import Conversation
from llm_runtime.prompts.registry import get_conv_template
from llm_runtime.prompts.separator_styles import SeparatorStyle
from llm_runtime.prompts.template_selection import TemplateSelection
from llm_runtime.prompts.tokenizer_files import TokenizerFiles

# Not control tokens: clients resend them in earlier completions, where templates parse them.
_REASONING_TAGS = ("<think>", "</think>")


def find_control_tokens(files: TokenizerFiles, template: ChatTemplate) -> dict[str, int]:
    """Find the special tokens, and the turn markers that the tokenizer does not flag as special."""
    sample_prompt = template.render_sample_conversation()

    def is_turn_marker(text: str) -> bool:
        is_markup = len(text) > 1 and is_symbol(text[0])
        return is_markup and text in sample_prompt and text not in _REASONING_TAGS

    added_tokens = files.tokenizer.backend_tokenizer.get_added_tokens_decoder()
    return {
        token.content: token_id
        for token_id, token in added_tokens.items()
        if token.special or is_turn_marker(token.content)
    }


def find_template_stop_token_ids(
    files: TokenizerFiles, selection: TemplateSelection, control_tokens: Mapping[str, int]
) -> set[int]:
    """Find the control token that ends an assistant turn, and the template's listed stop tokens."""
    assistant_suffix = selection.templates[0].render_assistant_suffix().lstrip()
    ids = {
        token_id for text, token_id in control_tokens.items() if assistant_suffix.startswith(text)
    }
    # ChatGLM3 stops by starting the next turn, which a fine-tune's template does not reveal.
    family_conversation = (
        get_conv_template(files.family_template) if files.family_template else None
    )
    for conversation in filter(None, (selection.conversation, family_conversation)):
        # A listed id is specific to one vocabulary. In another it may be an ordinary token.
        ids |= set(conversation.stop_token_ids or ()) & set(control_tokens.values())
        ids |= {
            control_tokens[text] for text in conversation.stop_strings if text in control_tokens
        }
    return ids


def resolve_marker_token_ids(
    files: TokenizerFiles, conversation: Conversation | None
) -> dict[str, list[int]]:
    """Map each of the template's `id_markers` to its token ids."""
    if conversation is None:
        return {}
    backend = files.tokenizer.backend_tokenizer
    markers = {}
    for role, marker in conversation.id_markers.items():
        key = f"{role}_token_id"
        configured_ids = files.get_config_token_ids(files.generation_config, key)
        ids = configured_ids or [backend.token_to_id(marker)]
        if None in ids:
            raise ModelError(
                f"the template {conversation.name} needs {key} in "
                f"{files.directory / 'generation_config.json'}; add it, or name another template"
            )
        markers[marker] = ids
        if conversation.sep_style is SeparatorStyle.CHATGLM3:
            # ChatGLM3 was trained with the rest of the marker's line tokenized on its own.
            markers[f"{marker}\n"] = ids + backend.encode("\n", add_special_tokens=False).ids
    return markers
