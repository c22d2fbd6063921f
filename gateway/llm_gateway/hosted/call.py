"""The request that a provider's generator receives, its HTTP clients, and response readers."""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import msgspec
from aiohttp.http_exceptions import LineTooLong

from llm_core.http.client import MAX_ERROR_BODY_BYTES, read_at_most
from llm_core.openai import protocol, sse
from llm_gateway.hosted.endpoint import EndpointConfig
from llm_gateway.hosted.errors import ProviderError

CONNECT_TIMEOUT_SECONDS = 10
READ_TIMEOUT_SECONDS = 600  # a reasoning model may take minutes to send its first token
_KEEP_ALIVE_SECONDS = 4  # below the 5 s after which some servers close idle connections
MAX_RESPONSE_BYTES = 32 * 2**20  # bytes buffered at once: one event, or a non-streaming response


class HttpClientCache:
    def __init__(self) -> None:
        self._clients: dict[object, Any] = {}
        self._exit_stack = contextlib.AsyncExitStack()

    async def get_or_create[T](self, factory: Callable[[], AbstractAsyncContextManager[T]]) -> T:
        """Return the cached client for this factory, creating it on first use."""
        if factory not in self._clients:
            self._clients[factory] = await self._exit_stack.enter_async_context(factory())
        client: T = self._clients[factory]
        return client

    async def close(self) -> None:
        await self._exit_stack.aclose()


def create_provider_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS),
        timeout=aiohttp.ClientTimeout(
            sock_connect=CONNECT_TIMEOUT_SECONDS, sock_read=READ_TIMEOUT_SECONDS
        ),
        cookie_jar=aiohttp.DummyCookieJar(),
        trust_env=True,  # many clusters allow egress only through HTTPS_PROXY
    )


@dataclass(frozen=True)
class Call:
    """One chat request to one provider. Part of the API in docs/guides/add-a-provider.md."""

    endpoint: EndpointConfig
    key: str = field(repr=False)
    messages: list[dict[str, Any]] = field(repr=False)
    fields: dict[str, Any]  # the other request fields, except `model` and the stream options
    stream: bool  # whether the client requested a streaming response
    http_clients: HttpClientCache

    @contextlib.asynccontextmanager
    async def post(
        self, url: str, body: object, headers: Mapping[str, str] | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """POST `body` as JSON. Without `headers`, the key is sent as a bearer token.

        Raises ProviderError for any status other than 200. Exiting the context aborts the response.
        """
        session = await self.http_clients.get_or_create(create_provider_session)
        headers = {"Content-Type": "application/json", **(headers or self.bearer_headers)}
        # A redirect would send the key to a host that the administrator did not configure.
        async with session.post(
            url, data=protocol.encode_json(body), headers=headers, allow_redirects=False
        ) as response:
            if response.status != 200:
                raise await _parse_provider_error(response)
            yield response

    @property
    def bearer_headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.key}"} if self.key else {}


async def lines(response: aiohttp.ClientResponse) -> AsyncGenerator[bytes, None]:
    """Yield each line of the response body, without its line ending."""
    try:
        while line := await response.content.readline(max_line_length=MAX_RESPONSE_BYTES):
            yield line.rstrip(b"\r\n")
    except LineTooLong:
        raise build_too_large_error() from None


async def events(response: aiohttp.ClientResponse) -> AsyncGenerator[bytes, None]:
    """Yield the data of each server-sent event."""
    decoder = sse.EventDecoder(MAX_RESPONSE_BYTES)
    try:
        while chunk := await response.content.readany():
            for data in decoder.feed(chunk):
                yield data
        for data in decoder.flush():
            yield data
    except sse.EventTooLargeError:
        raise build_too_large_error() from None


async def read_response_body(response: aiohttp.ClientResponse) -> bytes:
    """Read the full response body. Raises ProviderError above MAX_RESPONSE_BYTES."""
    body = await read_at_most(MAX_RESPONSE_BYTES + 1, response)
    if len(body) > MAX_RESPONSE_BYTES:
        raise build_too_large_error()
    return body


def build_too_large_error() -> ProviderError:
    return ProviderError(f"a response or event exceeds the limit of {MAX_RESPONSE_BYTES >> 20} MiB")


def build_truncated_error() -> ProviderError:
    return ProviderError("the response ended before it was complete")


async def _parse_provider_error(response: aiohttp.ClientResponse) -> ProviderError:
    text = await read_at_most(MAX_ERROR_BODY_BYTES, response)
    try:
        body = msgspec.json.decode(text)
    except (ValueError, RecursionError):
        body = text.decode(errors="replace") or response.reason
    return ProviderError.from_body(body, response.status, response.headers.get("Retry-After", ""))
