"""Hashes prompts into blocks, and records which targets have received each prefix."""

import bisect
import math
import zlib
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

from msgspec import Struct

_MIN_BLOCK_BYTES = 256
# A block is 1/8 the size of the bytes before it, so a long prompt has few blocks.
_BLOCK_GROWTH_DIVISOR = 8
MAX_BLOCKS = 512


class PromptHashes(NamedTuple):
    block_hashes: list[int]  # each covers the prompt from its start to the block's end
    block_ends: list[int]
    size_bytes: int
    previous_turn_block_count: int  # leading blocks that were the previous turn's whole prompt

    def get_prefix_bytes(self, block_count: int) -> int:
        return (
            self.block_ends[min(block_count, len(self.block_ends)) - 1]
            if block_count > 0 and self.block_ends
            else 0
        )

    def apply_salt(self, salt: bytes | memoryview) -> Self:
        """Return a copy whose digests match only those of prompts with the same `salt`."""
        if not salt:
            return self
        mask = zlib.crc32(salt)
        return self._replace(block_hashes=[digest ^ mask for digest in self.block_hashes])


def hash_prompt_blocks(
    parts: Sequence[memoryview], *, previous_turn_part_count: int = 0
) -> PromptHashes:
    """Hash a prompt's `parts`, such as a chat's messages, into a chain of block hashes.

    The first `previous_turn_part_count` parts were the prompt of the conversation's previous turn.
    """
    block_hashes: list[int] = []
    block_ends: list[int] = []
    block_hash = 0
    for block, end in _split_into_blocks(parts):
        if len(block_ends) == MAX_BLOCKS:
            break
        block_hash = zlib.crc32(block, block_hash)  # the same in every process, unlike `hash`
        block_hashes.append(block_hash)
        block_ends.append(end)
    previous_turn_block_count = bisect.bisect(
        block_ends, sum(map(len, parts[:previous_turn_part_count]))
    )
    return PromptHashes(block_hashes, block_ends, sum(map(len, parts)), previous_turn_block_count)


def _split_into_blocks(parts: Sequence[memoryview]) -> Iterator[tuple[memoryview, int]]:
    """Yield each block and its end offset.

    No block spans two parts, so every block of one turn recurs in the next turn.
    """
    end = 0
    for part in parts:
        while part:
            block = part[: max(_MIN_BLOCK_BYTES, end // _BLOCK_GROWTH_DIVISOR)]
            part = part[len(block) :]
            end += len(block)
            yield block, end


_MAX_PREFIXES = 100_000
_DECAY_WINDOW_REQUESTS = 500
_DECAY_FACTOR = 1 - 1 / _DECAY_WINDOW_REQUESTS
# Fewer branches may be one conversation whose user edited a message.
_MIN_SHARED_PREFIX_BRANCHES = 4
_REPLICATION_HEADROOM = 2


class _PrefixEntry(Struct, gc=False):
    target_names: tuple[str, ...]  # most recent first
    branch_count: int = 0  # distinct continuations of this prefix
    decayed_hit_count: float = 0.0
    last_hit_at: int = 0


class PrefixMatch(NamedTuple):
    prefixes: list[_PrefixEntry]
    matched_bytes: int  # the longest prefix that any target has received
    cached_bytes_by_target: dict[str, int]
    under_replicated_bytes: int  # the prefix that is requested often enough to need more copies
    affinity_key: int  # a digest of the first block that other conversations do not share


class PrefixIndex:
    """An LRU map from block hashes to the targets that received them.

    Time is counted in requests, so nothing here depends on the speed of a model.
    """

    def __init__(self) -> None:
        self._prefixes: OrderedDict[int, _PrefixEntry] = OrderedDict()
        self._request_count = 0

    def contains_block(self, block_hash: int) -> bool:
        return block_hash in self._prefixes

    def match_prefix(self, prompt: PromptHashes, target_count: int) -> PrefixMatch:
        prefixes = []
        for block_hash in prompt.block_hashes:
            if (prefix := self._prefixes.get(block_hash)) is None:
                break
            prefixes.append(prefix)
        cached_bytes_by_target: dict[str, int] = {}
        under_replicated_bytes = 0
        for prefix, end in zip(prefixes, prompt.block_ends, strict=False):
            for target_name in prefix.target_names:
                cached_bytes_by_target[target_name] = end
            if (
                prefix.branch_count > 1
                and len(prefix.target_names) < self._get_traffic_share(prefix) * target_count
            ):
                under_replicated_bytes = end
        matched_bytes = prompt.get_prefix_bytes(len(prefixes))
        return PrefixMatch(
            prefixes,
            matched_bytes,
            cached_bytes_by_target,
            under_replicated_bytes,
            _get_affinity_key(prompt, prefixes),
        )

    def record_prompt(
        self, prompt: PromptHashes, prefix_match: PrefixMatch, target_name: str, target_count: int
    ) -> None:
        self._request_count += 1
        if _is_new_branch(prompt, prefix_match.prefixes):
            prefix_match.prefixes[-1].branch_count += 1
        for block_hash in reversed(prompt.block_hashes[len(prefix_match.prefixes) :]):
            self._prefixes[block_hash] = _PrefixEntry((target_name,))
        max_targets = 2
        # In reverse, so that a prefix is never evicted before its continuations.
        for index in reversed(range(len(prefix_match.prefixes))):
            prefix = prefix_match.prefixes[index]
            self._prefixes.move_to_end(prompt.block_hashes[index])
            if prefix.branch_count > 1:
                prefix.decayed_hit_count = self._get_decayed_hit_count(prefix) + 1
                prefix.last_hit_at = self._request_count
                share = self._get_traffic_share(prefix)
                desired_copies = math.ceil(_REPLICATION_HEADROOM * share * target_count)
                max_targets = max(max_targets, desired_copies)
            if prefix.target_names[0] != target_name:
                # Drop surplus copies, or eventually every cache would hold every prefix.
                others = [other for other in prefix.target_names if other != target_name]
                prefix.target_names = (target_name, *others[: max_targets - 1])
        while len(self._prefixes) > _MAX_PREFIXES:
            self._prefixes.popitem(last=False)

    def _get_decayed_hit_count(self, prefix: _PrefixEntry) -> float:
        age = self._request_count - prefix.last_hit_at
        return prefix.decayed_hit_count * _DECAY_FACTOR**age

    def _get_traffic_share(self, prefix: _PrefixEntry) -> float:
        """Return the fraction of recent requests that started with `prefix`."""
        return self._get_decayed_hit_count(prefix) / (
            _DECAY_WINDOW_REQUESTS * (1 - _DECAY_FACTOR**self._request_count)
        )


def _is_new_branch(prompt: PromptHashes, prefixes: list[_PrefixEntry]) -> bool:
    return 0 < len(prefixes) < len(prompt.block_hashes)


def _get_affinity_key(prompt: PromptHashes, prefixes: list[_PrefixEntry]) -> int:
    """Return the hash of the first block that other conversations do not share."""
    if not prompt.block_hashes:
        return 0
    branch_counts = [prefix.branch_count for prefix in prefixes]
    if _is_new_branch(prompt, prefixes):
        branch_counts[-1] += 1
    fork_indexes = [index for index, count in enumerate(branch_counts) if count > 1]
    certain_fork_indexes = [
        index for index in fork_indexes if branch_counts[index] >= _MIN_SHARED_PREFIX_BRANCHES
    ]
    if certain_fork_indexes:
        shared_block_count = certain_fork_indexes[-1] + 1
    else:
        shared_block_count = fork_indexes[0] + 1 if fork_indexes else 0
    return prompt.block_hashes[min(shared_block_count, len(prompt.block_hashes) - 1)]
