"""Identifies the caller, and decides whether its API key is forwarded upstream."""

from collections.abc import Mapping
from typing import NamedTuple

from llm_core.contracts.cache_scope import SCOPE_HEADER, combine_scopes
from llm_core.errors import UnauthorizedError
from llm_core.http.api_keys import ApiKeyStore, derive_key_id

# Set in the ASGI scope of a blind comparison's calls, which no client can do.
BLIND_SCOPE_KEY = "llmservice.blind"
ANONYMOUS_NAME = "anonymous"  # of every caller, if no API key is required


class Caller(NamedTuple):
    name: str  # for metrics and limits
    authorization: bytes = b""  # the Authorization header to forward, if any
    is_delegated: bool = False  # a shared service validates its key
    key_id: str = ""  # set only for the gateway's own keys

    def build_scope_headers(self, received: Mapping[bytes, bytes], service: str) -> dict[str, str]:
        """Return the header that keeps this caller's cache entries apart at `service`.

        It differs between services, so that one cannot use it to probe another's cache.
        """
        outer_scope = received.get(SCOPE_HEADER.encode())
        if not (self.key_id or outer_scope):
            return {}
        return {SCOPE_HEADER: combine_scopes(self.key_id, outer_scope, service)}


class Authenticator:
    def __init__(self, keys: ApiKeyStore, *, forwards_keys: bool, allows_delegation: bool) -> None:
        self._keys = keys
        self._forwards_keys = forwards_keys
        self._allows_delegation = allows_delegation

    def authenticate(self, authorization: bytes) -> Caller:
        """Return the caller, or raise UnauthorizedError.

        The gateway's own keys are forwarded only if `forwards_keys` is set.
        """
        if not self._keys.is_required:
            return Caller(ANONYMOUS_NAME, authorization)
        name = self._keys.authenticate(authorization)
        return Caller(
            name, authorization * self._forwards_keys, key_id=derive_key_id(authorization)
        )

    def authenticate_or_delegate(self, authorization: bytes) -> Caller:
        """Authenticate the caller, leaving an unknown key for a shared service to validate."""
        try:
            return self.authenticate(authorization)
        except UnauthorizedError:
            if self._allows_delegation and self._keys.is_unknown_key(authorization):
                return Caller("guest", authorization, is_delegated=True)
            raise

    def attach_model_key(self, caller: Caller, model_authorization: bytes) -> Caller:
        """Return `caller` with a model's own key to forward, unless it is one of the gateway's."""
        if not self._keys.is_unknown_key(model_authorization):
            return caller
        return caller._replace(authorization=model_authorization)
