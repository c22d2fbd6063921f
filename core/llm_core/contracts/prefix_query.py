"""The prefix query, by which a router learns which prefixes other routers sent to a runtime.

Routers do not exchange prefixes. Each sends a prompt's block hashes in a header, and may query a
runtime for how many of them it has seen. The response counts only leading blocks, within the
caller's cache scope, so it reveals no more than the cache's own `cached_tokens` does.
"""

import struct
from collections import OrderedDict

from msgspec import Struct, field

from llm_core.balancing.prefix_index import MAX_BLOCKS

PATH = "/prefixes"
HEADER = "x-llmservice-prefixes"
_HEX_DIGITS_PER_HASH = 8
_MAX_CACHED_HASHES = 50_000


class PrefixMatchResponse(Struct):
    block_count: int = field(name="prefixes")  # leading blocks that the replica has seen
    in_flight_count: int = field(name="requests")


def encode_block_hashes(block_hashes: list[int]) -> str:
    return struct.pack(f">{len(block_hashes)}I", *block_hashes).hex()


class SeenPrefixCache:
    """A runtime's LRU set of the block hashes that it received, by cache scope."""

    def __init__(self) -> None:
        self._seen: OrderedDict[tuple[str, str], None] = OrderedDict()

    def record_header(self, header: str, scope: str = "") -> None:
        # In reverse, so that a prompt's first block is evicted last.
        for block_hash in reversed(_split_block_hashes(header)):
            self._seen[scope, block_hash] = None
            self._seen.move_to_end((scope, block_hash))
        while len(self._seen) > _MAX_CACHED_HASHES:
            self._seen.popitem(last=False)

    def count_matching_blocks(self, header: str, scope: str = "") -> int:
        block_hashes = [(scope, block_hash) for block_hash in _split_block_hashes(header)]
        return next(
            (
                index
                for index, block_hash in enumerate(block_hashes)
                if block_hash not in self._seen
            ),
            len(block_hashes),
        )


def _split_block_hashes(header: str) -> list[str]:
    starts = range(0, min(len(header), _HEX_DIGITS_PER_HASH * MAX_BLOCKS), _HEX_DIGITS_PER_HASH)
    return [header[start : start + _HEX_DIGITS_PER_HASH] for start in starts]
