"""A minimal client for the runtime or any other OpenAI-compatible server."""

import contextlib
import json
import socket
from collections.abc import Callable, Generator, Iterator
from http import HTTPStatus
from typing import Any

import requests
import urllib3

from llm_core.errors import LLMServiceError, SettingError
from llm_core.openai import protocol, sse

_CONNECT_TIMEOUT_SECONDS = 10


class ServerError(LLMServiceError):
    """The server is unreachable, or returned an error."""


class KeyRejectedError(ServerError):
    """The server returned 401: the API key is missing or invalid."""


class ChatClient:
    def __init__(
        self,
        address: str,
        api_key: str | None = None,
        open_socket: Callable[[], socket.socket] | None = None,
    ) -> None:
        """Create a client for `address`: a URL or `host:port`, optionally with the API's path.

        If `open_socket` is given, it opens every connection and `address` only names the server.
        """
        address = address if "://" in address else f"http://{address}"
        self.url = address.rstrip("/").removesuffix("/chat/completions").removesuffix("/v1")
        self._session = requests.Session()
        if open_socket:
            self._session.trust_env = False  # ignore proxy variables
            self._session.mount("http://", _SocketFactoryAdapter(open_socket))
        if api_key := (api_key or "").strip():
            if not api_key.isprintable():
                raise SettingError("the API key contains a line break or a control character")
            # Headers are encoded as Latin-1, so this sends the key's UTF-8 bytes.
            self._session.headers["Authorization"] = f"Bearer {api_key}".encode().decode("latin-1")

    def list_models(self) -> list[str]:
        """Return the IDs of the served models."""
        with self._send_request("GET", "/v1/models") as response:
            return [model["id"] for model in response.json()["data"]]

    def render_prompt(self, request: dict[str, Any]) -> str:
        """Return the prompt that the server's chat template renders for `request`."""
        with self._send_request("POST", "/tokenize", request) as response:
            return str(response.json()["prompt"])

    def stream_chat(self, request: dict[str, Any]) -> Generator[dict[str, Any], None, None]:
        """Yield the chunks of a chat completion. Closing the generator cancels the request."""
        with self._send_request(
            "POST", protocol.CHAT_PATH, {**request, "stream": True}
        ) as response:
            for data in filter(None, map(sse.parse_data_line, response.iter_lines())):
                if data == sse.DONE_DATA:
                    return
                chunk = json.loads(data)
                if "error" in chunk:
                    raise ServerError(chunk["error"]["message"])
                yield chunk
            raise ServerError("the response stream ended before [DONE]")

    @contextlib.contextmanager
    def _send_request(
        self, method: str, path: str, body: Any = None
    ) -> Iterator[requests.Response]:
        try:
            with self._session.request(
                method,
                self.url + path,
                json=body,
                stream=True,
                timeout=(_CONNECT_TIMEOUT_SECONDS, None),
            ) as response:
                if response.status_code == HTTPStatus.UNAUTHORIZED:
                    raise KeyRejectedError(_parse_error_message(response))
                if not response.ok:
                    raise ServerError(_parse_error_message(response))
                yield response
        except (ValueError, LookupError, TypeError):
            raise ServerError(f"{self.url} is not an OpenAI-compatible server") from None
        except requests.RequestException as error:
            raise ServerError(f"request to {self.url} failed ({type(error).__name__})") from None


class _SocketFactoryAdapter(requests.adapters.HTTPAdapter):
    """An HTTP adapter that gets its sockets from a callback."""

    def __init__(self, open_socket: Callable[[], socket.socket]) -> None:
        # Retry once: a keep-alive connection to a deleted pod fails only when it is reused.
        single_retry = urllib3.Retry(1, allowed_methods=None, respect_retry_after_header=False)
        super().__init__(max_retries=single_retry)

        class Connection(urllib3.connection.HTTPConnection):
            def connect(self) -> None:
                self.sock = open_socket()

        class Pool(urllib3.HTTPConnectionPool):
            ConnectionCls = Connection

        self.poolmanager.pool_classes_by_scheme = {"http": Pool}


def _parse_error_message(response: requests.Response) -> str:
    try:
        return str(response.json()["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return f"{response.url} returned {response.status_code} {response.reason}"
