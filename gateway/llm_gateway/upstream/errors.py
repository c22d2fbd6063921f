"""The errors of one attempt on a replica. The client receives one if no retry succeeds."""

import os

import aiohttp
import msgspec
from msgspec import Struct

from llm_core.contracts.canary import VERSION_HEADER
from llm_core.contracts.model_pool import LOAD_FAILED_CODE
from llm_core.errors import CannotResumeError, GenerationFailedError, RequestError, UnavailableError
from llm_core.http.client import MAX_ERROR_BODY_BYTES, parse_retry_after, read_at_most
from llm_core.model_files.fingerprint import parse_mismatch
from llm_gateway.upstream.overload import is_local_resource_error


class UpstreamConnectError(UnavailableError):
    """The connection failed, so the replica did not receive the request."""

    is_replica_down = False  # if not, only a failed probe ejects the replica


class UpstreamDisconnectError(RequestError):
    """The replica received the request, and then disconnected or stalled."""

    status = 502
    code = "replica_failed"


class UpstreamStatusError(RequestError):
    """The replica returned an error status. `body` is set if it is in OpenAI's format."""

    body: bytes | None = None
    version: str | None = None  # set if the replica is a router that has a canary

    @property
    def is_retryable(self) -> bool:
        """Whether another replica might respond differently."""
        return self.status >= 500 or self.status in (408, 409, 429)


class _ErrorDetail(Struct):
    message: str
    param: str | None = None
    code: str | int | None = None


class _ErrorBody(Struct):
    error: _ErrorDetail


async def parse_error_response(response: aiohttp.ClientResponse) -> UpstreamStatusError:
    body = await read_at_most(MAX_ERROR_BODY_BYTES, response)
    try:
        detail = msgspec.json.decode(body, type=_ErrorBody).error
    except (ValueError, RecursionError):
        is_html = response.content_type == "text/html"  # a proxy's error page
        text = response.reason if is_html else body[:200].decode(errors="replace").strip()
        error = UpstreamStatusError(f"the replica returned status {response.status}: {text}")
    else:
        code = None if detail.code is None else str(detail.code)
        error = UpstreamStatusError(detail.message, param=detail.param, code=code)
        error.body = body
    error.status = (
        response.status if 400 <= response.status < 600 else UpstreamDisconnectError.status
    )
    error.version = response.headers.get(VERSION_HEADER)
    error.retry_after = parse_retry_after(response.headers.get("Retry-After", ""))
    return error


def build_connect_error(cause: OSError) -> UpstreamConnectError:
    if is_local_resource_error(cause):
        reason = os.strerror(cause.errno or 0)
        return UpstreamConnectError(
            f"the gateway cannot open a connection ({reason}); retry shortly"
        )
    error = UpstreamConnectError("no replica is reachable; try again shortly")
    # A burst of the gateway's own connections can overflow a healthy replica's listen backlog.
    error.is_replica_down = not isinstance(cause, TimeoutError)
    return error


def build_cannot_resume_error() -> UpstreamStatusError:
    error = UpstreamStatusError(
        "the next replica does not support resuming a stream", code=CannotResumeError.code
    )
    error.status = CannotResumeError.status
    return error


def is_retryable(error: RequestError) -> bool:
    return not isinstance(error, UpstreamStatusError) or error.is_retryable


def is_files_mismatch(error: RequestError) -> bool:
    """Return whether a pool's replica found other files than the version was checked with."""
    return error.code == LOAD_FAILED_CODE and parse_mismatch(str(error)) is not None


def is_replica_failure(error: RequestError) -> bool:
    """Return whether the replica crashed or stalled, as opposed to rejecting the request."""
    return isinstance(error, UpstreamDisconnectError) or error.code == GenerationFailedError.code
