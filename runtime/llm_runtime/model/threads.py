"""Runs blocking file access and imports off the event loop."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future


async def run_in_daemon_thread[T](function: Callable[[], T]) -> T:
    """Run `function` in a thread that, unlike `asyncio.to_thread`, does not block shutdown."""
    future: Future[T] = Future()

    def run() -> None:
        future.set_running_or_notify_cancel()
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)
