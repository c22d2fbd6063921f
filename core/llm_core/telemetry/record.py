"""The facts about one request that its log line and its span report."""

import time
from contextvars import ContextVar

from msgspec import Struct

MAX_FIELD_LENGTH = 128  # for a value that the client chooses


class RequestRecord(Struct, omit_defaults=True, gc=False):
    """Never holds a prompt, a completion or an API key. Durations are in milliseconds."""

    time: float  # when the request arrived, in seconds since the epoch
    request_id: str = ""
    trace_id: str | None = None
    method: str = ""
    path: str = ""
    status: int = 0
    key_name: str | None = None
    service: str | None = None
    model: str | None = None
    adapter: str | None = None
    replica: str | None = None
    version: str | None = None  # only during a canary
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    completion_tokens: int | None = None
    queue_ms: float | None = None
    first_token_ms: float | None = None
    duration_ms: float | None = None

    def get_elapsed_ms(self) -> float:
        return _to_milliseconds(time.time() - self.time)

    def add_queue_time(self, seconds: float) -> None:
        self.queue_ms = _to_milliseconds((self.queue_ms or 0) / 1000 + seconds)

    def mark_first_token(self) -> None:
        if self.first_token_ms is None:
            self.first_token_ms = self.get_elapsed_ms()


current_record = ContextVar[RequestRecord]("current_record")


def get_request_record() -> RequestRecord:
    """Return the current request's record. Outside a request, return one that is never logged."""
    return current_record.get(None) or RequestRecord(time.time())


def _to_milliseconds(seconds: float) -> float:
    return int(seconds * 10_000) / 10  # several times faster than round(..., 1)
