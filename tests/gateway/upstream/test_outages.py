"""Stalled and unavailable replicas, the request queue, and graceful shutdown."""

import asyncio
import json
import signal

import psutil

from tests.support.gateway import (
    DONE_EVENT,
    FakeBackend,
    GatewayProcess,
    abort_connection,
    begin_stream,
    encode_text_event,
    hang_forever,
    parse_events,
    read_error,
    respond_as_provider,
    respond_as_replica,
    run_gateway_with_backends,
    wait_until,
)


async def make_unready(gateway, *backends, service="main"):
    for backend in backends:
        backend.probe_status = 503
    await gateway.wait_for_metric("replicas_ready", 0, service=service)


async def test_queue_holds_2000_requests_in_bounded_memory_and_rejects_more():
    queue_size = 2000
    async with run_gateway_with_backends(1, f"--max-waiting={queue_size}") as (gateway, backend):
        await make_unready(gateway, backend)
        queued = [asyncio.create_task(gateway.get_chat_status()) for _ in range(queue_size)]
        await gateway.wait_for_metric("requests_waiting", queue_size)
        assert psutil.Process(gateway.process.pid).memory_info().rss < 200 * 2**20

        rejected = await gateway.post_chat()
        assert (rejected.status, rejected.headers["Retry-After"]) == (503, "5")
        assert (await read_error(rejected))["code"] == "waiting_room_full"

        for request_task in queued[100:]:
            request_task.cancel()
        await gateway.wait_for_metric("demand", 100)
        backend.probe_status = 200
        assert await asyncio.gather(*queued[:100]) == [200] * 100
        assert len(backend.bodies) == 100


async def test_queue_enforces_byte_limit_and_timeout():
    flags = "--max-waiting-mib=1", "--wait-timeout=1"
    async with run_gateway_with_backends(1, *flags) as (gateway, backend):
        await backend.stop()
        error = await read_error(await gateway.post_chat("x" * 2**20))
        assert error["code"] == "waiting_room_full"
        assert "limit --max-waiting-mib=1" in error["message"]
        for _ in range(2):  # the first request must release its bytes
            response = await gateway.post_chat("x" * 600_000)
            assert (response.status, response.headers["Retry-After"]) == (503, "5")
            assert (await read_error(response))["code"] == "no_ready_replica"
        assert await gateway.get_metric("prompt_tokens_total") == 0


async def test_time_on_failed_replica_does_not_count_toward_queue_timeout():
    timeout_seconds = 4

    async def abort_after_timeout(request, body):
        await asyncio.sleep(timeout_seconds)
        backend.handler, backend.probe_status = respond_as_replica, 503
        return await abort_connection(request, body)

    async with run_gateway_with_backends(1, f"--wait-timeout={timeout_seconds}") as (
        gateway,
        backend,
    ):
        await make_unready(gateway, backend)
        backend.handler, request_task = (
            abort_after_timeout,
            asyncio.create_task(gateway.get_chat_status()),
        )
        for _ in range(2):
            await gateway.wait_for_metric("requests_waiting", 1)
            backend.probe_status = 200
            await gateway.wait_for_metric("requests_waiting", 0)
        assert await request_task == 200


async def test_fallback_is_used_only_without_ready_replica():
    async with FakeBackend() as fallback:
        options = f"--backend=备用/b={fallback.url}", "--fallback=main=备用/b"
        async with run_gateway_with_backends(1, *options) as (gateway, main):
            assert "x-llmservice-fallback" not in (await gateway.post_chat()).headers
            error = await read_error(await gateway.post_chat(model="mian"))
            assert error["code"] == "model_not_found"

            await make_unready(gateway, fallback, service="备用/b")
            await make_unready(gateway, main)
            request_task = asyncio.create_task(gateway.post_chat())
            await gateway.wait_for_metric("requests_waiting", 1)
            fallback.probe_status = 200
            assert (await request_task).headers["x-llmservice-fallback"] == "%E5%A4%87%E7%94%A8/b"
            assert [body["model"] for body in main.bodies + fallback.bodies] == ["main", "备用/b"]
            assert await gateway.get_metric("fallbacks_total", service="main") == 1


async def test_stalled_replica_with_passing_probes_is_ejected_then_readmitted():
    async with run_gateway_with_backends(2, "--stall-timeout=1") as (gateway, stalled, healthy):
        await make_unready(gateway, stalled, healthy)
        stalled.handler, stalled.probe_status = hang_forever, 200
        request_task = asyncio.create_task(gateway.get_chat_status())
        await wait_until(lambda: stalled.in_flight_count)
        stalled.handler, healthy.probe_status = respond_as_replica, 200
        assert await request_task == 200
        reason = "it has in-flight requests but sent nothing for 1 s"
        assert f"Ejected {stalled.url}: {reason}" in gateway.log
        await wait_until(lambda: not stalled.in_flight_count)
        await gateway.wait_for_metric("replicas_ready", 2)


async def test_stalled_stream_ends_with_error_event():
    async def stall_after_first_event(request, body):
        await begin_stream(request, encode_text_event("a"))
        await hang_forever(request, body)

    async with run_gateway_with_backends(1, "--stall-timeout=1") as (gateway, backend):
        backend.handler = stall_after_first_event
        first, last = parse_events(await (await gateway.post_chat(stream=True)).read())
        assert first["choices"][0]["delta"]["content"] == "a"
        assert last["error"]["message"] == "the replica stalled before its response was complete"


async def test_sigterm_lets_in_flight_and_queued_requests_finish():
    proceed = asyncio.Event()

    async def pause_after_first_event(request, body):
        response = await begin_stream(request, encode_text_event("a"))
        await proceed.wait()
        await response.write(DONE_EVENT)
        return response

    async with run_gateway_with_backends(1) as (gateway, backend):
        backend.handler = pause_after_first_event
        streaming_response = await gateway.post_chat(stream=True)
        await make_unready(gateway, backend)
        queued = asyncio.create_task(gateway.get_chat_status(stream=True))
        await gateway.wait_for_metric("requests_waiting", 1)
        gateway.process.send_signal(signal.SIGTERM)
        await wait_until(lambda: "Draining 2 requests" in gateway.log)
        backend.probe_status = 200
        proceed.set()
        assert await streaming_response.read() == encode_text_event("a") + DONE_EVENT
        assert await queued == 200
        assert await gateway.process.wait() == 0


async def test_draining_fails_readiness_first_and_second_signal_forces_exit():
    async with (
        FakeBackend() as backend,
        GatewayProcess(f"--backend=main={backend.url}", "--drain-delay=600") as gateway,
    ):
        assert (await gateway.http.get("/ready")).status == 200
        gateway.process.send_signal(signal.SIGTERM)
        await wait_until(lambda: "Draining" in gateway.log)

        assert (await gateway.http.get("/ready")).status == 503
        assert await gateway.get_chat_status() == 200
        backend.handler = hang_forever
        request_task = asyncio.create_task(gateway.get_chat_status())
        await wait_until(lambda: backend.in_flight_count)
        gateway.process.send_signal(signal.SIGTERM)
        assert await gateway.process.wait() == 0
        await asyncio.gather(request_task, return_exceptions=True)


async def test_hosted_model_serves_as_backend_fallback(tmp_path):
    async with FakeBackend() as provider:
        provider.handler = respond_as_provider
        entry = {"api_type": "openai", "api_base": f"{provider.url}/v1"}
        (tmp_path / "hosted.json").write_text(json.dumps({"gpt": entry}))
        options = "--register", tmp_path / "hosted.json", "--fallback=main=gpt"
        async with run_gateway_with_backends(1, *options) as (gateway, main):
            assert await gateway.get_chat_status(key="for-the-replica") == 200
            await main.stop()
            response = await gateway.post_chat(key="for-the-replica")
            assert response.headers["x-llmservice-fallback"] == "gpt"
            assert (await response.json())["choices"][0]["message"]["content"] == "abc"
            assert [headers.get("Authorization") for headers in provider.headers] == [None]
