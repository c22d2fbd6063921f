"""Typed chat messages, for providers whose APIs need them converted.

Adapts earlier tool calls, which another model may have made, to a provider's validation.
"""

import hashlib
import re
from typing import Any, Literal

from msgspec import Struct

from llm_core.openai import protocol
from llm_core.openai.parsing import parse_json
from llm_core.openai.protocol import FunctionCall, ImagePart, TextPart


class HistoryToolCall(Struct):
    id: str
    function: FunctionCall
    extra_content: Any = None


class HistoryMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart | ImagePart] | None = None
    tool_calls: list[HistoryToolCall] | None = None
    tool_call_id: str | None = None

    @property
    def parts(self) -> list[TextPart | ImagePart]:
        return self.content if isinstance(self.content, list) else [TextPart(self.content or "")]

    @property
    def is_system(self) -> bool:
        return self.role in ("system", "developer")


def convert_field[T](value: Any, target_type: type[T], field_name: str = "") -> T:
    """Convert `value` to the given type, or raise a RequestError with the invalid field's path."""
    return parse_json(protocol.encode_json(value), target_type, field_name)


type MessageDict = dict[str, Any]

# Google documents this value for calls that have no signature of their own.
_PLACEHOLDER_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}
_MISTRAL_ID_LENGTH = 9
_MISTRAL_ID_PATTERN = re.compile(rf"[a-zA-Z0-9]{{{_MISTRAL_ID_LENGTH}}}")


def remove_extra_content(message: MessageDict) -> MessageDict:
    calls = [
        {name: value for name, value in call.items() if name != "extra_content"}
        for call in _get_tool_calls(message)
    ]
    return _replace_tool_calls(message, calls)


def add_thought_signature(message: MessageDict) -> MessageDict:
    """Gemini rejects a message whose first tool call has no signature, which many clients drop."""
    calls = _get_tool_calls(message)
    if not calls:
        return message
    extra_content = calls[0].get("extra_content")
    if isinstance(extra_content, dict) and "google" in extra_content:
        return message
    return _replace_tool_calls(
        message, [calls[0] | {"extra_content": _PLACEHOLDER_SIGNATURE}, *calls[1:]]
    )


def convert_ids_for_mistral(message: MessageDict) -> MessageDict:
    """Mistral accepts only tool call IDs of nine letters and digits."""
    if "tool_call_id" in message:
        return message | {"tool_call_id": _get_mistral_id(message["tool_call_id"])}
    calls = [call | {"id": _get_mistral_id(call.get("id"))} for call in _get_tool_calls(message)]
    return _replace_tool_calls(message, calls)


def _get_mistral_id(call_id: object) -> object:
    if not isinstance(call_id, str) or _MISTRAL_ID_PATTERN.fullmatch(call_id):
        return call_id
    return hashlib.sha256(call_id.encode()).hexdigest()[:_MISTRAL_ID_LENGTH]


def _get_tool_calls(message: MessageDict) -> list[dict[str, Any]]:
    """Return none if `tool_calls` is malformed, which leaves it for the provider to report."""
    calls = message.get("tool_calls")
    is_valid = isinstance(calls, list) and all(isinstance(call, dict) for call in calls)
    return message["tool_calls"] if is_valid else []


def _replace_tool_calls(message: MessageDict, calls: list[dict[str, Any]]) -> MessageDict:
    return message | {"tool_calls": calls} if calls else message
