"""Runs the HTTP server until it has drained after a signal, or the engine has failed."""

import asyncio
import gc
import logging
import signal
import socket
from collections.abc import Callable, Coroutine
from typing import Protocol

import uvloop

from llm_core.http.asgi import AsgiApp
from llm_core.http.listener import get_listener_url
from llm_core.http.server import HttpServer

log = logging.getLogger(__name__)

_GRACEFUL_SHUTDOWN_TIMEOUT_SECONDS = 2  # for error events to reach their clients

type BackgroundTask = Callable[[], Coroutine[None, None, None]]


class Lifecycle(Protocol):
    """The component that the server runs and drains: a `ModelProvider` or a `FollowerNode`."""

    failure: BaseException | None
    shutdown_event: asyncio.Event

    async def run(self) -> None: ...

    def drain(self) -> None: ...

    async def wait_until_idle(self) -> None: ...


def run_server(
    lifecycle: Lifecycle,
    app: AsgiApp,
    listeners: list[socket.socket],
    *background_tasks: BackgroundTask,
) -> None:
    """Serve `app` and run `background_tasks` until shutdown, then raise any `lifecycle.failure`."""
    uvloop.run(_serve_until_shutdown(lifecycle, app, listeners, *background_tasks))
    if lifecycle.failure:
        raise lifecycle.failure


async def _serve_until_shutdown(
    lifecycle: Lifecycle,
    app: AsgiApp,
    listeners: list[socket.socket],
    *background_tasks: BackgroundTask,
) -> None:
    server = HttpServer(app, timeout_graceful_shutdown=_GRACEFUL_SHUTDOWN_TIMEOUT_SECONDS)
    log.info("Listening on %s", get_listener_url(listeners[0]))
    gc.freeze()

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(server.serve(listeners))
        lifecycle_task = tasks.create_task(lifecycle.run())
        running_tasks = [
            tasks.create_task(background_task()) for background_task in background_tasks
        ]
        is_signal_received = False

        def handle_signal() -> None:
            nonlocal is_signal_received
            if is_signal_received:
                lifecycle_task.cancel()  # a second signal skips draining
            elif not lifecycle.shutdown_event.is_set():
                lifecycle.drain()
            is_signal_received = True

        for signal_number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(signal_number, handle_signal)

        await lifecycle.shutdown_event.wait()
        # A client's pooled connection would stay with this pod after the Service has dropped it.
        for connection in list(server.server_state.connections):
            connection.shutdown()  # a busy connection closes after its response
        idle_task = tasks.create_task(lifecycle.wait_until_idle())
        await asyncio.wait([idle_task, lifecycle_task], return_when=asyncio.FIRST_COMPLETED)
        server.should_exit = True
        for task in (idle_task, lifecycle_task, *running_tasks):
            task.cancel()
