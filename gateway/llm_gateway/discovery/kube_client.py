"""A minimal in-cluster client for the Kubernetes API.

The `kubernetes` package would increase a router's memory and startup time by half, and only get,
list, watch and patch requests are needed.
"""

import contextlib
import functools
import logging
import ssl
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import aiohttp
import msgspec
from yarl import URL

from llm_core.errors import LLMServiceError, SettingError, escape_unprintable
from llm_core.http.tls import disable_strict_verification

log = logging.getLogger(__name__)

MERGE_PATCH_TYPE = "application/merge-patch+json"
APPLY_PATCH_TYPE = "application/apply-patch+yaml"

_CONNECT_TIMEOUT_SECONDS = 3
_MAX_WATCH_LINE_BYTES = 2**22  # each line holds one object


class ApiServerError(LLMServiceError):
    """The API server is unreachable, or returned an error."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class ApiServerStatus(msgspec.Struct):
    message: str = ""


@dataclass(frozen=True)
class ServiceAccount:
    """The kubelet rotates the files in `directory`, so each request rereads them."""

    api_server_url: URL
    directory: Path
    namespace: str

    @classmethod
    def from_pod(cls, directory: Path, environ: Mapping[str, str]) -> Self:
        try:
            host, port = environ["KUBERNETES_SERVICE_HOST"], int(environ["KUBERNETES_SERVICE_PORT"])
            server = URL.build(scheme="https", host=host, port=port)
        except (KeyError, ValueError):
            raise SettingError(
                "--router-for and --shared are for a pod, where KUBERNETES_SERVICE_HOST and "
                "KUBERNETES_SERVICE_PORT name the API server; outside a cluster, use --backend"
            ) from None
        try:
            return cls(server, directory, (directory / "namespace").read_text().strip())
        except OSError as error:
            raise SettingError(
                f"{error.filename} cannot be read: {error.strerror}; "
                "the pod needs automountServiceAccountToken"
            ) from None


class InClusterClient:
    def __init__(self, account: ServiceAccount) -> None:
        self.namespace = account.namespace
        self._account = account

    async def __aenter__(self) -> Self:
        self._session = aiohttp.ClientSession(
            self._account.api_server_url,
            connector=aiohttp.TCPConnector(limit=0),  # each namespace's watch holds a connection
            read_bufsize=_MAX_WATCH_LINE_BYTES // 2,
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    @contextlib.asynccontextmanager
    async def request(
        self,
        path: str,
        query: Mapping[str, str],
        *,
        timeout_seconds: float,
        patch: object = None,
        patch_type: str = MERGE_PATCH_TYPE,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Send a GET, or a PATCH if `patch` is given.

        Raises ApiServerError, also if the caller fails to read or decode the response.
        """
        directory = self._account.directory
        try:
            async with self._session.request(
                "GET" if patch is None else "PATCH",
                path,
                params=query,
                json=patch,
                headers={
                    "Authorization": f"Bearer {(directory / 'token').read_text().strip()}",
                    "Content-Type": patch_type,
                },
                ssl=_create_ssl_context((directory / "ca.crt").read_text()),
                timeout=aiohttp.ClientTimeout(
                    total=timeout_seconds, connect=_CONNECT_TIMEOUT_SECONDS
                ),
                allow_redirects=False,
            ) as response:
                if response.status not in (200, 201):
                    raise ApiServerError(
                        f"{response.status}: {_parse_status_message(await response.read())}",
                        response.status,
                    )
                yield response
        except (
            aiohttp.ClientError,
            aiohttp.http.HttpProcessingError,
            OSError,
            ValueError,
        ) as error:
            raise ApiServerError(str(error) or "the API server does not respond") from None


class ErrorLogDeduplicator:
    """Logs consecutive identical errors once, and logs the recovery."""

    def __init__(self, operation: str) -> None:
        self._operation = operation
        self._last_error: str | None = None

    def log_error(self, error: LLMServiceError) -> None:
        if self._last_error != str(error):
            self._last_error = str(error)
            log.warning(
                "Cannot %s, retrying: %s", self._operation, escape_unprintable(self._last_error)
            )

    def log_recovery(self) -> None:
        if self._last_error is not None:
            self._last_error = None
            log.info("Can %s again", self._operation)


@functools.lru_cache(maxsize=1)  # connections are reused only with the same context object
def _create_ssl_context(ca_certificates: str) -> ssl.SSLContext:
    return disable_strict_verification(ssl.create_default_context(cadata=ca_certificates))


def _parse_status_message(body: bytes) -> str:
    try:
        return msgspec.json.decode(body, type=ApiServerStatus).message
    except ValueError:
        return body[:200].decode(errors="replace")
