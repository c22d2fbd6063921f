"""The cache scope that a gateway sends to replicas, and routes by."""

import pytest

from llm_core.contracts import prefix_query
from llm_core.contracts.cache_scope import SCOPE_HEADER, VARY_HEADER
from tests.gateway.fake_api_server import FakeApiServer, build_endpoint_slice
from tests.support.gateway import CHAT_PATH, FakeBackend, GatewayProcess, run_gateway_with_backends
from tests.support.servers import build_user_messages


async def test_scope_is_stable_across_gateways_and_differs_by_key_and_service():
    async with FakeBackend() as backend:
        flags = f"--backend=main={backend.url}", f"--backend=other={backend.url}"
        for _ in range(2):
            async with GatewayProcess(*flags, "--api-keys=one,two") as gateway:
                for key, model in [("one", "main"), ("two", "main"), ("one", "other")]:
                    assert await gateway.get_chat_status(key=key, model=model) == 200
    scopes = [headers[SCOPE_HEADER] for headers in backend.headers]
    assert scopes[:3] == scopes[3:]
    assert len(set(scopes)) == 3
    assert not any("Authorization" in headers for headers in backend.headers)


async def test_router_combines_received_scope_with_key_for_posts_and_prefix_queries(tmp_path):
    async with FakeApiServer(tmp_path) as api, FakeBackend() as pod:
        api.put(build_endpoint_slice(pod))
        flags = "--router-for=main", "--pods-service=pods", "--api-keys=one,two"
        async with api.create_gateway(*flags) as router:
            await router.wait_for_metric("replicas_ready", 1)
            assert await router.get_chat_status(key="one") == 200
            first_scope = pod.headers[0][SCOPE_HEADER]
            for received_scope in (first_scope, "other"):
                headers = {"Authorization": "Bearer two", SCOPE_HEADER: received_scope}
                await router.http.post(
                    CHAT_PATH, json={"messages": build_user_messages("Hi")}, headers=headers
                )
            await router.http.get(
                prefix_query.PATH, headers=headers | {prefix_query.HEADER: "00000001"}
            )
    scopes = [headers[SCOPE_HEADER] for headers in pod.headers]
    assert len(set(scopes)) == 3
    assert [
        query[SCOPE_HEADER] for query in pod.get_request_headers if prefix_query.HEADER in query
    ] == scopes[-1:]


async def test_fallback_gets_a_scope_in_place_of_each_key():
    async with FakeBackend() as fallback:
        flags = f"--backend=spare={fallback.url}", "--fallback=main=spare"
        async with run_gateway_with_backends(1, *flags) as (gateway, main):
            await main.stop()
            await gateway.wait_for_metric("replicas_ready", 0, service="main")
            for key in ("one", "two", "one"):
                assert await gateway.get_chat_status(key=key) == 200
    first, other, repeated = (headers[SCOPE_HEADER] for headers in fallback.headers)
    assert first == repeated != other


@pytest.mark.parametrize(("vary", "expected_replica_count"), [("authorization", 2), ("", 1)])
async def test_routing_expects_cache_hits_across_keys_only_if_shared(vary, expected_replica_count):
    async with FakeBackend() as first, FakeBackend() as second:
        first.probe_headers = second.probe_headers = {VARY_HEADER: vary}
        async with GatewayProcess(f"--backend=main={first.url},{second.url}") as gateway:
            await gateway.wait_for_metric("replicas_ready", 2)
            for key in [f"key-{index}" for index in range(32)] * 2:
                assert await gateway.get_chat_status("A long prompt. " * 100, key=key) == 200
    keys = [
        {headers["Authorization"] for headers in backend.headers} for backend in (first, second)
    ]
    assert keys[0].isdisjoint(keys[1])
    assert sum(map(bool, keys)) == expected_replica_count
