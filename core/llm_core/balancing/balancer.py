"""Selects a target by weighing its load against the prefix of the prompt that it has cached."""

import hashlib
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from llm_core.balancing.prefix_index import PrefixIndex, PromptHashes


class Target:
    """A replica or worker, with its load. `name` must be the same in every balancer."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.hash_seed = int.from_bytes(hashlib.sha256(name.encode()).digest()[:7])
        self.in_flight_count = 0
        self.pending_prefill_bytes = 0


class InFlightRequest[T: Target]:
    """One request's contribution to a target's load."""

    def __init__(self, target: T, prefill_bytes: int) -> None:
        self.target = target
        self.pending_prefill_bytes = prefill_bytes
        target.in_flight_count += 1
        target.pending_prefill_bytes += prefill_bytes

    def mark_prefill_done(self) -> None:
        """Release the request's prefill load. Call it when the first token arrives."""
        self.target.pending_prefill_bytes -= self.pending_prefill_bytes
        self.pending_prefill_bytes = 0

    def finish(self) -> None:
        self.mark_prefill_done()
        self.target.in_flight_count -= 1


# Cost weights, tuned with `benchmarks.router`.
_IN_FLIGHT_REQUEST_COST = 1000
# A prefill delays every request on the target, and evicts another prompt from its cache.
_CACHE_MISS_BYTE_COST = 8
_UNDER_REPLICATED_MISS_BYTE_COST = 0.2  # many requests will benefit from one more copy
_PENDING_PREFILL_BYTE_COST = 1

# With 3, two balancers perform 5% worse than a single one that may select any target.
_QUERY_TARGET_COUNT = 5
# After this many consecutive queries without a longer match, assume a single balancer.
_MAX_QUERY_MISSES = 64
# It then queries for one first turn in this many, to detect a new balancer.
_QUERY_SAMPLE_INTERVAL = 128
# Skip the query if the unmatched suffix is shorter than this fraction of the matched prefix.
_MIN_NEW_SUFFIX_RATIO = 0.25


class RemotePrefixMatch(NamedTuple):
    """A target's response to a prefix query, which covers other balancers' requests."""

    block_count: int  # leading blocks of the prompt that the target has received
    other_in_flight_count: int


class Balancer:
    def __init__(self) -> None:
        self._prefix_index = PrefixIndex()
        self._query_miss_count = 0
        # Separate from the index's request count, which advances only after a query returns.
        self._first_turn_counter = itertools.count(1)

    def get_targets_to_query[T: Target](
        self, prompt: PromptHashes, targets: Sequence[T]
    ) -> list[T]:
        """Return the few targets to which another balancer may have sent a prefix of `prompt`."""
        if len(targets) < 2 or not prompt.block_hashes or not self._should_query_targets(prompt):
            return []
        local_match = self._prefix_index.match_prefix(prompt, len(targets))
        if (
            not prompt.previous_turn_block_count
            and prompt.size_bytes - local_match.matched_bytes
            < _MIN_NEW_SUFFIX_RATIO * local_match.matched_bytes
        ):
            return []
        self._query_miss_count += 1
        ranked = _rank_targets(local_match.affinity_key, targets)
        best_cached_target = max(
            ranked, key=lambda target: local_match.cached_bytes_by_target.get(target.name, 0)
        )
        return list(dict.fromkeys([*ranked[:_QUERY_TARGET_COUNT], best_cached_target]))

    def select_target[T: Target](
        self,
        prompt: PromptHashes,
        targets: Sequence[T],
        prefix_matches: Mapping[T, RemotePrefixMatch] = {},
    ) -> InFlightRequest[T]:
        """Select the target with the lowest cost: its load, minus its cached prefix of `prompt`.

        Increments the target's `in_flight_count`. The caller must call `finish()` on the result.
        """
        local_match = self._prefix_index.match_prefix(prompt, len(targets))
        cached_bytes_by_target = local_match.cached_bytes_by_target
        under_replicated_bytes = local_match.under_replicated_bytes
        for target, remote_match in prefix_matches.items():
            remote_bytes = prompt.get_prefix_bytes(remote_match.block_count)
            if remote_bytes > local_match.matched_bytes:
                cached_bytes_by_target[target.name] = remote_bytes
                self._query_miss_count = 0
        should_assume_affinity = not prefix_matches and self._is_previous_turn_unknown(prompt)
        if self._is_only_balancer:
            prefix_matches = {}
        # With several balancers, select only among the targets that the others will query.
        candidates = _rank_targets(local_match.affinity_key, list(prefix_matches) or targets)
        if should_assume_affinity:
            # Another balancer most likely sent the previous turn to the top-ranked target.
            previous_turn_bytes = prompt.get_prefix_bytes(prompt.previous_turn_block_count)
            cached_bytes_by_target[candidates[0].name] = previous_turn_bytes

        def compute_cost(target: T) -> float:
            cached_bytes = cached_bytes_by_target.get(target.name, 0)
            request_count = target.in_flight_count
            if prefix_matches:
                request_count += prefix_matches[target].other_in_flight_count
            miss_byte_cost = (
                _CACHE_MISS_BYTE_COST
                if cached_bytes > under_replicated_bytes
                else _UNDER_REPLICATED_MISS_BYTE_COST
            )
            return (
                _IN_FLIGHT_REQUEST_COST * request_count
                + _PENDING_PREFILL_BYTE_COST * target.pending_prefill_bytes
                - miss_byte_cost * (cached_bytes - under_replicated_bytes)
            )

        target = min(candidates, key=compute_cost)  # a tie goes to the higher rank
        self._prefix_index.record_prompt(prompt, local_match, target.name, len(targets))
        return InFlightRequest(
            target, prompt.size_bytes - cached_bytes_by_target.get(target.name, 0)
        )

    @property
    def _is_only_balancer(self) -> bool:
        return self._query_miss_count > _MAX_QUERY_MISSES

    def _should_query_targets(self, prompt: PromptHashes) -> bool:
        if prompt.previous_turn_block_count:
            return self._is_previous_turn_unknown(prompt)
        return (
            not self._is_only_balancer
            or next(self._first_turn_counter) % _QUERY_SAMPLE_INTERVAL == 0
        )

    def _is_previous_turn_unknown(self, prompt: PromptHashes) -> bool:
        block_count = prompt.previous_turn_block_count
        return block_count > 0 and not self._prefix_index.contains_block(
            prompt.block_hashes[block_count - 1]
        )


def _rank_targets[T: Target](affinity_key: int, targets: Sequence[T]) -> list[T]:
    """Rank `targets` by rendezvous hashing, so that every balancer computes the same order."""
    # Python salts the hashes of strings for each process, but not those of integers.
    return sorted(targets, key=lambda target: hash((affinity_key, target.hash_seed)))
