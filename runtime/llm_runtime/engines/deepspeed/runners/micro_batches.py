"""Splits a step's chunks into micro-batches, each padded to a rectangle for one forward pass."""

from itertools import groupby
from typing import NamedTuple

from llm_runtime.engines.deepspeed.runners.interface import ScheduledChunk

_CACHED_TOKENS_PER_UNIT_COST = 200  # gathering this many costs about as much as one new token
_PAST_LENGTH_BUCKET_SIZE = 1024
_MAX_GATHERED_TOKENS = 2**16  # bounds one layer's copy of the keys and values


class BatchShape(NamedTuple):
    batch_size: int
    past_length: int  # the columns that are in the cache; shorter rows are padded on the left
    query_length: int  # the new columns; shorter rows are padded on the right

    @classmethod
    def from_chunks(cls, chunks: list[ScheduledChunk]) -> "BatchShape":
        past_length = max(chunk.start for chunk in chunks)
        return cls(len(chunks), past_length, max(len(chunk.token_ids) for chunk in chunks))

    @property
    def kv_length(self) -> int:
        return self.past_length + self.query_length

    @property
    def cost(self) -> float:
        return self.batch_size * (self.query_length + self.kv_length / _CACHED_TOKENS_PER_UNIT_COST)

    def is_within_limits(self, context_length: int) -> bool:
        """Return whether the shape is within `_MAX_GATHERED_TOKENS` and `context_length`.

        Some models have a bias or mask table with only `context_length` entries.
        """
        is_bounded = (
            self.batch_size == 1 or self.batch_size * self.kv_length <= _MAX_GATHERED_TOKENS
        )
        return is_bounded and self.kv_length <= context_length


def split_into_micro_batches(
    chunks: list[ScheduledChunk], *, context_length: int, forward_pass_cost: float
) -> list[list[ScheduledChunk]]:
    """Group `chunks` wherever the padding costs less than `forward_pass_cost`, in tokens."""
    micro_batches: list[list[ScheduledChunk]] = []
    for _, group in groupby(sorted(chunks, key=_get_grouping_key), _get_grouping_key):
        for similar_chunks in _bisect_to_fit(list(group), context_length):
            if micro_batches and micro_batches[-1][0].adapter == similar_chunks[0].adapter:
                merged_shape = BatchShape.from_chunks(micro_batches[-1] + similar_chunks)
                separate_cost = (
                    BatchShape.from_chunks(micro_batches[-1]).cost
                    + BatchShape.from_chunks(similar_chunks).cost
                    + forward_pass_cost
                )
                if (
                    merged_shape.is_within_limits(context_length)
                    and merged_shape.cost <= separate_cost
                ):
                    micro_batches[-1] += similar_chunks
                    continue
            micro_batches.append(similar_chunks)
    return micro_batches


def _get_grouping_key(chunk: ScheduledChunk) -> tuple[str, int, int]:
    return (
        chunk.adapter or "",
        len(chunk.token_ids),
        (chunk.start // _PAST_LENGTH_BUCKET_SIZE).bit_length(),
    )


def _bisect_to_fit(chunks: list[ScheduledChunk], context_length: int) -> list[list[ScheduledChunk]]:
    if len(chunks) == 1 or BatchShape.from_chunks(chunks).is_within_limits(context_length):
        return [chunks]
    halves = chunks[: len(chunks) // 2], chunks[len(chunks) // 2 :]
    return [part for half in halves for part in _bisect_to_fit(half, context_length)]


def pad_rows(rows: list[list[int]], shape: tuple[int, int]) -> list[list[int]]:
    """Pad `rows` to `shape` with zeros, on the right and at the bottom."""
    height, width = shape
    return [row + [0] * (width - len(row)) for row in rows + [[]] * (height - len(rows))]
