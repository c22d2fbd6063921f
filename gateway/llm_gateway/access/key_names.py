"""Finds per-key limits whose name matches no API key, and which therefore never apply."""

import asyncio
import logging

from llm_core.errors import format_suggestion
from llm_core.http.api_keys import ApiKeyStore
from llm_gateway.access.auth import ANONYMOUS_NAME
from llm_gateway.access.rate_limit import RateLimitPolicy

log = logging.getLogger(__name__)

_MAX_REPORTED_NAMES = 5  # all reports share the Lease's 256 KiB of annotations
_CHECK_INTERVAL_SECONDS = 1


def find_unknown_key_names(policy: RateLimitPolicy, keys: ApiKeyStore) -> tuple[str, ...]:
    """Return the first `_MAX_REPORTED_NAMES` names in `policy.overrides` that no caller has."""
    if not policy.overrides:
        return ()
    return tuple(sorted(policy.overrides.keys() - _get_caller_names(keys))[:_MAX_REPORTED_NAMES])


async def log_unknown_key_names(policy: RateLimitPolicy, keys: ApiKeyStore) -> None:
    """Log a warning whenever a name becomes unknown, until cancelled. Keys can change any time."""
    logged_names: set[str] = set()
    while True:
        caller_names = _get_caller_names(keys)
        unknown_names = policy.overrides.keys() - caller_names
        for name in sorted(unknown_names - logged_names):
            log.warning(
                "--key-limits has no effect for %r: no API key has that name%s",
                name,
                format_suggestion(name, caller_names),
            )
        logged_names = unknown_names
        await asyncio.sleep(_CHECK_INTERVAL_SECONDS)


def _get_caller_names(keys: ApiKeyStore) -> set[str]:
    return keys.owner_names if keys.is_required else {ANONYMOUS_NAME}
