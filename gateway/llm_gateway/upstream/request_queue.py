"""Queues requests while their service has no ready replica."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass

from llm_core.errors import RequestError, UnavailableError
from llm_core.telemetry.record import get_request_record

_RETRY_AFTER_SECONDS = 5


@dataclass(frozen=True)
class QueueLimits:
    """The limits of each service's queue."""

    max_requests: int
    max_bytes: int
    timeout_seconds: float


class PendingRequestQueue:
    def __init__(self, service_name: str, limits: QueueLimits) -> None:
        self.timeout_seconds = limits.timeout_seconds
        self._service_name = service_name
        self._limits = limits
        self._waiters: dict[asyncio.Future[None], None] = {}  # an ordered set with O(1) removal
        self._queued_bytes = 0
        self._build_closed_error: Callable[[], RequestError] | None = None

    def __len__(self) -> int:
        return len(self._waiters)

    @property
    def is_closed(self) -> bool:
        return self._build_closed_error is not None

    async def wait(self, size_bytes: int, deadline: float) -> None:
        """Wait for the next `release_waiters` call, until `deadline` on the event loop's clock."""
        if self._build_closed_error:
            raise self._build_closed_error()
        self._check_capacity(size_bytes)
        waiter = asyncio.get_running_loop().create_future()
        self._waiters[waiter] = None
        self._queued_bytes += size_bytes
        queued_at = time.monotonic()
        try:
            async with asyncio.timeout_at(deadline):
                await waiter
        except TimeoutError:
            raise self._build_unavailable_error(
                f"after {self.timeout_seconds:g} s (--wait-timeout)", "no_ready_replica"
            ) from None
        finally:
            del self._waiters[waiter]
            self._queued_bytes -= size_bytes
            get_request_record().add_queue_time(time.monotonic() - queued_at)

    def release_waiters(self) -> None:
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)

    def close(self, build_error: Callable[[], RequestError]) -> None:
        """Release the waiters, and make every later `wait` raise `build_error()`."""
        self._build_closed_error = build_error
        self.release_waiters()

    def reopen(self) -> None:
        self._build_closed_error = None

    def _check_capacity(self, size_bytes: int) -> None:
        limits, total_bytes = self._limits, self._queued_bytes + size_bytes
        if len(self) >= limits.max_requests:
            usage = f"{len(self)} requests, limit --max-waiting={limits.max_requests}"
        elif total_bytes > limits.max_bytes:
            usage = f"{total_bytes} bytes needed, limit --max-waiting-mib={limits.max_bytes >> 20}"
        else:
            return
        raise self._build_unavailable_error(
            f"and its request queue is full ({usage})", "waiting_room_full"
        )

    def _build_unavailable_error(self, detail: str, code: str) -> UnavailableError:
        message = (
            f"{self._service_name} has no ready replica {detail}; "
            f"retry after {_RETRY_AFTER_SECONDS} s"
        )
        return UnavailableError(message, code=code, retry_after=_RETRY_AFTER_SECONDS)
