"""Request and token counts by key and model, and the limit on their cardinality."""

import heapq
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

OTHER = "(other)"  # neither a Secret's entry nor an adapter can have this name


class Series(NamedTuple):
    key: str  # the API key's name
    model: str  # the model's or the adapter's name


class UsageCounts(NamedTuple):
    requests: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    def add(self, other: "UsageCounts") -> "UsageCounts":
        return UsageCounts(
            self.requests + other.requests,
            self.prompt_tokens + other.prompt_tokens,
            self.completion_tokens + other.completion_tokens,
        )


UsageTable = dict[Series, UsageCounts]


def sum_by_group[T: Hashable](rows: Iterable[tuple[T, UsageCounts]]) -> dict[T, UsageCounts]:
    totals = defaultdict[T, UsageCounts](UsageCounts)
    for group, counts in rows:
        totals[group] = totals[group].add(counts)
    return dict(totals)


def limit_cardinality(table: UsageTable, key_limit: int, series_limit: int) -> UsageTable:
    """Keep the keys and the series with the most tokens, and sum the rest as OTHER.

    A retained key's total is unchanged, so many model names cannot hide a key's usage.
    """
    if len(table) <= min(key_limit, series_limit):
        return table
    named_rows = [(series, counts) for series, counts in table.items() if series.key != OTHER]
    keys = _select_largest(sum_by_group((row.key, counts) for row, counts in named_rows), key_limit)
    retained_series = _select_largest(
        {row: counts for row, counts in named_rows if row.key in keys and row.model != OTHER},
        series_limit,
    )

    def relabel_series(series: Series) -> Series:
        if series in retained_series:
            return series
        return Series(series.key if series.key in keys else OTHER, OTHER)

    return sum_by_group((relabel_series(series), counts) for series, counts in table.items())


def _select_largest[T: Hashable](totals: Mapping[T, UsageCounts], limit: int) -> set[T]:
    return set(heapq.nlargest(limit, totals, key=lambda group: totals[group].total_tokens))
