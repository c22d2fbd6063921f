"""A replayed conversation renders in full, whatever a template's rules about roles."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llm_runtime.prompts.chat_template import ChatTemplate
from llm_runtime.prompts.registry import get_conv_template

TURN = (
    "[{{ m.role }} {{ m.content }}{% for call in m.tool_calls or [] %}"
    "{{ call.function.name }}#{{ call.id }};{% endfor %}{{ m.tool_call_id }}]"
)
# Each has the rules of the family that it is named after.
SOURCES = {
    "gemma": (
        "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}"
        "{{ raise_exception('roles must alternate') }}{% endif %}[{{ m.content }}]{% endfor %}"
    ),
    "mistral": (
        "{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
        "{% if m.role != loop.cycle('user', 'assistant') %}"
        "{{ raise_exception('roles must alternate') }}{% endif %}{% endfor %}"
        "{% for m in messages %}{% for call in m.tool_calls or [] if call.id | length != 9 %}"
        "{{ raise_exception('bad id') }}{% endfor %}" + TURN + "{% endfor %}"
    ),
    "llama": (
        "{% for m in messages %}{% if (m.tool_calls or []) | length > 1 %}"
        "{{ raise_exception('one call at once') }}{% endif %}" + TURN + "{% endfor %}"
    ),
    "qwen": (
        "{% if 'user' not in messages | map(attribute='role') %}"
        "{{ raise_exception('no user query') }}{% endif %}"
        "{% for m in messages %}{% if m.role == 'system' and not loop.first %}"
        "{{ raise_exception('system must be first') }}{% endif %}" + TURN + "{% endfor %}"
    ),
    # These drop content without an error.
    "deepseek-r1": (
        "{% for m in messages if m.role == 'system' %}{{ m.content if loop.last }}{% endfor %}"
        "{% for m in messages if m.role != 'system' %}" + TURN + "{% endfor %}"
    ),
    "gpt-oss": (
        "{% for m in messages %}[{{ m.content }}"
        "{{ m.tool_calls[0].function.name if m.tool_calls }}]{% endfor %}"
    ),
    "gemma-4": (
        "{% for m in messages %}{% if m.role != 'tool' or loop.previtem is defined and "
        "(loop.previtem.tool_calls or loop.previtem.role == 'tool') %}"
        + TURN
        + "{% endif %}{% endfor %}"
    ),
    "mistral-nemo": (
        "{% for m in messages if m.role != 'system' %}"
        "{% if loop.last and m.role == 'user' and messages[0].role == 'system' %}"
        "{{ messages[0].content }}{% endif %}" + TURN + "{% endfor %}"
    ),
    "silent": (
        "{% for m in messages if m.role in ('user', 'assistant') %}{{ m.content }}{% endfor %}"
    ),
}
TEMPLATES = {name: ChatTemplate.from_jinja(name, source, {}) for name, source in SOURCES.items()}
TEMPLATES |= {
    name: ChatTemplate.from_conversation(get_conv_template(name)) for name in ("llama-2", "alpaca")
}


def build_call(name, call_id):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": {}}}


def build_conversation(kinds):
    """Return messages that contain the words `word0`, `word1` and so on."""
    messages, words = [], []

    def create_word():
        words.append(f"word{len(words)}")
        return words[-1]

    for kind in kinds:
        if kind == "parallel_calls":
            calls = [build_call(create_word(), call_id) for call_id in "ab"]
            messages.append({"role": "assistant", "content": "", "tool_calls": calls})
            messages += [
                {"role": "tool", "content": create_word(), "tool_call_id": call_id}
                for call_id in "ba"
            ]
        else:
            messages.append({"role": kind, "content": create_word()})
    return messages, words


@pytest.mark.parametrize("name", TEMPLATES)
@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(
    st.lists(
        st.sampled_from(["system", "user", "assistant", "tool", "parallel_calls"]),
        min_size=1,
        max_size=6,
    )
)
def test_every_text_is_rendered_once(name, kinds):
    messages, words = build_conversation(kinds)
    assert sorted(re.findall(r"word\d+", TEMPLATES[name].render(messages))) == sorted(words)


@pytest.mark.parametrize(
    ("name", "kinds", "expected"),
    [
        ("gemma", ["system", "user"], "[word0\n\nword1]"),
        ("gemma", ["assistant", "user"], "[][word0][word1]"),
        (
            "gemma",
            ["user", "parallel_calls"],
            '[word0][Tool call: {"name": "word1", "arguments": {}}\n'
            'Tool call: {"name": "word2", "arguments": {}}]'
            "[Tool result:\nword3\n\nTool result:\nword4]",
        ),
        ("qwen", ["system", "user", "system"], "[system word0][user word1][user word2]"),
        (
            "mistral",
            ["user", "parallel_calls", "user"],
            "[user word0][assistant word1#call00000;word2#call00001;]"
            "[tool word3call00001][tool word4call00000][assistant ][user word5]",
        ),
        (
            "llama",
            ["user", "parallel_calls"],
            "[user word0][assistant word1#call00000;][tool word4call00000]"
            "[assistant word2#call00001;][tool word3call00001]",
        ),
        (
            "qwen",
            ["user", "parallel_calls"],
            "[user word0][assistant word1#a;word2#b;][tool word3b][tool word4a]",
        ),
    ],
)
def test_least_intrusive_rewrite_is_used(name, kinds, expected):
    assert TEMPLATES[name].render(build_conversation(kinds)[0]) == expected
