"""Request ids and the request log, on a real gateway process."""

import asyncio
import re

from tests.support.gateway import (
    CHAT_PATH,
    FakeBackend,
    GatewayProcess,
    begin_stream,
    encode_text_event,
    hang_forever,
    respond_as_replica,
    run_gateway_with_backends,
    wait_until,
)
from tests.support.servers import build_user_messages, find_request_records

API_KEY, PROMPT = "sk-confidential", "a confidential prompt"
INVALID_IDS = ["", "x" * 129, "two words", "tab\there", "naïve"]


async def post_chat(gateway, request_id, key=API_KEY, **fields):
    headers = {"Authorization": f"Bearer {key}"}
    if request_id is not None:
        headers["X-Request-Id"] = request_id
    body = {"model": "main", "messages": build_user_messages(PROMPT), **fields}
    return await gateway.http.post(f"{CHAT_PATH}?token={API_KEY}", json=body, headers=headers)


async def wait_for_record(gateway, request_id):
    await wait_until(lambda: find_request_records(gateway.log, request_id))
    (record,) = find_request_records(gateway.log, request_id)
    return record


async def test_request_id_is_validated_echoed_and_forwarded():
    async def respond_with_other_id(request, body):
        response = await respond_as_replica(request, body)
        response.headers["X-Request-ID"] = "the-replicas-own"
        return response

    async with run_gateway_with_backends(1) as (gateway, backend):
        backend.handler = respond_with_other_id
        for request_id in ["trace-7", "x" * 128, '"},{"status":1']:
            response = await post_chat(gateway, request_id)
            assert response.headers.getall("X-Request-Id") == [request_id]
            assert backend.headers[-1].getall("X-Request-Id") == [request_id]
            assert (await wait_for_record(gateway, request_id))["status"] == 200

        generated_ids = set()
        for request_id in [None, *INVALID_IDS]:
            (generated_id,) = (await post_chat(gateway, request_id)).headers.getall("X-Request-Id")
            assert re.fullmatch("[0-9a-f]{32}", generated_id)
            assert backend.headers[-1].getall("X-Request-Id") == [generated_id]
            generated_ids.add(generated_id)
        assert len(generated_ids) == 1 + len(INVALID_IDS)

        probe_id = (await gateway.get("/ready")).headers["X-Request-Id"]
        await (await post_chat(gateway, "last")).read()
        gateway.process.terminate()
        await gateway.process.wait()
        assert find_request_records(gateway.log, "last")  # flushed at exit
        assert not find_request_records(gateway.log, probe_id)


async def test_one_record_describes_each_outcome_without_text_or_keys():
    first_event_received = asyncio.Event()

    async def break_stream(request, body):
        response = await begin_stream(request, encode_text_event("a"))
        await first_event_received.wait()
        request.transport.abort()
        return response

    async with FakeBackend() as backend:
        backend.probe_status = 503
        options = f"--backend=main={backend.url}", f"--api-keys={API_KEY}"
        async with GatewayProcess(*options) as gateway:
            pending = asyncio.create_task(post_chat(gateway, "queued", stream=True))
            await gateway.wait_for_metric("requests_waiting", 1)
            backend.probe_status = 200
            await (await pending).read()
            record = await wait_for_record(gateway, "queued")
            queue_ms, first_token_ms, duration_ms = (
                record.pop(f"{name}_ms") for name in ("queue", "first_token", "duration")
            )
            assert 0 < queue_ms <= first_token_ms <= duration_ms
            del record["time"]
            assert record == {
                "request_id": "queued",
                "method": "POST",
                "path": CHAT_PATH,
                "status": 200,
                "key_name": "key-1",
                "service": "main",
                "model": "main",
                "replica": backend.url,
                "prompt_tokens": 7,
                "completion_tokens": 3,
            }

            response = await post_chat(gateway, "rejected", key="confidential-typo")
            assert response.headers["X-Request-Id"] == "rejected"
            assert (await wait_for_record(gateway, "rejected"))["status"] == 401

            backend.handler = hang_forever
            pending = asyncio.create_task(post_chat(gateway, "cancelled"))
            await wait_until(lambda: backend.in_flight_count)
            pending.cancel()
            assert (await wait_for_record(gateway, "cancelled"))["status"] == 499

            backend.handler = break_stream
            response = await post_chat(gateway, "broken", stream=True)
            await response.content.readuntil(b"\n\n")
            first_event_received.set()
            await response.read()
            assert (await wait_for_record(gateway, "broken"))["status"] == 502
            assert "confidential" not in gateway.log
