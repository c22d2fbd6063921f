import asyncio
import threading

import pytest

from llm_core.errors import RequestError, TooManyRequestsError
from llm_core.http import asgi
from llm_runtime.api.request_handler import RequestPreprocessor


async def get_no_model(_body):
    return None


def build_asgi_request(body):
    async def receive():
        return {"type": "http.request", "body": body}

    return {"headers": []}, receive


async def test_preprocessor_bounds_large_body_backlog_without_blocking_small_bodies():
    preprocessor, release, large_body = RequestPreprocessor(), threading.Event(), bytes(32 * 2**20)

    def get_body_size(_model, body, _cache_scope):
        return len(body)

    def block_until_released(_model, body, _cache_scope):
        return release.wait(60)

    backlog = [
        asyncio.create_task(
            preprocessor(block_until_released, get_no_model, "", *build_asgi_request(large_body))
        )
        for _ in range(8)
    ]
    await asyncio.sleep(0)
    try:
        assert (
            await preprocessor(get_body_size, get_no_model, "", *build_asgi_request(bytes(10)))
            == 10
        )
        assert (
            await preprocessor(get_body_size, get_no_model, "", *build_asgi_request(bytes(100_000)))
            == 100_000
        )
        with pytest.raises(TooManyRequestsError):
            await preprocessor(get_body_size, get_no_model, "", *build_asgi_request(large_body))
        assert not any(task.done() for task in backlog)
    finally:
        release.set()
    assert all(await asyncio.gather(*backlog))
    assert await preprocessor(
        get_body_size, get_no_model, "", *build_asgi_request(large_body)
    ) == len(large_body)


async def test_preprocessor_times_out_stalled_upload(monkeypatch):
    monkeypatch.setattr(asgi, "_BODY_READ_TIMEOUT_SECONDS", 0)
    with pytest.raises(RequestError, match="stopped arriving"):
        await RequestPreprocessor()(None, None, "", {"headers": []}, asyncio.Event().wait)
