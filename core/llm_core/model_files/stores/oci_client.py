"""Sends authenticated requests to one repository of an OCI registry.

ORAS provides authentication and credential helpers. Its own request method is not
used: it has no timeout, retries for minutes, and does not renew an expired token.
"""

import base64
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from http.cookiejar import DefaultCookiePolicy
from typing import Any

import requests
from oras.auth import get_auth_backend
from oras.auth.utils import load_configs, parse_auth_header
from oras.container import Container
from requests.adapters import HTTPAdapter

from llm_core.errors import ModelError, ModelUnavailableError
from llm_core.model_files.stores.http_ranges import (
    CONNECT_TIMEOUT_SECONDS,
    READ_TIMEOUT_SECONDS,
    is_transient_status,
)
from llm_core.model_files.stores.interface import MAX_CONNECTIONS
from llm_core.model_files.stores.urls import DOCKER_CONFIG_VARIABLE

_DOCKER_HUB_ALIASES = dict.fromkeys(("docker.io", "index.docker.io"), "registry-1.docker.io")
_ACCESS_HINT = "check the reference, and give a pull secret or run `docker login`"
_HINTS_BY_STATUS = {401: _ACCESS_HINT, 403: _ACCESS_HINT}


class _TimeoutAdapter(HTTPAdapter):
    """Applies the timeouts to ORAS's token requests too."""

    def send(self, request: requests.PreparedRequest, *args: Any, **options: Any) -> Any:
        options["timeout"] = (CONNECT_TIMEOUT_SECONDS, READ_TIMEOUT_SECONDS)
        return super().send(request, *args, **options)


class RegistryClient:
    def __init__(self, scheme: str, host: str, repository: str) -> None:
        self._scheme, self._host, self._repository = scheme, _normalize_host(host), repository
        self._auth_headers: dict[str, str] = {}
        self._session = requests.Session()
        self._session.cookies.set_policy(DefaultCookiePolicy(allowed_domains=[]))
        self._session.adapters.clear()  # so that no redirect or token realm downgrades to HTTP
        for allowed_scheme in {"https", scheme}:
            self._session.mount(
                f"{allowed_scheme}://", _TimeoutAdapter(pool_maxsize=MAX_CONNECTIONS)
            )

    @contextmanager
    def open_response(self, path: str, headers: Mapping[str, str]) -> Iterator[requests.Response]:
        """Get `path` within the repository. A redirect to another host drops the credentials."""
        url = f"{self._scheme}://{self._host}/v2/{self._repository}/{path}"
        try:
            response = self._session.get(
                url, headers={**headers, **self._auth_headers}, stream=True
            )
            # After a redirect, the challenge would be another host's.
            if response.status_code == 401 and not response.history:
                response.close()
                self._auth_headers = auth_headers = self._authenticate(response)
                response = self._session.get(url, headers={**headers, **auth_headers}, stream=True)
            with response:
                self._validate_status(response.status_code, path)
                yield response
        except requests.exceptions.InvalidSchema:
            raise ModelError(f"{self._host} refers to a URL that is not HTTPS") from None
        except requests.RequestException as error:  # its message may quote a signed URL
            is_tls_error = isinstance(error, requests.exceptions.SSLError)
            hint = "; set REQUESTS_CA_BUNDLE, or plainHttp if it has no TLS" if is_tls_error else ""
            raise ModelUnavailableError(
                f"the request to {self._host} failed ({type(error).__name__}){hint}"
            ) from None

    def _authenticate(self, response: requests.Response) -> dict[str, str]:
        """Return the headers that satisfy the challenge in `response`, if there are any."""
        challenge = response.headers.get("WWW-Authenticate", "")
        is_basic = challenge.lower().startswith("basic")
        if not (is_basic or parse_auth_header(challenge).realm):
            return {}
        backend = get_auth_backend(
            "basic" if is_basic else "token", self._session, insecure=self._scheme == "http"
        )
        try:
            if credentials := _find_credentials(self._host):
                backend.set_basic_auth(*credentials)
            else:  # Docker's credential helpers
                backend.load_configs(Container("repository", registry=self._host))
        except (ValueError, LookupError, TypeError, AttributeError):
            raise ModelError("the pull secret or Docker's config.json is not valid") from None
        if is_basic and not hasattr(backend, "_basic_auth"):
            return {}
        return dict(backend.authenticate_request(response, {})[0])

    def _validate_status(self, status: int, path: str) -> None:
        cause = f"{self._host} responded with {status} for {self._repository}/{path}"
        if is_transient_status(status):
            raise ModelUnavailableError(cause)
        if status not in (200, 206):
            raise ModelError(f"{cause}; {_HINTS_BY_STATUS.get(status, 'check the reference')}")


def _find_credentials(host: str) -> tuple[str, str] | None:
    """Return the user name and password for `host`, and never those of another registry."""
    text = os.environ.get(DOCKER_CONFIG_VARIABLE)
    for address, entry in (json.loads(text) if text else load_configs())["auths"].items():
        if _normalize_host(address) != host:
            continue
        if entry.get("auth"):
            username, password = base64.b64decode(entry["auth"]).decode().split(":", 1)
            return username, password
        if entry.get("username"):
            return entry["username"], entry["password"]
    return None


def _normalize_host(address: str) -> str:
    """Return the API host for `address`, which in Docker's config.json may be a URL."""
    host = address.rpartition("://")[2].partition("/")[0]
    return _DOCKER_HUB_ALIASES.get(host, host)
