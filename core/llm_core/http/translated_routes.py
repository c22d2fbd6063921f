"""Middleware for clients of the translated routes: their API key header and their error bodies."""

from collections.abc import Awaitable

import msgspec
from msgspec import Struct

from llm_core.errors import RequestError
from llm_core.http import asgi
from llm_core.http.asgi import AsgiApp, AsgiMessage, Receive, Scope, Send
from llm_core.openai.protocol import encode_json
from llm_core.translation.routes import TRANSLATED_ROUTES, TranslatedRoute


class _ErrorDetail(Struct):
    message: str
    param: str | None = None
    code: str | int | None = None


class _OpenAIErrorBody(Struct, forbid_unknown_fields=True):
    error: _ErrorDetail


def adapt_translated_routes(app: AsgiApp) -> AsgiApp:
    """Wrap `app`, so that it sees only bearer tokens and sends only OpenAI's error bodies."""

    def handle_request(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        headers = dict(scope["headers"])
        if b"x-api-key" in headers and not headers.get(b"authorization"):
            authorization = (b"authorization", b"Bearer " + headers[b"x-api-key"])
            scope["headers"] = [*scope["headers"], authorization]
        if route := TRANSLATED_ROUTES.get(scope["path"]):
            send = _translate_errors(route, send)
        return app(scope, receive, send)

    return handle_request


def _translate_errors(route: TranslatedRoute, send: Send) -> Send:
    error_start: AsgiMessage | None = None

    # Not a coroutine, which would add a frame to every token of a stream.
    def send_message(message: AsgiMessage) -> Awaitable[None]:
        if error_start is None and message.get("status", 200) < 400:
            return send(message)
        return send_error_message(message)

    async def send_error_message(message: AsgiMessage) -> None:
        nonlocal error_start
        if error_start is None:
            error_start = message
            return
        start, error_start = error_start, None
        if not message.get("more_body") and (error := _parse_error(start, message["body"])):
            headers = [header for header in start["headers"] if header[0] != b"content-length"]
            body = encode_json(route.build_error_body(error))
            await asgi.send_response(send, error.status, headers, body)
        else:  # a custom command's own response
            await send(start)
            await send(message)

    return send_message


def _parse_error(start: AsgiMessage, body: bytes) -> RequestError | None:
    try:
        detail = msgspec.json.decode(body, type=_OpenAIErrorBody).error
    except (ValueError, RecursionError):
        return None
    code = None if detail.code is None else str(detail.code)
    error = RequestError(detail.message, param=detail.param, code=code)
    error.status = start["status"]
    return error
