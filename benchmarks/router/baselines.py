"""Baseline load-balancing policies, which run in-process without a proxy."""

import bisect
import hashlib
import math
import random
from abc import ABC, abstractmethod
from dataclasses import dataclass

from benchmarks.router.traffic import Messages

_POINTS_PER_REPLICA = 256
_LOAD_FACTOR = 1.25
_PREFIX_CHARACTERS = 100


@dataclass
class ReplicaSelection:
    replica_index: int
    loads: list[int]

    def __post_init__(self) -> None:
        self.loads[self.replica_index] += 1

    async def send_first_token(self) -> None:
        """Do nothing: the baseline policies ignore prefill progress."""

    async def finish(self) -> None:
        self.loads[self.replica_index] -= 1


class BalancingPolicy(ABC):
    name: str
    has_shared_cache = False

    def __init__(self, replica_count: int) -> None:
        self._loads = [0] * replica_count

    @abstractmethod
    async def __call__(self, messages: Messages) -> ReplicaSelection: ...


class RandomChoice(BalancingPolicy):
    """Selects a replica at random, as a Kubernetes Service does."""

    name = "random choice"

    def __init__(self, replica_count: int) -> None:
        super().__init__(replica_count)
        self._rng = random.Random(0)

    async def __call__(self, messages: Messages) -> ReplicaSelection:
        return ReplicaSelection(self._rng.randrange(len(self._loads)), self._loads)


class BoundedLoadHashing(BalancingPolicy):
    """Consistent hashing of the first user message's start, which skips replicas that are full."""

    name = "bounded-load prefix hashing"

    def __init__(self, replica_count: int) -> None:
        super().__init__(replica_count)
        points = ((r, n) for r in range(replica_count) for n in range(_POINTS_PER_REPLICA))
        self._ring = sorted((_hash_text(f"{replica} {n}"), replica) for replica, n in points)

    async def __call__(self, messages: Messages) -> ReplicaSelection:
        first_user_content = next(each["content"] for each in messages if each["role"] == "user")
        ring_index = bisect.bisect(
            self._ring, (_hash_text(first_user_content[:_PREFIX_CHARACTERS]), 0)
        )
        bound = math.ceil(_LOAD_FACTOR * (sum(self._loads) + 1) / len(self._loads))
        while self._loads[replica := self._ring[ring_index % len(self._ring)][1]] >= bound:
            ring_index += 1
        return ReplicaSelection(replica, self._loads)


class SharedCacheUpperBound(BalancingPolicy):
    """Selects the least loaded replica, with one unbounded prefix cache shared by all replicas."""

    name = "upper bound"
    has_shared_cache = True

    async def __call__(self, messages: Messages) -> ReplicaSelection:
        loads = self._loads
        return ReplicaSelection(min(reversed(range(len(loads))), key=loads.__getitem__), loads)


def _hash_text(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8])
