"""Divides the shared gateway's capacity, so that no tenant can exhaust it for the others.

An owner may hold at most a fixed multiple of what remains free, which needs neither a list of the
owners nor a quota for each.
"""

from collections import Counter
from typing import Self

from llm_core.errors import UnavailableError

_ADMISSION_RATIO = 3  # three quarters of the capacity for one busy owner
# Higher, so that an owner at its limit has new requests rejected before a running one is aborted.
_RESPONSE_RATIO = 7


class FairShareExceededError(UnavailableError):
    code = "fair_share_exceeded"


class _FairShareCounter:
    def __init__(self, capacity: int, unit: str) -> None:
        self._free_amount, self._unit = capacity, unit
        self._amount_by_owner: Counter[str] = Counter()

    def acquire(self, owner: str, amount: int, ratio: int) -> None:
        owner_amount = self._amount_by_owner[owner] + amount
        if owner_amount > ratio * (self._free_amount - amount):
            raise FairShareExceededError(
                f"{owner} would have {owner_amount} {self._unit} in flight, which exceeds its "
                f"share of the gateway; try again shortly"
            )
        self._amount_by_owner[owner] = owner_amount
        self._free_amount -= amount

    def release(self, owner: str, amount: int) -> None:
        self._free_amount += amount
        self._amount_by_owner[owner] -= amount
        if not self._amount_by_owner[owner]:
            del self._amount_by_owner[owner]


class FairShareLimiter:
    def __init__(self, max_requests: int, max_bytes: int) -> None:
        self.requests = _FairShareCounter(max_requests, "requests")
        self.memory = _FairShareCounter(max_bytes, "bytes")


class Reservation:
    """One request and its bytes, counted against `owner` within a `with` block."""

    def __init__(self, limiter: FairShareLimiter, owner: str) -> None:
        self._limiter, self._owner = limiter, owner
        self.size_bytes = 0

    def __enter__(self) -> Self:
        self._limiter.requests.acquire(self._owner, 1, _ADMISSION_RATIO)
        return self

    def __exit__(self, *_: object) -> None:
        self._limiter.requests.release(self._owner, 1)
        self._limiter.memory.release(self._owner, self.size_bytes)

    def grow_to(self, size_bytes: int, *, is_response: bool = False) -> None:
        """Reserve at least `size_bytes` in total, or raise FairShareExceededError."""
        if size_bytes > self.size_bytes:
            ratio = _RESPONSE_RATIO if is_response else _ADMISSION_RATIO
            self._limiter.memory.acquire(self._owner, size_bytes - self.size_bytes, ratio)
            self.size_bytes = size_bytes
