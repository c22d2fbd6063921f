"""An in-process request to this server's own API, on a caller's behalf."""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import Any, Self

from llm_core.http import asgi
from llm_core.http.asgi import AsgiApp, AsgiMessage, Scope
from llm_core.telemetry.middleware import run_subrequest

_MAX_QUEUED_MESSAGES = 256  # a buffer, so that a slow moderator does not skew the timestamps


class InternalRequest:
    """Calls `api` with the caller's headers, so that keys, rate limits and metrics apply."""

    def __init__(self, api: AsgiApp, caller_scope: Scope, path: str, body: bytes) -> None:
        self.status = 0
        self.headers: dict[bytes, bytes] = {}
        body_headers = dict([asgi.JSON_CONTENT_TYPE, (b"content-length", b"%d" % len(body))])
        headers = [header for header in caller_scope["headers"] if header[0] not in body_headers]
        self._scope = {**caller_scope, "method": "POST", "path": path, "raw_path": path.encode()}
        self._scope["headers"] = [*headers, *body_headers.items()]
        self._api = api
        self._pending_body: bytes | None = body
        self._response_messages = asyncio.Queue[tuple[AsgiMessage | None, float]](
            _MAX_QUEUED_MESSAGES
        )
        self._disconnected = asyncio.Event()

    async def __aenter__(self) -> Self:
        self._task = asyncio.create_task(self._call_api())
        return self

    async def __aexit__(self, *_: Any) -> None:
        """Signal a client disconnect, so that the API stops generating and records the usage."""
        self._disconnected.set()
        while not self._response_messages.empty():
            self._response_messages.get_nowait()
        await asyncio.shield(self._task)

    async def iter_body_chunks(self) -> AsyncIterator[tuple[bytes, float]]:
        """Yield each body chunk with its send time. `status` is set before the first."""
        while True:
            message, sent_at = await self._response_messages.get()
            if message is None:
                return
            if message["type"] == "http.response.start":
                self.status = message["status"]
                self.headers = {name.lower(): value for name, value in message["headers"]}
            else:
                yield message.get("body", b""), sent_at

    async def _call_api(self) -> None:
        try:
            await run_subrequest(self._api, self._scope, self._receive, self._send)
        finally:
            await self._send(None)

    async def _receive(self) -> AsgiMessage:
        body, self._pending_body = self._pending_body, None
        if body is not None:
            return {"type": "http.request", "body": body}
        await self._disconnected.wait()
        return {"type": "http.disconnect"}

    async def _send(self, message: AsgiMessage | None) -> None:
        if not self._disconnected.is_set():
            await self._response_messages.put((message, time.monotonic()))
