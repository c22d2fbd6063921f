"""Rendering and validation of requests with models' Jinja templates."""

import pytest

from llm_core.errors import RequestError

USER = {"role": "user", "content": "a"}
ASSISTANT = {"role": "assistant", "content": "b"}
SYSTEM = {"role": "system", "content": "s"}
IMAGE_MESSAGE = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "a"}]}
TOOLS = [{"type": "function", "function": {"name": "add"}}]

PLAIN_TEMPLATE = "{% for m in messages %}[{{ m.content }}]{% endfor %}"
ALTERNATING_TEMPLATE = (
    "{% for m in messages %}{% if (m.role == 'user') != loop.index is odd %}"
    "{{ raise_exception('roles must alternate, not ' + m.content) }}{% endif %}[{{ m.content }}]"
    "{% endfor %}"
)
CONTENT_PARTS_TEMPLATE = (
    "{% for m in messages %}{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endfor %}"
)
TOOLS_TEMPLATE = "{{ tools[0].function.name if tools }}" + PLAIN_TEMPLATE


def test_smollm_template_matches_transformers(load_builder):
    builder, messages = load_builder("smollm"), [USER, USER, ASSISTANT, SYSTEM, USER]
    expected = builder.tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    assert builder.build_chat_prompt(messages).token_ids == expected["input_ids"]


def test_consecutive_messages_are_merged_only_for_alternating_template(load_builder):
    assert (
        load_builder(chat_template=PLAIN_TEMPLATE).build_chat_prompt([USER, USER]).text == "[a][a]"
    )
    assert (
        load_builder(chat_template=ALTERNATING_TEMPLATE)
        .build_chat_prompt([USER, USER, ASSISTANT, ASSISTANT])
        .text
        == "[a\n\na][b\n\nb]"
    )


@pytest.mark.parametrize(
    ("source", "messages", "reason"),
    [
        (
            "{{ raise_exception('not ' + messages[-1].content) if 's' in messages[-1].content }}"
            + PLAIN_TEMPLATE,
            [{**USER, "content": "</s>"}],
            "not </s>$",
        ),
        (PLAIN_TEMPLATE, [IMAGE_MESSAGE], "does not support images"),
        ("{{ messages[0].content | tojson }}", [IMAGE_MESSAGE], "does not support images"),
        (CONTENT_PARTS_TEMPLATE.replace("<image>", ""), [IMAGE_MESSAGE], "does not support images"),
        ("{{ messages[0].content + 1 }}", [USER], "cannot render"),
        ("{{ messages.__class__.__mro__ }}", [USER], "unsafe"),
        ("{{ messages.append(1) }}", [USER], "unsafe"),
    ],
)
def test_template_rejects_unsupported_messages(load_builder, source, messages, reason):
    with pytest.raises(RequestError, match=reason) as error:
        load_builder(chat_template=source).build_chat_prompt(messages)
    assert error.value.param == "messages"


def test_deeply_nested_template_kwargs_are_rejected(load_builder):
    nested = []
    for _ in range(5000):
        nested = [nested]
    with pytest.raises(RequestError, match="nested too deeply"):
        load_builder(chat_template=PLAIN_TEMPLATE).build_chat_prompt(
            [USER], template_kwargs={"nested": nested}
        )


def test_template_that_ignores_tools_rejects_them(load_builder):
    builder = load_builder(chat_template=PLAIN_TEMPLATE)
    with pytest.raises(RequestError, match="does not support tools"):
        builder.build_chat_prompt([USER], tools=TOOLS)


def test_tool_use_template_is_selected_only_for_requests_with_tools(load_builder):
    named_templates = [
        {"name": "default", "template": "!" + PLAIN_TEMPLATE},
        {"name": "tool_use", "template": TOOLS_TEMPLATE},
    ]
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": named_templates}
    builder = load_builder(files={"tokenizer_config.json": config})
    assert builder.template_source == TOOLS_TEMPLATE
    assert builder.build_chat_prompt([USER]).text == "![a]"
    assert builder.build_chat_prompt([USER], tools=TOOLS).text == "add[a]"


def test_multimodal_template_renders_images_and_string_content(load_builder):
    files = {"chat_template.json": {"chat_template": CONTENT_PARTS_TEMPLATE}}
    builder = load_builder(chat_template=PLAIN_TEMPLATE, files=files)
    assert (
        builder.build_chat_prompt([IMAGE_MESSAGE, ASSISTANT, IMAGE_MESSAGE]).text
        == "<image>ab<image>a"
    )


def test_template_kwargs_are_passed_but_cannot_override_reserved_keys(load_builder):
    builder = load_builder(chat_template="{{ 'think' if enable_thinking }}" + PLAIN_TEMPLATE)
    assert (
        builder.build_chat_prompt([USER], template_kwargs={"enable_thinking": True}).text
        == "think[a]"
    )
    with pytest.raises(RequestError, match="cannot set messages"):
        builder.build_chat_prompt([USER], template_kwargs={"messages": []})


def test_sandbox_matches_transformers_jinja_environment(load_builder):
    builder = load_builder(
        chat_template="{% for m in messages %}\n  {% generation %}\n{{ m | tojson(indent=1) }}"
        "{% endgeneration %}\n  {% break %}\n{% endfor %}{{ strftime_now('%%') }}"
    )
    messages = [{"role": "user", "content": "<é>"}]
    expected = builder.tokenizer.apply_chat_template(messages, tokenize=False)
    assert builder.build_chat_prompt(messages).text == expected
