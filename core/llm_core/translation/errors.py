"""Converts the chat route's errors to each protocol's shape and field names."""

import re
from collections.abc import Mapping

from llm_core.errors import RequestError
from llm_core.openai import protocol
from llm_core.translation.chat_request import JsonObject

_ANTHROPIC_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}
_MESSAGES_PARAMS = {
    "stop": "stop_sequences",
    "response_format": "output_config.format",
    "response_format.json_schema": "output_config.format",
}
_RESPONSES_PARAMS = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "reasoning_effort": "reasoning.effort",
    "response_format": "text.format",
    "response_format.json_schema": "text.format",
}
_TOO_LONG_PREFIX = "prompt is too long"  # on which Anthropic's clients compact the conversation
_PARAM_PATTERN = re.compile(r"response_format\.json_schema|\w*")


def build_messages_error_body(error: RequestError) -> JsonObject:
    message, _ = _rename_param(error, _MESSAGES_PARAMS)
    if error.code == "context_length_exceeded" and not message.startswith(_TOO_LONG_PREFIX):
        message = f"{_TOO_LONG_PREFIX}: {message}"
    default_type = "api_error" if error.status >= 500 else "invalid_request_error"
    error_type = _ANTHROPIC_ERROR_TYPES.get(error.status, default_type)
    return {"type": "error", "error": {"type": error_type, "message": message}}


def build_responses_error_body(error: RequestError) -> JsonObject:
    body = protocol.build_error_body(error)
    body["error"]["message"], body["error"]["param"] = _rename_param(error, _RESPONSES_PARAMS)
    return body


def _rename_param(error: RequestError, names: Mapping[str, str]) -> tuple[str, str | None]:
    """Return the message and the param of `error`, with the client's name for the chat field."""
    message, param = str(error), error.param or ""
    match = _PARAM_PATTERN.match(param)
    if not match or match[0] not in names:
        return message, error.param
    chat_name, name = match[0], names[match[0]]
    if message.startswith(chat_name):
        message = name + message.removeprefix(chat_name)
    return message, name + param.removeprefix(chat_name)
