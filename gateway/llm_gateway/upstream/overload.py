"""Separates the gateway's own overload from a replica's failure.

A wall-clock timeout also expires when the response has arrived and the event loop was too busy to
read it. The timers here count fixed ticks instead, and the loop polls its sockets between any two.
"""

import asyncio
import contextlib
import errno
from collections.abc import AsyncIterator, Callable

_TICKS_PER_SECOND = 10
# EADDRNOTAVAIL: no ephemeral port is free.
_LOCAL_ERRNOS = {errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM, errno.EADDRNOTAVAIL}


class LoopStopwatch:
    """Counts the seconds within its `with` block, excluding the event loop's lag."""

    def __init__(self, on_tick: Callable[[float], None] = lambda elapsed_seconds: None) -> None:
        self._tick_count = 0
        self._on_tick = on_tick

    @property
    def elapsed_seconds(self) -> float:
        return self._tick_count / _TICKS_PER_SECOND

    def __enter__(self) -> None:
        self._schedule_tick()

    def __exit__(self, *_: object) -> None:
        self._timer.cancel()

    def _schedule_tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(1 / _TICKS_PER_SECOND, self._count_tick)

    def _count_tick(self) -> None:
        self._tick_count += 1
        self._schedule_tick()
        self._on_tick(self.elapsed_seconds)


@contextlib.asynccontextmanager
async def limit_time_excluding_lag(seconds: float) -> AsyncIterator[None]:
    """Like `asyncio.timeout(seconds)`, but measured by a `LoopStopwatch`."""
    async with asyncio.timeout(None) as timeout:

        def expire_if_due(elapsed_seconds: float) -> None:
            if elapsed_seconds >= seconds and timeout.when() is None:
                timeout.reschedule(0)

        with LoopStopwatch(expire_if_due):
            yield


def is_local_resource_error(error: Exception) -> bool:
    """Return whether the gateway itself ran out of file descriptors, ports or memory."""
    return isinstance(error, OSError) and error.errno in _LOCAL_ERRNOS
