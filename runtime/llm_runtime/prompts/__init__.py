"""Chat templates, prompt tokenization, and the registries through which plugins add models.

`template_selection` selects a model's template: a Jinja source, or a FastChat-style `Conversation`
from `registry`. `ChatTemplate` wraps both kinds and probes which messages they can render.
`PromptBuilder` renders a request and encodes it, keeping control tokens in client text as plain
text (`control_tokens`, `encoder`). This module exports the plugin API and is cheap to import:
transformers is imported only by `prompt_builder.load_prompt_builder`.
"""

from llm_runtime.prompts.conversation import Conversation
from llm_runtime.prompts.model_adapters import BaseModelAdapter, register_model_adapter
from llm_runtime.prompts.registry import (
    ModelInfo,
    get_conv_template,
    get_model_info,
    register_conv_template,
    register_model_info,
)
from llm_runtime.prompts.separator_styles import SeparatorStyle

__all__ = [
    "BaseModelAdapter",
    "Conversation",
    "ModelInfo",
    "SeparatorStyle",
    "get_conv_template",
    "get_model_info",
    "register_conv_template",
    "register_model_adapter",
    "register_model_info",
]
