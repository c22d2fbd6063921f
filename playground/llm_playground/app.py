"""ASGI middleware that serves the playground's routes in front of a server's API."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing

from llm_core.errors import TooManyRequestsError
from llm_core.http import asgi
from llm_core.http.asgi import AsgiApp, Receive, RequestBodyReader, Scope, Send
from llm_core.openai import protocol
from llm_playground import static_files

# Takes a request and its body. Returns one JSON value, or an async generator of events.
type RouteHandler = Callable[[Scope, bytearray], Awaitable[object]]

_NO_STORE_HEADER = (b"cache-control", b"no-store")


class PlaygroundApp:
    """Serves static files to anyone, and `routes` to callers that `authenticate` accepts."""

    def __init__(
        self,
        api: AsgiApp,
        authenticate: Callable[[Scope], object],
        routes: Mapping[tuple[str, str], RouteHandler],
    ) -> None:
        self._api = api
        self._authenticate = authenticate
        self._routes = routes
        self._files = static_files.load_static_files()
        self._body_reader = RequestBodyReader(TooManyRequestsError)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        method, path = scope["method"], scope["path"]
        if handler := self._routes.get((method, path)):
            await self._handle_route(handler, scope, receive, send)
        elif method in ("GET", "HEAD") and (file := self._files.get(path)):
            await file.send(scope, send)
        else:
            await self._api(scope, receive, send)

    async def _handle_route(
        self, handler: RouteHandler, scope: Scope, receive: Receive, send: Send
    ) -> None:
        response, body = _ResponseSender(send), bytearray()
        try:
            self._authenticate(scope)
            body = await self._body_reader.read(scope, receive)
            with self._body_reader.reserve_for_parsing(body):
                async with asgi.CancelOnDisconnect(receive):
                    await response.send(await handler(scope, body))
        except asgi.ClientDisconnectedError:
            pass
        except Exception as error:
            send_failure = asgi.send_stream_error if response.is_streaming else asgi.send_error
            await send_failure(send, asgi.to_request_error(error))
        finally:
            self._body_reader.release(body)


class _ResponseSender:
    """Sends no header before the first event, so an early error gets its own HTTP status."""

    def __init__(self, send: Send) -> None:
        self.is_streaming = False
        self._send = send

    async def send(self, result: object) -> None:
        if not isinstance(result, AsyncGenerator):
            await asgi.send_response(
                self._send,
                200,
                [asgi.JSON_CONTENT_TYPE, _NO_STORE_HEADER],
                protocol.encode_json(result),
            )
            return
        async with aclosing(result):
            async for event in result:
                await self._write(protocol.encode_event(event))
        await self._write(protocol.DONE_EVENT, is_last=True)

    async def _write(self, data: bytes, *, is_last: bool = False) -> None:
        if not self.is_streaming:
            self.is_streaming = True
            start = {"type": "http.response.start", "status": 200, "headers": asgi.STREAM_HEADERS}
            await self._send(start)
        await self._send({"type": "http.response.body", "body": data, "more_body": not is_last})
