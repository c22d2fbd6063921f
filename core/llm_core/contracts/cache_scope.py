"""Keeps one caller's prompts and completions out of another's cache hits.

A runtime partitions its caches by the API key and by `SCOPE_HEADER`, in which a gateway
identifies the callers whose keys it has checked. Each hop hashes the scope that it received
together with its own, so a client that sends the header can only subdivide its own partition.
"""

import hashlib
from collections.abc import Iterable, Mapping

import msgspec

SCOPE_HEADER = "x-llmservice-cache-scope"
# On a runtime's /ready, like HTTP's Vary: the request headers that partition its caches.
VARY_HEADER = "x-llmservice-cache-vary"


def combine_scopes(*scopes: str | bytes | None) -> str:
    """Return a digest of `scopes`, or the empty string if all of them are empty."""
    if not any(scopes):
        return ""
    return hashlib.sha256(msgspec.msgpack.encode([scope or "" for scope in scopes])).hexdigest()


def compute_request_scope(headers: Mapping[str, str], vary_headers: Iterable[str]) -> str:
    """Return the cache partition of a request with `headers`."""
    return combine_scopes(*(headers.get(name) for name in vary_headers))
