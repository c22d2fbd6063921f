"""The limit on the bodies that wait for one of a repository's models."""

import asyncio
import contextlib
from unittest.mock import AsyncMock, MagicMock, Mock

from llm_core.settings import Settings
from llm_runtime.api import waiting_bodies
from llm_runtime.api.request_handler import RequestHandler, RequestPreprocessor


async def test_full_model_rejects_only_its_own_requests(monkeypatch):
    @contextlib.asynccontextmanager
    async def acquire_model(selector):
        waiting_names.put_nowait(selector.name)
        yield await asyncio.Future()

    def start_request(name):
        messages, send = asyncio.Queue(), AsyncMock()
        messages.put_nowait({"type": "http.request", "body": b'{"model": "%s"}' % name})
        scope = {"path": "/v1/completions", "headers": [], "route": Mock()}
        handler = RequestHandler(manager, preprocessor, Mock(), Mock())
        return asyncio.create_task(handler(scope, messages.get, send)), send

    monkeypatch.setattr(waiting_bodies, "MAX_BYTES_PER_MODEL", 20)
    monkeypatch.setattr("llm_runtime.api.request_handler.compute_cache_scope", Mock())
    waiting_names, preprocessor = asyncio.Queue(), RequestPreprocessor()
    manager = MagicMock(settings=Settings(model_repository="/models"), acquire_model=acquire_model)
    manager.admit_request = contextlib.nullcontext
    async with asyncio.timeout(60):
        for _ in range(2):  # a cancelled request releases its bytes
            waiting_tasks = [start_request(name)[0] for name in (b"a", b"b")]
            assert [await waiting_names.get() for _ in waiting_tasks] == ["a", "b"]
            rejected_task, send = start_request(b"a")
            await rejected_task
            assert send.call_args_list[0].args[0]["status"] == 429
            for task in waiting_tasks:
                task.cancel()
            await asyncio.wait(waiting_tasks)
