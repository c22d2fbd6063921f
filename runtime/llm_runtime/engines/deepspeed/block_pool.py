"""Allocates KV cache blocks to sequences, with reference counting and prefix caching."""

import hashlib
from array import array
from collections import OrderedDict
from dataclasses import dataclass, field

from llm_core.contracts.cache_scope import combine_scopes

BLOCK_SIZE = 16


def count_blocks(token_count: int) -> int:
    return -(-token_count // BLOCK_SIZE)


@dataclass
class BlockTable:
    """One sequence's blocks, in the order of its tokens."""

    prefix_hash: bytes  # of the adapter, the cache salt and the tokens of the hashed blocks
    blocks: list[int] = field(default_factory=list)
    hashed_block_count: int = 0


class BlockPool:
    def __init__(self, block_count: int) -> None:
        self._block_count = block_count
        self._next_unused_block = 0  # on a CPU, never-used blocks take no memory
        self._free_blocks: list[int] = []
        self._ref_counts: dict[int, int] = {}
        # Cached blocks that no sequence references, least recently used first.
        self._evictable_blocks: OrderedDict[int, None] = OrderedDict()
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}

    @property
    def usage(self) -> float:
        return len(self._ref_counts) / self._block_count

    def get_cached_blocks(
        self, adapter: str | None, cacheable_token_ids: list[int], cache_salt: str = ""
    ) -> BlockTable:
        """Return a new block table that holds the longest cached prefix of the tokens."""
        block_table = BlockTable(
            hashlib.sha256(combine_scopes(adapter, cache_salt).encode()).digest()
        )
        while block_table.hashed_block_count < len(cacheable_token_ids) // BLOCK_SIZE:
            block_hash = _hash_next_block(block_table, cacheable_token_ids)
            if (block := self._block_by_hash.get(block_hash)) is None:
                break
            self._acquire_block(block_table, block)
            block_table.prefix_hash = block_hash
            block_table.hashed_block_count += 1
        return block_table

    def allocate_blocks(self, block_table: BlockTable, token_count: int) -> bool:
        """Extend `block_table` to hold `token_count` tokens. Return False if too few are free."""
        new_block_count = count_blocks(token_count) - len(block_table.blocks)
        if new_block_count > self._block_count - len(self._ref_counts):
            return False
        for _ in range(new_block_count):
            self._acquire_block(block_table, self._pop_free_block())
        return True

    def cache_full_blocks(
        self, block_table: BlockTable, token_ids: list[int], computed_token_count: int
    ) -> None:
        """Add the table's full blocks to the prefix cache."""
        while block_table.hashed_block_count < computed_token_count // BLOCK_SIZE:
            block_hash = _hash_next_block(block_table, token_ids)
            block = block_table.blocks[block_table.hashed_block_count]
            if block_hash not in self._block_by_hash:
                self._block_by_hash[block_hash], self._hash_by_block[block] = block, block_hash
            block_table.prefix_hash = block_hash
            block_table.hashed_block_count += 1

    def free_blocks(self, block_table: BlockTable) -> None:
        # In reverse order, since a cached block is useless once its predecessor is evicted.
        while block_table.blocks:
            block = block_table.blocks.pop()
            if ref_count := self._ref_counts.pop(block) - 1:
                self._ref_counts[block] = ref_count
            elif block in self._hash_by_block:
                self._evictable_blocks[block] = None
            else:
                self._free_blocks.append(block)

    def _acquire_block(self, block_table: BlockTable, block: int) -> None:
        self._evictable_blocks.pop(block, None)
        self._ref_counts[block] = self._ref_counts.get(block, 0) + 1
        block_table.blocks.append(block)

    def _pop_free_block(self) -> int:
        if self._free_blocks:
            return self._free_blocks.pop()
        if self._next_unused_block < self._block_count:
            self._next_unused_block += 1
            return self._next_unused_block - 1
        block, _ = self._evictable_blocks.popitem(last=False)
        del self._block_by_hash[self._hash_by_block.pop(block)]
        return block


def _hash_next_block(block_table: BlockTable, token_ids: list[int]) -> bytes:
    """Hash the table's next block with SHA-256, so that no client can craft a collision."""
    start = block_table.hashed_block_count * BLOCK_SIZE
    block_token_ids = array("i", token_ids[start : start + BLOCK_SIZE])
    return hashlib.sha256(block_table.prefix_hash + block_token_ids.tobytes()).digest()
