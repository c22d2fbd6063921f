"""A work queue of keys, modelled on client-go's workqueue."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Hashable

from llm_core.errors import LLMServiceError

logger = logging.getLogger(__name__)


class WorkQueue[K: Hashable]:
    """Calls `handler` for each added key, never concurrently for the same key.

    Duplicates of a queued key are merged; a key added while it is being processed is processed
    again. `handler` returns a requeue delay in seconds, or None. If it raises, the key is requeued
    with exponential backoff, without occupying a worker. Urgent keys have their own queue and
    workers, so normal keys cannot delay them.
    """

    def __init__(
        self,
        handler: Callable[[K], Awaitable[float | None]],
        *,
        worker_count: int = 16,
        base_backoff: float = 0.1,
        max_backoff: float = 60,
    ) -> None:
        self._handler = handler
        self._worker_count = worker_count
        self._base_backoff = base_backoff
        self._max_backoff = max_backoff
        self._normal_queue: asyncio.Queue[K] = asyncio.Queue()
        self._urgent_queue: asyncio.Queue[K] = asyncio.Queue()
        self._dirty: dict[K, asyncio.Queue[K]] = {}
        self._processing: set[K] = set()
        self._requeue_timers: dict[K, asyncio.TimerHandle] = {}
        self._backoffs: dict[K, float] = {}

    def add(self, key: K, *, is_urgent: bool = False) -> None:
        queue = self._urgent_queue if is_urgent else self._normal_queue
        if self._dirty.get(key) in (queue, self._urgent_queue):
            return
        self._dirty[key] = queue
        if key not in self._processing:
            queue.put_nowait(key)

    @property
    def depth(self) -> int:
        return len(self._dirty)

    async def run(self) -> None:
        """Run the workers until cancelled."""
        try:
            async with asyncio.TaskGroup() as task_group:
                for queue in (self._normal_queue, self._urgent_queue) * self._worker_count:
                    task_group.create_task(self._run_worker(queue))
        finally:
            for timer in self._requeue_timers.values():
                timer.cancel()

    async def _run_worker(self, queue: asyncio.Queue[K]) -> None:
        while True:
            key = await queue.get()
            if self._dirty.get(key) is not queue or key in self._processing:
                continue  # stale entry: the key moved to the urgent queue
            del self._dirty[key]
            self._processing.add(key)
            if timer := self._requeue_timers.pop(key, None):
                timer.cancel()

            delay = await self._process_key(key)

            self._processing.remove(key)
            if next_queue := self._dirty.get(key):
                next_queue.put_nowait(key)
            elif delay is not None:
                self._requeue_timers[key] = asyncio.get_running_loop().call_later(
                    delay, self.add, key
                )

    async def _process_key(self, key: K) -> float | None:
        try:
            delay = await self._handler(key)
        except Exception as error:
            delay = self._backoffs.get(key, self._base_backoff)
            self._backoffs[key] = min(2 * delay, self._max_backoff)
            is_unexpected = not isinstance(error, LLMServiceError)
            logger.warning(
                "%s: %s; trying again in %g s", key, error, delay, exc_info=is_unexpected
            )
        else:
            self._backoffs.pop(key, None)
        return delay
