"""Writes request records to standard output as JSON lines."""

import asyncio
import contextlib
import os
import select

import msgspec

from llm_core.telemetry.record import RequestRecord

_STDOUT_DESCRIPTOR = 1
_FLUSH_DELAY_SECONDS = 0.1

_encode_json = msgspec.json.Encoder().encode


class RequestLog:
    """Batches lines, since `logging` and a system call would cost more than the rest of a line.

    A batch is at most PIPE_BUF bytes, so the engine processes' output cannot split a line.
    """

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._is_flush_scheduled = False

    def write(self, record: RequestRecord) -> None:
        line = _encode_json(record) + b"\n"
        if len(self._buffer) + len(line) > select.PIPE_BUF:
            self.flush()
        self._buffer += line
        if not self._is_flush_scheduled:
            self._is_flush_scheduled = True
            asyncio.get_running_loop().call_later(_FLUSH_DELAY_SECONDS, self._flush_after_delay)

    def flush(self) -> None:
        with contextlib.suppress(OSError):  # a closed pipe or a full disk must not fail requests
            os.write(_STDOUT_DESCRIPTOR, self._buffer)
        self._buffer.clear()

    def _flush_after_delay(self) -> None:
        self._is_flush_scheduled = False
        self.flush()
