"""Reduces a client's chat request to the fields that a provider supports."""

from collections.abc import Collection
from typing import Annotated, Any

from msgspec import Meta, Struct

from llm_core.errors import RequestError
from llm_core.openai.parsing import parse_json, validate_json_token_count
from llm_core.openai.protocol import THINKING_BUDGET_HINT
from llm_gateway.hosted.endpoint import EndpointConfig

_GATEWAY_FIELDS = {"model", "messages", "stream", "stream_options"}
_NO_LIMIT_TOKENS = 2**31 - 1
_UNSUPPORTED_FIELDS = {"audio", "functions", "function_call", "modalities", "web_search_options"}
# Default values, which are accepted even if the provider does not support the field.
_DEFAULT_VALUES: dict[str, Any] = {
    "n": 1,
    "temperature": 1,
    "top_p": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "repetition_penalty": 1,
    "logprobs": False,
    "top_logprobs": 0,
    "store": False,
    "tool_choice": "auto",
    "response_format": {"type": "text"},
    "modalities": ["text"],
}
# These are omitted if the provider does not support them.
_OPTIONAL_FIELDS = {
    *("user", "safety_identifier"),  # they do not affect the response
    *("reasoning_effort", THINKING_BUDGET_HINT),  # preferences, which agents send to any model
    "parallel_tool_calls",  # `ChatResponseEncoder` enforces it
}


class _CoreFields(Struct):
    messages: Annotated[list[dict[str, Any]], Meta(min_length=1)]
    stream: bool | None = None


class HostedChatRequest:
    def __init__(self, body: bytes | bytearray) -> None:
        validate_json_token_count(body)
        core_fields = parse_json(body, _CoreFields)
        self.messages, self.stream = core_fields.messages, bool(core_fields.stream)
        self._fields = {
            name: value
            for name, value in parse_json(body, dict[str, Any]).items()
            if name not in _GATEWAY_FIELDS and value not in (None, [], {})
        }

    @property
    def allows_parallel_tool_calls(self) -> bool:
        return self._fields.get("parallel_tool_calls") is not False

    def build_provider_fields(
        self, model: str, endpoint: EndpointConfig, supported_fields: Collection[str] | None
    ) -> dict[str, Any]:
        """Return the fields to send, with the endpoint's recommended values as defaults.

        Raises RequestError for an unsupported field with a non-default value. A provider with no
        list of supported fields validates them itself.
        """

        def is_supported(name: str) -> bool:
            if supported_fields is None:
                return name not in _UNSUPPORTED_FIELDS and name != THINKING_BUDGET_HINT
            return name not in _UNSUPPORTED_FIELDS and name in supported_fields

        requested = {
            name: value for name, value in self._fields.items() if not _is_unlimited(name, value)
        }
        if "max_completion_tokens" in requested and not is_supported("max_completion_tokens"):
            requested["max_tokens"] = requested.pop("max_completion_tokens")
        for name, value in requested.items():
            if not (
                is_supported(name) or name in _OPTIONAL_FIELDS or value == _DEFAULT_VALUES.get(name)
            ):
                name = name[:100]
                message = f"{model} does not support the parameter {name}; remove it"
                raise RequestError(message, param=name, code="unsupported_parameter")
        recommended = endpoint.recommended_config
        fields = {
            "temperature": recommended.temperature,
            "top_p": recommended.top_p,
            "max_tokens": None
            if "max_completion_tokens" in requested
            else recommended.max_new_tokens,
        } | requested
        if endpoint.fixed_temperature is not None:
            fields["temperature"] = endpoint.fixed_temperature
        return {
            name: value
            for name, value in fields.items()
            if is_supported(name) and value is not None
        }


def _is_unlimited(name: str, value: object) -> bool:
    """Return whether a field says "no limit" in a way that providers reject."""
    if name not in ("max_tokens", "max_completion_tokens"):
        return False
    return value == "inf" or (isinstance(value, int | float) and not 0 < value < _NO_LIMIT_TOKENS)
