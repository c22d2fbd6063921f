"""Serves chat requests from a hosted model, in OpenAI's response format."""

import logging
import pkgutil
from collections.abc import AsyncGenerator
from contextlib import aclosing

import aiohttp
from aiohttp.http_exceptions import HttpProcessingError

from llm_core.errors import NotFoundError, SettingError
from llm_core.openai import protocol
from llm_gateway.hosted.call import Call, HttpClientCache
from llm_gateway.hosted.credentials import ApiKeyCredentials
from llm_gateway.hosted.endpoint import EndpointConfig
from llm_gateway.hosted.errors import (
    ProviderError,
    ProviderFailedError,
    build_misconfigured_error,
    translate_provider_error,
)
from llm_gateway.hosted.providers import ChatGenerator, Provider
from llm_gateway.hosted.request import HostedChatRequest
from llm_gateway.hosted.response_encoder import ChatResponseEncoder

log = logging.getLogger(__name__)


class HostedModel:
    def __init__(
        self,
        name: str,
        endpoint: EndpointConfig,
        provider: Provider,
        credentials: ApiKeyCredentials,
        http_clients: HttpClientCache,
    ) -> None:
        self.name = name
        self.endpoint = endpoint
        chat = provider.chat
        self._chat: ChatGenerator = pkgutil.resolve_name(chat) if isinstance(chat, str) else chat
        self._supported_fields = provider.fields
        self._credentials = credentials
        self._http_clients = http_clients

    def supports_path(self, path: str) -> bool:
        return path == protocol.CHAT_PATH

    async def generate_response(
        self, path: str, body: bytes | bytearray
    ) -> AsyncGenerator[bytes, None]:
        """Yield complete server-sent events that end with the usage, or one JSON response.

        Closing the generator aborts the provider call. A RequestError that it raises is safe to
        send to the client.
        """
        if not self.supports_path(path):
            raise NotFoundError(
                f"{self.name} is a hosted model, which supports only {protocol.CHAT_PATH}"
            )
        request = HostedChatRequest(body)
        call = await self._prepare_call(request)
        encoder = ChatResponseEncoder(
            self.name, allows_parallel_tool_calls=request.allows_parallel_tool_calls
        )
        encode = encoder.encode_stream if call.stream else encoder.encode_full_response
        try:
            async with aclosing(self._chat(call)) as outputs, aclosing(encode(outputs)) as parts:
                async for part in parts:
                    yield part
        except ProviderError as error:
            raise translate_provider_error(error, self.name, call.key) from None
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            log.warning("%s", error)  # names the host, and any DNS or TLS failure
            raise self._build_failure_error("cannot be reached", error) from None
        except (aiohttp.ClientError, HttpProcessingError, OSError) as error:
            raise self._build_failure_error("timed out or closed the connection", error) from None
        except (ValueError, RecursionError) as error:
            raise self._build_failure_error("sent a malformed response", error) from None

    async def _prepare_call(self, request: HostedChatRequest) -> Call:
        fields = request.build_provider_fields(self.name, self.endpoint, self._supported_fields)
        try:
            key = await self._credentials.get_key()
        except SettingError as error:
            raise build_misconfigured_error(self.name, str(error)) from None
        return Call(
            self.endpoint, key, request.messages, fields, request.stream, self._http_clients
        )

    def _build_failure_error(self, failure: str, cause: Exception) -> ProviderFailedError:
        """Log and build the error. The text of `cause` is omitted: it may contain headers."""
        log.warning("The provider of %s %s (%s)", self.name, failure, type(cause).__name__)
        return ProviderFailedError(f"the provider of {self.name} {failure}")
