"""Exports one OpenTelemetry span for each request. Imported only if OTEL_* variables enable it."""

import logging
import os
import socket

from opentelemetry import trace
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from llm_core.errors import summarize_exception
from llm_core.http.asgi import Scope
from llm_core.telemetry.record import RequestRecord

log = logging.getLogger(__name__)

# By path suffix, since the public port accepts any prefix. The first match applies.
_OPERATIONS = {
    "/chat/completions": "chat",
    "/responses": "chat",
    "/messages": "chat",
    "/completions": "text_completion",
    "/embeddings": "embeddings",
    "/rerank": "rerank",
    "/score": "score",
    "/transcriptions": "transcription",
}
_TRACE_HEADERS = (b"traceparent", b"tracestate")


class RequestTracer:
    def __init__(self, provider: TracerProvider) -> None:
        self._provider = provider
        self._tracer = provider.get_tracer("llmservice")
        self._propagator = TraceContextTextMapPropagator()

    def start_span(self, scope: Scope, record: RequestRecord) -> trace.Span:
        """Start a child of the caller's span, and make it the parent in the headers of `scope`."""
        carrier = {
            name.decode(): value.decode("latin-1")
            for name, value in scope["headers"]
            if name in _TRACE_HEADERS
        }
        span = self._tracer.start_span(
            record.method, self._propagator.extract(carrier), trace.SpanKind.SERVER
        )
        carrier.clear()
        self._propagator.inject(carrier, trace.set_span_in_context(span))
        scope["headers"] = [
            *(header for header in scope["headers"] if header[0] not in _TRACE_HEADERS),
            *((name.encode(), value.encode()) for name, value in carrier.items()),
        ]
        record.trace_id = trace.format_trace_id(span.get_span_context().trace_id)
        return span

    def end_span(self, span: trace.Span, record: RequestRecord) -> None:
        if span.is_recording():
            operation = _find_operation(record.path)
            if operation:
                span.update_name(f"{operation} {record.adapter or record.model or ''}".strip())
            span.set_attributes(_build_attributes(record, operation))
            if record.status >= 500:
                span.set_status(trace.StatusCode.ERROR)
        span.end()

    def shutdown(self) -> None:
        self._provider.shutdown()


def create_request_tracer(default_service_name: str) -> RequestTracer | None:
    """Configure the SDK from its variables. If they are invalid, warn and return None."""
    resource = Resource({"host.name": socket.gethostname()}).merge(Resource.create())
    if str(resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
        resource = resource.merge(Resource({SERVICE_NAME: default_service_name}))
    try:
        provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        provider.add_span_processor(BatchSpanProcessor(_create_exporter()))
    except (OSError, ValueError) as error:
        log.warning("No spans are exported; check OTEL_*: %s", summarize_exception(error))
        return None
    return RequestTracer(provider)


def _create_exporter() -> SpanExporter:
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get(
        "OTEL_EXPORTER_OTLP_PROTOCOL", ""
    )
    if protocol.strip().lower() == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc_exporter

        return grpc_exporter.OTLPSpanExporter()
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as http_exporter

    return http_exporter.OTLPSpanExporter()


def _find_operation(path: str) -> str | None:
    return next((name for suffix, name in _OPERATIONS.items() if path.endswith(suffix)), None)


def _build_attributes(record: RequestRecord, operation: str | None) -> dict[str, str | float]:
    attributes: dict[str, str | float | None] = {
        "http.request.method": record.method,
        "http.response.status_code": record.status,
        "url.path": record.path,
        "error.type": str(record.status) if record.status >= 500 else None,
        "gen_ai.operation.name": operation,
        "gen_ai.provider.name": operation and "llmservice",
        "gen_ai.request.model": record.adapter or record.model,
        "gen_ai.usage.input_tokens": record.prompt_tokens,
        "gen_ai.usage.cache_read.input_tokens": record.cached_tokens,
        "gen_ai.usage.output_tokens": record.completion_tokens,
        "gen_ai.response.time_to_first_chunk": _to_seconds(record.first_token_ms),
        "llmservice.queue_time": _to_seconds(record.queue_ms),
        "llmservice.request_id": record.request_id,
        "llmservice.key_name": record.key_name,
        "llmservice.service": record.service,
        "llmservice.replica": record.replica,
        "llmservice.version": record.version,
    }
    return {name: value for name, value in attributes.items() if value is not None}


def _to_seconds(milliseconds: float | None) -> float | None:
    return None if milliseconds is None else milliseconds / 1000
