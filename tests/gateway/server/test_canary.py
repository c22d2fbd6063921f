"""Router processes during a canary, with a fake API server and fake pods."""

import asyncio
import contextlib
import json
import math
from collections import Counter
from dataclasses import dataclass

import pytest

from llm_core.contracts.canary import (
    CANARY_ANNOTATION,
    FIRST_TOKEN,
    VERSION_HEADER,
    CanaryReport,
    CanaryRoute,
    compare_latency,
    parse_canary_reports,
)
from llm_core.contracts.container import PAUSED_HEADER
from llm_core.contracts.stream_resume import STREAM_METADATA_HEADER, encode_token_checkpoint
from tests.gateway.fake_api_server import POD_NAME, FakeApiServer, build_endpoint_slice
from tests.support.gateway import (
    CHAT_PATH,
    DONE_EVENT,
    FakeBackend,
    GatewayProcess,
    abort_connection,
    begin_stream,
    encode_event,
    encode_text_event,
    hang_forever,
    parse_events,
    read_error,
    respond_as_replica,
    respond_with_error,
    wait_until,
)
from tests.support.servers import build_user_messages

ROUTER_FLAGS = (
    *("--router-for=main", "--pods-service=pods", "--any-route"),
    *("--canary-service=canary", "--canary-lease=main"),
)


def build_service_slice(service_name, *pods):
    endpoint_slice = build_endpoint_slice(*pods, name=f"{service_name}-slice")
    endpoint_slice["metadata"]["labels"] = {"kubernetes.io/service-name": service_name}
    return endpoint_slice


def build_canary_service(route):
    metadata = {
        "name": "canary",
        "namespace": "team",
        "labels": {"kubernetes.io/service-name": ""},  # no watch of EndpointSlices selects it
        "annotations": {CANARY_ANNOTATION: route.to_json()},
    }
    return {"metadata": metadata}


async def post_chat(gateway, text="Hi", version=None, **fields):
    body = {"model": "main", "messages": build_user_messages(text), **fields}
    headers = {VERSION_HEADER: version} if version else {}
    return await gateway.http.post(CHAT_PATH, json=body, headers=headers)


async def get_result(gateway, *args, **fields):
    response = await post_chat(gateway, *args, **fields)
    await response.read()
    return response.status, response.headers.get(VERSION_HEADER)


@dataclass
class CanaryHarness:
    api: FakeApiServer
    router: GatewayProcess
    stable_pod: FakeBackend
    canary_pods: list[FakeBackend]

    @property
    def report(self):
        return parse_canary_reports(self.api.annotations).get(POD_NAME, CanaryReport())

    async def apply_route(self, weight, analysis_id="", canary_version="v2"):
        route = CanaryRoute("v1", canary_version, weight, analysis_id)
        self.api.put(build_canary_service(route))
        await wait_until(lambda: self.report.digest == route.digest)

    def set_canary_handler(self, handler):
        for pod in self.canary_pods:
            pod.handler = handler

    async def count_requests(self, version, outcome):
        return await self.router.get_metric(
            "version_requests_total", version=version, outcome=outcome
        )


@pytest.fixture
async def harness(tmp_path):
    """A router with one stable pod and three canary pods, and no route yet."""
    async with contextlib.AsyncExitStack() as stack:
        api = await stack.enter_async_context(FakeApiServer(tmp_path))
        stable_pod = await stack.enter_async_context(FakeBackend())
        canary_pods = [
            await stack.enter_async_context(FakeBackend(f"127.0.0.{index}", stable_pod.port))
            for index in (2, 3, 4)
        ]
        api.put(build_service_slice("pods", stable_pod, *canary_pods))
        api.put(build_service_slice("canary", *canary_pods))
        router = await stack.enter_async_context(api.create_gateway(*ROUTER_FLAGS))
        await router.wait_until_ready()
        await router.wait_for_metric("replicas_ready", 4)
        yield CanaryHarness(api, router, stable_pod, canary_pods)


async def test_conversations_follow_the_weight_and_keep_their_version_on_every_router(harness):
    async def get_canary_conversations(router, *later_messages):
        results = [
            await get_result(router, messages=[*build_user_messages(str(index)), *later_messages])
            for index in range(200)
        ]
        assert set(results) <= {(200, "v1"), (200, "v2")}
        return {index for index, (_, version) in enumerate(results) if version == "v2"}

    await harness.apply_route(10)
    first_step = await get_canary_conversations(harness.router)
    assert 10 <= len(first_step) <= 30
    assert sum(len(pod.bodies) for pod in harness.canary_pods) == len(first_step)

    second_turn = {"role": "assistant", "content": "abc"}, *build_user_messages("More")
    async with harness.api.create_gateway(*ROUTER_FLAGS, pod="router-2") as other_router:
        await other_router.wait_until_ready()
        await other_router.wait_for_metric("replicas_ready", 4)
        assert await get_canary_conversations(other_router, *second_turn) == first_step

    await harness.apply_route(50)
    second_step = await get_canary_conversations(harness.router)
    assert first_step < second_step
    assert 80 <= len(second_step) <= 120
    assert await harness.router.get_metric("version_weight", version="v2") == 50

    embeddings = [await harness.router.http.post("/v1/embeddings", json={}) for _ in range(40)]
    assert {response.headers[VERSION_HEADER] for response in embeddings} == {"v1", "v2"}

    await harness.apply_route(51)  # a new route is reported at once, with the current statistics
    assert harness.report.stable.requests + harness.report.canary.requests == 440
    await harness.apply_route(51, analysis_id="next")
    assert harness.report.stable.requests + harness.report.canary.requests == 0

    await harness.apply_route(0, canary_version="v3")
    assert 'version="v2"' not in await (await harness.router.get("/metrics/router")).text()
    harness.api.delete("canary")
    await wait_until(lambda: POD_NAME not in parse_canary_reports(harness.api.annotations))
    assert await get_result(harness.router, version="canary") == (200, None)


async def test_header_selects_a_version_without_fallback_also_through_a_gateway(harness):
    await harness.apply_route(0)
    async with GatewayProcess(f"--backend=main={harness.router.url}") as gateway:
        names = None, "stable", "v1", "canary", "v2"
        versions = [(await get_result(gateway, version=name))[1] for name in names]
        assert versions == ["v1", "v1", "v1", "v2", "v2"]
        response = await post_chat(gateway, version="v3")
        assert response.status == 400
        assert "stable, canary, v1 or v2" in (await read_error(response))["message"]
        harness.set_canary_handler(respond_with_error(500))
        assert await get_result(gateway, version="canary") == (500, "v2")

    assert len(harness.stable_pod.bodies) == 3
    harness.stable_pod.handler = respond_with_error(500)
    harness.set_canary_handler(respond_as_replica)
    assert await get_result(harness.router) == (500, "v1")  # weight 0 excludes the canary
    await harness.apply_route(1)
    assert (harness.report.stable.requests, harness.report.canary.requests) == (2, 0)
    await wait_until(lambda: '"version":"v2"' in harness.router.log)


async def test_failed_request_is_served_by_the_other_version_and_counts_against_its_own(harness):
    router = harness.router
    await harness.apply_route(100)
    for handler in abort_connection, *map(respond_with_error, (500, 404, 429)):
        harness.set_canary_handler(handler)
        assert await get_result(router) == (200, "v1")
    assert await harness.count_requests("v2", "error") == 3
    assert await harness.count_requests("v2", "unavailable") == 1

    harness.set_canary_handler(respond_with_error(500))
    assert (await router.http.post("/custom")).status == 500  # passthrough is not retried on 500

    harness.set_canary_handler(respond_with_error(400))
    harness.stable_pod.handler = respond_with_error(400)
    assert (await get_result(router))[0] == 400  # the client's fault, so it is not counted

    for pod in harness.stable_pod, *harness.canary_pods:
        pod.reset()
        pod.handler = abort_connection
    assert (await get_result(router))[0] == 502
    assert sum(len(pod.bodies) for pod in (harness.stable_pod, *harness.canary_pods)) == 2

    harness.set_canary_handler(hang_forever)
    request_task = asyncio.create_task(post_chat(router))
    await wait_until(lambda: any(pod.in_flight_count for pod in harness.canary_pods))
    request_task.cancel()
    await router.wait_for_metric("demand", 0)

    harness.stable_pod.reset()
    harness.api.put(build_service_slice("pods", harness.stable_pod))
    await router.wait_for_metric("replicas_ready", 1)
    assert await get_result(router) == (200, "v1")
    assert await get_result(router, version="canary") == (503, "v2")

    await harness.apply_route(0)
    stable, canary = harness.report.stable, harness.report.canary
    assert (canary.requests, canary.errors, canary.unavailable) == (8, 5, 3)
    assert (stable.requests, stable.errors, stable.unavailable) == (6, 1, 0)
    assert not stable.latency  # a second attempt's is not comparable

    harness.api.put(build_service_slice("pods", *harness.canary_pods))
    await router.wait_for_metric("replicas_ready", 3)
    harness.set_canary_handler(respond_as_replica)
    assert await get_result(router) == (200, "v2")


async def test_wait_for_an_engine_restart_is_neither_a_hang_nor_latency(harness):
    pod = harness.canary_pods[0]
    pod.probe_headers = {PAUSED_HEADER: "1"}
    for pods in ([], [pod]):  # a replica is probed before it is ready again
        harness.api.put(build_service_slice("pods", harness.stable_pod, *pods))
        await harness.router.wait_for_metric("replicas_ready", 1 + len(pods))
    await harness.apply_route(100)
    assert await get_result(harness.router) == (200, "v2")

    pod.handler = hang_forever
    request_task = asyncio.create_task(get_result(harness.router))
    await wait_until(lambda: len(pod.bodies) == 2)
    request_task.cancel()
    await harness.router.wait_for_metric("demand", 0)
    await harness.apply_route(0)
    canary = harness.report.canary
    assert (canary.requests, canary.unavailable, bool(canary.latency)) == (1, 0, False)


async def test_stream_resumes_on_its_own_version_or_on_one_with_the_same_fingerprint(harness):
    def create_handler(resume_digest, *, can_resume=True):
        metadata = {"id": "a", "created": 1, "prompt_tokens": 1, "seal": resume_digest}
        headers = {STREAM_METADATA_HEADER: json.dumps(metadata)}

        async def respond(request, body):
            resume = body["stream_options"]["resume"]
            if not resume:
                first = encode_text_event("a") + encode_token_checkpoint([1])
                return await begin_stream(request, first, headers=headers)
            if not can_resume or resume["opening"]["seal"] != resume_digest:
                return await respond_with_error(409, "cannot_resume")(request, body)
            rest = encode_text_event("b") + DONE_EVENT + encode_token_checkpoint([2])
            return await begin_stream(request, rest, headers=headers)

        return respond

    async def read_stream():
        return await (await post_chat(harness.router, stream=True)).read()

    await harness.apply_route(100)
    harness.set_canary_handler(create_handler("new"))
    assert len(parse_events(await read_stream())) == 2
    assert not harness.stable_pod.bodies

    harness.set_canary_handler(create_handler("new", can_resume=False))
    harness.stable_pod.handler = create_handler("old")
    assert b"no other could resume" in await read_stream()
    assert await harness.count_requests("v1", "error") == 0
    harness.stable_pod.handler = create_handler("new")
    assert len(parse_events(await read_stream())) == 2
    assert await harness.count_requests("v2", "error") == 3


async def test_error_event_in_a_stream_that_cannot_resume_counts_as_an_error(harness):
    metadata = json.dumps({"id": "a", "created": 1, "prompt_tokens": 1, "seal": None})
    failure = encode_event({"error": {"message": "no"}}) + DONE_EVENT
    success = encode_text_event('"error": {') + DONE_EVENT
    await harness.apply_route(100)
    for events, headers in (
        (failure, {STREAM_METADATA_HEADER: metadata}),
        (failure, {}),
        (success, {}),
    ):
        harness.set_canary_handler(
            lambda request, _, events=events, headers=headers: begin_stream(
                request, events, headers=headers
            )
        )
        assert await get_result(harness.router, stream=True) == (200, "v2")
    await harness.router.wait_for_metric("version_requests_total", 3, version="v2")
    assert await harness.count_requests("v2", "error") == 2


async def test_report_has_the_latency_of_each_version(harness):
    async def respond_slowly(request, body):
        await asyncio.sleep(0.2)
        return await respond_as_replica(request, body)

    await harness.apply_route(50)
    harness.set_canary_handler(respond_slowly)
    results = await asyncio.gather(
        *(get_result(harness.router, f"{index:03}", stream=True) for index in range(20))
    )
    await wait_until(lambda: harness.report.stable.requests + harness.report.canary.requests == 20)
    canary_count = Counter(results)[200, "v2"]
    comparison = compare_latency(harness.report.stable, harness.report.canary, FIRST_TOKEN)
    assert comparison.sample_count == min(canary_count, 20 - canary_count)
    (moments,) = (item for name, item in harness.report.canary.latency.items() if "ttft" in name)
    assert math.exp(moments.mean) >= 0.19
    assert (
        await harness.router.get_metric("version_first_token_seconds_count", version="v2")
        == canary_count
    )
