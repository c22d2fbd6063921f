"""Cross-origin resource sharing (CORS) for an allowlist of origins."""

from collections.abc import Awaitable, Collection

from llm_core.http.asgi import AsgiApp, AsgiMessage, Receive, Scope, Send, send_response

_VARY_HEADER = (b"vary", b"Origin")
_PREFLIGHT_HEADERS = [
    (b"access-control-allow-methods", b"*"),
    (b"access-control-max-age", b"600"),
    (b"vary", b"Access-Control-Request-Headers"),
]


def add_cors(app: AsgiApp, allowed_origins: Collection[str]) -> AsgiApp:
    """Let pages on `allowed_origins` call `app`. A preflight needs no API key, since it has none.

    Credentials (cookies) are not allowed, which is what makes `*` a wildcard in these headers.
    """
    if not allowed_origins:
        return app

    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        request_headers = dict(scope["headers"])
        origin = request_headers.get(b"origin", b"")
        is_allowed = origin.decode("latin-1") in allowed_origins
        cors_headers = [_VARY_HEADER]
        if is_allowed:
            cors_headers += [
                (b"access-control-allow-origin", origin),
                (b"access-control-expose-headers", b"*"),
            ]

        def send_with_cors_headers(message: AsgiMessage) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                # A custom command's own CORS headers would conflict with the allowlist.
                message["headers"] = cors_headers + [
                    header
                    for header in message["headers"]
                    if not header[0].lower().startswith(b"access-control-")
                ]
            return send(message)

        is_preflight = (
            scope["method"] == "OPTIONS" and b"access-control-request-method" in request_headers
        )
        if is_allowed and is_preflight:
            # Listed by name, because `*` does not cover Authorization.
            requested = request_headers.get(b"access-control-request-headers", b"")
            headers = [(b"access-control-allow-headers", requested), *_PREFLIGHT_HEADERS]
            await send_response(send, 200, cors_headers + headers, b"")
        else:
            await app(scope, receive, send_with_cors_headers)

    return handle_request
