"""Rejects requests that bypass the service's routers, and so their limits and usage counters."""

import asyncio
import hmac
import time
from collections.abc import Collection
from enum import Enum, auto
from pathlib import Path

from llm_core.contracts.router_contract import ROUTER_TOKEN_HEADER
from llm_core.errors import RequestError
from llm_core.http.asgi import AsgiApp, AsgiMessage, Receive, Scope, Send, send_error

# The Service's selector and the token file change together, but propagate independently.
_ACTIVATION_DELAY_SECONDS = 5
_REMOVAL_TIMEOUT_SECONDS = 2
_POLL_SECONDS = 0.25
_MAX_DIRECT_PEERS = 4096
# The peers of `kubectl port-forward` and `exec`. Not all of 127/8: Istio proxies from 127.0.0.6.
_LOCAL_ADDRESSES = {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
_MESSAGE = "This pod accepts requests only from its routers. Call the LLMService's status.url."


class DirectRequestError(RequestError):
    status = 403
    code = "router_required"


class _Access(Enum):
    UNRESTRICTED = auto()  # there is no token
    AUTHENTICATED = auto()
    ACTIVATING = auto()  # the token is too new to be enforced
    DENIED = auto()


def require_router_token(
    app: AsgiApp, token_path: Path, exempt_paths: Collection[str], *, has_direct_clients: bool
) -> AsgiApp:
    """Require the token in `token_path`, whenever that file is not empty.

    A keep-alive connection from before the Service moved to the routers still leads here. It gets
    one more response, with `Connection: close`, so that its client reconnects without an error.
    Without `has_direct_clients`, no Service ever selects this pod, and only the token is accepted.
    """
    direct_peers: dict[tuple[str, int], None] = {}  # least recently used first
    created_at = time.time()

    async def check_router_token(scope: Scope, receive: Receive, send: Send) -> None:
        peer = tuple(scope["client"])
        if scope["path"] in exempt_paths or peer[0] in _LOCAL_ADDRESSES:
            await app(scope, receive, send)
            return
        request_token = dict(scope["headers"]).get(ROUTER_TOKEN_HEADER.encode(), b"")
        access = _get_access(request_token, token_path, created_at)
        was_direct = peer in direct_peers
        if not has_direct_clients and access is not _Access.AUTHENTICATED:
            await send_error(_add_close_header(send), DirectRequestError(_MESSAGE))
            return
        direct_peers.pop(peer, None)
        if access is _Access.UNRESTRICTED and not request_token:
            direct_peers[peer] = None
            if len(direct_peers) > _MAX_DIRECT_PEERS:
                del direct_peers[next(iter(direct_peers))]
        if access in (_Access.UNRESTRICTED, _Access.AUTHENTICATED):
            await app(scope, receive, send)
        elif was_direct or await _wait_for_access(request_token, token_path, created_at):
            await app(scope, receive, _add_close_header(send))
        else:
            await send_error(_add_close_header(send), DirectRequestError(_MESSAGE))

    return check_router_token


def has_router_token(scope: Scope, token_path: Path) -> bool:
    request_token = dict(scope["headers"]).get(ROUTER_TOKEN_HEADER.encode(), b"")
    return _get_access(request_token, token_path) is _Access.AUTHENTICATED


def _add_close_header(send: Send) -> Send:
    async def send_and_close(message: AsgiMessage) -> None:
        if message["type"] == "http.response.start":
            message = {**message, "headers": [*message["headers"], (b"connection", b"close")]}
        await send(message)

    return send_and_close


async def _wait_for_access(request_token: bytes, token_path: Path, created_at: float) -> bool:
    deadline = time.monotonic() + _REMOVAL_TIMEOUT_SECONDS
    while _get_access(request_token, token_path, created_at) is _Access.DENIED:
        if time.monotonic() >= deadline:
            return False
        await asyncio.sleep(_POLL_SECONDS)
    return True


def _get_access(request_token: bytes, token_path: Path, created_at: float = 0) -> _Access:
    """A token that was written before the app's `created_at` has no activation delay."""
    try:
        token = token_path.read_bytes().strip()
        if not token:
            return _Access.UNRESTRICTED
        if hmac.compare_digest(token, request_token):
            return _Access.AUTHENTICATED
        written_at = token_path.stat().st_mtime
    except OSError:
        return _Access.DENIED
    is_new = written_at > created_at and 0 <= time.time() - written_at < _ACTIVATION_DELAY_SECONDS
    return _Access.ACTIVATING if is_new else _Access.DENIED
