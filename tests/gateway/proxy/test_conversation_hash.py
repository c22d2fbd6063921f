import json
from collections import Counter

import pytest

from llm_gateway.proxy.conversation_hash import compute_percentile

SYSTEM = {"role": "system", "content": "Be brief."}
ASSISTANT = {"role": "assistant", "content": None, "tool_calls": []}


def compute_percentiles(build_body, salt="v2", count=50, **json_options):
    bodies = (json.dumps(build_body(f"é{index}"), **json_options) for index in range(count))
    return [compute_percentile(bytearray(body.encode()), salt) for body in bodies]


def build_chat(content, *later_messages, **fields):
    return {"messages": [SYSTEM, {"role": "user", "content": content}, *later_messages], **fields}


@pytest.mark.parametrize(
    "build_body",
    [
        lambda text: build_chat(text, ASSISTANT, {"role": "user", "content": "More"}, stream=True),
        lambda text: build_chat([{"type": "text", "text": text, "cache_control": {}}]),
        lambda text: build_chat(text, *[ASSISTANT] * 100, {"content": "x" * 2**21}),
    ],
)
def test_later_turns_and_other_encodings_keep_the_percentile(build_body):
    assert compute_percentiles(build_body, count=10, ensure_ascii=False) == compute_percentiles(
        build_chat, count=10
    )


@pytest.mark.parametrize(
    "build_body",
    [
        build_chat,
        lambda text: build_chat("Hi", user=text),
        lambda text: build_chat("Hi", prompt_cache_key=text),
        lambda text: build_chat([{"type": "image_url", "image_url": {"url": text}}]),
        lambda text: {"prompt": "Hi"},
        lambda text: {"messages": [[["invalid"]]]},
    ],
)
def test_percentiles_are_uniform(build_body):
    quartiles = Counter(value // 25 for value in compute_percentiles(build_body, count=2000))
    assert sorted(quartiles) == [0, 1, 2, 3]
    assert all(380 <= count <= 620 for count in quartiles.values())  # 6 standard deviations


def test_each_canary_gets_other_conversations():
    assert compute_percentiles(build_chat, "v2") != compute_percentiles(build_chat, "v3")
