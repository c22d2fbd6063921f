"""A real gateway process, and scriptable fake backends."""

import asyncio
import contextlib
import hashlib
import json
import os
import re
import socket
import sys
import tempfile
from pathlib import Path

import aiohttp
from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

from tests.support.servers import build_user_messages

GATEWAY_COMMAND = [str(Path(sys.executable).with_name("llmservice")), "gateway"]
CHAT_PATH = "/v1/chat/completions"
USAGE = {"prompt_tokens": 7, "completion_tokens": 3, "total_tokens": 10}
METRICS_TOKEN = "metrics-token"
METRICS_TOKEN_SHA256 = hashlib.sha256(METRICS_TOKEN.encode()).hexdigest()
DONE_EVENT = b"data: [DONE]\n\n"


async def wait_until(condition, timeout_seconds=60):
    async with asyncio.timeout(timeout_seconds):
        while True:
            result = condition()
            if await result if asyncio.iscoroutine(result) else result:
                return
            await asyncio.sleep(0.02)


def encode_event(payload):
    return b"data: %b\n\n" % json.dumps(payload).encode()


def encode_text_event(text):
    return encode_event({"choices": [{"index": 0, "delta": {"content": text}}]})


def parse_events(stream):
    """Return the JSON events of `stream`, asserting that it ends with [DONE]."""
    *events, done, rest = stream.split(b"\n\n")
    assert (done, rest) == (b"data: [DONE]", b"")
    return [json.loads(event.removeprefix(b"data: ")) for event in events]


async def begin_stream(request, *events, headers=()):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", **dict(headers)})
    await response.prepare(request)
    for event in events:
        await response.write(event)
    return response


async def respond_as_replica(request, body):
    """Respond like an OpenAI-compatible server."""
    if not body.get("stream"):
        return web.json_response({"choices": [{"text": "abc"}], "usage": USAGE})
    events = [encode_text_event(letter) for letter in "abc"]
    if (body.get("stream_options") or {}).get("include_usage"):
        events.append(encode_event({"choices": [], "usage": USAGE}))
    return await begin_stream(request, *events, DONE_EVENT)


async def respond_as_provider(request, body):
    """Respond with the complete fields that the gateway parses from a hosted model."""
    if not body.get("stream"):
        choice = {"index": 0, "message": {"content": "abc"}, "finish_reason": "stop"}
        return web.json_response({"choices": [choice], "usage": USAGE})
    finish_event = encode_event({"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]})
    usage = encode_event({"choices": [], "usage": USAGE})
    return await begin_stream(request, encode_text_event("abc"), finish_event, usage, DONE_EVENT)


async def abort_connection(request, body):
    request.transport.abort()
    return web.Response()


async def hang_forever(request, body):
    await asyncio.Event().wait()


def respond_with_error(status, code=None):
    async def respond(request, body):
        return web.json_response({"error": {"message": "no", "code": code}}, status=status)

    return respond


class FakeBackend:
    """Set `handler` to script POSTs. Set `probe_status` to a status, or None to hang probes."""

    def __init__(self, host="127.0.0.1", port=0):
        self.listener = socket.create_server((host, port))
        self.host, self.port = self.listener.getsockname()
        self.url = f"http://{host}:{self.port}"
        self.reset()

    def reset(self):
        self.handler, self.probe_status, self.probe_headers = respond_as_replica, 200, {}
        self.bodies, self.headers, self.in_flight_count = [], [], 0
        self.get_responses = {}  # a body or a status for GET requests, by path
        self.get_request_headers = []

    async def __aenter__(self):
        server = web.Server(self._handle_request, handler_cancellation=True)
        self._runner = web.ServerRunner(server, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.SockSite(self._runner, self.listener).start()
        return self

    async def __aexit__(self, *_):
        await self.stop()

    async def stop(self):
        await self._runner.cleanup()

    async def _handle_request(self, request):
        if request.method == "GET":
            self.get_request_headers.append(request.headers)
            if scripted_response := self.get_responses.get(request.path_qs):
                if isinstance(scripted_response, int):
                    return web.Response(status=scripted_response)
                return web.Response(text=scripted_response)
            await wait_until(lambda: self.probe_status)
            return web.Response(status=self.probe_status, headers=self.probe_headers)
        body = await request.content.read()
        if request.content_type == "application/json":
            body = json.loads(body)  # skips a byte-order mark
        self.bodies.append(body)
        self.headers.append(request.headers)
        self.in_flight_count += 1
        try:
            return await self.handler(request, body)
        finally:
            self.in_flight_count -= 1


class GatewayProcess:
    def __init__(self, *args, environ=()):
        self._environ = os.environ | dict(environ)
        token_option = f"--metrics-token-sha256={METRICS_TOKEN_SHA256}"
        self._args = ["--port=0", "--drain-delay=0", token_option, *map(str, args)]

    async def __aenter__(self):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115  # closed in __aexit__
        self.process = await asyncio.create_subprocess_exec(
            *GATEWAY_COMMAND, *self._args, stdout=self._log, stderr=self._log, env=self._environ
        )
        await wait_until(lambda: "Listening on" in self.log or self.process.returncode is not None)
        assert self.process.returncode is None, self.log
        self.url = re.search(r"Listening on (\S+)", self.log)[1]
        self.http = aiohttp.ClientSession(self.url, connector=aiohttp.TCPConnector(limit=0))
        return self

    async def __aexit__(self, *_):
        await self.http.close()
        with contextlib.suppress(ProcessLookupError):
            self.process.kill()
        await self.process.wait()
        log = self.log
        self._log.close()
        print(log)  # shown if the test fails
        assert "Traceback" not in log
        assert "A request failed with" not in log

    @property
    def log(self):
        return Path(self._log.name).read_text()

    async def post_chat(self, text="Hi", *, key=None, **fields):
        """POST a chat request, and return the response once its headers arrive."""
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        body = {"model": "main", "messages": build_user_messages(text), **fields}
        return await self.http.post(CHAT_PATH, json=body, headers=headers)

    async def get_chat_status(self, *args, **fields):
        response = await self.post_chat(*args, **fields)
        await response.read()
        return response.status

    async def get(self, path, *, key=None):
        return await self.http.get(path, headers={"Authorization": f"Bearer {key}"} if key else {})

    async def list_models(self, *, key=None):
        model_list = await (await self.get("/v1/models", key=key)).json()
        return [card["id"] for card in model_list["data"]]

    async def wait_until_ready(self):
        async def is_ready():
            return (await self.get("/ready")).ok

        await wait_until(is_ready)

    async def get_metric(self, name, **labels):
        text = await (await self.get("/metrics/router", key=METRICS_TOKEN)).text()
        return sum(
            sample.value
            for family in text_string_to_metric_families(text)
            for sample in family.samples
            if sample.name == f"llmservice_gateway_{name}"
            and labels.items() <= sample.labels.items()
        )

    async def wait_for_metric(self, name, value, **labels):
        async def has_expected_value():
            return await self.get_metric(name, **labels) == value

        await wait_until(has_expected_value)


@contextlib.asynccontextmanager
async def run_gateway_with_backends(backend_count, *args):
    """Yield a gateway, followed by the ready replicas of its service `main`."""
    async with contextlib.AsyncExitStack() as stack:
        backends = [await stack.enter_async_context(FakeBackend()) for _ in range(backend_count)]
        option = f"--backend=main={','.join(backend.url for backend in backends)}"
        gateway = await stack.enter_async_context(GatewayProcess(option, *args))
        await gateway.wait_for_metric("replicas_ready", backend_count, service="main")
        yield gateway, *backends


async def read_error(response):
    body = await response.json()
    assert body.keys() == {"error"}
    assert body["error"].keys() == {"message", "type", "param", "code"}
    return body["error"]
