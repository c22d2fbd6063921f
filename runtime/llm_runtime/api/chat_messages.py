"""Converts messages, in the forms in which clients store them, to the form that templates take."""

import contextlib

import pydantic_core

from llm_core.errors import RequestError
from llm_core.openai.parsing import parse_json
from llm_core.openai.protocol import ImagePart
from llm_runtime.api.protocol import ChatMessage, ChatToolCall, JsonObject, ReasoningPart
from llm_runtime.api.validation import validate_json_size, validate_json_structure

_ROLE_ALIASES = {"developer": "system", "function": "tool"}


def estimate_message_length(message: ChatMessage) -> int:
    """Estimate the characters that `message` adds, to reject oversized prompts before rendering."""
    length = len(message.role) + len(message.name or "") + len(message.tool_call_id or "")
    length += len(_get_reasoning(message))
    for part in _get_parts(message):
        length += 1 + (0 if isinstance(part, ImagePart) else len(part))
    for call in _get_tool_calls(message):
        function = call.function
        length += (
            len("function") + len(call.id or "") + len(function.name) + len(function.arguments)
        )
    return length


def convert_message(message: ChatMessage, image_urls: list[str]) -> JsonObject:
    """Return the template's form of `message`, and append its images to `image_urls`."""
    optional_fields = {
        "name": message.name,
        "tool_call_id": message.tool_call_id,
        "tool_calls": list(map(_convert_tool_call, _get_tool_calls(message))),
        "reasoning_content": _get_reasoning(message),
    }
    return {
        "role": _ROLE_ALIASES.get(message.role, message.role),
        "content": _convert_content(_get_parts(message), image_urls),
        **{key: value for key, value in optional_fields.items() if value},
    }


def _get_parts(message: ChatMessage) -> list[str | ImagePart]:
    if not isinstance(message.content, list):
        return [message.content or message.refusal or ""]
    return [
        part if isinstance(part, str | ImagePart) else part.text
        for part in message.content
        if not isinstance(part, ReasoningPart)
    ]


def _get_reasoning(message: ChatMessage) -> str:
    reasoning = message.reasoning_content or message.reasoning or ""
    if reasoning or not isinstance(message.content, list):
        return reasoning
    return "".join(
        part.reasoning or part.thinking or part.text or ""
        for part in message.content
        if isinstance(part, ReasoningPart)
    )


def _get_tool_calls(message: ChatMessage) -> list[ChatToolCall]:
    if message.function_call and not message.tool_calls:
        return [ChatToolCall(message.function_call)]
    return message.tool_calls or []


def _convert_content(parts: list[str | ImagePart], image_urls: list[str]) -> str | list[JsonObject]:
    texts = [part for part in parts if isinstance(part, str)]
    if len(texts) == len(parts):
        return "\n".join(texts)
    image_urls += (part.url for part in parts if isinstance(part, ImagePart))
    return [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
        for part in parts
    ]


def _convert_tool_call(call: ChatToolCall) -> JsonObject:
    data = bytes(call.function.arguments)
    if data.startswith(b'"'):
        text = parse_json(data, str, "messages")
    else:
        text = "" if data == b"null" else data.decode(errors="replace")
    function = {"name": call.function.name, "arguments": _parse_arguments(text)}
    return {"id": call.id or "", "type": "function", "function": function}


def _parse_arguments(text: str) -> JsonObject:
    """Return the object that templates expect, for any text that a model may have generated.

    Clients send a call back verbatim, so rejecting one would end their conversation.
    """
    if not text.strip():
        return {}
    with contextlib.suppress(RequestError, ValueError):
        validate_json_size(text, "arguments")
        # Completes JSON that was truncated at max_tokens or at a stop string.
        value = pydantic_core.from_json(text, allow_inf_nan=False, allow_partial="trailing-strings")
        if isinstance(value, dict):
            validate_json_structure(value, "arguments")
            return value
    return {"raw_arguments": text}
