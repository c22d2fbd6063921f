"""Drives both sides of a router: its clients, and fake replicas that send chunks on demand."""

import asyncio
import contextlib
import itertools
import socket
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

import aiohttp
import msgspec
from aiohttp import web

from benchmarks.router.simulated_engine import CHARACTERS_PER_TOKEN
from benchmarks.router.traffic import Messages, join_messages
from llm_core.contracts import prefix_query, stream_resume
from llm_core.openai import protocol

_STREAM_METADATA = stream_resume.StreamMetadata(
    f"chatcmpl-{'0' * 32}", created=1700000000, prompt_tokens=9, resume_digest="s"
)
_CHUNK_FIELDS = {
    "id": _STREAM_METADATA.id,
    "object": "chat.completion.chunk",
    "created": 1700000000,
    "model": "m",
}
_CHOICE = {"index": 0, "delta": {"content": " word"}, "logprobs": None, "finish_reason": None}
_TOKEN_EVENT = protocol.encode_event({**_CHUNK_FIELDS, "choices": [_CHOICE]})
_USAGE = {"prompt_tokens": 9, "completion_tokens": 1, "total_tokens": 10}
_VOCABULARY_SIZE = 49_157
_TOKEN_CHECKPOINT = stream_resume.encode_token_checkpoint([1234])


@dataclass
class ScriptedStream:
    """One request, held open at both ends, whose response follows the runtime's protocol."""

    replica_index: int
    _request: web.BaseRequest
    _options: dict[str, Any]
    _client_request: asyncio.Task[aiohttp.ClientResponse]
    _finished: asyncio.Future[web.StreamResponse]
    _response: web.StreamResponse | None = None

    async def send_token(self) -> None:
        await self._write(_TOKEN_EVENT)
        await (await self._client_request).content.readexactly(len(_TOKEN_EVENT))

    send_first_token = send_token

    async def finish(self) -> None:
        usage = {**_CHUNK_FIELDS, "choices": [], "usage": _USAGE}
        ending = (
            protocol.encode_event(usage) + protocol.DONE_EVENT
            if self._options.get("include_usage")
            else protocol.DONE_EVENT
        )
        self._finished.set_result(await self._write(ending, is_last=True))
        assert (await (await self._client_request).read()).endswith(protocol.DONE_EVENT)

    async def _write(self, events: bytes, *, is_last: bool = False) -> web.StreamResponse:
        has_checkpoints = self._options.get("progress")
        if self._response is None:
            self._response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
            if has_checkpoints:
                metadata = protocol.encode_json(_STREAM_METADATA).decode()
                self._response.headers[stream_resume.STREAM_METADATA_HEADER] = metadata
            await self._response.prepare(self._request)
        write = self._response.write_eof if is_last else self._response.write
        await write(events + _TOKEN_CHECKPOINT if has_checkpoints else events)
        return self._response


class RouterHarness:
    def __init__(self, listeners: list[socket.socket], session: aiohttp.ClientSession) -> None:
        self._ports = [listener.getsockname()[1] for listener in listeners]
        self.urls = [f"http://127.0.0.1:{port}" for port in self._ports]
        self._session = session
        self._seen_prefixes = [prefix_query.SeenPrefixCache() for _ in listeners]
        self._loads = [0] * len(listeners)
        self._ids = itertools.count()
        self._expected: dict[str, tuple[asyncio.Future[ScriptedStream], asyncio.Task[Any]]] = {}

    async def open_stream(self, router: str, messages: Messages) -> ScriptedStream:
        """Send a chat and return its stream once a replica has received it."""
        user = str(next(self._ids))
        body = {"model": "model", "messages": messages, "stream": True, "user": user}
        client_request = asyncio.ensure_future(
            self._session.post(f"{router}/v1/chat/completions", json=body)
        )
        arrival: asyncio.Future[ScriptedStream] = asyncio.Future()
        self._expected[user] = arrival, client_request
        futures: list[asyncio.Future[Any]] = [arrival, client_request]
        await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
        if not arrival.done():
            raise RuntimeError(
                f"the router did not forward the request: {await client_request.result().text()}"
            )
        return arrival.result()

    async def handle_request(self, request: web.BaseRequest) -> web.StreamResponse:
        assert request.transport
        replica = self._ports.index(request.transport.get_extra_info("sockname")[1])
        seen_prefixes, prefixes = (
            self._seen_prefixes[replica],
            request.headers.get(prefix_query.HEADER, ""),
        )
        if request.path == prefix_query.PATH:
            report = prefix_query.PrefixMatchResponse(
                seen_prefixes.count_matching_blocks(prefixes), self._loads[replica]
            )
            return web.json_response(body=protocol.encode_json(report))
        if request.method != "POST":
            headers = {stream_resume.FINGERPRINT_HEADER: "benchmark"}
            return web.json_response({"data": [{"id": "model"}]}, headers=headers)
        body = msgspec.json.decode(await request.read())
        if request.path.endswith("/render"):  # vllm-router has a replica tokenize each prompt
            return web.json_response(
                body=protocol.encode_json({"token_ids": _tokenize_messages(body["messages"])})
            )
        seen_prefixes.record_header(prefixes)
        arrival, client_request = self._expected.pop(body["user"])
        finished: asyncio.Future[web.StreamResponse] = asyncio.Future()
        options = body.get("stream_options") or {}
        arrival.set_result(ScriptedStream(replica, request, options, client_request, finished))
        self._loads[replica] += 1
        response = await finished
        self._loads[replica] -= 1
        return response


def _tokenize_messages(messages: Messages) -> list[int]:
    data = join_messages(messages).encode()
    words = memoryview(data[: len(data) - len(data) % CHARACTERS_PER_TOKEN]).cast("I")
    return [word % _VOCABULARY_SIZE for word in words]


@contextlib.asynccontextmanager
async def start_harness(replica_count: int) -> AsyncIterator[RouterHarness]:
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(replica_count)]
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(
        connector=connector, timeout=aiohttp.ClientTimeout()
    ) as session:
        harness = RouterHarness(listeners, session)
        runner = web.ServerRunner(web.Server(harness.handle_request), shutdown_timeout=1)
        await runner.setup()
        try:
            for listener in listeners:
                await web.SockSite(runner, listener).start()
            yield harness
        finally:
            await runner.cleanup()
