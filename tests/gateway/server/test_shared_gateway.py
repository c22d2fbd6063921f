"""The shared gateway, with two tenants, a hosted model and aliases."""

import asyncio
import contextlib
import io
import json
import random
from types import SimpleNamespace

import pytest
import pytest_asyncio
from aiohttp import web
from yarl import URL

from llm_core.contracts import container, router_contract
from llm_core.contracts.canary import VERSION_HEADER
from llm_core.openai.multipart import MultipartForm
from tests.gateway.fake_api_server import FakeApiServer
from tests.support.gateway import (
    CHAT_PATH,
    DONE_EVENT,
    USAGE,
    FakeBackend,
    GatewayProcess,
    begin_stream,
    encode_text_event,
    hang_forever,
    parse_events,
    read_error,
    respond_as_provider,
    respond_with_error,
    wait_until,
)
from tests.support.protocol_clients import (
    MESSAGES_PATH,
    RESPONSES_PATH,
    build_request,
    parse_error,
    parse_result,
    summarize_result,
)
from tests.support.servers import build_user_messages

pytestmark = pytest.mark.asyncio(loop_scope="module")

GATEWAY_KEY = "gateways-own"
LISTED_MODELS = ["chat", "smart", "gpt", "acme/large", "team/locked", "team/open"]


def create_tenant_backend():
    """Create a backend on its own loopback address, since every Service uses the same port."""
    address = ".".join(map(str, [127, *random.SystemRandom().sample(range(1, 255), 3)]))
    return FakeBackend(address, container.PORT)


def build_service(name, backend, labels=(), **spec):
    namespace, name = name.split("/")
    labels = router_contract.SHARED_LABEL | dict(labels)
    default_spec = {"clusterIP": backend.host, "selector": {"a": "b"}, "ports": [{"port": 8501}]}
    metadata = {"namespace": namespace, "name": name, "labels": labels}
    return {"metadata": metadata, "spec": default_spec | spec}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared_env(tmp_path_factory):
    directory, keys = tmp_path_factory.mktemp("account"), tmp_path_factory.mktemp("keys")
    (keys / "staff").write_text(GATEWAY_KEY)
    async with contextlib.AsyncExitStack() as stack:
        api, locked, unlocked, provider = [
            await stack.enter_async_context(item)
            for item in (
                FakeApiServer(directory),
                create_tenant_backend(),
                create_tenant_backend(),
                FakeBackend(),
            )
        ]
        api.put(build_service("team/locked", locked, router_contract.REQUIRES_API_KEY_LABEL))
        api.put(build_service("team/open", unlocked))
        entry = {"api_type": "openai", "api_base": f"{provider.url}/v1", "api_key": "paid"}
        endpoints = {"gpt": entry, "acme/large": entry, "secret": entry | {"anony_only": True}}
        (directory / "endpoints.json").write_text(json.dumps(endpoints))
        gateway = api.create_gateway(
            "--shared",
            f"--register={directory / 'endpoints.json'}",
            f"--api-keys-dir={keys}",
            f"--votes-file={directory / 'votes'}",
            "--concurrent-requests=1",
            *(f"--alias={item}" for item in ("chat=team/locked", "smart=gpt", "later=team/new")),
        )
        await (await stack.enter_async_context(gateway)).wait_until_ready()
        yield SimpleNamespace(
            gateway=gateway, api=api, locked=locked, unlocked=unlocked, provider=provider, keys=keys
        )


@pytest.fixture
def env(shared_env):
    for backend in (shared_env.locked, shared_env.unlocked, shared_env.provider):
        backend.reset()
    shared_env.provider.handler = respond_as_provider
    return shared_env


async def wait_for_listing(gateway, name, *, is_listed=True):
    async def has_expected_listing():
        return (name in await gateway.list_models(key=GATEWAY_KEY)) == is_listed

    await wait_until(has_expected_listing)


async def test_version_header_passes_to_and_from_a_tenant(env):
    async def echo_version(request, body):
        return web.json_response({}, headers={VERSION_HEADER: request.headers[VERSION_HEADER]})

    env.unlocked.handler = echo_version
    headers = {"Authorization": f"Bearer {GATEWAY_KEY}", VERSION_HEADER: "v2"}
    response = await env.gateway.http.post(CHAT_PATH, json={"model": "team/open"}, headers=headers)
    assert response.headers[VERSION_HEADER] == "v2"


async def test_model_list_tracks_added_and_removed_services(env):
    gateway = env.gateway
    assert await gateway.list_models(key=GATEWAY_KEY) == LISTED_MODELS
    async with create_tenant_backend() as new:
        env.api.put(build_service("team/new", new))
        await wait_for_listing(gateway, "later")
        for model in ("team/new", "later", "team/new/org/sql"):
            assert await gateway.get_chat_status(key=GATEWAY_KEY, model=model) == 200
        assert [body["model"] for body in new.bodies] == [None, None, "org/sql"]
        assert await gateway.get_chat_status(key=GATEWAY_KEY, model="new") == 404

    queued_request = asyncio.create_task(gateway.post_chat(key=GATEWAY_KEY, model="team/new"))
    await gateway.wait_for_metric("requests_waiting", 1, service="team/new")
    env.api.delete("new")
    assert (await read_error(await queued_request))["message"] == "team/new is no longer shared"
    assert await gateway.list_models(key=GATEWAY_KEY) == LISTED_MODELS
    assert await gateway.get_metric("requests_total", service="team/new") == 0


async def test_request_to_unreachable_tenant_waits_for_recovery(env):
    unreachable = create_tenant_backend()
    unreachable.listener.close()
    env.api.put(build_service("team/back", unreachable))
    await wait_for_listing(env.gateway, "team/back")
    queued_request = asyncio.create_task(
        env.gateway.get_chat_status(key=GATEWAY_KEY, model="team/back")
    )
    await env.gateway.wait_for_metric("requests_waiting", 1, service="team/back")
    async with FakeBackend(unreachable.host, unreachable.port):
        assert await queued_request == 200
    env.api.delete("back")
    await wait_for_listing(env.gateway, "team/back", is_listed=False)


async def test_tenant_cannot_redirect_gateway_or_take_reserved_name(env):
    tenant_specs = {
        "evil/external": {"type": "ExternalName", "externalName": "localhost", "clusterIP": ""},
        "evil/headless": {"clusterIP": "None"},
        "evil/by-hand": {"selector": {}},
        "evil/other-port": {"ports": [{"port": env.provider.port}]},
        "acme/large": {},
        "evil/gpt": {},
    }
    for name, spec in tenant_specs.items():
        env.api.put(build_service(name, env.unlocked, **spec))
    await wait_for_listing(env.gateway, "evil/gpt")
    assert {*await env.gateway.list_models(key=GATEWAY_KEY)} == {*LISTED_MODELS, "evil/gpt"}
    for model, status in [("gpt", 200), ("acme/large", 200), ("acme/large/x", 404)]:
        assert await env.gateway.get_chat_status(key=GATEWAY_KEY, model=model) == status
    assert not env.unlocked.bodies
    for name in tenant_specs:
        env.api.delete(*reversed(name.split("/")))
    await wait_for_listing(env.gateway, "evil/gpt", is_listed=False)


async def test_unknown_key_is_forwarded_only_to_named_tenant_requiring_keys(env):
    gateway = env.gateway
    for model in ("team/locked", "chat"):
        assert await gateway.get_chat_status(key="tenants", model=model) == 200
        assert env.locked.headers[-1]["Authorization"] == "Bearer tenants"
    for model in ("team/open", "gpt", "smart", "team/lockd", None):
        assert await gateway.get_chat_status(key="tenants", model=model) == 401
    assert (await gateway.get("/v1/models", key="tenants")).status == 401
    assert await gateway.get_chat_status(model="team/locked") == 401
    assert not env.unlocked.bodies + env.provider.bodies
    assert await gateway.get_metric("requests_total", key="guest", service="team/locked") >= 2


async def test_playground_requires_gateway_key_and_forwards_model_key(env):
    async def get_playground_status(key, **extra_headers):
        headers = {"Authorization": f"Bearer {key}", **extra_headers}
        body = {"model": "team/locked", "messages": build_user_messages("Hi")}
        response = await env.gateway.http.post("/playground/chat", json=body, headers=headers)
        await response.read()
        return response.status

    assert [await get_playground_status("tenants"), await get_playground_status(GATEWAY_KEY)] == [
        401,
        401,
    ]
    assert (
        await get_playground_status(
            GATEWAY_KEY, **{"x-llmservice-model-authorization": f"Bearer {GATEWAY_KEY}"}
        )
        == 401
    )
    assert (
        await get_playground_status(
            GATEWAY_KEY, **{"x-llmservice-model-authorization": "Bearer tenants"}
        )
        == 200
    )
    assert [headers["Authorization"] for headers in env.locked.headers] == ["Bearer tenants"]

    model_list = await (await env.gateway.get("/playground/models", key=GATEWAY_KEY)).json()
    in_arena = {model["name"]: model["in_text_arena"] for model in model_list["models"]}
    assert (in_arena["team/locked"], in_arena["team/open"]) == (False, True)


async def test_tenant_event_below_size_limit_is_forwarded(env):
    long_text = "x" * (4 * 2**20 - 1024)

    async def send_large_event(request, body):
        return await begin_stream(request, encode_text_event(long_text), DONE_EVENT)

    env.unlocked.handler = send_large_event
    response = await env.gateway.post_chat(key=GATEWAY_KEY, model="team/open", stream=True)
    assert await response.read() == encode_text_event(long_text) + DONE_EVENT


@pytest.mark.parametrize("mib", [5, 40])
async def test_tenant_event_above_size_limit_ends_stream_with_error(env, mib):
    async def send_large_event(request, body):
        return await begin_stream(request, encode_text_event("a"), b"data: " + b"x" * mib * 2**20)

    env.unlocked.handler = send_large_event
    response = await (
        await env.gateway.post_chat(key=GATEWAY_KEY, model="team/open", stream=True)
    ).read()
    assert "over 4 MiB" in parse_events(response)[-1]["error"]["message"]


@contextlib.asynccontextmanager
async def run_concurrently(coroutines):
    """Yield the result of the first coroutine to finish, and cancel the others on exit."""
    tasks = list(map(asyncio.ensure_future, coroutines))
    try:
        yield await next(asyncio.as_completed(tasks, timeout=60))
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def post_large_body(env, model, mib=25):
    body = b'{"model": "%b", "messages": [], "max_tokens": 1}' % model.encode()
    headers = {"Authorization": "Bearer tenants-own", "Content-Type": "application/json"}
    padded_body = io.BytesIO(body.ljust(mib * 2**20))
    return await env.gateway.http.post(CHAT_PATH, data=padded_body, headers=headers)


@pytest_asyncio.fixture(loop_scope="module")
async def other_tenant(env):
    """The service other/locked, and team/second, which has the backend of team/locked."""
    label = router_contract.REQUIRES_API_KEY_LABEL
    async with create_tenant_backend() as backend:
        env.api.put(build_service("team/second", env.locked, label))
        env.api.put(build_service("other/locked", backend, label))
        await wait_for_listing(env.gateway, "other/locked")
        yield
        env.api.delete("second")
        env.api.delete("locked", "other")
        await wait_for_listing(env.gateway, "other/locked", is_listed=False)
    await wait_until(lambda: not env.locked.in_flight_count)


@pytest.mark.usefixtures("other_tenant")
async def test_one_namespace_cannot_exhaust_the_body_memory(env):
    env.locked.handler = hang_forever

    async def post_after_others(index):
        await wait_until(lambda: env.locked.in_flight_count >= index)
        return await post_large_body(env, ("team/locked", "team/second")[index % 2])

    async with run_concurrently(map(post_after_others, range(8))) as response:
        error = await read_error(response)
        assert (response.status, error["code"]) == (503, "fair_share_exceeded")
        assert error["message"].startswith("the namespace team would have")
        assert env.locked.in_flight_count == 7
        assert (await post_large_body(env, "other/locked")).status == 200


@pytest.mark.usefixtures("other_tenant")
async def test_unfinished_uploads_count_against_their_client_address(env):
    url = URL(env.gateway.url)

    async def send_partial_upload(index):
        reader, writer = await asyncio.open_connection(
            url.host, url.port, local_addr=("127.0.0.2", 0)
        )
        head = f"POST {CHAT_PATH} HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {index}\r\n"
        writer.write(f"{head}Content-Length: {2**25}\r\n\r\n".encode() + b" " * 27 * 2**20)
        try:
            return await reader.readuntil(b"}}")
        finally:
            writer.transport.abort()

    async with run_concurrently(map(send_partial_upload, range(8))) as response:
        assert b"the client guest at 127.0.0.2 would have" in response
        assert (await post_large_body(env, "other/locked", mib=8)).status == 200


@pytest.mark.usefixtures("other_tenant")
@pytest.mark.parametrize(
    ("path", "content_type", "request_count", "mib"),
    [(CHAT_PATH, "text/event-stream", 75, 3), (MESSAGES_PATH, "application/json", 9, 27)],
)
async def test_buffered_responses_count_against_their_namespace(
    env, path, content_type, request_count, mib
):
    async def send_unfinished_response(request, body):
        headers = {"Content-Type": content_type}
        await begin_stream(request, b"x" * mib * 2**20, headers=headers)
        await hang_forever(request, body)

    env.locked.handler = send_unfinished_response
    body = {"model": "team/locked", "messages": build_user_messages("Hi"), "max_tokens": 1}
    headers = {"Authorization": "Bearer tenants-own"}
    requests = (
        env.gateway.http.post(path, json=body, headers=headers) for _ in range(request_count)
    )
    async with run_concurrently(requests) as response:
        assert "the namespace team would have" in await response.text()
        assert await env.gateway.get_chat_status(key="tenants-own", model="other/locked") == 200


@pytest.mark.parametrize(("path", "status"), [(CHAT_PATH, 503), ("/playground/chat", 429)])
async def test_parsed_body_counts_its_copies_toward_memory_limit(tmp_path, path, status):
    async with FakeBackend() as provider:
        provider.handler = hang_forever
        entry = {"api_type": "openai", "api_base": f"{provider.url}/v1", "api_key": "paid"}
        (tmp_path / "endpoints.json").write_text(json.dumps({"gpt": entry}))
        async with GatewayProcess(f"--register={tmp_path / 'endpoints.json'}") as gateway:
            body = json.dumps(
                {"model": "gpt", "messages": build_user_messages("x" * 19 * 2**20)}
            ).encode()
            first = asyncio.ensure_future(gateway.http.post(path, data=io.BytesIO(body)))
            await wait_until(lambda: provider.in_flight_count)
            assert (await gateway.http.post(path, data=io.BytesIO(body))).status == status
            first.cancel()


async def test_gateway_keys_are_never_sent_to_tenants(env):
    gateway = env.gateway
    assert await gateway.get_chat_status(key=GATEWAY_KEY, model="team/open") == 200
    assert (await gateway.get("/playground/models", key=GATEWAY_KEY)).status == 200
    error = await read_error(await gateway.post_chat(key=GATEWAY_KEY, model="team/locked"))
    assert error["message"].startswith("team/locked needs one of its own keys")
    for authorization in (
        GATEWAY_KEY,
        f"Token {GATEWAY_KEY}",
        f"bearer  {GATEWAY_KEY} ",
        f"Bearer Bearer {GATEWAY_KEY}",
    ):
        body, headers = {"model": "team/locked"}, {"Authorization": authorization}
        assert (await gateway.http.post(CHAT_PATH, json=body, headers=headers)).status == 401

    async def has_status(status):
        return (await gateway.get("/v1/models", key=GATEWAY_KEY)).status == status

    (env.keys / "staff").unlink()
    await wait_until(lambda: has_status(401))
    assert await gateway.get_chat_status(key=GATEWAY_KEY, model="team/locked") == 401
    (env.keys / "staff").write_text(GATEWAY_KEY)
    await wait_until(lambda: has_status(200))
    received_headers = (
        env.locked.headers
        + env.locked.get_request_headers
        + env.unlocked.headers
        + env.unlocked.get_request_headers
    )
    assert (len(env.unlocked.headers), len(env.locked.headers)) == (1, 0)
    assert not any("Authorization" in headers for headers in received_headers)


async def test_tenant_content_type_and_cookies_are_not_forwarded(env):
    async def respond_with_html(request, body):
        headers = {"Set-Cookie": "a=b", "Refresh": "0", "x-llmservice-fallback": "small"}
        return web.Response(text="<script></script>", content_type="text/html", headers=headers)

    env.unlocked.handler = respond_with_html
    response = await env.gateway.post_chat(key=GATEWAY_KEY, model="team/open")
    assert response.content_type == "application/json"
    assert {name.lower() for name in response.headers} == {
        "content-type",
        "date",
        "transfer-encoding",
        "x-llmservice-fallback",
        "x-request-id",
    }
    await response.read()


@pytest.mark.parametrize("stream", [False, True])
async def test_hosted_model_is_metered_and_receives_only_provider_key(env, stream):
    labels = {"service": "gpt", "key": "staff", "count": "exact"}
    initial_tokens = await env.gateway.get_metric("prompt_tokens_total", **labels)
    response = await (
        await env.gateway.post_chat(key=GATEWAY_KEY, model="smart", stream=stream)
    ).read()
    if stream:
        # Usage was not requested, so no event lacks choices.
        assert all(event["choices"] for event in parse_events(response))
    else:
        assert json.loads(response)["usage"] == USAGE
    assert env.provider.headers[0]["Authorization"] == "Bearer paid"
    await env.gateway.wait_for_metric("prompt_tokens_total", initial_tokens + 7, **labels)


async def test_rate_limits_apply_to_hosted_models_but_not_delegated_callers(env):
    proceed = asyncio.Event()

    async def pause_after_first_event(request, body):
        response = await begin_stream(request, encode_text_event("a"))
        await proceed.wait()
        await response.write(DONE_EVENT)
        return response

    env.provider.handler = env.locked.handler = pause_after_first_event
    keys_and_models = [(GATEWAY_KEY, "gpt"), ("tenants", "chat"), ("another", "chat")]
    responses = [
        await env.gateway.post_chat(key=key, model=name, stream=True)
        for key, name in keys_and_models
    ]
    assert await env.gateway.get_chat_status(key=GATEWAY_KEY, model="gpt") == 429
    proceed.set()
    for response in responses:
        assert response.status == 200
        await response.read()


async def test_provider_failure_is_not_retried_or_charged(env):
    env.provider.handler = respond_with_error(429)
    initial_tokens = await env.gateway.get_metric("prompt_tokens_total")
    assert await env.gateway.get_chat_status(key=GATEWAY_KEY, model="gpt") == 429
    assert len(env.provider.bodies) == 1
    assert await env.gateway.get_metric("prompt_tokens_total") == initial_tokens


async def test_blind_only_model_is_neither_routable_nor_suggested(env):
    assert await env.gateway.get_chat_status(key=GATEWAY_KEY, model="secret") == 404
    assert (await env.gateway.get("/v1/models/secret", key=GATEWAY_KEY)).status == 404
    misspelled = await env.gateway.post_chat(key=GATEWAY_KEY, model="secrt")
    assert "secret" not in await misspelled.text()


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("path", [RESPONSES_PATH, MESSAGES_PATH])
async def test_translated_route_sends_each_tenant_only_its_own_key(env, path, stream):
    async def post(model, key):
        body = build_request(path, model=model, stream=stream)
        return await (
            await env.gateway.http.post(path, json=body, headers={"x-api-key": key})
        ).read()

    for model, key in (("team/open", "tenants"), ("gpt", "tenants"), ("chat", GATEWAY_KEY)):
        assert parse_error(path, await post(model, key))[0] == "authentication_error"
    env.locked.handler = env.unlocked.handler = respond_as_provider
    for model, key in (("chat", "tenants"), ("team/open/sql", GATEWAY_KEY)):
        result = parse_result(path, await post(model, key), is_stream=stream)
        assert summarize_result(result) == ("abc", 7, 3)
    assert [headers["Authorization"] for headers in env.locked.headers] == ["Bearer tenants"]
    assert [body["model"] for body in env.unlocked.bodies] == ["sql"]
    assert not any(GATEWAY_KEY in value for value in env.unlocked.headers[0].values())


async def test_rerank_reaches_a_tenant_and_is_metered(env):
    ranking = {"results": [{"index": 0, "relevance_score": 0.5}], "usage": {"prompt_tokens": 40}}

    async def respond_with_ranking(request, body):
        return web.json_response(ranking)

    labels = {"service": "team/open", "key": "staff", "count": "exact"}
    initial_tokens = await env.gateway.get_metric("prompt_tokens_total", **labels)
    env.unlocked.handler = respond_with_ranking
    body = {"model": "team/open", "query": "a", "documents": ["b"]}
    headers = {"Authorization": f"Bearer {GATEWAY_KEY}"}
    response = await env.gateway.http.post("/v1/rerank", json=body, headers=headers)
    assert (await response.json(), env.unlocked.bodies) == (ranking, [body | {"model": None}])
    await env.gateway.wait_for_metric("prompt_tokens_total", initial_tokens + 40, **labels)


async def test_upload_reaches_a_tenant_and_its_transcript_stays_plain_text(env):
    async def respond_with_transcript(request, body):
        return web.Response(text="<script>", headers={"set-cookie": "a=b"})

    env.unlocked.handler = respond_with_transcript
    form = {"model": "team/open/medical", "file": io.BytesIO(b"audio")}
    headers = {"Authorization": f"Bearer {GATEWAY_KEY}"}
    response = await env.gateway.http.post("/v1/audio/transcriptions", data=form, headers=headers)
    assert (response.content_type, await response.text()) == ("text/plain", "<script>")
    assert response.headers["x-content-type-options"] == "nosniff"
    assert "set-cookie" not in response.headers
    assert MultipartForm(env.unlocked.bodies[0]).get_text("model") == "medical"
