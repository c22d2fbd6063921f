"""Scans a response as it is forwarded, for its usage and for the bytes that are safe to send."""

import contextlib
import re
from typing import Annotated

import msgspec
from msgspec import Struct

from llm_core.contracts.stream_resume import (
    TOKEN_CHECKPOINT_PREFIX,
    ResumeState,
    StreamMetadata,
    count_checkpoint_tokens,
)
from llm_core.errors import GenerationFailedError
from llm_core.openai.sse import (
    DATA_PREFIX,
    DONE_DATA,
    EVENT_TERMINATOR,
    find_last_event_end,
    has_done_event,
    split_raw_events,
)

_MAX_EVENT_MIB, _MAX_TENANT_EVENT_MIB = 64, 4
_MAX_USAGE_BYTES = 1024
# Quotes are escaped inside JSON strings, so generated text cannot match these.
_USAGE_PATTERN = re.compile(rb'"usage":\s*(\{(?:[^{}]++|\{[^{}]*\})*\})')
_ERROR_PATTERN = re.compile(rb'"error":\s*\{')
_USAGE_MARKER = b'"prompt_tokens"'
_MAX_MODEL_FIELD_OFFSET = 512
_MODEL_PATTERN = re.compile(rb'"model":\s*"([-\w./:]{1,253})"')
_END_OF_CHOICES = b"}]}\n\n"
_NO_CHOICES_PATTERN = re.compile(rb'"choices":\s*(?:\[\s*\]|null)')


_TokenCount = Annotated[int, msgspec.Meta(ge=0, le=2**32)]


class MeteredUsage(Struct, gc=False):
    prompt_tokens: _TokenCount
    completion_tokens: _TokenCount | None = None


_decode_usage = msgspec.json.Decoder(MeteredUsage).decode


def find_model_name(first_chunk: bytes) -> str | None:
    """Return a response's `model` field, if it precedes the output."""
    match = _MODEL_PATTERN.search(first_chunk, 0, _MAX_MODEL_FIELD_OFFSET)
    return match[1].decode() if match else None


class ResponseParser:
    """Parses a non-streaming response, which is forwarded unchanged."""

    _final_events: bytes | bytearray = b""  # a stream's [DONE], and the events that came with it

    def __init__(self, usage_header: str | None = None) -> None:
        self.usage: MeteredUsage | None = None  # set once the replica reports it
        if usage_header:
            with contextlib.suppress(ValueError, RecursionError):
                self.usage = _decode_usage(usage_header)
        self.is_complete = False
        self.can_be_resumed = False
        self._tail = b""

    @property
    def buffered_bytes(self) -> int:
        """The size of the data that has been consumed but cannot be sent yet."""
        return 0

    @property
    def has_error_event(self) -> bool:
        """Whether the replica ended its stream with an error, which was forwarded to the client."""
        return bool(_ERROR_PATTERN.search(self._final_events))

    def feed(self, data: bytes) -> bytes:
        """Consume `data`, and return the bytes that can now be sent to the client."""
        window = self._tail + data
        self._read_usage(window)
        self._tail = window[-_MAX_USAGE_BYTES:]
        return data

    def finish(self) -> bytes:
        """Handle the end of the upstream body, and return the remaining bytes to send."""
        self.is_complete = True
        return b""

    def estimate_usage(self, estimated_prompt_tokens: int) -> MeteredUsage:
        return MeteredUsage(estimated_prompt_tokens)

    def _read_usage(self, data: bytes) -> None:
        if _USAGE_MARKER not in data:
            return
        for match in _USAGE_PATTERN.finditer(data):
            with contextlib.suppress(ValueError):
                self.usage = _decode_usage(match[1])


class SSEParser(ResponseParser):
    """Forwards only complete events, so that an error event can follow at any point."""

    def __init__(self, *, include_usage: bool, is_trusted: bool = True) -> None:
        super().__init__()
        self._max_event_mib = _MAX_EVENT_MIB if is_trusted else _MAX_TENANT_EVENT_MIB
        self._include_usage = include_usage
        self._buffer = bytearray()
        self._event_count = 0

    @property
    def buffered_bytes(self) -> int:
        return len(self._buffer)

    def feed(self, data: bytes) -> bytes:
        if self._buffer:
            self._buffer += data
            if len(self._buffer) > self._max_event_mib << 20:
                raise GenerationFailedError(
                    f"the replica sent an event of over {self._max_event_mib} MiB"
                )
            if b"\n" not in data:
                return b""
            data = bytes(self._buffer)
            self._buffer.clear()
        events = self._extract_complete_events(data)
        if _USAGE_MARKER in events:
            self._read_usage(events)
            if not self._include_usage:
                events = b"".join(
                    event for event in split_raw_events(events) if not _is_usage_only_event(event)
                )
        if DONE_DATA in events and has_done_event(events):  # the substring test is faster
            self.is_complete, self._final_events = True, events
        return events

    def finish(self) -> bytes:
        if not self.is_complete and has_done_event(self._buffer):
            self.is_complete, self._final_events = True, self._buffer
        return bytes(self._buffer) if self.is_complete else b""

    def estimate_usage(self, estimated_prompt_tokens: int) -> MeteredUsage:
        return MeteredUsage(estimated_prompt_tokens, self._event_count)

    def _extract_complete_events(self, data: bytes) -> bytes:
        if not data.endswith(EVENT_TERMINATOR):
            end = find_last_event_end(data)
            self._buffer += data[end:]
            data = data[:end]
        self._event_count += data.count(DATA_PREFIX)
        return data


class ResumableSSEParser(SSEParser):
    """Parses a runtime's stream, in which a checkpoint of token IDs follows the events.

    Events are held until their checkpoint arrives, so the forwarded text always matches the token
    IDs from which another replica would resume.
    """

    def __init__(self, metadata: StreamMetadata, *, include_usage: bool) -> None:
        super().__init__(include_usage=include_usage)
        self.metadata = metadata
        self.can_be_resumed = metadata.resume_digest is not None
        self._encoded_token_ids = bytearray()

    def feed(self, data: bytes) -> bytes:
        # Fast path: one token's event and its checkpoint. Usage and [DONE] events end differently.
        events, _, token_ids = data.partition(TOKEN_CHECKPOINT_PREFIX)
        if (
            events.endswith(_END_OF_CHOICES)
            and 0 <= token_ids.find(b"\n") == len(token_ids) - 1
            and not self._buffer
        ):
            self._encoded_token_ids += token_ids[:-1]
            return events
        return super().feed(data)

    def prepare_resume(self) -> ResumeState:
        """Discard events that have no checkpoint, and return the state to resume from."""
        self._buffer.clear()
        return ResumeState(
            self.metadata, [int(token_id) for token_id in self._encoded_token_ids.split(b",")[:-1]]
        )

    def finish(self) -> bytes:
        # After an engine crash the stream ends with an error and no checkpoint: resume it instead.
        return b"" if self.can_be_resumed else super().finish()

    def estimate_usage(self, estimated_prompt_tokens: int) -> MeteredUsage:
        return MeteredUsage(
            self.metadata.prompt_tokens, count_checkpoint_tokens(self._encoded_token_ids)
        )

    def _extract_complete_events(self, data: bytes) -> bytes:
        events, *segments = data.split(TOKEN_CHECKPOINT_PREFIX)
        checkpointed_events = []
        for segment in segments:
            token_ids, line_end, following = segment.partition(b"\n")
            if not line_end:
                events += TOKEN_CHECKPOINT_PREFIX + token_ids
                break
            self._encoded_token_ids += token_ids
            checkpointed_events.append(events)
            events = following
        self._buffer += events
        return b"".join(checkpointed_events)


def _is_usage_only_event(event: bytes) -> bool:
    return _USAGE_MARKER in event and bool(_NO_CHOICES_PATTERN.search(event))
