"""Fuzzes the API with Schemathesis, from the server's request types and OpenAI's responses."""

import json
from collections import Counter
from unittest import mock

import msgspec
import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis import GenerationMode
from schemathesis.specs.openapi.checks import response_schema_conformance

from llm_runtime.api import protocol
from tests.support.oracles import load_oracle

ROUTES = {
    "/v1/chat/completions": (protocol.ChatCompletionRequest, "chat_completion"),
    "/v1/completions": (protocol.CompletionRequest, "completion"),
    "/tokenize": (protocol.TokenizeRequest, None),
}
# Almost any random value of these fields is rejected, so later code would never be reached.
RARELY_VALID_FIELDS = {
    "tools",
    "tool_choice",
    "suffix",
    "documents",
    "min_tokens",
    "stop_token_ids",
}
RARELY_VALID_FIELDS |= {"best_of", "chat_template_kwargs", "logit_bias", "resume", "tool_calls"}
RARELY_VALID_FIELDS |= {"top_logprobs", "response_format", "modalities", "structured_outputs"}
RARELY_VALID_FIELDS |= {"guided_json", "guided_regex", "guided_choice", "guided_grammar"}
RARELY_VALID_FIELDS |= {"prompt_logprobs", "repetition_detection", "thinking_token_budget"}
RARELY_VALID_FIELDS |= {"logprob_token_ids", "use_beam_search"}
PLAIN_MESSAGE = {"role": {"enum": ["system", "user", "assistant"]}, "content": {"type": "string"}}
FIELD_LIMITS = {"max_tokens": 2, "max_completion_tokens": 2, "n": 2}
REF_TEMPLATE = "#/components/schemas/{name}"
EXAMPLE_COUNT = 25


@pytest.fixture
def runtime(tiny_runtime):
    return tiny_runtime


def load_response_schemas():
    """Load OpenAI's schemas, and allow the null logprob of an echoed prompt's first token."""
    schemas = load_oracle("openai_schemas")["schemas"]
    choice = schemas["completion"]["properties"]["choices"]["items"]
    logprobs = choice["properties"]["logprobs"]["anyOf"][0]["properties"]
    for name in ("token_logprobs", "top_logprobs"):
        logprobs[name]["items"] = {"anyOf": [logprobs[name]["items"], {"type": "null"}]}
    return schemas


def narrow_components(components):
    for component in components.values():
        component["properties"] = {
            k: v for k, v in component["properties"].items() if k not in RARELY_VALID_FIELDS
        }
        component["additionalProperties"] = False
    if message := components.get(protocol.ChatMessage.__name__):
        message["properties"] |= PLAIN_MESSAGE
        message["required"] = list(PLAIN_MESSAGE)


def build_operation(path, response_schemas, is_narrowed):
    request_type, response_name = ROUTES[path]
    with mock.patch("msgspec._json_schema.to_builtins", return_value=None):  # it has no Raw default
        (body,), components = msgspec.json.schema_components(
            [request_type], ref_template=REF_TEMPLATE
        )
    if is_narrowed:
        narrow_components(components)

    def build_json_content(schema):
        return {"description": "", "content": {"application/json": {"schema": schema}}}

    post = {
        "requestBody": build_json_content(body) | {"required": True},
        "responses": {
            "200": build_json_content(response_schemas.get(response_name, {})),
            "4XX": build_json_content(response_schemas["error"]),
        },
    }
    document = {
        "openapi": "3.1.0",
        "info": {"title": "run", "version": "1"},
        "components": {"schemas": components},
    }
    api_schema = schemathesis.openapi.from_dict(document | {"paths": {path: {"post": post}}})
    return api_schema[path]["POST"]


def limit_generation_cost(body):
    if not isinstance(body, dict):
        return body
    if body.get("max_tokens") is None:
        body = body | {"max_tokens": 2}
    limits = {
        name: limit for name, limit in FIELD_LIMITS.items() if type(body.get(name)) in (int, float)
    }
    return body | {name: min(limit, body[name]) for name, limit in limits.items()}


def fuzz_endpoint(runtime, path, mode, *, is_narrowed=False):
    """Send generated requests, validate the responses, and return the status code counts."""
    response_schemas, statuses = load_response_schemas(), Counter()

    @settings(
        max_examples=EXAMPLE_COUNT, phases=[Phase.generate], suppress_health_check=list(HealthCheck)
    )
    @given(build_operation(path, response_schemas, is_narrowed).as_strategy(generation_mode=mode))
    def send_request(case):
        case.body = limit_generation_cost(case.body)
        response = case.call(base_url=runtime.url, timeout=300)
        statuses[response.status_code] += 1
        assert response.status_code in (200, 400, 409), (case.body, response.text)
        if response.text.startswith(("data:", ":")):
            assert response.text.endswith("data: [DONE]\n\n")
            lines = response.text.split("\n")
            chunks = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
            assert not any("error" in chunk for chunk in chunks), (case.body, response.text)
        else:
            case.validate_response(response, checks=[response_schema_conformance])

    send_request()
    runtime.wait_until_idle()
    return statuses


@pytest.mark.parametrize("path", ROUTES)
def test_api_returns_valid_responses_for_plausible_bodies(runtime, path):
    assert fuzz_endpoint(runtime, path, GenerationMode.POSITIVE, is_narrowed=True)[200]


@pytest.mark.parametrize("path", ROUTES)
@pytest.mark.parametrize("mode", GenerationMode)
def test_api_returns_valid_responses_for_arbitrary_bodies(runtime, path, mode):
    assert fuzz_endpoint(runtime, path, mode)[400]
