"""The usage that a router stores for a custom command's own routes."""

from aiohttp import web

from llm_core.usage.ledger import parse_ledger
from tests.gateway.fake_api_server import FakeApiServer, build_endpoint_slice
from tests.support.gateway import FakeBackend

FLAGS = "--router-for=main", "--pods-service=pods", "--any-route", "--store-usage"


class UsageRecordingServer(FakeApiServer):
    """Never has an LLMUsage, so each write holds only its own batch."""

    def __init__(self, directory):
        super().__init__(directory)
        self.request_count = 0

    async def _handle_request(self, request):
        if "/llmusages/" not in request.path:
            return await super()._handle_request(request)
        if request.method == "GET":
            return web.json_response({}, status=404)
        ledger = parse_ledger((await request.json())["data"])
        for table in map(ledger.read_period, ledger.periods):
            self.request_count += sum(counts.requests for counts in table.values())
        return web.json_response({})


async def test_rejected_request_is_not_counted(tmp_path):
    async def respond_with_status(request, body):
        return web.Response(status=body["status"])

    async with UsageRecordingServer(tmp_path) as api, FakeBackend() as backend:
        backend.handler = respond_with_status
        api.put(build_endpoint_slice(backend))
        async with api.create_gateway(*FLAGS) as router:
            await router.wait_until_ready()
            for status in (200, 202, 400, 404, 429, 500):
                response = await router.http.post("/generate", json={"status": status})
                assert response.status == status
            router.process.terminate()
            assert await router.process.wait() == 0
    assert api.request_count == 2
