"""Runs the gateway process: listeners, signal handling and graceful shutdown."""

import asyncio
import contextlib
import gc
import logging
import resource
import signal
import socket
from typing import Any

import aiohttp
import uvloop
from aiohttp.client_proto import ResponseHandler

from llm_core.http.listener import get_listener_url
from llm_core.http.server import HttpServer
from llm_core.logs import configure_logging
from llm_core.telemetry.middleware import add_telemetry
from llm_gateway.server.app import GatewayApp
from llm_gateway.server.bootstrap import GatewayComponents
from llm_gateway.server.config import GatewayConfig
from llm_gateway.server.listeners import open_gateway_listener
from llm_gateway.server.middleware import add_middleware
from llm_gateway.upstream.overload import limit_time_excluding_lag

log = logging.getLogger(__name__)

_CONNECT_TIMEOUT_SECONDS = 3
_KEEP_ALIVE_SECONDS = 4  # vLLM closes idle connections at 5 s, which could race with reuse
_READ_BUFFER_BYTES = 16 * 1024  # per response, when its client is slow
_GC_THRESHOLD = 20_000  # at a threshold of 700, collection takes 1/12 of the CPU time


class _DrainedError(Exception):
    """Raised after a graceful shutdown, to cancel the background tasks."""


class _ReplicaConnector(aiohttp.TCPConnector):
    """aiohttp's `sock_connect` timeout would include the event loop's lag."""

    async def _create_connection(self, *args: Any, **kwargs: Any) -> ResponseHandler:
        async with limit_time_excluding_lag(_CONNECT_TIMEOUT_SECONDS):
            return await super()._create_connection(*args, **kwargs)


def run_gateway(config: GatewayConfig) -> None:
    configure_logging()
    _raise_open_file_limit()
    with contextlib.ExitStack() as exit_stack:
        host, ports = config.host, [config.port, *filter(None, [config.public_port])]
        listeners = [
            exit_stack.enter_context(
                open_gateway_listener(host, port, "--host, --port or --public-port")
            )
            for port in ports
        ]
        peer_listener = None
        if config.peering:
            peer_listener = exit_stack.enter_context(
                open_gateway_listener(host, config.peering.port, "--peer-port")
            )
        try:
            uvloop.run(_serve(config, listeners, peer_listener))
        except* _DrainedError:
            log.info("Drained")


def create_upstream_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=_ReplicaConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS),
        timeout=aiohttp.ClientTimeout(total=None),
        cookie_jar=aiohttp.DummyCookieJar(),  # cookies must not leak between clients
        skip_auto_headers=("Accept", "Accept-Encoding", "User-Agent"),
        auto_decompress=False,
        read_bufsize=_READ_BUFFER_BYTES,
    )


async def _serve(
    config: GatewayConfig, listeners: list[socket.socket], peer_listener: socket.socket | None
) -> None:
    async with (
        create_upstream_session() as session,
        contextlib.AsyncExitStack() as exit_stack,
        asyncio.TaskGroup() as tasks,
    ):
        components = GatewayComponents(config, session, tasks, exit_stack)
        app = GatewayApp(
            config,
            components.registry,
            components.metrics,
            components.limits,
            usage_meter=components.usage_meter,
        )
        root_app = exit_stack.enter_context(
            add_telemetry(add_middleware(app, config), "llmservice-gateway")
        )
        server = HttpServer(root_app, timeout_lame_duck=config.drain_delay)
        pool_router = components.create_pool_router(root_app)

        def handle_signal() -> None:
            if app.is_draining:
                server.abort_connections()  # a second signal forces shutdown
                if pool_router:
                    pool_router.abort_connections()
            else:
                log.info("Draining %d requests", app.in_flight_count)
                app.is_draining = server.should_exit = True
                if pool_router:
                    pool_router.start_draining()

        async def mark_ready_after_sync() -> None:
            await components.wait_for_initial_sync()
            app.is_starting = False

        for signal_number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(signal_number, handle_signal)

        await components.start()
        if peer_listener:  # a separate server, since it must stay open while the other drains
            serve_peer = (pool_router or components.limits).serve_peer
            tasks.create_task(HttpServer(serve_peer).serve([peer_listener]))
        if config.router or config.shared_gateway:
            # In the background, since probes must be served during an API server outage.
            tasks.create_task(mark_ready_after_sync())
        else:
            await mark_ready_after_sync()
        log.info("Listening on %s", get_listener_url(listeners[0]))
        gc.freeze()
        gc.set_threshold(_GC_THRESHOLD)
        await server.serve(listeners)
        if pool_router:
            await pool_router.wait_until_drained()
        await components.report_final_demand()
        await components.flush_final_usage()
        raise _DrainedError  # otherwise the task group waits forever for health checks


def _raise_open_file_limit() -> None:
    """Raise the soft limit, typically 1,024, since each stream uses two file descriptors."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
