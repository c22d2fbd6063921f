"""The output of `llmservice templates`."""

from llm_runtime.prompts.model_adapters import match_adapter
from llm_runtime.prompts.registry import get_conv_template, get_model_info, list_template_names
from llm_runtime.prompts.template_selection import load_named_template

_SAMPLE_MESSAGES = [
    {"role": "user", "content": "Hello!"},
    {"role": "assistant", "content": "Hi! How can I help?"},
    {"role": "user", "content": "Name a colour."},
]
# A Jinja file gets these from the model's tokenizer, and a preview has no model.
_PLACEHOLDER_SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}


def list_templates() -> list[tuple[str, str, str]]:
    """List each template's name, separator style and stop strings."""
    return [
        (template.name, template.sep_style.name, " ".join(map(repr, template.stop_strings)))
        for template in map(get_conv_template, list_template_names())
    ]


def preview_template(name: str, system: str | None) -> str:
    """Render a sample conversation with the registered template or Jinja file `name`."""
    system_messages = [] if system is None else [{"role": "system", "content": system}]
    template = load_named_template(name, _PLACEHOLDER_SPECIAL_TOKENS).templates[0]
    return template.render([*system_messages, *_SAMPLE_MESSAGES])


def describe_match(model_id: str) -> str:
    """Describe the model, and the template that its adapter selects."""
    match = match_adapter(model_id)
    template_name = match.get_conversation().name
    return (
        f"{get_model_info(model_id)}\n"
        f"Without a chat template of its own it gets {template_name}: {match.reason}."
    )
