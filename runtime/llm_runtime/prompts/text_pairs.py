"""Joins a query and a document into the input of a cross-encoder."""

from dataclasses import dataclass
from itertools import groupby
from typing import Literal, NamedTuple, Self

from tokenizers import Tokenizer

type TruncationSide = Literal["left", "right"]


class EncodedPair(NamedTuple):
    token_ids: list[int]
    second_segment_start: int | None  # the index at which token type 1 starts, if it does


@dataclass(frozen=True)
class PairTemplate:
    """The special tokens that a tokenizer puts around a pair of texts.

    With it, a query is tokenized once for all its documents.
    """

    prefix: list[int]
    separator: list[int]
    suffix: list[int]
    # The number of separator tokens that have token type 0. None if all tokens do.
    first_segment_separator_length: int | None

    @classmethod
    def from_tokenizer(cls, backend: Tokenizer, *, has_token_types: bool) -> Self:
        sample = backend.encode("a", "b")
        special_runs: list[list[int]] = [[], [], []]
        text_count = first_text_end = offset = 0
        for sequence_id, run in groupby(sample.sequence_ids):
            end = offset + len(list(run))
            if sequence_id is None:
                special_runs[text_count] = sample.ids[offset:end]
            else:
                text_count += 1
                first_text_end = first_text_end or end
            offset = end
        prefix, separator, suffix = special_runs
        if has_token_types and 1 in sample.type_ids:
            return cls(prefix, separator, suffix, sample.type_ids.index(1) - first_text_end)
        return cls(prefix, separator, suffix, None)

    @property
    def special_token_count(self) -> int:
        return len(self.prefix) + len(self.separator) + len(self.suffix)

    def join(self, first: list[int], second: list[int]) -> EncodedPair:
        token_ids = [*self.prefix, *first, *self.separator, *second, *self.suffix]
        if (separator_length := self.first_segment_separator_length) is None:
            return EncodedPair(token_ids, None)
        return EncodedPair(token_ids, len(self.prefix) + len(first) + separator_length)


def truncate[T: (str, list[int])](sequence: T, max_length: int, side: TruncationSide | None) -> T:
    """Drop items from `side`, by default the right, until at most `max_length` remain."""
    if side == "left":
        return sequence[max(0, len(sequence) - max_length) :]
    return sequence[:max_length]


def truncate_longest_first(
    first: list[int], second: list[int], max_length: int, side: TruncationSide | None
) -> tuple[list[int], list[int]]:
    """Truncate a pair to `max_length` tokens in total, as transformers does."""
    if len(first) > len(second):
        second = truncate(second, max_length // 2, side)
        return truncate(first, max_length - len(second), side), second
    first = truncate(first, max_length // 2, side)
    return first, truncate(second, max_length - len(first), side)
