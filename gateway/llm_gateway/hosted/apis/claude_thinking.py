"""Carries Claude's signed thinking blocks through a tool loop.

Routers share no state, so the blocks travel with the client, in the `extra_content` of a response's
first tool call. Its text blocks and tool call IDs go along, because the order must be restored.
"""

from typing import Any

import msgspec
from anthropic.types import RawMessageStreamEvent
from msgspec import Struct

from llm_core.openai.protocol import TextPart
from llm_gateway.hosted.apis.messages import HistoryMessage
from llm_gateway.hosted.call import MAX_RESPONSE_BYTES, build_too_large_error

ContentBlock = dict[str, Any]

_THINKING_TYPES = ("thinking", "redacted_thinking")
_RECORDED_FIELDS = {
    "text": ("text",),
    "thinking": ("thinking", "signature"),
    "redacted_thinking": ("data",),
    "tool_use": ("id",),
}


class _RecordedContent(Struct):
    content: list[ContentBlock]


class _ExtraContent(Struct):
    anthropic: _RecordedContent


class BlockRecorder:
    """Accumulates a response's content blocks from its stream events."""

    def __init__(self) -> None:
        self._blocks: dict[int, tuple[str, dict[str, list[str]]]] = {}
        self._character_count = 0

    def record_event(self, event: RawMessageStreamEvent) -> None:
        if event.type == "content_block_start":
            block_type = event.content_block.type
            if names := _RECORDED_FIELDS.get(block_type):
                self._blocks[event.index] = block_type, {name: [] for name in names}
                self._append_fragments(event.index, event.content_block)
        elif event.type == "content_block_delta" and event.index in self._blocks:
            self._append_fragments(event.index, event.delta)

    def build_extra_content(self) -> dict[str, Any] | None:
        """Return None if the response has no thinking block."""
        content = [
            {"type": block_type} | {name: "".join(parts) for name, parts in fields.items()}
            for block_type, fields in self._blocks.values()
        ]
        return {"anthropic": {"content": content}} if has_thinking(content) else None

    def _append_fragments(self, index: int, source: object) -> None:
        for name, fragments in self._blocks[index][1].items():
            if fragment := getattr(source, name, None):
                fragments.append(fragment)
                self._character_count += len(fragment)
        if self._character_count > MAX_RESPONSE_BYTES:
            raise build_too_large_error()


def has_thinking(blocks: list[ContentBlock]) -> bool:
    return any(block.get("type") in _THINKING_TYPES for block in blocks)


def restore_thinking(message: HistoryMessage, blocks: list[ContentBlock]) -> list[ContentBlock]:
    """Return `message` as Claude sent it, or `blocks` if it has no record or has been edited."""
    if not message.tool_calls:
        return blocks
    try:
        extra_content = msgspec.convert(message.tool_calls[0].extra_content, _ExtraContent)
    except msgspec.ValidationError:
        return blocks
    tool_uses = {block["id"]: block for block in blocks if block["type"] == "tool_use"}
    restored, recorded_text, recorded_ids = [], "", []
    for block in extra_content.anthropic.content:
        if block.get("type") == "tool_use":
            recorded_ids.append(call_id := str(block.get("id")))
            restored.append(tool_uses.get(call_id, block))
        elif block.get("type") in _THINKING_TYPES:
            restored.append(block)
        elif isinstance(text := block.get("text"), str) and text:
            recorded_text += text
            restored.append({"type": "text", "text": text})
    current_text = "".join(part.text for part in message.parts if isinstance(part, TextPart))
    is_unchanged = recorded_ids == [*tool_uses] and recorded_text.strip() == current_text.strip()
    return restored if is_unchanged else blocks
