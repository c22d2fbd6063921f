"""A router process with a fake API server and fake pods."""

import asyncio
import contextlib
import io
import json
import signal

import aiohttp
import pytest
from aiohttp import web

from llm_core.contracts import prefix_query
from llm_core.contracts.stream_resume import FINGERPRINT_HEADER
from llm_core.errors import SettingError
from llm_gateway.server.config import RouterFallbackConfig
from tests.gateway.fake_api_server import FakeApiServer, build_endpoint_slice
from tests.support.control_plane import reserve_free_port
from tests.support.gateway import (
    CHAT_PATH,
    DONE_EVENT,
    FakeBackend,
    begin_stream,
    encode_text_event,
    parse_events,
    read_error,
    respond_as_provider,
    wait_until,
)
from tests.support.protocol_clients import (
    COUNT_TOKENS_PATH,
    MESSAGES_PATH,
    RESPONSES_PATH,
    build_request,
    parse_result,
    summarize_result,
)
from tests.support.servers import build_user_messages

ROUTER_FLAGS = "--router-for=main", "--pods-service=main-pods", "--lease=main"


@contextlib.asynccontextmanager
async def start_router_without_pods(directory, *args):
    async with (
        FakeApiServer(directory) as api,
        FakeBackend() as pod,
        api.create_gateway(*ROUTER_FLAGS, *args) as router,
    ):
        await router.wait_until_ready()
        yield router, api, pod


async def add_ready_pod(router, api, pod):
    api.put(build_endpoint_slice(pod))
    await router.wait_for_metric("replicas_ready", 1)


async def test_only_authenticated_valid_post_reports_demand(tmp_path):
    async with start_router_without_pods(tmp_path, "--api-keys=one") as (router, api, pod):
        assert await router.get_chat_status(key="wrong") == 401
        assert (
            await router.http.post(CHAT_PATH, data=b"{", headers=build_auth_headers("one"))
        ).status == 400
        paths = ["/", "/health", "/metrics", "/prefixes", "/v1/models/x", "/playground/models"]
        assert [(await router.get(path, key="one")).status for path in paths] == [200] * len(paths)
        assert await router.list_models(key="one") == ["main"]
        assert await router.get_metric("demand") == 0

        request_task = asyncio.create_task(router.get_chat_status(key="one"))
        await wait_until(lambda: api.records)
        assert api.records[0].requests == 1
        api.put(build_endpoint_slice(pod))
        assert await request_task == 200
        assert pod.headers[0]["Authorization"] == "Bearer one"

        router.process.send_signal(signal.SIGTERM)
        await router.http.close()
        assert await router.process.wait() == 0
        assert api.records[-1].requests == 0


async def test_router_serves_models_metrics_and_prefixes_for_its_pods(tmp_path):
    ids = "--model-id=base", "--model-id=sql"
    async with start_router_without_pods(tmp_path, "--api-keys=one", *ids) as (router, api, pod):
        assert await router.list_models(key="one") == ["base", "sql"]
        model_list = await (await router.get("/playground/models", key="one")).json()
        assert [(model["name"], model["in_text_arena"]) for model in model_list["models"]] == [
            ("base", True)
        ]
        cards = [{"id": name, "max_model_len": 8192} for name in ("base", "sql")]
        pod.probe_headers = {FINGERPRINT_HEADER: "abc"}
        pod.get_responses = {
            "/v1/models": json.dumps({"data": cards}),
            "/metrics": "llmservice_requests_running 3.0\nprocess_open_fds 9.0\n",
            prefix_query.PATH: json.dumps({"prefixes": 2, "requests": 0}),
        }
        await add_ready_pod(router, api, pod)
        assert (await router.get("/ready")).headers[FINGERPRINT_HEADER] == "abc"
        assert (await (await router.get(prefix_query.PATH, key="one")).json())["prefixes"] == 2
        assert await router.get_chat_status(key="one", model="sql") == 200
        assert pod.bodies[0]["model"] == "sql"

        metrics_text = await (await router.get("/metrics")).text()
        assert metrics_text.startswith(pod.get_responses["/metrics"])
        assert 'llmservice_gateway_resumes_total{service="main"} 0.0' in metrics_text
        assert metrics_text.count("\nprocess_open_fds") == 1
        assert "llmservice_requests" not in await (await router.get("/metrics/router")).text()

        assert (await router.get("/v1/models")).status == 401
        assert await (await router.get("/v1/models/sql", key="one")).json() == cards[1]
        pod.get_responses["/v1/models"] = 401  # a custom command may have a key of its own
        assert (await router.get("/v1/models", key="one")).status == 401
        api.delete("slice")
        await router.wait_for_metric("replicas_ready", 0)
        assert (await (await router.get("/v1/models", key="one")).json())["data"] == cards
        assert await (await router.get("/v1/models/model", key="one")).json() == cards[0]
        error = await read_error(await router.get("/v1/models/sq", key="one"))
        assert error["message"].endswith("use base or sql")


async def test_router_is_ready_after_initial_list_and_survives_api_server_outage(tmp_path):
    async with FakeApiServer(tmp_path) as api, FakeBackend() as old, FakeBackend() as new:
        api.put(build_endpoint_slice(old))
        api.start_outage()
        async with api.create_gateway(*ROUTER_FLAGS) as router:
            await wait_until(lambda: "Cannot watch" in router.log)
            assert [(await router.get(path)).status for path in ("/health", "/ready")] == [200, 503]
            api.is_down = False
            await router.wait_until_ready()

            api.start_outage()
            query_count = len(api.queries)
            await wait_until(lambda: len(api.queries) > query_count + 1)
            assert (await router.get("/ready")).ok
            assert await router.get_chat_status() == 200

            api.put(build_endpoint_slice(new), silently=True)
            api.is_down = False
            await wait_until(lambda: f"{new.url} is ready" in router.log)
            assert await router.get_chat_status() == 200
            assert len(old.bodies) == len(new.bodies) == 1


async def test_fallback_service_receives_key_and_cannot_loop_back(tmp_path):
    async with FakeBackend() as other:
        fallback = json.dumps({"name": "small", "url": other.url})
        options = f"--router-fallback={fallback}", "--api-keys=one"
        async with start_router_without_pods(tmp_path, *options) as (router, api, pod):
            response = await router.post_chat(key="one", model="adapter")
            assert response.headers["x-llmservice-fallback"] == "small"
            assert other.headers[-1]["Authorization"] == "Bearer one"
            assert other.bodies[-1]["model"] is None
            await wait_until(lambda: api.records)
            assert api.records[0].requests == 1

            # As if the other service's router had fallen back on this one.
            fallback_headers = {"x-llmservice-fallback": other.headers[-1]["x-llmservice-fallback"]}
            looped_request = asyncio.ensure_future(
                router.http.post(
                    CHAT_PATH, json={}, headers=fallback_headers | build_auth_headers("one")
                )
            )
            await router.wait_for_metric("requests_waiting", 1)
            api.put(build_endpoint_slice(pod))
            assert "x-llmservice-fallback" not in (await looped_request).headers
            assert await router.get_chat_status(key="one", model="small") == 200
            assert (len(pod.bodies), len(other.bodies)) == (2, 1)


async def test_keyless_router_sends_no_key_to_its_fallback_service(tmp_path):
    async with FakeBackend() as other:
        fallback = json.dumps({"name": "small", "url": other.url})
        async with start_router_without_pods(tmp_path, f"--router-fallback={fallback}") as (
            router,
            _,
            _,
        ):
            assert await router.get_chat_status(key="for-main") == 200
            assert [headers.get("Authorization") for headers in other.headers] == [None]


async def test_hosted_fallback_serves_chat_while_embeddings_queue(tmp_path):
    (tmp_path / "key").write_text("paid")
    async with FakeBackend() as provider:
        provider.handler = respond_as_provider
        entry = {"api_type": "openai", "model_name": "mini", "api_base": f"{provider.url}/v1"}
        options = (
            f"--router-fallback={json.dumps({'name': 'gpt', 'hosted': entry})}",
            f"--fallback-key-file={tmp_path / 'key'}",
            "--api-keys=one",
        )
        async with start_router_without_pods(tmp_path, *options) as (router, api, pod):
            response = await router.post_chat(key="one", stream=True)
            assert response.headers["x-llmservice-fallback"] == "gpt"
            assert parse_events(await response.read())[-1]["choices"][0]["finish_reason"] == "stop"
            assert provider.headers[0]["Authorization"] == "Bearer paid"
            await router.wait_for_metric("completion_tokens_total", 3, service="gpt", key="key-1")
            assert await router.list_models(key="one") == ["main"]

            embedding = asyncio.ensure_future(
                router.http.post(
                    "/v1/embeddings", json={"input": "a"}, headers=build_auth_headers("one")
                )
            )
            await router.wait_for_metric("requests_waiting", 1)
            api.put(build_endpoint_slice(pod))
            assert (await embedding).status == 200
            assert len(provider.bodies) == len(pod.bodies) == 1


async def test_hosted_fallback_ignores_environment_and_requires_known_provider(monkeypatch):
    def build_option(api_type, url):
        entry = {"api_type": api_type, "model_name": "mini", "api_base": url}
        return json.dumps({"name": "gpt", "hosted": entry})

    monkeypatch.setenv("OPENAI_API_KEY", "the models own")
    async with FakeBackend() as provider:
        provider.handler = respond_as_provider
        async with RouterFallbackConfig.from_option(
            build_option("openai", f"{provider.url}/v1"), None
        ).target as catalog:
            body = bytearray(json.dumps({"messages": build_user_messages("Hi")}).encode())
            assert [part async for part in catalog.models["gpt"].generate_response(CHAT_PATH, body)]
        assert "Authorization" not in provider.headers[0]
    with pytest.raises(SettingError, match="'antropic' is not a provider's type"):
        RouterFallbackConfig.from_option(build_option("antropic", provider.url), None)


async def test_keyless_router_rejects_cross_site_non_json_post(tmp_path):
    async with FakeBackend() as provider:
        provider.handler = respond_as_provider
        entry = {"api_type": "openai", "model_name": "mini", "api_base": f"{provider.url}/v1"}
        fallback = f"--router-fallback={json.dumps({'name': 'gpt', 'hosted': entry})}"
        async with start_router_without_pods(tmp_path, fallback) as (router, _, _):
            body = {"model": "main", "messages": build_user_messages("Hi")}
            cross_site_headers = {"Sec-Fetch-Site": "cross-site"}
            for path in (CHAT_PATH, "/playground/chat"):
                response = await router.http.post(
                    path, data=json.dumps(body), headers=cross_site_headers
                )
                assert (await read_error(response))["code"] == "cross_site_request"
            assert not provider.bodies
            assert (
                await router.http.post(CHAT_PATH, json=body, headers=cross_site_headers)
            ).status == 200
            assert (await router.http.post(CHAT_PATH, data=json.dumps(body))).status == 200


async def test_router_scales_from_zero_for_translated_and_task_routes(tmp_path):
    async def respond_by_route(request, body):
        if request.path == CHAT_PATH:
            return await respond_as_provider(request, body)
        usage = {"prompt_tokens": 100}
        return web.json_response({"path": request.path, "count": 9, "usage": usage})

    async with start_router_without_pods(tmp_path, "--api-keys=one") as (router, api, pod):

        async def post(path, **content):
            response = await router.http.post(path, headers={"x-api-key": "one"}, **content)
            return await response.read()

        pod.handler, generation_paths = respond_by_route, (RESPONSES_PATH, MESSAGES_PATH)
        pending = asyncio.gather(
            post(COUNT_TOKENS_PATH, json=build_request(MESSAGES_PATH)),
            post("/v2/rerank", json={"query": "a", "documents": ["b"]}),
            post("/v1/audio/transcriptions", data={"file": io.BytesIO(b"audio")}),
            *(post(path, json=build_request(path, stream=True)) for path in generation_paths),
        )
        await router.wait_for_metric("demand", 5)
        await add_ready_pod(router, api, pod)
        count, ranking, transcript, *streams = await pending
        assert json.loads(count) == {"input_tokens": 9}
        assert json.loads(ranking)["path"] == "/v2/rerank"
        assert json.loads(transcript)["path"] == "/v1/audio/transcriptions"
        for path, stream in zip(generation_paths, streams, strict=True):
            assert summarize_result(parse_result(path, stream, is_stream=True)) == ("abc", 7, 3)
        assert {headers["Authorization"] for headers in pod.headers} == {"Bearer one"}
        await router.wait_for_metric("prompt_tokens_total", 2 * 100 + 2 * 7)


async def test_any_route_forwards_authenticated_requests_unparsed(tmp_path):
    async def handle_custom_route(request, body):
        if request.path == "/v1/responses":
            return await begin_stream(request, b"event: done\ndata: {}\n\n")
        status = int(request.headers.get("X-Status", 202))
        return web.Response(status=status, text=request.raw_path, headers={"Location": "/new"})

    port = reserve_free_port()
    options = "--any-route", "--api-keys=one", f"--public-port={port}"
    async with (
        start_router_without_pods(tmp_path, *options) as (router, api, pod),
        aiohttp.ClientSession(
            f"http://127.0.0.1:{port}", headers=build_auth_headers("one")
        ) as public_client,
    ):
        assert (await router.get("/version", key="one")).status == 503
        assert await router.get_metric("demand") == 0
        pod.handler, pod.get_responses = handle_custom_route, {"/version?a=1": "7"}
        await add_ready_pod(router, api, pod)
        assert (await router.get("/version?a=1")).status == 401
        assert await (await router.get("/version?a=1", key="one")).text() == "7"

        path = "/v1/audio/a%20b%3F?language=a%26b"
        response = await public_client.post(
            path, data=b"\xff", headers={"Content-Type": "audio/wav"}
        )
        assert (response.status, await response.text()) == (202, path)
        assert (pod.bodies, pod.headers[0]["Content-Type"]) == ([b"\xff"], "audio/wav")
        response = await public_client.post("/v1/responses", json={"stream": True})
        assert await response.read() == b"event: done\ndata: {}\n\n"
        assert pod.bodies[-1] == {"stream": True}
        for status in (302, 422, 429, 500):
            request_count, headers = len(pod.bodies), {"X-Status": str(status)}
            response = await public_client.post(
                "/v1/x", json={}, headers=headers, allow_redirects=False
            )
            assert (response.status, await response.text()) == (status, "/v1/x")
            assert (response.headers["Location"], len(pod.bodies)) == ("/new", request_count + 1)
        for private_path in ("/version?a=1", "/metrics/x", "/v1/%2e%2e%2fmetrics"):
            assert (await public_client.get(private_path)).status == 404


async def test_connection_open_past_drain_delay_accepts_one_more_request(tmp_path):
    proceed = asyncio.Event()

    async def pause_after_first_event(request, body):
        response = await begin_stream(request, encode_text_event("a"))
        await proceed.wait()
        await response.write(DONE_EVENT)
        return response

    async with start_router_without_pods(tmp_path, "--drain-delay=3") as (router, api, pod):
        pod.handler = pause_after_first_event
        await add_ready_pod(router, api, pod)
        address = router.url.removeprefix("http://").split(":")

        async def is_closed():
            try:
                (await asyncio.open_connection(*address))[1].close()
            except ConnectionError:
                return True

        reader, writer = await asyncio.open_connection(*address)
        request = b"POST %b HTTP/1.1\r\nHost: a\r\nContent-Length: 2\r\n\r\n{}" % CHAT_PATH.encode()
        writer.write(request)
        assert b"connection: close" not in await reader.readuntil(encode_text_event("a"))
        router.process.send_signal(signal.SIGTERM)
        await wait_until(is_closed)
        proceed.set()
        await reader.readuntil(b"0\r\n\r\n")
        writer.write(request)
        last_response = await reader.read()
        assert last_response.startswith(b"HTTP/1.1 200")
        assert b"connection: close" in last_response
        assert DONE_EVENT in last_response
        writer.close()
        assert await router.process.wait() == 0


def build_auth_headers(key):
    return {"Authorization": f"Bearer {key}"}


async def test_fallback_service_is_unused_until_it_has_a_pod(tmp_path_factory):
    async with start_router_without_pods(tmp_path_factory.mktemp("other")) as (
        other,
        other_api,
        other_pod,
    ):
        fallback = f"--router-fallback={json.dumps({'name': 'small', 'url': other.url})}"
        async with start_router_without_pods(tmp_path_factory.mktemp("own"), fallback) as (
            router,
            _,
            _,
        ):
            request_task = asyncio.create_task(router.post_chat())
            await router.wait_for_metric("requests_waiting", 1, service="main")
            assert await other.get_metric("demand") == 0

            other_api.put(build_endpoint_slice(other_pod))
            assert (await request_task).headers["x-llmservice-fallback"] == "small"
