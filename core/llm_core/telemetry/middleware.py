"""The ASGI middleware that gives each request an id, a log line and optionally a span."""

import contextlib
import logging
import os
import random
import re
import time
from collections.abc import Awaitable, Iterator, Mapping
from typing import TYPE_CHECKING

from llm_core.http.asgi import AsgiApp, AsgiMessage, Receive, Scope, Send
from llm_core.telemetry.record import MAX_FIELD_LENGTH, RequestRecord, current_record
from llm_core.telemetry.request_log import RequestLog

if TYPE_CHECKING:
    from llm_core.telemetry.tracing import RequestTracer

log = logging.getLogger(__name__)

REQUEST_ID_HEADER = b"x-request-id"
_REQUEST_ID_PATTERN = re.compile(rb"[!-~]{1,%d}" % MAX_FIELD_LENGTH)
# Probes, scrapes and routers' queries would otherwise be most of the log.
_UNLOGGED_METHODS = frozenset({"GET", "HEAD", "OPTIONS"})
_SCOPE_KEY = "llmservice.telemetry"


class TelemetryMiddleware:
    def __init__(
        self, app: AsgiApp, request_log: RequestLog, tracer: "RequestTracer | None"
    ) -> None:
        self._app, self._request_log, self._tracer = app, request_log, tracer

    def wrap(self, app: AsgiApp) -> "TelemetryMiddleware":
        """Return a middleware for `app` that has the same log and tracer."""
        return TelemetryMiddleware(app, self._request_log, self._tracer)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[_SCOPE_KEY] = self
        request_id = _ensure_request_id(scope)
        record = RequestRecord(
            time.time(),
            request_id.decode(),
            None,
            scope["method"],
            scope["path"][:MAX_FIELD_LENGTH],
        )
        current_record.set(record)  # each request has its own task, and so its own context

        # Not a coroutine function, which would add a frame to every chunk.
        def send_with_request_id(message: AsgiMessage) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                record.status = message["status"]
                message["headers"] = [*message["headers"], (REQUEST_ID_HEADER, request_id)]
            return send(message)

        if record.method in _UNLOGGED_METHODS:
            await self._app(scope, receive, send_with_request_id)
            return
        span = self._tracer and self._tracer.start_span(scope, record)
        try:
            await self._app(scope, receive, send_with_request_id)
        finally:
            record.status = record.status or 500  # uvicorn's, if the app sent no response
            record.duration_ms = record.get_elapsed_ms()
            self._request_log.write(record)
            if self._tracer and span:
                self._tracer.end_span(span, record)


@contextlib.contextmanager
def add_telemetry(app: AsgiApp, service_name: str) -> Iterator[TelemetryMiddleware]:
    """Yield the wrapped `app`, and flush lines and spans on exit.

    `service_name` is the default for OTEL_SERVICE_NAME.
    """
    request_log, tracer = RequestLog(), None
    if _is_tracing_enabled(os.environ):
        from llm_core.telemetry.tracing import create_request_tracer  # a slow import

        tracer = create_request_tracer(service_name)
    try:
        yield TelemetryMiddleware(app, request_log, tracer)
    finally:
        request_log.flush()
        if tracer:
            tracer.shutdown()


async def run_subrequest(app: AsgiApp, scope: Scope, receive: Receive, send: Send) -> None:
    """Call `app` in-process, with a record of its own. Requires a task of its own.

    `scope` is a copy of the parent request's, so the two share their id and their trace.
    """
    if middleware := scope.get(_SCOPE_KEY):
        app = middleware.wrap(app)
    await app(scope, receive, send)


def _is_tracing_enabled(environ: Mapping[str, str]) -> bool:
    if environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return False
    if exporters := environ.get("OTEL_TRACES_EXPORTER", "").lower().replace(",", " ").split():
        if unsupported := set(exporters) - {"otlp", "none"}:
            log.warning("OTEL_TRACES_EXPORTER: %s is not supported; use otlp", min(unsupported))
        return "otlp" in exporters
    return any(environ.get(f"OTEL_EXPORTER_OTLP_{signal}ENDPOINT") for signal in ("", "TRACES_"))


def _ensure_request_id(scope: Scope) -> bytes:
    """Return the client's id if it is valid, or else a new one that is added to `scope`."""
    request_id: bytes | None = dict(scope["headers"]).get(REQUEST_ID_HEADER)
    if not (request_id and _REQUEST_ID_PATTERN.fullmatch(request_id)):
        request_id = b"%032x" % random.getrandbits(128)  # not a secret
        # Of repeated headers, both servers read the last.
        scope["headers"] = [*scope["headers"], (REQUEST_ID_HEADER, request_id)]
    return request_id
