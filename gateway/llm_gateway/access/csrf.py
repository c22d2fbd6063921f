"""Stops other websites from using paid models through a gateway that has no API keys."""

from collections.abc import Collection

from llm_core.errors import RequestError
from llm_core.http.asgi import AsgiApp, Receive, Scope, Send, send_error


class _CrossSiteRequestError(RequestError):
    status = 403
    code = "cross_site_request"


def add_csrf_protection(app: AsgiApp, allowed_origins: Collection[str]) -> AsgiApp:
    """Reject cross-site POSTs that are not JSON, which browsers send without a CORS preflight.

    Pages on `allowed_origins` may send them, as an audio upload requires.
    """

    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        is_cross_site = headers.get(b"sec-fetch-site") in (b"cross-site", b"same-site")
        is_json = headers.get(b"content-type", b"").startswith(b"application/json")
        is_allowed = headers.get(b"origin", b"").decode("latin-1") in allowed_origins
        if scope["method"] == "POST" and is_cross_site and not (is_json or is_allowed):
            await send_error(
                send,
                _CrossSiteRequestError(
                    "a cross-site POST must have Content-Type: application/json, "
                    "or an origin in --allowed-origins"
                ),
            )
        else:
            await app(scope, receive, send)

    return handle_request
