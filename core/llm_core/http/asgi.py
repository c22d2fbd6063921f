"""ASGI helpers: bounded body reads, disconnect detection and error responses."""

import asyncio
import contextlib
import logging
import traceback
from collections.abc import Awaitable, Callable, Iterator, MutableMapping
from typing import Any

from llm_core.errors import GenerationFailedError, RequestError, RequestTooLargeError
from llm_core.openai import protocol
from llm_core.translation.writer import ResponseWriter

type Scope = MutableMapping[str, Any]
type AsgiMessage = MutableMapping[str, Any]
type Receive = Callable[[], Awaitable[AsgiMessage]]
type Send = Callable[[AsgiMessage], Awaitable[None]]
type AsgiApp = Callable[[Scope, Receive, Send], Awaitable[None]]
type Headers = list[tuple[bytes, bytes]]

log = logging.getLogger(__name__)

JSON_CONTENT_TYPE = (b"content-type", b"application/json")
TEXT_CONTENT_TYPE = (b"content-type", b"text/plain; charset=utf-8")
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # otherwise an nginx Ingress buffers the stream
]
CLIENT_CLOSED_STATUS = 499  # recorded in metrics, never sent
MAX_BODY_BYTES = 32 * 2**20
_BODY_READ_TIMEOUT_SECONDS = 30


class ClientDisconnectedError(Exception):
    """The client disconnected before the response was complete."""


class RequestBodyReader:
    """Reads request bodies, and bounds their total memory until each is released."""

    LARGE_BODY_BYTES = 2**18
    LARGE_BODY_CAPACITY_BYTES = 8 * MAX_BODY_BYTES
    # The extra capacity keeps large bodies from starving small ones.
    _CAPACITY_BYTES = LARGE_BODY_CAPACITY_BYTES + 2 * MAX_BODY_BYTES
    _PARSED_SIZE_FACTOR = 6  # one emoji makes a text take four bytes for each character

    def __init__(self, error_type: type[RequestError]) -> None:
        self._error_type = error_type
        self.reserved_bytes = 0

    async def read(self, scope: Scope, receive: Receive) -> bytearray:
        _check_body_size(int(dict(scope["headers"]).get(b"content-length", 0)))
        body = bytearray()
        try:
            while True:
                message = await _receive_body_chunk(receive)
                body += message["body"]
                self.reserved_bytes += len(message["body"])
                _check_body_size(len(body))
                self._check_capacity(body)
                if not message.get("more_body"):
                    return body
        except BaseException:
            self.release(body)
            raise

    def release(self, body: bytearray) -> None:
        self.reserved_bytes -= len(body)

    def replace(self, body: bytearray, content: bytes) -> None:
        """Replace the content of `body`, which has not been released."""
        self.reserved_bytes += len(content) - len(body)
        body[:] = content
        _check_body_size(len(body))

    @contextlib.contextmanager
    def reserve_for_parsing(self, body: bytearray) -> Iterator[None]:
        """Reserve memory for the parsed and re-encoded copies of `body`."""
        parsed_bytes = self._PARSED_SIZE_FACTOR * len(body)
        self.reserved_bytes += parsed_bytes
        try:
            self._check_capacity(body)
            yield
        finally:
            self.reserved_bytes -= parsed_bytes

    def _check_capacity(self, body: bytearray) -> None:
        is_large = len(body) > self.LARGE_BODY_BYTES
        capacity = self.LARGE_BODY_CAPACITY_BYTES if is_large else self._CAPACITY_BYTES
        if self.reserved_bytes > capacity:
            raise self._error_type(
                f"too many large bodies are in flight (limit {capacity >> 20} MiB in total); "
                "try again shortly"
            )


def _check_body_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise RequestTooLargeError(f"the body is larger than {MAX_BODY_BYTES >> 20} MiB")


async def _receive_body_chunk(receive: Receive) -> AsgiMessage:
    """Receive one chunk, with a timeout: a stalled upload would hold memory and block a drain."""
    try:
        async with asyncio.timeout(_BODY_READ_TIMEOUT_SECONDS):
            message = await receive()
    except TimeoutError:
        raise RequestError(
            f"the body stopped arriving for {_BODY_READ_TIMEOUT_SECONDS} s"
        ) from None
    if message["type"] == "http.disconnect":
        raise ClientDisconnectedError
    return message


class CancelOnDisconnect:
    """Interrupts its block with `ClientDisconnectedError`. The body must already have been read."""

    def __init__(self, receive: Receive) -> None:
        self._receive = receive
        self._cancel_scope = asyncio.timeout(None)

    async def __aenter__(self) -> None:
        await self._cancel_scope.__aenter__()
        self._disconnect_task = asyncio.create_task(self._cancel_on_disconnect())

    async def __aexit__(self, *exc_info: Any) -> None:
        self._disconnect_task.cancel()
        try:
            await self._cancel_scope.__aexit__(*exc_info)
        except TimeoutError:
            raise ClientDisconnectedError from None

    async def _cancel_on_disconnect(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self._cancel_scope.reschedule(0)


async def send_response(send: Send, status: int, headers: Headers, body: bytes) -> None:
    headers = [*headers, (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})


async def send_error(
    send: Send, error: RequestError, headers: Headers | None = None, body: bytes | None = None
) -> None:
    error_headers = [
        (name.encode(), text.encode()) for name, text in protocol.build_error_headers(error).items()
    ]
    body = body or protocol.encode_json(protocol.build_error_body(error))
    await send_response(
        send, error.status, [JSON_CONTENT_TYPE, *error_headers, *(headers or ())], body
    )


async def send_stream_error(
    send: Send, error: RequestError, writer: ResponseWriter | None = None
) -> None:
    """End a stream with `error`, in the protocol of `writer` if there is one."""
    final_events = (
        writer.fail(error)
        if writer
        else protocol.encode_event_without_choices(protocol.build_error_body(error))
        + protocol.DONE_EVENT
    )
    await send({"type": "http.response.body", "body": final_events})


def to_request_error(error: Exception) -> RequestError:
    """Convert any exception to an error for the client, and log it if it is unexpected."""
    if isinstance(error, RequestError):
        return error
    # Omit the exception's text: it may quote a chat message, which must never be logged.
    stack_trace = "".join(traceback.format_tb(error.__traceback__))
    log.error("A request failed with %s at\n%s", type(error).__name__, stack_trace)
    return GenerationFailedError(f"the server failed on this request ({type(error).__name__})")
