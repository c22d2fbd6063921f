"""The uvicorn server of the runtime and the gateway, and their public port."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from llm_core.contracts import container
from llm_core.contracts.router_contract import METRICS_PATHS
from llm_core.errors import NotFoundError
from llm_core.http.asgi import AsgiApp, Receive, Scope, Send, send_error, send_response
from llm_core.openai.protocol import NON_V1_PATHS

# Longer than load balancers keep idle connections, so that they never reuse one that is closing.
_KEEP_ALIVE_SECONDS = 620
_MAX_HEADER_BYTES = 64 * 1024
_DRAIN_POLL_SECONDS = 0.25


class _HeaderLimitProtocol(HttpToolsProtocol):
    """Limits header size. httptools would buffer without bound, before any key is checked."""

    _header_bytes: int | None = 0  # None while a body is arriving

    def data_received(self, data: bytes | memoryview) -> None:
        # Feed the parser no header bytes beyond the limit, however the reads are split.
        while data and self._header_bytes is not None and not self.transport.is_closing():
            if not (remaining_bytes := _MAX_HEADER_BYTES - self._header_bytes):
                self.send_400_response("The headers are larger than 64 KiB.")
                return
            part, data = data[:remaining_bytes], data[remaining_bytes:]
            self._header_bytes += len(part)
            super().data_received(part)
        if data and not self.transport.is_closing():
            super().data_received(data)

    def on_headers_complete(self) -> None:
        self._header_bytes = None
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._header_bytes = 0
        super().on_message_complete()


class _DrainingProtocol(_HeaderLimitProtocol):
    """Delays closing a connection that was recently used, during shutdown.

    In the lame-duck period, each new response has `Connection: close`. A response that started
    earlier does not, so its client may reuse the connection at once and must find it open.
    """

    _last_response_at = -math.inf

    def on_response_complete(self) -> None:
        self._last_response_at = self.loop.time()
        super().on_response_complete()

    def shutdown(self) -> None:
        drain_delay = self.config.timeout_lame_duck
        is_busy = self.cycle is not None and not self.cycle.response_complete
        if not drain_delay or not (
            is_busy or self.loop.time() < self._last_response_at + drain_delay
        ):
            super().shutdown()
        elif not self.transport.is_closing():
            self.loop.call_later(_DRAIN_POLL_SECONDS, self.shutdown)


class HttpServer(uvicorn.Server):
    def __init__(self, app: AsgiApp, **options: Any) -> None:
        super().__init__(
            uvicorn.Config(
                app,
                interface="asgi3",
                http=_DrainingProtocol,
                ws="none",
                lifespan="off",
                log_config=None,
                access_log=False,
                server_header=False,
                proxy_headers=False,
                timeout_keep_alive=_KEEP_ALIVE_SECONDS,
                **options,
            )
        )

    def abort_connections(self) -> None:
        """Stop immediately. Each in-flight request sees a client disconnect."""
        self.should_exit = self.force_exit = True
        for connection in list(self.server_state.connections):
            connection.transport.abort()

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # uvicorn would close the port at once, and probes need it while draining


def add_public_port(app: AsgiApp, port: int) -> AsgiApp:
    """Wrap `app` so that `port` hides metrics, and accepts any path prefix.

    This is the port for external traffic, which a load balancer or an Ingress can expose.
    """

    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["server"][1] != port:
            await app(scope, receive, send)
        elif scope["path"].rstrip("/") in METRICS_PATHS:
            await send_error(send, NotFoundError("there are no metrics on the public port"))
        elif (route := _strip_path_prefix(scope)) or not _is_browser_navigation(scope):
            await app({**scope, "path": route or scope["path"]}, receive, send)
        else:  # the page's links are relative, so its URL must end in a slash
            location = f"./{quote(scope['path'].rpartition('/')[2])}/"
            await send_response(send, 302, [(b"location", location.encode())], b"")

    return handle_request


def _strip_path_prefix(scope: Scope) -> str | None:
    """Return the route within the path, or None. Ingress has no portable way to strip a prefix."""
    path: str = scope["path"]
    if (start := path.find("/v1/")) >= 0:
        return path[start:]
    if path.endswith("/"):
        return "/"
    if scope["method"] != "GET" and path.endswith(NON_V1_PATHS):  # a prefix may be /rerank too
        return max(filter(path.endswith, NON_V1_PATHS), key=len)
    if (start := path.rfind("/playground/")) >= 0:
        return path[start:]
    return path if path in container.PROBE_PATHS else None


def _is_browser_navigation(scope: Scope) -> bool:
    return scope["method"] == "GET" and b"text/html" in dict(scope["headers"]).get(b"accept", b"")
