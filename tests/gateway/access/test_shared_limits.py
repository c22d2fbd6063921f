"""Several router processes enforce one set of limits."""

import asyncio
import contextlib
import json
import signal
import time
import uuid

import aiohttp
from aiohttp import web

from llm_core.contracts.pool_routes import POOL_LABEL
from llm_gateway.access.shared_limits import TOKEN_HEADER
from tests.gateway.fake_api_server import (
    FakeApiServer,
    build_pool_endpoint_slice,
    build_route,
    build_route_service,
)
from tests.support.control_plane import reserve_free_port
from tests.support.gateway import (
    CHAT_PATH,
    FakeBackend,
    hang_forever,
    respond_as_replica,
    wait_until,
)

SERVICE_LABEL = "kubernetes.io/service-name"


class RouterGroup:
    """Router N listens on 127.0.0.N, and all have one peer port, as pods do."""

    def __init__(self, api, backend, exit_stack, flags):
        self.backend, self.peer_port = backend, reserve_free_port()
        self.api, self._exit_stack, self._flags = api, exit_stack, flags
        self._slice_uid = str(uuid.uuid4())

    def publish_endpoints(self, *indexes):
        metadata = {"name": "routers", "namespace": "team", "uid": self._slice_uid}
        endpoints = [
            {"addresses": [f"127.0.0.{n}"], "targetRef": {"name": f"router-{n}", "uid": f"{n}"}}
            for n in indexes
        ]
        metadata["labels"] = {SERVICE_LABEL: "main", POOL_LABEL: ""}
        self.api.put({"metadata": metadata, "addressType": "IPv4", "endpoints": endpoints})

    async def start_router(self, index):
        options = "--router-for=main", "--pods-service=main-pods", "--api-keys=one,two,three,four"
        peering = "--peers-service=main", f"--peer-port={self.peer_port}", f"--host=127.0.0.{index}"
        router = self.api.create_gateway(*options, *peering, *self._flags, pod=f"router-{index}")
        await self._exit_stack.enter_async_context(router)
        await router.wait_until_ready()
        return router

    async def start_routers(self, *indexes):
        self.publish_endpoints(*indexes)
        routers = await asyncio.gather(*map(self.start_router, indexes))
        for router, index in zip(routers, indexes, strict=True):
            await wait_for_peers(router, *set(indexes) - {index})
        return routers


@contextlib.asynccontextmanager
async def create_router_group(directory, *flags):
    async with (
        FakeApiServer(directory) as api,
        FakeBackend() as backend,
        contextlib.AsyncExitStack() as exit_stack,
    ):
        pods = build_pool_endpoint_slice(backend)
        pods["metadata"]["labels"][SERVICE_LABEL] = "main-pods"
        api.put(pods)
        yield RouterGroup(api, backend, exit_stack, flags)


async def wait_for_peers(router, *indexes):
    await wait_until(lambda: all(f"Sharing limits with router-{n}" in router.log for n in indexes))


async def count_admitted(routers, request_count, key):
    """Send concurrent requests across `routers`, and return the number admitted."""
    statuses = await asyncio.gather(
        *(routers[n % len(routers)].get_chat_status(key=key) for n in range(request_count))
    )
    assert set(statuses) <= {200, 429}
    return statuses.count(200)


async def test_request_rate_is_shared_by_spread_sticky_and_replaced_routers(tmp_path):
    flags = "--requests-per-minute=12", "--key-limits=key-4:requestsPerMinute=24"
    async with create_router_group(tmp_path, *flags) as group:
        routers = await group.start_routers(1, 2, 3)
        started_at = time.monotonic()

        def get_refill():
            return (time.monotonic() - started_at) * 12 / 60

        assert 12 <= await count_admitted(routers, 60, "one") <= 12 + 2 + get_refill()
        assert 24 <= await count_admitted(routers, 60, "four") <= 24 + 2 + 2 * get_refill()
        sticky_count = await count_admitted(routers[:1], 30, "two")
        assert 12 <= sticky_count <= 12 + get_refill()

        # The new router learns of the usage from routers that did not serve it.
        routers[0].process.send_signal(signal.SIGTERM)
        assert await routers[0].process.wait() == 0
        group.publish_endpoints(2, 3, 4)
        replacement = await group.start_router(4)
        assert sticky_count + await count_admitted([replacement], 30, "two") <= 12 + get_refill()

        routers[1].process.kill()
        routers[2].process.send_signal(signal.SIGSTOP)
        assert await count_admitted([replacement], 12, "three") == 12


async def test_concurrency_is_shared_with_a_draining_router_until_it_dies(tmp_path):
    async with create_router_group(tmp_path, "--concurrent-requests=1") as group:
        first, second = await group.start_routers(1, 2)
        for router in (first, second) * 5:  # a finished request must free its slot everywhere
            assert await router.get_chat_status(key="one") == 200

        group.backend.handler = hang_forever
        request_task = asyncio.create_task(first.get_chat_status(key="one"))
        await wait_until(lambda: group.backend.in_flight_count)
        group.backend.handler = respond_as_replica
        first.process.send_signal(signal.SIGTERM)
        await wait_until(lambda: "Draining 1" in first.log)

        async def is_rejected():
            return await second.get_chat_status(key="one") == 429

        await wait_until(is_rejected)
        assert await count_admitted([second], 5, "one") == 0
        assert await second.get_chat_status(key="two") == 200

        first.process.kill()
        await asyncio.gather(request_task, first.process.wait(), return_exceptions=True)
        assert await second.get_chat_status(key="one") == 200


async def test_tokens_are_shared_and_only_peers_can_read_or_report_usage(tmp_path):
    async with create_router_group(tmp_path, "--tokens-per-minute=100") as group:
        first, second = await group.start_routers(1, 2)

        async def report_large_usage(request, body):
            usage = {"prompt_tokens": 1, "completion_tokens": 999}
            return web.json_response({"choices": [], "usage": usage})

        group.backend.handler = report_large_usage
        assert await first.get_chat_status(key="one") == 200
        assert await first.get_chat_status(key="one") == 429
        first.process.send_signal(signal.SIGTERM)
        await first.process.wait()
        assert await second.get_chat_status(key="one") == 429

        usage = {"key-2": {"token_level": -1000}}
        report = {"pod": "router-1", "process_id": "other", "sequence": 0, "usage": usage}
        async with aiohttp.ClientSession(f"http://127.0.0.2:{group.peer_port}") as client:
            for headers in ({}, {TOKEN_HEADER: "one"}, {"Authorization": "Bearer one"}):
                response = await client.post("/", json=report, headers=headers)
                assert response.status == 401
                assert "key-1" not in await response.text()

        async def respond_without_token(request, body):
            return web.json_response(report)

        await wait_until(
            lambda: "Cannot share limits with router-1" in second.log.rpartition("Sharing")[2]
        )
        async with FakeBackend("127.0.0.1", group.peer_port) as impostor:
            impostor.handler = respond_without_token
            await wait_until(lambda: len(impostor.bodies) > 1)
        assert all(json.loads(body)["usage"] is None for body in impostor.bodies)
        assert await second.get_chat_status(key="two") == 200


async def test_pools_routers_share_each_services_limit_separately(tmp_path):
    flags = "--pool=a10", "--lease=a10", f"--pool-keys-dir={tmp_path}"
    routes = {name: build_route(name, requests_per_minute=3) for name in "ab"}
    async with create_router_group(tmp_path, *flags) as group, aiohttp.ClientSession() as http:
        routers = await group.start_routers(1)
        group.publish_endpoints(1, 2)
        routers.append(await group.start_router(2))
        for name, route in routes.items():
            group.api.put(build_route_service(name, route, "a10"))
        await wait_until(lambda: all(r.log.count("Sharing limits with") >= 2 for r in routers))
        for route in routes.values():
            urls = [f"http://127.0.0.{index}:{route.port}{CHAT_PATH}" for index in (1, 2) * 3]
            statuses = [(await http.post(url, json={})).status for url in urls]
            # The second router may admit one request before it learns of the first's last.
            assert statuses.count(200) in (3, 4)
            assert statuses[-2:] == [429, 429]
