"""Handles a POST request: admission, body size limits, errors and client disconnects."""

import asyncio
import socket
from collections.abc import AsyncGenerator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, aclosing
from typing import NamedTuple

from fastapi import Response
from starlette.datastructures import Headers

from llm_core.contracts import prefix_query
from llm_core.contracts.cache_scope import SCOPE_HEADER, combine_scopes, compute_request_scope
from llm_core.contracts.model_pool import DESCRIPTOR_HEADER
from llm_core.contracts.router_contract import ADAPTER_HEADER
from llm_core.contracts.stream_resume import (
    FINGERPRINT_HEADER,
    STREAM_METADATA_HEADER,
    StreamMetadata,
)
from llm_core.errors import TooManyRequestsError
from llm_core.http import asgi
from llm_core.http.asgi import Receive, RequestBodyReader, Scope, Send
from llm_core.openai import protocol
from llm_core.telemetry.record import get_request_record
from llm_core.translation.writer import ResponseWriter
from llm_runtime.api.model_selection import select_model
from llm_runtime.api.protocol import JsonObject
from llm_runtime.api.waiting_bodies import WaitingBodyLimit
from llm_runtime.model.provider import ModelProvider
from llm_runtime.model.served_model import ServedModel

_HOST_NAME = socket.gethostname()  # in a cluster, the pod's name


class EncodedResponse(NamedTuple):
    body: bytes
    headers: asgi.Headers  # including the content type


# Yields one JSON object or encoded response, or for a stream, optional metadata followed by
# encoded events. A translated route first yields its writer, which encodes a mid-stream error.
type ResponseGenerator = AsyncGenerator[
    bytes | StreamMetadata | ResponseWriter | JsonObject | EncodedResponse, None
]
# Takes the body and the caller's cache scope.
type PrepareFunction = Callable[[ServedModel, bytes, str], ResponseGenerator]


def get_cache_vary_headers(manager: ModelProvider) -> list[str]:
    """Return the request headers that partition the caches. An unchecked key identifies nobody."""
    if manager.settings.share_cache_across_keys:
        return []
    return ["authorization", SCOPE_HEADER] if manager.keys.is_required else [SCOPE_HEADER]


def compute_cache_scope(manager: ModelProvider, scope: Scope) -> str:
    # Of repeated headers, the last one is the one that is authenticated.
    headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
    cache_scope = compute_request_scope(headers, get_cache_vary_headers(manager))
    descriptor = headers.get(DESCRIPTOR_HEADER) if manager.settings.model_repository else None
    return combine_scopes(cache_scope, descriptor) if descriptor else cache_scope


class RequestPreprocessor:
    """Parses and tokenizes request bodies; large ones in threads, so that streams do not stall."""

    _MAX_INLINE_BODY_BYTES = 4096  # below this, a thread handoff costs more than the work

    def __init__(self) -> None:
        self._body_reader = RequestBodyReader(TooManyRequestsError)
        self.waiting_body_limit = WaitingBodyLimit()
        self._executor = ThreadPoolExecutor(2)
        self._large_body_executor = ThreadPoolExecutor(1)

    async def __call__(
        self,
        prepare: PrepareFunction,
        acquire_model: Callable[[bytearray], Awaitable[ServedModel]],
        cache_scope: str,
        scope: Scope,
        receive: Receive,
    ) -> ResponseGenerator:
        body = await self._body_reader.read(scope, receive)
        try:
            model = await acquire_model(body)  # the body counts as in flight while it waits
            if len(body) <= self._MAX_INLINE_BODY_BYTES:
                return prepare(model, bytes(body), cache_scope)
            executor = (
                self._large_body_executor
                if len(body) > RequestBodyReader.LARGE_BODY_BYTES
                else self._executor
            )
            return await asyncio.wrap_future(
                executor.submit(prepare, model, bytes(body), cache_scope)
            )
        finally:
            self._body_reader.release(body)


class RequestHandler(Response):
    """Defers the response headers until the first output, so early errors keep their status."""

    def __init__(
        self,
        manager: ModelProvider,
        preprocessor: RequestPreprocessor,
        prefix_cache: prefix_query.SeenPrefixCache,
        prepare: PrepareFunction,
    ) -> None:
        super().__init__()
        self._manager, self._preprocessor, self._prepare = manager, preprocessor, prepare
        self._prefix_cache = prefix_cache
        self._is_streaming = False
        self._writer: ResponseWriter | None = None
        self._fingerprint = ""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status, record = 200, get_request_record()
        record.replica = _HOST_NAME
        try:
            with self._manager.admit_request():
                await self._handle_request(scope, receive, send)
        except asgi.ClientDisconnectedError:
            status = asgi.CLIENT_CLOSED_STATUS
        except Exception as exception:
            error = asgi.to_request_error(exception)
            status = error.status
            if self._is_streaming:
                await asgi.send_stream_error(send, error, self._writer)
            else:
                await asgi.send_error(send, error)
        record.status = status
        self._manager.metrics.requests.labels(scope["route"].path, status).inc()

    async def _handle_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        manager = self._manager
        cache_scope = compute_cache_scope(manager, scope)
        self._prefix_cache.record_header(
            Headers(scope=scope).get(prefix_query.HEADER, ""), cache_scope
        )
        async with AsyncExitStack() as exit_stack:

            async def acquire_model(body: bytearray) -> ServedModel:
                selector = select_model(manager.settings, scope, body)
                await exit_stack.enter_async_context(asgi.CancelOnDisconnect(receive))
                with self._preprocessor.waiting_body_limit.reserve_bytes(selector, len(body)):
                    model = await exit_stack.enter_async_context(manager.acquire_model(selector))
                get_request_record().model, self._fingerprint = model.files.name, model.fingerprint
                adapter_name = Headers(scope=scope).get(ADAPTER_HEADER)
                return model.add_listed_adapter(adapter_name) if adapter_name else model

            response_generator = await self._preprocessor(
                self._prepare, acquire_model, cache_scope, scope, receive
            )
            async with aclosing(response_generator):
                await self._send_response(response_generator, send)

    async def _send_response(self, response_generator: ResponseGenerator, send: Send) -> None:
        headers = [(FINGERPRINT_HEADER.encode(), self._fingerprint.encode())]
        async for item in response_generator:
            if isinstance(item, bytes):
                if not self._is_streaming:
                    self._is_streaming = True
                    headers += asgi.STREAM_HEADERS
                    await send({"type": "http.response.start", "status": 200, "headers": headers})
                await send({"type": "http.response.body", "body": item, "more_body": True})
            elif isinstance(item, StreamMetadata):
                headers.append((STREAM_METADATA_HEADER.encode(), protocol.encode_json(item)))
            elif isinstance(item, EncodedResponse):
                await asgi.send_response(send, 200, item.headers + headers, item.body)
                return
            elif isinstance(item, ResponseWriter):
                self._writer = item
            else:
                await asgi.send_response(
                    send, 200, [asgi.JSON_CONTENT_TYPE, *headers], protocol.encode_json(item)
                )
                return
        await send({"type": "http.response.body", "body": b""})
