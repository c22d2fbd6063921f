"""Each documented timeout at its real duration: a shorter delay succeeds, and a hang times out."""

import asyncio
import contextlib
import itertools
import json
import socket
import time

import aiohttp
import pytest

from llm_core.errors import RequestError
from llm_runtime.api.images import load_images
from tests.support.gateway import (
    CHAT_PATH,
    FakeBackend,
    GatewayProcess,
    begin_stream,
    encode_text_event,
    hang_forever,
    read_error,
    respond_as_provider,
    respond_as_replica,
    run_gateway_with_backends,
    wait_until,
)
from tests.support.playground import (
    build_hosted_entry,
    create_playground,
    join_text,
    read_events,
    respond_as_moderator,
    respond_with_chunks,
)
from tests.support.servers import build_user_messages

TIMEOUT_FRACTION = 0.85  # a delay of this fraction of a timeout must succeed
BODY = {"model": "main", "messages": build_user_messages("Hi")}


async def post_chat(gateway, **fields):
    return await gateway.http.post(CHAT_PATH, json=BODY | fields, timeout=aiohttp.ClientTimeout())


async def assert_ends_after(seconds, awaitable, tolerance_seconds=5):
    start_time = time.monotonic()
    result = await asyncio.wait_for(awaitable, seconds + tolerance_seconds)
    assert time.monotonic() - start_time > TIMEOUT_FRACTION * seconds
    return result


def delay_handler(timeout_seconds, handler):
    async def respond(request, body):
        await asyncio.sleep(TIMEOUT_FRACTION * timeout_seconds)
        return await handler(request, body)

    return respond


def chain_handlers(*handlers):
    remaining_handlers = iter(handlers)
    return lambda request, body: next(remaining_handlers)(request, body)


@contextlib.asynccontextmanager
async def run_gateway_with_entries(directory, entries):
    (file := directory / "endpoints.json").write_text(json.dumps(entries))
    async with GatewayProcess(f"--register={file}") as gateway:
        yield gateway


async def test_request_body_read_times_out_after_30_seconds():
    async def upload(pause_seconds):
        async def generate_body():
            text = json.dumps(BODY).encode()
            yield text[:9]
            await asyncio.sleep(pause_seconds)
            yield text[9:]

        headers = {"Content-Type": "application/json"}
        return (await gateway.http.post(CHAT_PATH, data=generate_body(), headers=headers)).status

    async with run_gateway_with_backends(1) as (gateway, _):
        assert await upload(TIMEOUT_FRACTION * 30) == 200
        assert await assert_ends_after(30, upload(3600)) == 400


async def test_queued_request_times_out_after_300_seconds():
    async with FakeBackend() as slow, FakeBackend() as unready:
        slow.probe_status = unready.probe_status = 503
        options = f"--backend=main={slow.url}", f"--backend=never={unready.url}"
        async with GatewayProcess(*options) as gateway:
            asyncio.get_running_loop().call_later(
                TIMEOUT_FRACTION * 300, setattr, slow, "probe_status", 200
            )
            served, rejected = await asyncio.gather(
                post_chat(gateway), assert_ends_after(300, post_chat(gateway, model="never"))
            )
            assert served.status == 200
            assert (await read_error(rejected))["code"] == "no_ready_replica"


async def test_stalled_replica_is_ejected_after_600_seconds_and_retried_after_30():
    async with (
        run_gateway_with_backends(1) as (first, slow),
        run_gateway_with_backends(1) as (second, stuck),
    ):
        slow.handler = delay_handler(600, respond_as_replica)
        stuck.handler = chain_handlers(hang_forever, respond_as_replica)
        responses = await asyncio.gather(
            post_chat(first), assert_ends_after(630, post_chat(second))
        )
        assert [response.status for response in responses] == [200, 200]
        assert (len(slow.bodies), len(stuck.bodies)) == (1, 2)
        assert "sent nothing for 600 s" in second.log


async def test_replica_health_check_times_out_after_10_seconds():
    async def recover_and_respond(request, body):
        frozen.probe_status = 200
        return await respond_as_replica(request, body)

    async with run_gateway_with_backends(1) as (gateway, frozen):
        frozen.probe_status, frozen.handler = None, delay_handler(10, recover_and_respond)
        assert (await post_chat(gateway)).status == 200
        assert len(frozen.bodies) == 1

        await gateway.wait_for_metric("replicas_ready", 1)
        frozen.probe_status, frozen.handler = None, hang_forever
        request_task = asyncio.create_task(post_chat(gateway))
        await wait_until(lambda: frozen.in_flight_count)
        await assert_ends_after(10, wait_until(lambda: not frozen.in_flight_count))
        frozen.probe_status, frozen.handler = 200, respond_as_replica
        assert (await request_task).status == 200


async def test_write_to_stalled_client_times_out_after_120_seconds():
    async def stream_forever(request, body):
        response = await begin_stream(request)
        for event in itertools.repeat(encode_text_event("a" * 10_000)):
            await response.write(event)

    async with run_gateway_with_backends(1) as (gateway, backend):
        backend.handler = stream_forever
        response = await post_chat(gateway, stream=True)
        await asyncio.sleep(TIMEOUT_FRACTION * 120)
        await response.content.readexactly(64 * 2**20)  # exceeds all intermediate buffers
        await assert_ends_after(
            120, wait_until(lambda: not backend.in_flight_count, 200), tolerance_seconds=15
        )


async def test_provider_read_times_out_after_600_seconds(tmp_path):
    async with FakeBackend() as slow, FakeBackend() as silent:
        slow.handler, silent.handler = delay_handler(600, respond_as_provider), hang_forever
        entries = build_hosted_entry(slow, "main") | build_hosted_entry(silent, "openai")
        entries |= build_hosted_entry(silent, "claude", api_type="anthropic_message")
        async with run_gateway_with_entries(tmp_path, entries) as gateway:
            hanging_requests = (
                assert_ends_after(600, post_chat(gateway, model=name), 15)
                for name in ("openai", "claude")
            )
            served, *failed = await asyncio.gather(post_chat(gateway), *hanging_requests)
            assert served.status == 200
            codes = [(await read_error(response))["code"] for response in failed]
            assert codes == ["provider_failed"] * 2


async def test_provider_connect_times_out_after_10_seconds(tmp_path):
    provider = FakeBackend()
    provider.handler = respond_as_provider
    provider.listener.listen(0)
    # With its backlog full, the listener drops further SYNs.
    with socket.create_connection((provider.host, provider.port)):
        async with run_gateway_with_entries(
            tmp_path, build_hosted_entry(provider, "main")
        ) as gateway:
            failed = await assert_ends_after(10, post_chat(gateway))
            assert (await read_error(failed))["code"] == "provider_failed"

            request_task = asyncio.create_task(post_chat(gateway))
            await asyncio.sleep(6)  # the kernel's next SYN retransmission is at 7 s
            assert not request_task.done()
            async with provider:
                assert (await request_task).status == 200


async def test_moderation_request_times_out_after_15_seconds(tmp_path):
    async with (
        create_playground(tmp_path) as playground,
        FakeBackend() as moderator,
        playground.run_gateway(f"--moderation-url={moderator.url}"),
    ):
        playground.models.handler = respond_with_chunks("Hello")
        moderator.handler = chain_handlers(
            delay_handler(15, respond_as_moderator), respond_as_moderator, hang_forever
        )
        assert join_text(await read_events(await playground.post_chat())) == "Hello"
        failed = await assert_ends_after(15, playground.post_chat())
        assert (await read_error(failed))["code"] == "moderation_failed"


async def test_image_fetch_times_out_after_15_seconds():
    async with FakeBackend() as host:
        host.probe_status = None
        asyncio.get_running_loop().call_later(
            TIMEOUT_FRACTION * 15, setattr, host, "probe_status", 200
        )
        assert await load_images([host.url], [host.host], 1) == (b"",)

        host.probe_status, start_time = None, time.monotonic()
        with pytest.raises(RequestError, match="failed to fetch an image"):
            await load_images([host.url], [host.host], 1)
        assert TIMEOUT_FRACTION * 15 < time.monotonic() - start_time < 20
