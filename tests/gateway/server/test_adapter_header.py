"""A router that knows an adapter's name, in front of a real runtime that does not yet."""

from types import SimpleNamespace

from yarl import URL

from tests.gateway.fake_api_server import FakeApiServer, build_endpoint_slice


async def test_base_model_does_not_respond_for_an_adapter_that_the_router_knows(tmp_path, runtime):
    flags = ("--router-for=main", "--pods-service=pods", "--model-id=base", "--model-id=sql")
    async with FakeApiServer(tmp_path) as api:
        url = URL(runtime.url)
        api.put(build_endpoint_slice(SimpleNamespace(host=url.host, port=url.port)))
        async with api.create_gateway(*flags) as router:
            await router.wait_for_metric("replicas_ready", 1)
            assert await router.get_chat_status(model="any-name", max_tokens=1) == 200
            response = await router.post_chat(model="sql", max_tokens=1)
            assert response.status == 503
            assert "the adapter sql is not loaded yet" in await response.text()
