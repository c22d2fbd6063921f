import pytest

from llm_core.errors import RequestError, SettingError
from llm_runtime.prompts import (
    Conversation,
    SeparatorStyle,
    get_conv_template,
    register_conv_template,
)
from llm_runtime.prompts.registry import list_template_names
from llm_runtime.prompts.template_rules import _RULES


def build_messages(*turns):
    return [dict(zip(("role", "content"), turn.split(":"), strict=True)) for turn in turns]


def test_generate_template_adds_no_markup():
    messages = build_messages("system:a", "user:b", "user:c", "assistant:d", "tool:e", "system:f")
    assert get_conv_template("generate").render(messages) == "a\nb\nc\nd\ne\nf"
    assert get_conv_template("generate").render(build_messages("user:a")) == "a"
    assert get_conv_template("generate").render(build_messages("system:a")) == "a"


def test_alternating_style_merges_consecutive_messages():
    messages = build_messages(
        "system:s", "developer:t", "user:a", "user:b", "assistant:c", "user:d"
    )
    assert get_conv_template("vicuna_v1.1").render(messages) == (
        "s\n\nt USER: a\n\nb ASSISTANT: c</s>USER: d ASSISTANT:"
    )


def test_alternating_style_rejects_non_leading_system_message():
    with pytest.raises(RequestError, match="put it first") as error:
        get_conv_template("llama-2").render(build_messages("user:a", "system:s"))
    assert error.value.param == "messages"


def test_chatml_renders_roles_in_any_order():
    assert get_conv_template("Yi-34b-chat").render(
        build_messages("user:a", "user:b", "system:s")
    ) == (
        "<|im_start|>user\na<|im_end|>\n<|im_start|>user\nb<|im_end|>\n"
        "<|im_start|>system\ns<|im_end|>\n<|im_start|>assistant\n"
    )


def test_render_closes_turn_of_empty_message():
    prompt = get_conv_template("vicuna_v1.1").render(build_messages("system:s", "user:"))
    assert prompt == "s USER:  ASSISTANT:"


def test_render_selects_separator_by_role_when_assistant_is_first():
    prompt = get_conv_template("vicuna_v1.1").render(
        build_messages("system:s", "assistant:a", "user:b")
    )
    assert prompt == "s ASSISTANT: a</s>USER: b ASSISTANT:"


@pytest.mark.parametrize("style", SeparatorStyle)
def test_every_style_renders_all_text_verbatim_and_in_order(style):
    texts = ["S{0}{{ 1 }}", "A{% if %}", "U{system_message}", "B", "V"]
    roles = ["system", "assistant", "user", "assistant", "user"]
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]
    prompt = Conversation("new", roles=("u", "a"), sep_style=style).render(messages)
    offsets = [prompt.rindex(text) for text in texts]
    assert offsets == sorted(offsets)
    assert "None" not in prompt


def test_rwkv_and_llama3_styles_normalize_whitespace():
    messages = build_messages("user:a\r\nb\n\nc ")
    assert "Bob: a\nb\nc \n\n" in get_conv_template("rwkv").render(messages)
    assert "\n\na\r\nb\n\nc<|eot_id|>" in get_conv_template("llama-3").render(messages)


@pytest.mark.parametrize(
    ("message", "feature"),
    [
        ({"role": "tool", "content": "4"}, "tool messages"),
        ({"role": "assistant", "content": "", "tool_calls": [{}]}, "tool calls"),
        ({"role": "user", "content": [{"type": "image"}]}, "images"),
    ],
)
def test_render_rejects_unsupported_content(message, feature):
    with pytest.raises(RequestError, match=f"alpaca does not support {feature}"):
        get_conv_template("alpaca").render([message])


def test_fastchat_methods_match_render_without_modifying_registry():
    conversation = get_conv_template("rwkv")
    conversation.set_system_message("s")
    conversation.append_message(conversation.roles[0], "a")
    conversation.append_message(conversation.roles[1], None)
    assert conversation.get_prompt() == get_conv_template("rwkv").render(
        build_messages("system:s", "user:a")
    )
    conversation.update_last_message("b")
    assert conversation.get_prompt().endswith("Bob: a\n\nAlice: b\n\n")


def test_register_conv_template_requires_override_for_duplicate_name(isolated_registries):
    replacement = Conversation("alpaca", sep="!")
    with pytest.raises(SettingError, match="override=True"):
        register_conv_template(replacement)
    register_conv_template(replacement, override=True)
    assert get_conv_template("alpaca").sep == "!"


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"roles": ("one",)}, "two roles"), ({"system_template": "{system}"}, "only the field")],
)
def test_conversation_rejects_invalid_fields(fields, message):
    with pytest.raises(SettingError, match=message):
        Conversation("broken", **fields)


def test_every_rule_names_a_registered_template():
    assert {template for template, *_ in _RULES} <= set(list_template_names())
