"""Holds new requests while the engine restarts, and tracks the ones that still use it."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from llm_core.errors import TooManyRequestsError
from llm_runtime.engines.pool import WorkerPool

_DRAIN_POLL_SECONDS = 0.02
# A client that does not read its finished response must not keep the other requests waiting.
_IDLE_LEASE_TIMEOUT_SECONDS = 30


class RequestGate:
    def __init__(self, max_waiting: int) -> None:
        self.waiting_count = 0
        self._max_waiting = max_waiting
        self._lease_count = 0
        self._open_event = asyncio.Event()
        self._open_event.set()

    @property
    def is_closed(self) -> bool:
        return not self._open_event.is_set()

    async def acquire_lease(self) -> None:
        while self.is_closed:
            if self.waiting_count >= self._max_waiting:
                raise TooManyRequestsError(
                    f"the engine is restarting, and {self.waiting_count} requests are waiting for "
                    "it; try again shortly"
                )
            self.waiting_count += 1
            try:
                await self._open_event.wait()
            finally:
                self.waiting_count -= 1
        self._lease_count += 1

    def release_lease(self) -> None:
        self._lease_count -= 1

    @asynccontextmanager
    async def hold_requests(self, pool: WorkerPool) -> AsyncIterator[None]:
        """Stay closed during the block, which starts once the requests of `pool` have finished."""
        self._open_event.clear()
        try:
            busy_time = time.monotonic()
            while self._lease_count and time.monotonic() - busy_time < _IDLE_LEASE_TIMEOUT_SECONDS:
                await asyncio.sleep(_DRAIN_POLL_SECONDS)
                if pool.load:
                    busy_time = time.monotonic()
            yield
        finally:
            self._open_event.set()
