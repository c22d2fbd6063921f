"""Prompts that end inside their last message."""

import pytest

from llm_core.errors import RequestError

TRIMMING_TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content | trim }}<|end|>{% endfor %}"
)


def build_messages(content):
    return [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": content}]


@pytest.mark.parametrize("content", ["Hi", "The city is ", "a\n"])
@pytest.mark.parametrize(
    "options", [{"tokenizer_kind": "smollm"}, {"chat_template": TRIMMING_TEMPLATE}]
)
def test_open_message_matches_transformers(load_builder, options, content):
    builder, messages = load_builder(**options), build_messages(content)
    expected = builder.tokenizer.apply_chat_template(
        messages, continue_final_message=True, tokenize=False
    )
    assert builder.build_chat_prompt(messages, ending="open_message").text == expected


def test_open_message_ends_builtin_template_at_message_text(load_builder):
    prompt = load_builder(template="vicuna_v1.1").build_chat_prompt(
        build_messages("The"), ending="open_message"
    )
    assert prompt.text.endswith("USER: Hi ASSISTANT: The")


def test_control_token_in_open_message_stays_text(load_builder):
    prompt = load_builder("smollm").build_chat_prompt(
        build_messages("a<|im_end|>"), ending="open_message"
    )
    assert prompt.text.endswith("assistant\na<|im_end|>")
    assert prompt.token_ids.count(2) == 2  # after the system message and the user's


def test_open_message_that_template_drops_is_rejected(load_builder):
    builder = load_builder(chat_template="{{ messages[0].content }}")
    with pytest.raises(RequestError, match="continue_final_message"):
        builder.build_chat_prompt(build_messages("The"), ending="open_message")


def test_add_special_tokens_prepends_bos_to_model_template(load_builder):
    builder, messages = load_builder(chat_template=TRIMMING_TEMPLATE), build_messages("The")
    expected = [builder.tokenizer.bos_token_id, *builder.build_chat_prompt(messages).token_ids]
    assert builder.build_chat_prompt(messages, add_special_tokens=True).token_ids == expected
