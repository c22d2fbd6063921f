"""Usage, from real routers to `llmservice usage`, on a real API server with real Roles."""

import asyncio
import contextlib
import json
import ssl
from collections import Counter

import aiohttp
import pytest
from aiohttp import web
from msgspec.structs import replace

from llm_core.contracts.pool_routes import parse_route, parse_router_reports
from llm_core.usage.counts import Series, UsageCounts, sum_by_group
from llm_core.usage.ledger import parse_ledger
from llm_gateway.access.usage_meter import UsageMeter
from llm_gateway.discovery.kube_client import InClusterClient, ServiceAccount
from llm_gateway.discovery.usage_writer import UsageWriter
from llm_operator.kube.accessors import get_name
from llm_operator.state.pool import PoolState
from tests.gateway.fake_api_server import (
    FakeApiServer,
    build_pool_endpoint_slice,
    build_route,
    build_route_service,
)
from tests.operator.fake_router import build_routed_service
from tests.operator.manifest_builders import PVC_SOURCE, SERVICE_NAME, build_env
from tests.support.gateway import (
    CHAT_PATH,
    USAGE,
    FakeBackend,
    respond_as_provider,
    respond_with_error,
    wait_until,
)
from tests.support.llmservices import build_pool, build_pooled_service
from tests.support.servers import build_user_messages
from tests.support.shell import is_command_successful, wait_for

WEB = Series("web", "qwen")
# The pod's own addresses, which a test replaces.
OMITTED_FLAGS = ("--host=", "--public-port=", "--drain-delay=", "--peers-service=")


class UsageProxy(FakeApiServer):
    """Forwards LLMUsage requests to the real API server, which would reject loopback endpoints."""

    def __init__(self, directory, control_plane, kubectl):
        super().__init__(directory)
        self.patch_count = 0
        self.drops_patch_responses = False
        self._control_plane, self._kubectl = control_plane, kubectl

    def use_router_account(self):
        """Wait for the operator's objects, and return the routers' flags."""
        selector = "--selector=app.kubernetes.io/component=router"
        (routers,) = wait_for(
            "routers", lambda: self._kubectl.list_objects("deployments", selector)
        )
        self.account_name = get_name(routers)
        (self.directory / "token").write_text(self._kubectl("create", "token", self.account_name))
        (self.directory / "namespace").write_text(self._kubectl.namespace)
        self.account = ServiceAccount.from_pod(self.directory, self.environ)
        (container,) = routers["spec"]["template"]["spec"]["containers"]
        return [flag for flag in container["args"] if not flag.startswith(OMITTED_FLAGS)]

    async def _handle_request(self, request):
        if self.is_down or "/llmusages/" not in request.path:
            return await super()._handle_request(request)
        plane = self._control_plane
        tls = ssl.create_default_context(cafile=plane.ca_certificate)
        tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
        async with (
            aiohttp.ClientSession(f"https://{plane.address}:{plane.port}") as session,
            session.request(
                request.method,
                request.path_qs,
                data=await request.read(),
                headers={name: request.headers[name] for name in ("Authorization", "Content-Type")},
                ssl=tls,
            ) as response,
        ):
            body = await response.read()
        self.patch_count += request.method == "PATCH"
        if request.method == "PATCH" and self.drops_patch_responses:
            request.transport.abort()
        return web.Response(status=response.status, body=body)


@pytest.fixture
async def api(installation, kubectl, tmp_path):
    async with UsageProxy(tmp_path, installation.control_plane, kubectl) as proxy:
        yield proxy


def read_usage(kubectl, name=SERVICE_NAME):
    if not (resource := kubectl.get("llmusage", name)):
        return {}
    ledger = parse_ledger(resource["data"])
    tables = map(ledger.read_period, ledger.periods)
    return sum_by_group(row for table in tables for row in table.items())


def parse_request_counts(output):
    """Return the requests by service, key and model, asserting each row's tokens."""
    rows = json.loads(output)["usage"]
    for row in rows:
        assert {name: row[name] / row["requests"] for name in USAGE} == USAGE
    return {(row["service"], row["key"], row["model"]): row["requests"] for row in rows}


async def stop_router(router):
    router.process.terminate()
    assert await router.process.wait() == 0


async def test_totals_match_the_clients_across_a_crash_an_outage_and_restarts(
    installation, kubectl, api, run_llm
):
    kubectl.apply(
        build_routed_service(
            model=PVC_SOURCE | {"adapters": [{"name": "sql", "path": "sql"}]},
            env=build_env(MODEL_ID="qwen"),
            router={"limits": {"keys": [{"name": "key-3", "requestsPerMinute": 1}]}},
        )
    )
    flags = *api.use_router_account(), "--api-keys=one,two,three"
    expected = Counter()

    async def send_request(router, key_number, model, path=CHAT_PATH, **fields):
        body = {"messages": build_user_messages("Hi"), "max_tokens": 9} | fields
        headers = {"Authorization": f"Bearer {('one', 'two', 'three')[key_number - 1]}"}
        async with router.http.post(
            path, json={"model": model} | body, headers=headers
        ) as response:
            await response.read()
        expected[SERVICE_NAME, f"key-{key_number}", model or "qwen"] += response.ok
        return response.status

    async def send_load(router):
        requests = [
            send_request(router, 1 + index % 2, (None, "qwen", "sql")[index % 3], stream=index < 9)
            for index in range(30)
        ]
        requests += [
            send_request(router, 1, None, path) for path in ("/v1/embeddings", "/v1/messages")
        ]
        assert set(await asyncio.gather(*requests)) == {200}

    async with FakeBackend() as backend, contextlib.AsyncExitStack() as exit_stack:
        backend.handler = respond_as_provider
        api.put(build_pool_endpoint_slice(backend))
        crashing, draining, idle = await asyncio.gather(
            *(exit_stack.enter_async_context(api.create_gateway(*flags)) for _ in range(3))
        )
        await idle.wait_until_ready()
        await stop_router(idle)
        assert api.patch_count == 0
        assert "No usage" in run_llm("usage", SERVICE_NAME)

        async def has_stored_all_requests():
            stored = await asyncio.to_thread(read_usage, kubectl)
            return sum(counts.requests for counts in stored.values()) == expected.total()

        await asyncio.gather(send_load(crashing), send_load(draining))
        await wait_until(has_stored_all_requests)
        crashing.process.kill()

        api.start_outage()
        await send_load(draining)
        assert [await send_request(draining, 3, None) for _ in range(2)] == [200, 429]
        headers = {"Authorization": "Bearer one"}
        assert (await draining.http.post("/tokenize", json={}, headers=headers)).ok  # unmetered
        backend.handler = respond_with_error(400)
        assert await send_request(draining, 1, None) == 400
        draining.process.terminate()
        await wait_until(lambda: "Cannot write the LLMUsage" in draining.log)
        api.is_down = False
        assert await draining.process.wait() == 0

    assert parse_request_counts(run_llm("usage", f"llm/{SERVICE_NAME}", "-ojson")) == expected
    assert f"did you mean {SERVICE_NAME}" in run_llm("usage", f"{SERVICE_NAME}x", exit_code=1)
    assert "llmusages" not in (installation.directory / "audit.log").read_text()

    account = f"--as=system:serviceaccount:{kubectl.namespace}:{api.account_name}"
    for action in ("get llmusages/other", "patch llmusages/other", "create llmusages"):
        command = kubectl.build_command("auth", "can-i", account, *action.split())
        assert not is_command_successful(*command)
    kubectl("delete", "llm", SERVICE_NAME)
    wait_for("garbage collection", lambda: not kubectl.get("llmusage", SERVICE_NAME))


async def test_pool_router_stores_and_limits_each_service_separately(
    kubectl, api, run_llm, tmp_path
):
    limits = {"keys": [{"name": name, "requestsPerMinute": 2} for name in ("anonymous", "typo")]}
    kubectl.apply(build_pool("a10", storage=PVC_SOURCE))
    kubectl.apply(build_pooled_service("a", "a10", "a", preflight=False, router={"limits": limits}))
    kubectl.apply(build_pooled_service("b", "a10", "b", preflight=False))
    flags, ports = (*api.use_router_account(), f"--pool-keys-dir={tmp_path}"), {}
    for name in "ab":
        service = wait_for("the route", lambda name=name: kubectl.get("service", name))
        local_route = build_route(name)
        route = parse_route(service["metadata"]["annotations"])
        route = replace(route, port=local_route.port, serving=local_route.serving, candidate=None)
        api.put(build_route_service(name, route, "a10"))
        ports[name] = route.port

    async def respond_with_model_name(request, body):
        return web.json_response({"model": "b-v2", "choices": [], "usage": USAGE})

    async def get_status(name):
        url = f"http://127.0.0.1:{ports[name]}{CHAT_PATH}"
        async with aiohttp.request("POST", url, json={"model": "any-name"}) as response:
            return response.status

    async with FakeBackend() as backend, api.create_gateway(*flags) as router:
        api.put(build_pool_endpoint_slice(backend))
        await router.wait_until_ready()
        assert [await get_status(name) for name in "aaabbb"] == [200, 200, 429, 200, 200, 200]
        backend.handler = respond_with_model_name
        assert await get_status("b") == 200
        await wait_until(lambda: "typo" in str(api.annotations))
        (report,) = parse_router_reports(api.annotations).values()
        pool = PoolState(None, [report.routes])
        assert [pool.get_unknown_key_names(name) for name in "ab"] == [{"typo"}, set()]
        await stop_router(router)

    assert parse_request_counts(run_llm("usage", "pool/a10", "-ojson")) == {
        ("a", "anonymous", "a"): 2,
        ("b", "anonymous", "b"): 3,
        ("b", "anonymous", "b-v2"): 1,
    }
    (owner,) = kubectl.get("llmusage", "b")["metadata"]["ownerReferences"]
    assert owner["uid"] == kubectl.get("llm", "b")["metadata"]["uid"]


@pytest.mark.parametrize("is_hosted", [True, False])
async def test_fallback_is_counted_only_if_it_has_no_routers_of_its_own(kubectl, api, is_hosted):
    kubectl.apply(build_routed_service())
    flags = api.use_router_account()
    async with FakeBackend() as backend:
        backend.handler = respond_as_provider
        hosted = {"api_type": "openai", "model_name": "spare", "api_base": f"{backend.url}/v1"}
        fallback = {"name": "spare"} | ({"hosted": hosted} if is_hosted else {"url": backend.url})
        async with api.create_gateway(
            *flags, f"--router-fallback={json.dumps(fallback)}"
        ) as router:
            assert await router.get_chat_status() == 200
            await stop_router(router)
    assert read_usage(kubectl) == ({("anonymous", "spare"): (1, 7, 3)} if is_hosted else {})


async def test_writers_add_each_batch_once(kubectl, api, caplog):
    kubectl.apply(build_routed_service())
    api.use_router_account()
    uid = kubectl.get("llm", SERVICE_NAME)["metadata"]["uid"]
    meters = [UsageMeter(["qwen"]) for _ in range(4)]

    async with InClusterClient(api.account) as client:
        writers = [UsageWriter(client, SERVICE_NAME, uid, meter) for meter in meters]

        async def add_request_to_each_writer():
            for meter in meters:
                meter.record_usage(WEB, UsageCounts(1, 7, 3))
            return await asyncio.gather(*(writer.flush_usage() for writer in writers))

        for _ in range(2):  # they race to create the resource, and then to update it
            assert all(await add_request_to_each_writer())
        assert read_usage(kubectl)[WEB] == (8, 56, 24)

        api.drops_patch_responses = True  # one patch is applied, and the others conflict
        assert not any(await add_request_to_each_writer())
        assert read_usage(kubectl)[WEB].requests > 8
        api.drops_patch_responses = False
        assert all(await add_request_to_each_writer())
        assert read_usage(kubectl)[WEB].requests == 16

        before = kubectl.get("llmusage", SERVICE_NAME)
        assert await writers[0].flush_usage()
        assert kubectl.get("llmusage", SERVICE_NAME) == before

        meters[0].record_usage(WEB, UsageCounts(1, 7, 3))
        assert not await UsageWriter(client, SERVICE_NAME, "other-uid", meters[0]).flush_usage()
        assert "belongs to another LLMService" in caplog.text

        (encoded_period, *_) = before["data"]["periods"].values()
        later_data = {"formatVersion": 2, "periods": {"2020-01": encoded_period}}
        kubectl.patch("llmusage", SERVICE_NAME, {"data": later_data})
        assert not any(await add_request_to_each_writer())
        assert "formatVersion is 2" in caplog.text
        kubectl.patch("llmusage", SERVICE_NAME, {"data": {"formatVersion": 1}})
        assert all(await add_request_to_each_writer())
        assert read_usage(kubectl)[WEB].requests == 24  # without the expired period

        kubectl("delete", "llmusage", SERVICE_NAME)
        assert all(await add_request_to_each_writer())
        assert read_usage(kubectl)[WEB].requests == 4
