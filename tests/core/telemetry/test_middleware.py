"""The middleware, in-process."""

import asyncio

from llm_core.http.asgi import send_response
from llm_core.telemetry.middleware import add_telemetry
from llm_core.telemetry.record import get_request_record
from llm_playground.internal_request import InternalRequest
from tests.support.servers import find_request_records


async def test_concurrent_subrequests_have_their_own_records(capfd):
    async def call_model(scope, receive, send):
        get_request_record().model = (await receive())["body"].decode()
        await asyncio.sleep(0)
        await send_response(send, 200, [], b"")

    async def run_subrequest(scope, model):
        async with InternalRequest(call_model, scope, "/v1/chat/completions", model) as request:
            assert [chunk async for chunk, _ in request.iter_body_chunks()] == [b""]

    async def compare_models(scope, receive, send):
        await asyncio.gather(run_subrequest(scope, b"left"), run_subrequest(scope, b"right"))
        await send_response(send, 200, [], b"")

    scope = {"method": "POST", "path": "/playground/compare", "headers": [(b"x-request-id", b"7")]}
    with add_telemetry(compare_models, "test") as app:
        await app(scope, None, asyncio.Queue().put)
    records = find_request_records(capfd.readouterr().out, "7")
    assert [record.get("model") for record in records] == ["left", "right", None]
