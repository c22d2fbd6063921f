"""How the gateway builds the playground's model list from what its replicas report."""

import asyncio
import contextlib
import socket
from types import SimpleNamespace

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from msgspec.structs import replace

from llm_gateway.arena import PoolEntry, model_list
from llm_playground.protocol import PlaygroundModel

MODELS_WITH_ADAPTER = {"models": [{"name": "base"}, {"name": "sql"}]}


class FakePool:
    name = "team/qwen"

    def __init__(self, is_trusted):
        self.is_trusted, self.request_count = is_trusted, 0
        self.model_headers = {}


@pytest.fixture(autouse=True)
def _extend_timeouts(monkeypatch):
    monkeypatch.setattr(model_list, "_FETCH_TIMEOUT_SECONDS", 120)
    monkeypatch.setattr(model_list, "_CACHE_TTL_SECONDS", 120)


@contextlib.asynccontextmanager
async def serve_model_list(body, status=200, *, is_trusted=False):
    pool = FakePool(is_trusted)

    async def handle_request(request):
        pool.request_count += 1
        pool.received_headers = request.headers
        return web.json_response(body, status=status)

    async with RawTestServer(handle_request) as server, aiohttp.ClientSession() as session:
        replica = SimpleNamespace(session=session, build_url=server.make_url, credentials={})
        pool.ready_replicas = [replica]
        yield PoolEntry(pool.name, pool, {})


async def list_models(*entries):
    return await model_list.PlaygroundModelLister(lambda _: entries).list_models({})


async def test_lister_truncates_reported_text_and_excludes_alias_from_arenas():
    reported_model = {
        "name": "gpt",
        "description": "x" * 9000,
        "takes_images": True,
        "is_blind_only": True,
    }
    async with serve_model_list({"models": [reported_model]}) as entry:
        model, alias = await list_models(entry, entry._replace(name="qwen", is_alias=True))
    assert model == PlaygroundModel(
        "team/qwen", "", "x" * 500, supports_images=True, in_vision_arena=True
    )
    assert (alias.name, alias.in_text_arena, alias.in_vision_arena) == ("qwen", False, False)


async def test_lister_includes_adapters_only_when_pool_accepts_any_model_name():
    async with serve_model_list(MODELS_WITH_ADAPTER, is_trusted=True) as entry:
        default_entry = entry._replace(accepts_any_model_name=True)
        assert await list_models(default_entry) == [
            PlaygroundModel("base"),
            PlaygroundModel("sql", in_text_arena=False),
        ]
        assert await list_models(entry) == [PlaygroundModel("team/qwen")]


async def test_lister_fetches_tenant_models_once_for_concurrent_callers():
    async with serve_model_list(MODELS_WITH_ADAPTER) as tenant:
        lister = model_list.PlaygroundModelLister(lambda _: [tenant])
        await asyncio.gather(*(lister.list_models({}) for _ in range(20)))
        await lister.list_models({})
    assert tenant.pool.request_count == 1


async def test_lister_omits_non_chat_pool_and_excludes_keyed_pool_from_arenas():
    async with (
        serve_model_list({"models": []}) as embedder,
        serve_model_list({}, 401) as keyed_entry,
    ):
        assert await list_models(embedder, keyed_entry) == [
            PlaygroundModel("team/qwen", in_text_arena=False)
        ]


async def test_lister_falls_back_to_pool_name_on_invalid_response():
    oversized = {"models": [{"name": "a", "description": "x" * 2**20}]}
    for body, status in (({}, 404), ({"models": 1}, 200), (oversized, 200)):
        async with serve_model_list(body, status) as entry:
            assert await list_models(entry) == [
                PlaygroundModel("team/qwen", supports_prompt_inspection=False)
            ]


async def test_lister_keeps_task_of_pool_that_scales_to_zero_and_excludes_it_from_arenas():
    reported = {"models": [{"name": "e5", "task": "embed"}]}
    async with serve_model_list(reported, is_trusted=True) as entry:
        lister = model_list.PlaygroundModelLister(lambda _: [entry])
        expected = PlaygroundModel("team/qwen", task="embed", in_text_arena=False)
        assert await lister.list_models({}) == [expected]
        entry.pool.ready_replicas, entry.pool.is_down = [], False
        assert await lister.list_models({}) == [replace(expected, is_scaled_to_zero=True)]


async def test_lister_reports_tenant_that_refuses_connections_as_down():
    async with serve_model_list({}) as entry:
        with socket.socket() as unlistened_socket:
            unlistened_socket.bind(("127.0.0.1", 0))
            url = f"http://127.0.0.1:{unlistened_socket.getsockname()[1]}"
            entry.pool.ready_replicas[0].build_url = lambda path: url + path
            assert await list_models(entry) == [PlaygroundModel("team/qwen", is_down=True)]


async def test_lister_asks_model_pool_only_for_the_services_own_model():
    async with serve_model_list({"models": [{"name": "a", "is_loaded": False}]}) as entry:
        entry.pool.model_headers = {"x-llmservice-model": "descriptor"}
        assert await list_models(entry) == [PlaygroundModel("team/qwen", is_loaded=False)]
    assert entry.pool.received_headers["x-llmservice-model"] == "descriptor"
