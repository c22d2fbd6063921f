"""Providers that are called through an OpenAI-compatible endpoint, with their differences."""

import itertools
import re
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import AsyncExitStack
from typing import Any

from yarl import URL

from llm_core.errors import RequestError
from llm_core.openai import protocol
from llm_gateway.hosted.apis.messages import (
    MessageDict,
    add_thought_signature,
    convert_ids_for_mistral,
    remove_extra_content,
)
from llm_gateway.hosted.apis.openai_parser import parse_openai_response
from llm_gateway.hosted.apis.urls import complete_url, get_vertex_base_url, is_in_domains
from llm_gateway.hosted.call import Call
from llm_gateway.hosted.deltas import ProviderOutput
from llm_gateway.hosted.errors import ProviderError

type ProviderOutputs = AsyncGenerator[ProviderOutput, None]

OPENAI_BASE_URL = "https://api.openai.com/v1"
OPENAI_DOMAIN = "api.openai.com"  # regional endpoints are its subdomains
_CHAT_ROUTE = "/chat/completions"
_AZURE_API_VERSION = "2024-10-21"
_AZURE_OPENAI_DOMAINS = ("openai.azure.com", "openai.azure.us")
# These serve other vendors' models too.
_AZURE_FOUNDRY_DOMAINS = ("cognitiveservices.azure.com", "services.ai.azure.com")
_SAMPLING_FIELDS = ("temperature", "top_p", "presence_penalty", "frequency_penalty")
# Agents send these to any model. Errors name them in `param` or only in the message.
_OPTIONAL_FIELDS = ("parallel_tool_calls", "reasoning_effort")
_MAX_ADAPTATIONS = 8  # enough for `_adapt_rejected_parameter` to make each change once
_NVIDIA_FUNCTIONS = {"nemotron-4-340b": "b0fcd392-e905-4ab4-8eb9-aeae95c30b37"}
_STREAM_WITH_USAGE = {"stream": True, "stream_options": {"include_usage": True}}
_GCS_URL_PATTERN = re.compile(rb'(?<!"text"):"gs://', re.IGNORECASE)
_RESPONSE_ONLY_FIELDS = (
    "reasoning",
    "reasoning_content",
    "annotations",
)  # clients resend them in the history


def call_openai(call: Call, *, can_stream: bool = True) -> ProviderOutputs:
    body = _build_body(call, can_stream=can_stream) | {"messages": call.messages}
    if is_in_domains(call.endpoint.api_base, (OPENAI_DOMAIN, *_AZURE_OPENAI_DOMAINS)):
        _rename_field(body, "max_tokens", "max_completion_tokens")
    return _send_openai_request(call, body)


def call_openai_o1(call: Call) -> ProviderOutputs:
    body = _build_body(call, can_stream=False) | {"messages": call.messages}
    _rename_field(body, "max_tokens", "max_completion_tokens")
    return _send_openai_request(call, body)


def call_gemini(call: Call, *, can_stream: bool = True) -> ProviderOutputs:
    url = complete_url(call.endpoint.api_base, f"/v1beta/openai{_CHAT_ROUTE}", _CHAT_ROUTE)
    return _send_request(
        call, url, _build_body(call, can_stream=can_stream, adapt_message=add_thought_signature)
    )


def call_vertex(call: Call) -> ProviderOutputs:
    if any(
        _GCS_URL_PATTERN.search(protocol.encode_json(message.get("content")))
        for message in call.messages
    ):
        # Vertex AI would read the file with the gateway's credentials on behalf of any client.
        raise RequestError(
            "messages: a gs:// file is not allowed; send it inline", param="messages"
        )
    endpoint = call.endpoint
    location, model = endpoint.location or "us-central1", endpoint.model_name
    resource_path = f"projects/{endpoint.project_id}/locations/{location}"
    base_url = get_vertex_base_url(endpoint.api_base, location)
    url = f"{base_url}/{resource_path}/endpoints/openapi{_CHAT_ROUTE}"
    model = model if "/" in model else f"google/{model}"
    adapt_message = add_thought_signature if model.startswith("google/") else remove_extra_content
    return _send_request(
        call, url, _build_body(call, adapt_message=adapt_message) | {"model": model}
    )


def call_mistral(call: Call) -> ProviderOutputs:
    body = _build_body(call)
    body["messages"] = [*map(convert_ids_for_mistral, body["messages"])]
    body.pop("stream_options", None)  # Mistral rejects it, and always reports usage
    _rename_field(body, "seed", "random_seed")
    return _send_request(call, _get_v1_chat_url(call), body)


def call_nvidia(call: Call) -> ProviderOutputs:
    # Always stream: a slow non-streaming request returns 202 and would need polling.
    body, base = _build_body(call) | _STREAM_WITH_USAGE, call.endpoint.api_base
    function_id = _NVIDIA_FUNCTIONS.get(call.endpoint.model_name)
    if function_id and base.endswith("/functions"):  # the legacy URL that FastChat uses
        del body["stream_options"]
        if body.get("temperature") == 0:
            body["temperature"] = 1e-6  # this endpoint rejects 0
        return _send_request(
            call,
            f"{base}/{function_id}",
            body,
            call.bearer_headers | {"Accept": "text/event-stream"},
        )
    return _send_request(call, _get_v1_chat_url(call), body)


def call_cohere(call: Call) -> ProviderOutputs:
    endpoint = call.endpoint
    root = endpoint.api_base.removesuffix("/v1").removesuffix("/v2").removesuffix("/compatibility")
    headers = call.bearer_headers | {"X-Client-Name": endpoint.client_name or "llmservice"}
    return _send_request(call, f"{root}/compatibility/v1{_CHAT_ROUTE}", _build_body(call), headers)


def call_reka(call: Call) -> ProviderOutputs:
    model = call.endpoint.model_name.replace("-online", "")  # a FastChat-specific suffix
    return _send_request(call, _get_v1_chat_url(call), _build_body(call) | {"model": model})


def _send_openai_request(call: Call, body: dict[str, Any]) -> ProviderOutputs:
    base, model = call.endpoint.api_base.removesuffix(_CHAT_ROUTE), call.endpoint.model_name
    url, headers = base + _CHAT_ROUTE, None
    if is_in_domains(base, _AZURE_OPENAI_DOMAINS + _AZURE_FOUNDRY_DOMAINS):
        url = complete_url(
            base, f"/openai/v1{_CHAT_ROUTE}", _CHAT_ROUTE
        )  # v1 needs no dated api-version
    elif "azure" in model and URL(base).path == "/":  # FastChat's convention, here for a proxy
        deployment_url = URL(base) / "openai/deployments" / model / "chat/completions"
        url, headers = f"{deployment_url}?api-version={_AZURE_API_VERSION}", {"api-key": call.key}
    return _send_request(call, url, body, headers)


async def _send_request(
    call: Call, url: str, body: dict[str, Any], headers: Mapping[str, str] | None = None
) -> ProviderOutputs:
    async with AsyncExitStack() as exit_stack:
        for adaptation_count in itertools.count():
            try:
                response = await exit_stack.enter_async_context(call.post(url, body, headers))
                break
            except ProviderError as error:
                if adaptation_count == _MAX_ADAPTATIONS or not _adapt_rejected_parameter(
                    body, error
                ):
                    raise
        async for output in parse_openai_response(response):
            yield output


def _adapt_rejected_parameter(body: dict[str, Any], error: ProviderError) -> bool:
    """Change the parameter of `body` that the model rejected. Return whether it did.

    A deployment's name does not identify its model, so only the error can.
    """
    if error.status not in (400, 422):
        return False
    name = error.param
    is_unsupported = name in body and error.code in ("unsupported_parameter", "unsupported_value")
    rejected_optional_fields = [
        field for field in _OPTIONAL_FIELDS if field in body and field in (name or str(error))
    ]
    if is_unsupported and name == "max_tokens":
        _rename_field(body, name, "max_completion_tokens")
    elif is_unsupported and name in _SAMPLING_FIELDS:
        del body[name]
    elif rejected_optional_fields:
        del body[rejected_optional_fields[0]]
    elif name == "reasoning_effort" and "'none'" in str(error):
        body[name] = "none"  # some models take tools on this route only without reasoning
    else:
        return False
    return True


def _build_body(
    call: Call,
    *,
    can_stream: bool = True,
    adapt_message: Callable[[MessageDict], MessageDict] = remove_extra_content,
) -> dict[str, Any]:
    messages = [adapt_message(_normalize_message(message)) for message in call.messages]
    body = {"model": call.endpoint.model_name, "messages": messages}
    return body | call.fields | (_STREAM_WITH_USAGE if can_stream and call.stream else {})


def _normalize_message(message: dict[str, Any]) -> dict[str, Any]:
    """Remove response-only fields and map `developer` to `system`; only OpenAI accepts them."""
    normalized = {
        key: value
        for key, value in message.items()
        if key not in _RESPONSE_ONLY_FIELDS and value is not None
    }
    return normalized | {"role": "system"} if normalized.get("role") == "developer" else normalized


def _get_v1_chat_url(call: Call) -> str:
    return complete_url(call.endpoint.api_base, f"/v1{_CHAT_ROUTE}", _CHAT_ROUTE)


def _rename_field(body: dict[str, Any], old: str, new: str) -> None:
    if old in body:
        body.setdefault(new, body.pop(old))
