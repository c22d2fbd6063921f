"""A model pool's router process, with a fake API server and fake pods."""

import asyncio
import json
import signal
from dataclasses import dataclass

import aiohttp
import pytest
from aiohttp import web
from msgspec.structs import replace

from llm_core.contracts import model_pool, pool_routes
from llm_core.contracts.cache_scope import SCOPE_HEADER
from llm_core.contracts.canary import VERSION_HEADER, CanaryRoute
from llm_core.contracts.model_pool import DESCRIPTOR_HEADER
from llm_core.contracts.pool_routes import LoadResult, PodModels
from llm_core.contracts.stream_resume import STREAM_METADATA_HEADER, encode_token_checkpoint
from llm_core.errors import GenerationFailedError
from tests.gateway.fake_api_server import (
    POD_NAME,
    FakeApiServer,
    build_pool_endpoint_slice,
    build_route,
    build_route_service,
    build_version,
)
from tests.support.gateway import (
    CHAT_PATH,
    DONE_EVENT,
    FakeBackend,
    GatewayProcess,
    abort_connection,
    begin_stream,
    encode_text_event,
    parse_events,
    read_error,
    respond_as_replica,
    respond_with_error,
    wait_until,
)
from tests.support.servers import build_user_messages


def set_model_states(pod, **states):
    models = {
        model_pool.get_model_key(f"descriptor-{name}"): {"name": name, "state": state}
        for name, state in states.items()
    }
    pod.get_responses[model_pool.STATUS_PATH] = json.dumps({"models": models})


@dataclass
class PoolHarness:
    api: FakeApiServer
    router: GatewayProcess
    pods: list[FakeBackend]
    http: aiohttp.ClientSession

    @property
    def report(self):
        reports = pool_routes.parse_router_reports(self.api.annotations)
        return reports.get(POD_NAME, pool_routes.RouterReport())

    async def apply_route(self, name, route):
        self.api.put(build_route_service(name, route, "a10"))
        await wait_until(lambda: getattr(self.report.routes.get(name), "digest", 0) == route.digest)
        return route

    async def post_chat(self, port, key=None, **headers):
        headers |= {"Authorization": f"Bearer {key}"} if key else {}
        body = {"messages": build_user_messages("Hi")}
        response = await self.http.post(
            f"http://127.0.0.1:{port}{CHAT_PATH}", json=body, headers=headers
        )
        await response.read()
        return response

    async def get_statuses(self, port, *keys):
        return [(await self.post_chat(port, key)).status for key in keys]


@pytest.fixture
async def pool(tmp_path):
    (tmp_path / "keys").mkdir()
    for name, key in {"a.alice": "key-a", "b.bob": "key-b", "a-b.carol": "key-ab"}.items():
        (tmp_path / "keys" / name).write_text(key)
    flags = "--router-for=a10-pool", "--pods-service=pods", "--lease=a10", "--pool=a10"
    async with (
        FakeApiServer(tmp_path) as api,
        FakeBackend() as first,
        FakeBackend("127.0.0.2", first.port) as second,
        api.create_gateway(*flags, f"--pool-keys-dir={tmp_path / 'keys'}") as router,
        aiohttp.ClientSession() as http,
    ):
        api.put(build_pool_endpoint_slice(first, second))
        await router.wait_for_metric("replicas_ready", 2)
        yield PoolHarness(api, router, [first, second], http)


async def test_keys_limits_and_metrics_apply_to_one_service(pool):
    a = await pool.apply_route("a", build_route("a", requires_api_key=True, requests_per_minute=1))
    b = await pool.apply_route("b", build_route("b", requires_api_key=True))
    c = await pool.apply_route("c", build_route("c", requires_api_key=True))
    statuses = await pool.get_statuses(a.port, None, "key-b", "key-ab", "key-a", "key-a")
    assert statuses == [401, 401, 401, 200, 429]
    assert await pool.get_statuses(b.port, "key-a", "key-b", "key-b") == [401, 200, 200]
    assert await pool.get_statuses(c.port, None, "key-a") == [401, 401]  # it has no key yet
    assert await pool.router.get_chat_status() == 404
    assert (await pool.router.get("/v1/models")).status == 404

    await pool.post_chat(b.port, "key-b", **{DESCRIPTOR_HEADER: "descriptor-a"})
    sent = [headers for pod in pool.pods for headers in pod.headers]
    assert sorted(headers[DESCRIPTOR_HEADER][-1] for headers in sent) == list("abbb")
    assert len({headers[SCOPE_HEADER] for headers in sent}) == 2
    assert not any("Authorization" in headers for headers in sent)

    metrics = await (await pool.http.get(f"http://127.0.0.1:{a.port}/metrics")).text()
    assert 'service="a"' in metrics
    assert 'service="b"' not in metrics
    assert await pool.router.get_metric("prompt_tokens_total", service="b", key="bob") == 21

    await pool.apply_route("a", replace(a, requests_per_minute=None))
    assert await pool.get_statuses(a.port, "key-a", "key-a") == [200, 200]
    await pool.apply_route("c", replace(c, requires_api_key=False))
    assert await pool.get_statuses(c.port, None) == [200]
    rejected = await pool.post_chat(c.public_port)
    assert (rejected.status, rejected.headers["Connection"]) == (503, "close")


async def test_requests_prefer_loaded_then_cached_replica_and_spread_when_busy(pool):
    first, second = pool.pods
    set_model_states(first, a="loaded", b="on_disk")
    set_model_states(second, a="cached", b="cached")
    a, b = [await pool.apply_route(name, build_route(name)) for name in "ab"]
    expected = {first.host: PodModels(loaded=("a",)), second.host: PodModels(cached=("a", "b"))}
    await wait_until(lambda: pool.report.pods == expected)
    for route in (a, a, a, b):
        await pool.post_chat(route.port)
    assert (len(first.bodies), len(second.bodies)) == (3, 1)

    release = asyncio.Event()

    async def respond_when_released(request, body):
        await release.wait()
        return await respond_as_replica(request, body)

    first.handler = second.handler = respond_when_released
    requests = asyncio.gather(*(pool.post_chat(a.port) for _ in range(12)))
    await wait_until(lambda: first.in_flight_count + second.in_flight_count == 12)
    assert second.in_flight_count

    # Removing a service, and then draining the router, lets its requests finish.
    pool.api.delete("a")
    await wait_until(lambda: "a" not in pool.report.routes)
    first.handler, second.handler = respond_as_replica, abort_connection
    assert await pool.get_statuses(b.port, None) == [200]
    with pytest.raises(aiohttp.ClientConnectorError):
        await pool.post_chat(a.port, Connection="close")
    pool.router.process.send_signal(signal.SIGTERM)
    await wait_until(lambda: "Draining" in pool.router.log)
    release.set()
    assert {response.status for response in await requests} == {200}
    assert await pool.router.process.wait() == 0


async def test_candidate_gets_a_trial_load_and_no_requests(pool):
    async def load_model(request, body):
        if request.path != model_pool.LOAD_PATH:
            return web.json_response({"descriptor": request.headers[DESCRIPTOR_HEADER]})
        if request.headers[DESCRIPTOR_HEADER] == "descriptor-good":
            return web.json_response({})
        error = {"message": "truncated", "code": model_pool.LOAD_FAILED_CODE}
        return web.json_response({"error": error}, status=503)

    for pod in pool.pods:
        pod.handler = load_model
    route = build_route("a", serving=None, candidate=build_version("bad"))
    await pool.apply_route("a", route)
    await wait_until(lambda: pool.report.routes["a"].results == (LoadResult("bad", "truncated"),))
    await pool.apply_route("a", replace(route, candidate=None, has_failed=True))
    assert (await read_error(await pool.post_chat(route.port)))["code"] == "model_load_failed"
    response = await pool.http.get(f"http://127.0.0.1:{route.port}/playground/models")
    [model] = (await response.json())["models"]
    assert (model["is_down"], model["is_asleep"]) == (True, False)

    await pool.apply_route("a", replace(route, candidate=build_version("good")))
    queued_request = asyncio.create_task(pool.post_chat(route.port))
    await wait_until(lambda: pool.report.routes["a"].results == (LoadResult("good"),))
    await pool.router.wait_for_metric("requests_waiting", 1, service="a")
    await pool.apply_route("a", replace(route, serving=build_version("good")))
    for response in (await queued_request, await pool.post_chat(route.port)):
        assert await response.json() == {"descriptor": "descriptor-good"}


async def test_request_for_overwritten_files_waits_for_the_next_version(pool):
    async def respond(request, body):
        if (descriptor := request.headers[DESCRIPTOR_HEADER]) == "descriptor-new":
            return web.json_response({"descriptor": descriptor})
        message = "the model files changed: their fingerprint is bb"
        error = {"message": message, "code": model_pool.LOAD_FAILED_CODE}
        return web.json_response({"error": error}, status=503)

    async def post_chat_before_update(**changes):
        await pool.apply_route("a", route)
        request = asyncio.create_task(pool.post_chat(route.port))
        await pool.router.wait_for_metric("requests_waiting", 1, service="a")
        await pool.apply_route("a", replace(route, **changes))
        return await request

    for pod in pool.pods:
        pod.handler = respond
    route = build_route("a")
    response = await post_chat_before_update(serving=build_version("new"))
    assert await response.json() == {"descriptor": "descriptor-new"}
    response = await post_chat_before_update(has_failed=True)
    assert (response.status, "files changed" in await response.text()) == (503, True)


@pytest.mark.parametrize(("status", "code"), [(400, None), (500, GenerationFailedError.code)])
async def test_error_from_a_pod_that_has_the_overwritten_version_is_not_queued(pool, status, code):
    async def respond(request, body):
        if sum(len(pod.headers) for pod in pool.pods) > 1:
            return await respond_with_error(status, code)(request, body)
        message = "the model files changed: their fingerprint is bb"
        error = {"message": message, "code": model_pool.LOAD_FAILED_CODE}
        return web.json_response({"error": error}, status=503)

    for pod in pool.pods:
        pod.handler = respond
    route = await pool.apply_route("a", build_route("a"))
    response = await asyncio.wait_for(pool.post_chat(route.port), 30)
    assert response.status == status
    assert [len(pod.headers) for pod in pool.pods] == [1, 1]


async def test_resumed_stream_keeps_the_version_that_it_started_with(pool):
    metadata = {"id": "1", "created": 1, "prompt_tokens": 1, "seal": "digest"}
    headers, crash = {STREAM_METADATA_HEADER: json.dumps(metadata)}, asyncio.Event()

    async def stream_until_crash(request, body):
        event = encode_text_event(request.headers[DESCRIPTOR_HEADER])
        if body["stream_options"]["resume"]:
            events = event + DONE_EVENT, encode_token_checkpoint([2])
            return await begin_stream(request, *events, headers=headers)
        await begin_stream(request, event, encode_token_checkpoint([1]), headers=headers)
        await crash.wait()
        return await abort_connection(request, body)

    for pod in pool.pods:
        pod.handler = stream_until_crash
    route = await pool.apply_route("a", build_route("a"))
    body = {"messages": build_user_messages("Hi"), "stream": True}
    response = await pool.http.post(f"http://127.0.0.1:{route.port}{CHAT_PATH}", json=body)
    await pool.apply_route("a", replace(route, serving=build_version("new")))
    crash.set()
    events = parse_events(await response.read())
    assert [event["choices"][0]["delta"]["content"] for event in events] == ["descriptor-a"] * 2
    assert await pool.router.get_metric("resumes_total", service="a") == 1


@pytest.mark.parametrize(
    ("size_flags", "expected_state"), [((), "is_asleep"), (("--pool-fixed-size",), "is_down")]
)
async def test_pool_without_pods_is_asleep_only_if_it_autoscales(
    tmp_path, size_flags, expected_state
):
    flags = "--router-for=a10-pool", "--pods-service=pods", "--lease=a10", "--pool=a10"
    async with (
        FakeApiServer(tmp_path) as api,
        api.create_gateway(*flags, f"--pool-keys-dir={tmp_path}", *size_flags) as router,
        aiohttp.ClientSession() as http,
    ):
        route = await PoolHarness(api, router, [], http).apply_route("a", build_route("a"))
        response = await http.get(f"http://127.0.0.1:{route.port}/playground/models")
        [model] = (await response.json())["models"]
    assert [state for state in ("is_asleep", "is_down") if model[state]] == [expected_state]


async def test_canary_splits_requests_between_two_descriptors_on_the_same_pods(pool):
    failing_descriptors = set()

    async def respond(request, body):
        is_failing = request.headers[DESCRIPTOR_HEADER] in failing_descriptors
        return web.json_response({}, status=500 if is_failing else 200)

    async def get_versions(count, **headers):
        versions = []
        for index in range(count):
            response = await pool.http.post(
                f"http://127.0.0.1:{route.port}{CHAT_PATH}",
                json={"messages": build_user_messages(str(index))},
                headers=headers,
            )
            assert response.status == 200
            versions.append(response.headers[VERSION_HEADER])
        return versions

    for pod in pool.pods:
        pod.handler = respond
        set_model_states(pod, old="loaded")
    canary = CanaryRoute("old", "new", 30)
    route = build_route("old", candidate=build_version("new"), canary=canary)
    await pool.apply_route("a", route)
    await wait_until(lambda: pool.report.routes["a"].results)  # the trial load
    for pod in pool.pods:
        pod.headers.clear()
    versions = await get_versions(100)
    assert 20 <= versions.count("new") <= 40
    descriptors = [headers[DESCRIPTOR_HEADER] for pod in pool.pods for headers in pod.headers]
    assert sorted(descriptors) == sorted(f"descriptor-{version}" for version in versions)
    assert await get_versions(3, **{VERSION_HEADER: "canary"}) == ["new"] * 3

    failing_descriptors.add("descriptor-new")
    assert await get_versions(100) == ["old"] * 100
    await pool.apply_route("a", replace(route, canary=replace(canary, weight=0)))
    report, new_count = pool.report.routes["a"].canary, versions.count("new")
    assert (report.canary.requests, report.canary.errors) == (2 * new_count, new_count)
    assert report.stable.latency
    assert not report.canary.latency  # it would include the time to load the model
    labels = {"service": "a", "version": "new", "outcome": "error"}
    assert await pool.router.get_metric("version_requests_total", **labels) == new_count

    await pool.apply_route("a", replace(route, canary=None, candidate=None))
    assert VERSION_HEADER not in (await pool.post_chat(route.port)).headers
    assert pool.report.routes["a"].canary is None
