"""Spans from real gateway processes, over OTLP."""

import asyncio
import contextlib
import os
import pty
import subprocess
import termios

import pytest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from benchmarks.servers import find_free_port
from llm_core.telemetry.middleware import _is_tracing_enabled
from tests.support.binaries import ensure_binary
from tests.support.gateway import (
    CHAT_PATH,
    FakeBackend,
    GatewayProcess,
    respond_with_error,
    wait_until,
)
from tests.support.servers import build_user_messages, find_request_records
from tests.support.span_receiver import parse_attributes, run_span_receiver

TRACE_ID, CALLER_SPAN_ID = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
ENDPOINT = {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:4318"}


async def post_chat(gateway, **headers):
    body = {"model": "main", "messages": build_user_messages("confidential"), "stream": True}
    headers["Authorization"] = "Bearer confidential-key"
    response = await gateway.http.post(CHAT_PATH, json=body, headers=headers)
    await response.read()
    return response


async def stop_gracefully(gateway):
    gateway.process.terminate()
    await gateway.process.wait()


@contextlib.asynccontextmanager
async def run_collector(grpc_port, http_port):
    """Run otel-tui, a terminal viewer built on the OpenTelemetry Collector. Yield its output."""
    binary = await asyncio.to_thread(ensure_binary, "otel-tui")
    primary, secondary = pty.openpty()
    termios.tcsetwinsize(primary, (50, 250))
    process = await asyncio.create_subprocess_exec(
        *("setsid", "--ctty", binary, "--host=127.0.0.1", "--disable-internal-metrics"),
        *(f"--grpc={grpc_port}", f"--http={http_port}"),
        stdin=secondary,
        stdout=secondary,
        stderr=subprocess.STDOUT,
        env=os.environ | {"TERM": "xterm"},
    )
    output, loop = bytearray(), asyncio.get_running_loop()
    loop.add_reader(primary, lambda: output.extend(os.read(primary, 65536)))
    try:
        await wait_until(lambda: b"Traces" in output)
        yield output
    finally:
        process.kill()
        await process.wait()
        loop.remove_reader(primary)
        os.close(primary)
        os.close(secondary)


async def test_spans_have_genai_attributes_and_continue_the_callers_trace():
    with run_span_receiver() as receiver:
        async with (
            FakeBackend() as backend,
            GatewayProcess(
                f"--backend=main={backend.url}",
                "--api-keys=confidential-key",
                environ=receiver.environ,
            ) as gateway,
        ):
            traceparent = f"00-{TRACE_ID}-{CALLER_SPAN_ID}-01"
            response = await post_chat(gateway, traceparent=traceparent, tracestate="vendor=1")
            await post_chat(gateway, traceparent=traceparent.removesuffix("01") + "00")  # unsampled
            backend.handler = respond_with_error(500)
            await post_chat(gateway, traceparent="malformed")
            await stop_gracefully(gateway)
            request_id = response.headers["X-Request-Id"]
            (record,) = find_request_records(gateway.log, request_id)

    assert b"confidential" not in receiver.payload
    span, failed_span = receiver.find_spans("llmservice-gateway")
    assert (span.name, span.kind) == ("chat main", Span.SPAN_KIND_SERVER)
    assert span.trace_id.hex() == record["trace_id"] == TRACE_ID
    assert span.parent_span_id.hex() == CALLER_SPAN_ID
    assert backend.headers[0].getall("traceparent") == [f"00-{TRACE_ID}-{span.span_id.hex()}-01"]
    assert backend.headers[0]["tracestate"] == "vendor=1"
    expected_attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": "main",
        "gen_ai.usage.input_tokens": 7,
        "gen_ai.usage.output_tokens": 3,
        "gen_ai.response.time_to_first_chunk": record["first_token_ms"] / 1000,
        "llmservice.request_id": request_id,
        "llmservice.key_name": "key-1",
        "llmservice.replica": backend.url,
    }
    assert expected_attributes.items() <= parse_attributes(span.attributes).items()
    assert (failed_span.status.code, failed_span.parent_span_id) == (Status.STATUS_CODE_ERROR, b"")


async def test_opentelemetry_collector_receives_spans_over_both_protocols():
    ports = {"grpc": find_free_port(), "http/protobuf": find_free_port()}
    async with run_collector(*ports.values()) as output, FakeBackend() as backend:
        # The viewer redraws only the cells that change, so the names share no character.
        for (protocol, port), name in zip(ports.items(), ["QQQQ", "ZZZZ"], strict=True):
            environ = {
                "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}",
                "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
                "OTEL_SERVICE_NAME": name,
            }
            async with GatewayProcess(f"--backend=main={backend.url}", environ=environ) as gateway:
                await post_chat(gateway)
                await stop_gracefully(gateway)
            await wait_until(lambda name=name: name.encode() in output)


async def test_sdk_is_not_imported_without_otel_variables():
    environ = {"PYTHONPROFILEIMPORTTIME": "1"}
    async with (
        FakeBackend() as backend,
        GatewayProcess(f"--backend=main={backend.url}", environ=environ) as gateway,
    ):
        await post_chat(gateway, traceparent="unchanged")
        assert "llm_core.telemetry.middleware" in gateway.log
        assert "opentelemetry" not in gateway.log
    assert backend.headers[0]["traceparent"] == "unchanged"


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        ({"OTEL_SERVICE_NAME": "chat"}, False),
        (ENDPOINT, True),
        ({"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": "http://127.0.0.1:4318/v1/traces"}, True),
        ({"OTEL_TRACES_EXPORTER": "console, otlp"}, True),
        (ENDPOINT | {"OTEL_TRACES_EXPORTER": "none"}, False),
        (ENDPOINT | {"OTEL_TRACES_EXPORTER": "zipkin"}, False),
        (ENDPOINT | {"OTEL_SDK_DISABLED": "TRUE"}, False),
    ],
)
def test_standard_variables_enable_tracing(environ, expected):
    assert _is_tracing_enabled(environ) is expected
