"""A real runtime that requires the router token, and the router that sends it."""

import asyncio
import os
import time

import aiohttp
import pytest

from llm_core.contracts.router_contract import ROUTER_TOKEN_HEADER, ROUTER_TOKEN_VARIABLE
from llm_runtime.api import router_access
from llm_runtime.api.router_access import require_router_token
from tests.gateway.fake_api_server import FakeApiServer, build_endpoint_slice
from tests.support.gateway import CHAT_PATH, FakeBackend
from tests.support.servers import build_user_messages

TOKEN = "the-router-token"
BODY = {"messages": build_user_messages("Hello"), "max_tokens": 1}


@pytest.fixture
async def remote_client(runtime, router_token_file):
    """A client with a source address that the runtime does not treat as its own pod's."""
    router_token_file.write_text(TOKEN)
    os.utime(router_token_file, (0, 0))
    connector = aiohttp.TCPConnector(local_addr=("127.0.0.2", 0))
    async with aiohttp.ClientSession(runtime.url, connector=connector) as session:
        yield session
    router_token_file.write_text("")


async def test_runtime_rejects_remote_requests_without_the_token(runtime, remote_client):
    responses = await asyncio.gather(
        remote_client.post(CHAT_PATH, json=BODY),
        remote_client.post(CHAT_PATH, json=BODY, headers={ROUTER_TOKEN_HEADER: "another"}),
        remote_client.post(CHAT_PATH, json=BODY, headers={"x-forwarded-for": "127.0.0.1"}),
        remote_client.post("/playground/chat", json=BODY),
        remote_client.get("/prefixes"),
    )
    for response in responses:
        assert (response.status, response.headers["connection"]) == (403, "close")
        assert (await response.json())["error"]["code"] == "router_required"

    for path in ("/health", "/ready", "/metrics", "/v1/models"):
        assert (await remote_client.get(path)).status == 200
    routed = await remote_client.post(CHAT_PATH, json=BODY, headers={ROUTER_TOKEN_HEADER: TOKEN})
    assert routed.status == 200
    assert runtime.post_chat(max_tokens=1).ok  # as through a port-forward


async def test_runtime_admits_clients_once_the_token_is_removed(remote_client, router_token_file):
    router_token_file.write_text("")
    assert (await remote_client.post(CHAT_PATH, json=BODY)).status == 200


async def test_connection_from_before_the_token_gets_one_last_response(
    remote_client, router_token_file
):
    async def post_chat():
        async with remote_client.post(CHAT_PATH, json=BODY) as response:
            await response.read()
            return response.status, response.headers.get("connection")

    router_token_file.write_text("")
    assert await post_chat() == (200, None)
    router_token_file.write_text(TOKEN)
    os.utime(router_token_file, (0, 0))
    assert [await post_chat(), await post_chat()] == [(200, "close"), (403, "close")]


@pytest.mark.parametrize(
    ("initial_content", "later_content", "has_direct_clients", "expected_status"),
    [
        pytest.param("", None, True, 200, id="no-token"),
        pytest.param("", TOKEN, True, 200, id="token-within-activation-delay"),
        pytest.param(TOKEN, None, True, 403, id="token-at-startup"),
        pytest.param("", None, False, 403, id="pool-with-no-token"),
        pytest.param("", TOKEN, False, 403, id="pool-with-new-token"),
    ],
)
async def test_activation_delay_applies_only_to_a_running_service_pod(
    tmp_path, monkeypatch, initial_content, later_content, has_direct_clients, expected_status
):
    messages = []

    async def send(message):
        messages.append(message)

    async def respond(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": []})

    monkeypatch.setattr(router_access, "_ACTIVATION_DELAY_SECONDS", 3600)
    monkeypatch.setattr(router_access, "_REMOVAL_TIMEOUT_SECONDS", 0)
    (path := tmp_path / "token").write_text(initial_content)
    app = require_router_token(respond, path, (), has_direct_clients=has_direct_clients)
    if later_content:
        path.write_text(later_content)
        os.utime(path, (time.time(), time.time()))  # the file system's clock is coarser
    await app({"client": ("10.0.0.1", 1), "path": CHAT_PATH, "headers": []}, None, send)
    assert messages[0]["status"] == expected_status


async def test_router_sends_the_token_to_its_pods_but_not_to_its_fallback(tmp_path):
    async with FakeApiServer(tmp_path) as api, FakeBackend() as pod, FakeBackend() as fallback:
        api.environ[ROUTER_TOKEN_VARIABLE] = TOKEN
        option = f'--router-fallback={{"name": "other", "url": "{fallback.url}"}}'
        async with api.create_gateway("--router-for=main", "--pods-service=pods", option) as router:
            await router.wait_until_ready()
            assert await router.get_chat_status() == 200
            assert ROUTER_TOKEN_HEADER not in fallback.headers[0]

            api.put(build_endpoint_slice(pod))
            await router.wait_for_metric("replicas_ready", 1, service="main")
            assert await router.get_chat_status() == 200
            assert pod.headers[0][ROUTER_TOKEN_HEADER] == TOKEN
