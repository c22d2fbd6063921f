"""The limits in docs/reference/api.md: requests at a limit are served, larger ones rejected."""

import json

import pytest

from tests.support.servers import build_user_messages

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
CONTEXT_LENGTH, MIB = 2048, 2**20


@pytest.fixture
def runtime(tiny_runtime):
    return tiny_runtime


def build_nested_object(levels):
    return {"a": build_nested_object(levels - 1)} if levels else 0


@pytest.mark.parametrize(
    ("field", "limit_value", "excessive_value"),
    [
        ("temperature", 2, 1e308),
        ("top_p", 1e-300, 1e308),
        ("top_k", 2**63 - 1, 2**200),
        ("presence_penalty", -2, -1e308),
        ("frequency_penalty", 2, 1e308),
        ("repetition_penalty", 2, 1e308),
        ("seed", -(2**63), -(2**200)),
        ("stop", [f"{n:1024}" for n in range(64)], ["a"] * MIB),
        ("stop", "a" * 1024, "a" * 16 * MIB),
        ("top_logprobs", 20, 10**9),
        ("logit_bias", dict.fromkeys(range(1024), -100), dict.fromkeys(range(MIB), 1)),
        ("logit_bias", {5: 100}, {5: 1e308}),
        ("chat_template_kwargs", build_nested_object(64), build_nested_object(500)),
        ("chat_template_kwargs", dict.fromkeys(range(1000), 0), dict.fromkeys(range(50_000), 0)),
        ("chat_template_kwargs", {"a": "a" * (MIB - 9)}, {"a": "a" * 16 * MIB}),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_field_is_accepted_at_limit_and_rejected_far_above_it(
    runtime, field, limit_value, excessive_value
):
    base_fields = {"max_tokens": 1, "temperature": 1, "logprobs": True}
    served = runtime.post_chat("Hi", **base_fields | {field: limit_value})
    assert served.ok, served.text
    rejected = runtime.post_chat("Hi", **base_fields | {field: excessive_value})
    assert (rejected.status_code, rejected.json()["error"]["param"][: len(field)]) == (400, field)


def test_request_is_limited_to_2048_sequences(runtime):
    body = {"prompt": ["a"] * 16, "n": 128, "max_tokens": 1}
    assert len(runtime.post(COMPLETIONS, body).json()["choices"]) == 2048
    assert runtime.post(COMPLETIONS, body | {"prompt": ["a"] * MIB}).status_code == 400


def test_max_tokens_is_clamped_to_remaining_context(runtime):
    body = {"prompt": [5] * (CONTEXT_LENGTH - 1), "max_tokens": CONTEXT_LENGTH, "ignore_eos": True}
    assert runtime.post(COMPLETIONS, body).json()["usage"]["total_tokens"] == CONTEXT_LENGTH


def test_tokenize_accepts_text_at_length_limit(runtime):
    assert runtime.post("/tokenize", {"prompt": " " * 32 * CONTEXT_LENGTH}).ok


def test_body_of_32_mib_is_accepted(runtime):
    body = json.dumps({"messages": build_user_messages("Hi"), "max_tokens": 1}).encode()
    assert runtime.post(CHAT, data=body.ljust(32 * MIB)).ok


def test_headers_are_limited_to_64_kib(runtime):
    assert runtime.get("/v1/models", headers={"x-padding": "a" * 63 * 1024}).ok
    assert runtime.get("/v1/models", headers={"x-padding": "a" * 65 * 1024}).status_code == 400
