"""An API key's limits, their syntax in `--key-limits`, and the report of unknown key names."""

from collections.abc import Mapping
from typing import Annotated

import msgspec

from llm_core.contracts.decoding import parse_lease_reports
from llm_core.errors import SettingError

RateLimit = Annotated[int, msgspec.Meta(ge=1)]

KEY_LIMITS_SYNTAX = "KEY:LIMIT=N[,LIMIT=N…]"
KEY_LIMITS_REPORT_PREFIX = "key-limits.llmservice.dev/"  # plus the router's pod name, in the Lease


class RateLimits(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    """None means unlimited, or in a key's override, the default limit."""

    requests_per_minute: RateLimit | None = None
    tokens_per_minute: RateLimit | None = None
    concurrent_requests: RateLimit | None = None


class KeyLimitsReport(msgspec.Struct, frozen=True, rename="camel"):
    unknown_key_names: tuple[str, ...] = ()  # overrides that match none of the router's keys

    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()


def parse_key_limits_reports(annotations: Mapping[str, str]) -> dict[str, KeyLimitsReport]:
    return parse_lease_reports(annotations, KEY_LIMITS_REPORT_PREFIX, KeyLimitsReport)


def format_key_limits(key: str, limits: RateLimits) -> str:
    pairs = (f"{name}={value}" for name, value in msgspec.to_builtins(limits).items())
    return f"{key}:{','.join(pairs)}"


def parse_key_limits(option: str) -> tuple[str, RateLimits]:
    """Parse a key's name and its override, as in `batch:requestsPerMinute=60`."""
    key, _, text = option.rpartition(":")
    pairs = [pair.partition("=")[::2] for pair in text.split(",")]
    values = {name.strip(): value.strip() for name, value in pairs}
    names = RateLimits.__struct_encode_fields__
    if not (key.strip() and values.keys() <= set(names) and len(values) == len(pairs)):
        raise SettingError(
            f"--key-limits takes {KEY_LIMITS_SYNTAX}, with each of {', '.join(names)} at most once"
        )
    try:
        return key.strip(), msgspec.convert(values, RateLimits, strict=False)
    except ValueError as error:
        raise SettingError(
            f"--key-limits: each limit must be a positive integer: {error}"
        ) from None
