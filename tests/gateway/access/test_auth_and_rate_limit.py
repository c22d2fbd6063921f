"""API keys, rate limits and usage metrics."""

import asyncio
import itertools
import os
import shutil

import aiohttp
import pytest

from llm_core.contracts.rate_limits import RateLimits
from llm_core.contracts.router_contract import METRICS_PATHS
from llm_core.contracts.stream_resume import FINGERPRINT_HEADER
from llm_core.errors import TooManyRequestsError
from llm_gateway.access.rate_limit import RateLimiter
from tests.support.control_plane import reserve_free_port
from tests.support.gateway import (
    CHAT_PATH,
    METRICS_TOKEN_SHA256,
    FakeBackend,
    hang_forever,
    read_error,
    respond_as_replica,
    run_gateway_with_backends,
    wait_until,
)
from tests.support.servers import build_user_messages


async def wait_for_chat_status(gateway, key, status):
    async def has_status():
        return await gateway.get_chat_status(key=key) == status

    await wait_until(has_status)


async def test_key_directory_reloads_and_rejects_all_when_emptied_or_deleted(tmp_path):
    (tmp_path / "search").write_text("secret-one")
    async with run_gateway_with_backends(1, "--api-keys-dir", tmp_path) as (gateway, backend):
        for key in (None, "secret-wrong"):
            rejected = await gateway.post_chat(key=key)
            assert (rejected.status, rejected.headers["WWW-Authenticate"]) == (401, "Bearer")
            assert (await read_error(rejected))["code"] == "invalid_api_key"
        assert (await gateway.http.get("/v1/models")).status == 401
        assert not backend.bodies
        assert await gateway.get_chat_status(key="secret-one") == 200
        assert "Authorization" not in backend.headers[0]

        (tmp_path / "search").write_text("secret-two")
        await wait_for_chat_status(gateway, "secret-two", 200)
        assert await gateway.get_chat_status(key="secret-one") == 401
        (tmp_path / "search").unlink()
        await wait_for_chat_status(gateway, "secret-two", 401)
        (tmp_path / "search").write_text("secret-two")
        await wait_for_chat_status(gateway, "secret-two", 200)
        shutil.rmtree(tmp_path)
        await wait_for_chat_status(gateway, "secret-two", 401)
        assert await gateway.get_chat_status() == 401
        assert "secret" not in gateway.log + await (await gateway.http.get("/metrics")).text()


async def test_usage_and_limits_are_tracked_per_key(tmp_path):
    unusual_name = os.fsdecode(b'a"\n\xff')
    (tmp_path / unusual_name).write_text("密钥")
    limits = "--requests-per-minute=3", "--concurrent-requests=1", "--forward-keys"
    options = "--api-keys=one", "--api-keys-dir", tmp_path, *limits
    async with run_gateway_with_backends(1, *options) as (gateway, backend):
        backend.handler = hang_forever
        request_task = asyncio.create_task(gateway.post_chat(key="one"))
        await wait_until(lambda: backend.in_flight_count)
        backend.handler = respond_as_replica
        assert (
            "1 concurrent requests"
            in (await read_error(await gateway.post_chat(key="one")))["message"]
        )

        for fields in ({}, {"stream": True}, {"stream": True, "stream_options": None}):
            assert await gateway.get_chat_status(key="密钥", **fields) == 200
        assert backend.headers[-1]["Authorization"] == "Bearer 密钥"
        rejected = await gateway.post_chat(key="密钥")
        assert (rejected.status, (await read_error(rejected))["code"]) == (
            429,
            "rate_limit_exceeded",
        )
        assert 1 <= int(rejected.headers["Retry-After"]) <= 20

        name = 'a"\n\\udcff'
        assert await gateway.get_metric("requests_total", key=name, status="200") == 3
        assert await gateway.get_metric("prompt_tokens_total", key=name, count="exact") == 21
        assert await gateway.get_metric("completion_tokens_total", key=name, count="exact") == 9
        request_task.cancel()
        await gateway.wait_for_metric("requests_total", 1, key="key-1", status="499")
        assert await gateway.get_metric("prompt_tokens_total", key="key-1", count="estimated") > 0
        assert await gateway.get_chat_status(key="one") == 200


async def test_metrics_show_keys_only_for_the_metrics_token():
    async with run_gateway_with_backends(1, "--api-keys=one,two") as (gateway, _):
        statuses = [await gateway.get_chat_status(key=key) for key in ("one", "two", "two")]
        assert statuses == [200] * 3
        await gateway.wait_for_metric("requests_total", 2, key="key-2")
        for path, token in itertools.product(METRICS_PATHS, (None, "one", METRICS_TOKEN_SHA256)):
            text = await (await gateway.get(path, key=token)).text()
            assert "key" not in text
            assert 'requests_total{service="main",status="200"} 3.0' in text
            assert 'prompt_tokens_total{count="exact",service="main"} 21.0' in text


async def test_public_port_hides_metrics_and_accepts_any_path_prefix():
    port = reserve_free_port()
    async with (
        run_gateway_with_backends(1, "--api-keys=one", f"--public-port={port}"),
        aiohttp.ClientSession(f"http://127.0.0.1:{port}") as public_client,
    ):
        assert (await public_client.get("/metrics")).status == 404
        assert (await public_client.get("/ready")).status == 200
        for path in (f"/qwen{CHAT_PATH}", "/team/qwen/tokenize"):
            assert (await public_client.post(path, json={})).status == 401
            assert (
                await public_client.post(path, json={}, headers={"Authorization": "Bearer one"})
            ).ok


def test_rate_limiter_charges_estimate_then_corrects_to_actual_usage():
    now = [0.0]
    limiter = RateLimiter(RateLimits(tokens_per_minute=600), lambda: now[0])
    limiter.acquire(estimated_tokens=600)
    with pytest.raises(TooManyRequestsError, match="600 tokens per minute"):
        limiter.acquire(estimated_tokens=1)
    limiter.release(estimated_tokens=600, used_tokens=100)

    limiter.acquire(estimated_tokens=10)
    limiter.release(estimated_tokens=10, used_tokens=799)
    with pytest.raises(TooManyRequestsError) as raised:
        limiter.acquire(estimated_tokens=1)
    assert raised.value.retry_after == 30
    now[0] += 30
    limiter.acquire(estimated_tokens=1)


def test_rate_limiter_accumulates_at_most_one_minute_of_quota():
    now = [0.0]
    limiter = RateLimiter(RateLimits(requests_per_minute=2), lambda: now[0])
    now[0] += 3600
    limiter.acquire(0)
    limiter.acquire(0)
    with pytest.raises(TooManyRequestsError, match="2 requests per minute; try again in 30 s"):
        limiter.acquire(0)


def test_rate_limiter_caps_lockout_at_one_hour_for_overstated_usage():
    now = [0.0]
    limiter = RateLimiter(RateLimits(tokens_per_minute=600), lambda: now[0])
    limiter.acquire(0)
    limiter.release(0, used_tokens=2**32)
    with pytest.raises(TooManyRequestsError, match="in 3601 s"):
        limiter.acquire(0)


@pytest.mark.parametrize(
    ("flags", "expected_header"), [([], None), (["--forward-keys"], "Bearer for-main")]
)
async def test_keyless_gateway_sends_a_key_to_a_fallback_only_on_request(flags, expected_header):
    # A conversation that the gateway has not seen makes it query each runtime's /prefixes.
    messages = [
        *build_user_messages("Remember this. " * 200),
        {"role": "assistant", "content": "Yes."},
        *build_user_messages("?"),
    ]
    async with FakeBackend() as first, FakeBackend() as second:
        first.probe_headers = second.probe_headers = {FINGERPRINT_HEADER: "same"}
        options = f"--backend=spare={first.url},{second.url}", "--fallback=main=spare", *flags
        async with run_gateway_with_backends(1, *options) as (gateway, main):
            assert await gateway.get_chat_status(key="for-main") == 200
            assert main.headers[0]["Authorization"] == "Bearer for-main"
            await main.stop()
            await gateway.wait_for_metric("replicas_ready", 0, service="main")
            await gateway.wait_for_metric("replicas_ready", 2, service="spare")
            assert await gateway.get_chat_status(key="for-main", messages=messages) == 200
    queries = [
        headers
        for headers in first.get_request_headers + second.get_request_headers
        if "x-llmservice-prefixes" in headers
    ]
    assert queries
    sent_keys = {
        headers.get("Authorization") for headers in queries + first.headers + second.headers
    }
    assert sent_keys == {expected_header}
