"""Per-key limits on request rate, token rate and concurrency."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import msgspec

from llm_core.contracts.rate_limits import RateLimits
from llm_core.errors import TooManyRequestsError

_MAX_DEFICIT_MINUTES = 60  # bounds the lockout if a replica overstates usage


@dataclass(frozen=True)
class RateLimitPolicy:
    defaults: RateLimits
    overrides: Mapping[str, RateLimits] = field(default_factory=dict)  # by key name

    @property
    def has_limits(self) -> bool:
        return self.defaults != RateLimits() or bool(self.overrides)

    def resolve_limits(self, key: str) -> RateLimits:
        override = self.overrides.get(key, self.defaults)
        return RateLimits(
            override.requests_per_minute or self.defaults.requests_per_minute,
            override.tokens_per_minute or self.defaults.tokens_per_minute,
            override.concurrent_requests or self.defaults.concurrent_requests,
        )


class KeyUsage(msgspec.Struct, frozen=True):
    """One process's own usage of a key since it started, and its view of the key's buckets."""

    request_count: int = 0
    token_count: int = 0
    running_count: int = 0
    request_level: float | None = None
    token_level: float | None = None


class _TokenBucket:
    """Holds at most `per_minute` units and refills continuously. Its level may be negative."""

    def __init__(self, per_minute: int, unit: str, clock: Callable[[], float]) -> None:
        self._per_minute, self._unit, self._clock = per_minute, unit, clock
        self._level, self._refilled_at = float(per_minute), clock()

    def get_level(self) -> float:
        self.consume(0)
        return self._level

    def check_available(self) -> None:
        self.consume(0)
        if self._level < 1:
            retry_after = math.ceil((1 - self._level) * 60 / self._per_minute)
            raise _build_rate_limit_error(
                f"{self._per_minute} {self._unit} per minute", retry_after
            )

    def consume(self, amount: float) -> None:
        now = self._clock()
        refilled = self._level + (now - self._refilled_at) * self._per_minute / 60
        level = min(min(refilled, self._per_minute) - amount, self._per_minute)
        self._level = max(level, -_MAX_DEFICIT_MINUTES * self._per_minute)
        self._refilled_at = now


class RateLimiter:
    """One key's limits. Estimated tokens are charged up front, so a burst cannot exceed them."""

    def __init__(self, limits: RateLimits, clock: Callable[[], float] = time.monotonic) -> None:
        requests, tokens = limits.requests_per_minute, limits.tokens_per_minute
        self._request_bucket = _TokenBucket(requests, "requests", clock) if requests else None
        self._token_bucket = _TokenBucket(tokens, "tokens", clock) if tokens else None
        self._max_in_flight = limits.concurrent_requests
        self._in_flight_count = self._request_count = self._token_count = 0
        self._synced = KeyUsage()  # the usage already reported to peers
        self.running_by_peer: dict[str, int] = {}

    def check_limits(self) -> None:
        for bucket in (self._token_bucket, self._request_bucket):
            if bucket:
                bucket.check_available()
        if self._get_free_slots() < 1:
            raise _build_rate_limit_error(f"{self._max_in_flight} concurrent requests", 1)

    def acquire(self, estimated_tokens: int) -> None:
        """Charge one request, or raise TooManyRequestsError. The caller must call `release`."""
        self.check_limits()
        self._in_flight_count += 1
        self._request_count += 1
        self._token_count += estimated_tokens
        self._charge_buckets(1, estimated_tokens)

    def release(self, estimated_tokens: int, used_tokens: int) -> None:
        """End a request, and replace its estimated tokens with the actual usage."""
        self._in_flight_count -= 1
        self._token_count += used_tokens - estimated_tokens
        self._charge_buckets(0, used_tokens - estimated_tokens)

    def has_used_share(self, peer_count: int) -> bool:
        """Return whether a limit is reached, assuming each peer has equal unsynced usage."""
        if not peer_count:
            return False
        requests = self._request_count - self._synced.request_count
        tokens = self._token_count - self._synced.token_count
        remaining_and_unsynced = (
            (self._request_bucket.get_level() if self._request_bucket else math.inf, requests),
            (self._token_bucket.get_level() if self._token_bucket else math.inf, tokens),
            (self._get_free_slots(), min(requests, self._in_flight_count)),
        )
        return any(
            unsynced > 0 and remaining - peer_count * unsynced < 1
            for remaining, unsynced in remaining_and_unsynced
        )

    def is_blocked_by_peers(self) -> bool:
        """Return whether the concurrency limit is reached and peers hold some of its slots."""
        return any(self.running_by_peer.values()) and self._get_free_slots() < 1

    def get_usage(self) -> KeyUsage:
        return KeyUsage(
            self._request_count,
            self._token_count,
            self._in_flight_count,
            self._request_bucket.get_level() if self._request_bucket else None,
            self._token_bucket.get_level() if self._token_bucket else None,
        )

    def mark_synced(self, usage: KeyUsage) -> None:
        self._synced = usage

    def charge_peer_usage(self, usage: KeyUsage, previous: KeyUsage) -> None:
        self._charge_buckets(
            usage.request_count - previous.request_count, usage.token_count - previous.token_count
        )

    def adopt_levels(self, usage: KeyUsage) -> None:
        """Lower each bucket to a peer's level, which includes the usage of terminated pods."""
        levels = (
            (self._request_bucket, usage.request_level),
            (self._token_bucket, usage.token_level),
        )
        for bucket, level in levels:
            if bucket and level is not None:
                bucket.consume(max(bucket.get_level() - level, 0))

    def _charge_buckets(self, request_count: int, token_count: int) -> None:
        if self._request_bucket:
            self._request_bucket.consume(request_count)
        if self._token_bucket:
            self._token_bucket.consume(token_count)

    def _get_free_slots(self) -> float:
        if self._max_in_flight is None:
            return math.inf
        return self._max_in_flight - self._in_flight_count - sum(self.running_by_peer.values())


def _build_rate_limit_error(limit: str, retry_after: int) -> TooManyRequestsError:
    message = f"this key has reached its limit of {limit}; try again in {retry_after} s"
    return TooManyRequestsError(message, code="rate_limit_exceeded", retry_after=retry_after)
