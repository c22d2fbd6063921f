"""Groups a completion's deltas into blocks, which both protocols stream one at a time."""

import uuid
from abc import ABC, abstractmethod
from typing import Literal, NamedTuple

import msgspec
from msgspec import Struct

from llm_core.errors import RequestError
from llm_core.openai.protocol import encode_json
from llm_core.translation.chat_request import JsonObject
from llm_core.translation.signed_reasoning import encode_signed_reasoning

BlockKind = Literal["text", "reasoning", "tool_call"]


class TokenUsage(NamedTuple):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0


class Block(Struct):
    kind: BlockKind
    index: int
    call_id: str = ""
    name: str = ""
    fragments: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self.fragments)


class ResponseWriter(ABC):
    """Each method returns the events to send. A non-streaming caller uses `build_response` instead.

    Call `start`, any `write_*` methods with non-empty text, and then `finish` or `fail`.
    """

    def __init__(self) -> None:
        self.model = ""
        self.usage = TokenUsage()
        self.finish_reason: str | None = None  # as in a chat response
        self.stop_string: str | None = None
        self._blocks: list[Block] = []
        self._calls: dict[int, Block] = {}
        self._open_block: Block | None = None  # blocks after it are buffered until `finish`
        self._leading_whitespace: list[str] = []
        self._signed_reasoning: list[str] = []  # sent after all blocks

    def write_text(self, text: str) -> bytes:
        block = self._open_block
        if block is not None and block.kind == "text":
            block.fragments.append(text)
            return self._encode_delta(block, text)
        # Models separate tool calls with whitespace, which clients would show as a message.
        self._leading_whitespace.append(text)
        return b"" if text.isspace() else self._flush_whitespace()

    def write_reasoning(self, text: str) -> bytes:
        return self._write("reasoning", text)

    def write_tool_call(
        self, index: int, call_id: str | None, name: str | None, arguments: str
    ) -> bytes:
        events = b""
        if index not in self._calls:
            self._leading_whitespace.clear()
            call_id = call_id or generate_id("call")
            self._calls[index] = Block("tool_call", len(self._blocks), call_id, name or "")
            events = self._add_block(self._calls[index])
        return events + self._append(self._calls[index], arguments) if arguments else events

    def add_extra_content(self, index: int, extra_content: object) -> None:
        """Have the client store `extra_content`, which belongs to the tool call at `index`."""
        call_id = self._calls[index].call_id
        self._signed_reasoning.append(encode_signed_reasoning(call_id, extra_content))

    def finish(self) -> bytes:
        events = [] if self._calls or not self._leading_whitespace else [self._flush_whitespace()]
        if open_block := self._open_block:
            events.append(self._encode_block_end(open_block))
            for block in self._blocks[open_block.index + 1 :]:
                events.append(self._encode_block_start(block))
                events.append(self._encode_delta(block, block.text))
                events.append(self._encode_block_end(block))
        for index, value in enumerate(self._signed_reasoning, len(self._blocks)):
            events.append(self._encode_signed_reasoning(index, value))
        return b"".join((*events, self._encode_end()))

    @abstractmethod
    def start(self) -> bytes: ...

    @abstractmethod
    def fail(self, error: RequestError) -> bytes: ...

    @abstractmethod
    def build_response(self) -> JsonObject: ...

    @abstractmethod
    def _encode_block_start(self, block: Block) -> bytes: ...

    @abstractmethod
    def _encode_delta(self, block: Block, text: str) -> bytes: ...

    @abstractmethod
    def _encode_block_end(self, block: Block) -> bytes: ...

    @abstractmethod
    def _encode_signed_reasoning(self, index: int, value: str) -> bytes: ...

    @abstractmethod
    def _encode_end(self) -> bytes: ...

    def _flush_whitespace(self) -> bytes:
        text = "".join(self._leading_whitespace)
        self._leading_whitespace.clear()
        return self._write("text", text)

    def _write(self, kind: BlockKind, text: str) -> bytes:
        events = b""
        if not self._blocks or self._blocks[-1].kind != kind:
            events = self._add_block(Block(kind, len(self._blocks)))
        return events + self._append(self._blocks[-1], text)

    def _append(self, block: Block, text: str) -> bytes:
        block.fragments.append(text)
        return self._encode_delta(block, text) if block is self._open_block else b""

    def _add_block(self, block: Block) -> bytes:
        self._blocks.append(block)
        events = b""
        if previous := self._open_block:
            # Providers may interleave parallel calls, so an incomplete call stays open.
            if previous.index + 1 < block.index or (
                previous.kind == "tool_call" and parse_arguments(previous.text) is None
            ):
                return b""
            events = self._encode_block_end(previous)
        self._open_block = block
        return events + self._encode_block_start(block)


def parse_arguments(text: str) -> JsonObject | None:
    """Return a call's arguments, or None if `text` is not a complete JSON object."""
    try:
        return msgspec.json.decode(text, type=JsonObject)
    except (ValueError, RecursionError):
        return None


def generate_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"


def encode_named_event(event_type: str, **fields: object) -> bytes:
    data = encode_json({"type": event_type, **fields})
    return b"event: %b\ndata: %b\n\n" % (event_type.encode(), data)
