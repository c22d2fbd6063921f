"""Normalizes OpenAI-style messages for templates that support only some message sequences."""

from collections.abc import Collection, Mapping, Sequence
from itertools import dropwhile, groupby
from typing import Any

from llm_core.errors import RequestError

TemplateMessage = Mapping[str, Any]

_MESSAGE_SEPARATOR = "\n\n"


def get_content_parts(message: TemplateMessage) -> Sequence[Mapping[str, Any]]:
    content = message.get("content") or ""
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def append_text(message: TemplateMessage, text: str) -> TemplateMessage:
    content = message.get("content") or ""
    if isinstance(content, str):
        return {**message, "content": content + text}
    if content[-1]["type"] == "text":
        content, text = content[:-1], content[-1]["text"] + text
    return {**message, "content": [*content, {"type": "text", "text": text}]}


def has_images(message: TemplateMessage) -> bool:
    return any(part["type"] != "text" for part in get_content_parts(message))


def has_non_leading_system_message(messages: Sequence[TemplateMessage]) -> bool:
    roles = (message["role"] for message in messages)
    return "system" in dropwhile(lambda role: role == "system", roles)


def merge_consecutive_messages(
    messages: Sequence[TemplateMessage], roles: Collection[str]
) -> list[TemplateMessage]:
    """Merge consecutive messages of the same role in `roles`, except those with tool calls."""
    merged: list[TemplateMessage] = []
    for (role, has_tool_calls), group in groupby(
        messages, lambda message: (message["role"], bool(message.get("tool_calls")))
    ):
        group_messages = list(group)
        if len(group_messages) > 1 and role in roles and not has_tool_calls:
            group_messages = [{**group_messages[0], "content": _merge_contents(group_messages)}]
        merged += group_messages
    return merged


def _merge_contents(messages: Sequence[TemplateMessage]) -> str | list[Mapping[str, Any]]:
    separator = {"type": "text", "text": _MESSAGE_SEPARATOR}
    parts = [part for message in messages for part in (separator, *get_content_parts(message))][1:]
    return parts if any(map(has_images, messages)) else "".join(part["text"] for part in parts)


UNSUPPORTED_IMAGES = "images; send text only"
UNSUPPORTED_NON_LEADING_SYSTEM = "a system message after the first turn; put it first"
UNSUPPORTED_TOOL_CALLS = (
    "tool calls; omit them, or serve the model with a template that supports tools"
)


def build_unsupported_error(template_name: str, feature: str) -> RequestError:
    return RequestError(
        f"the chat template {template_name} does not support {feature}", param="messages"
    )
