"""Parsing of server-sent events (SSE), with no I/O.

The decoders extract data from a stream that arrives in arbitrary chunks. The functions on raw
events serve a proxy, which forwards the bytes unchanged and only needs the event boundaries.
Lines end in LF or CRLF.
"""

import re
from collections.abc import Iterator

DATA_PREFIX = b"data:"
DONE_DATA = b"[DONE]"  # the data of the last event of an OpenAI stream
EVENT_TERMINATOR = b"\n\n"

_EVENT_TERMINATORS = (EVENT_TERMINATOR, b"\n\r\n")
_EVENT_PATTERN = re.compile(rb".*?\n\r?\n", re.DOTALL)
_DONE_PATTERN = re.compile(rb"^data: ?\[DONE\]", re.MULTILINE)


class EventTooLargeError(Exception):
    """A line or an event exceeds the decoder's `max_bytes`."""


class LineDecoder:
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._buffer = bytearray()

    def feed(self, chunk: bytes) -> list[bytes]:
        """Return the lines that `chunk` completes, without their LF."""
        may_exceed_limit = len(self._buffer) + len(chunk) > self._max_bytes
        *lines, partial_line = chunk.split(b"\n")
        if lines and self._buffer:
            lines[0] = self.flush() + lines[0]
        self._buffer += partial_line
        if may_exceed_limit and max([len(self._buffer), *map(len, lines)]) > self._max_bytes:
            raise EventTooLargeError
        return lines

    def flush(self) -> bytes:
        """Remove and return the unterminated last line."""
        line = bytes(self._buffer)
        self._buffer.clear()
        return line


class EventDecoder:
    """Extracts the data of each event, joining multiple `data` lines. Skips empty events."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._line_decoder = LineDecoder(max_bytes)
        self._data = bytearray()

    def feed(self, chunk: bytes) -> Iterator[bytes]:
        """Yield the data of the events that `chunk` completes."""
        for raw_line in self._line_decoder.feed(chunk):
            line = raw_line.rstrip(b"\r")
            if line.startswith(DATA_PREFIX):
                self._data += line.removeprefix(DATA_PREFIX) + b"\n"
                if len(self._data) > self._max_bytes:
                    raise EventTooLargeError
            elif not line:
                data = bytes(self._data.strip())
                self._data.clear()
                if data:
                    yield data

    def flush(self) -> Iterator[bytes]:
        """Yield the data of an unterminated last event: some servers omit the blank line."""
        return self.feed(EVENT_TERMINATOR)


def parse_data_line(line: bytes) -> bytes:
    """Return the stripped value of a `data` line, or b"" for any other line."""
    return line.removeprefix(DATA_PREFIX).strip() if line.startswith(DATA_PREFIX) else b""


def find_last_event_end(stream: bytes) -> int:
    """Return the offset after the last complete event in `stream`, or 0 if there is none."""
    end_offsets = (
        offset + len(terminator)
        for terminator in _EVENT_TERMINATORS
        if (offset := stream.rfind(terminator)) >= 0
    )
    return max(end_offsets, default=0)


def split_raw_events(stream: bytes) -> list[bytes]:
    """Return the complete events in `stream`, each with its terminator."""
    return _EVENT_PATTERN.findall(stream)


def has_done_event(stream: bytes | bytearray) -> bool:
    return _DONE_PATTERN.search(stream) is not None
