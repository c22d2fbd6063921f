"""The stored format of one service's usage, which is the `data` of its LLMUsage resource.

Each period is compressed separately, so a write decodes only the periods that it changes. The
limits on periods, their size and the writers keep the resource under etcd's limit of 1.5 MiB.
"""

import heapq
import itertools
import zlib
from collections import defaultdict
from collections.abc import Mapping
from datetime import datetime
from typing import Annotated, Any

import msgspec
from msgspec import Struct

from llm_core.errors import LLMServiceError
from llm_core.usage.counts import Series, UsageCounts, UsageTable, limit_cardinality, sum_by_group
from llm_core.usage.periods import downsample_period, parse_period

FORMAT_VERSION = 1
MAX_SERIES = 200  # per period
MAX_WRITERS = 128  # twice the maximum of `router.replicas`

_MAX_COMPRESSED_PERIOD_BYTES = 6 * 1024
_MAX_PERIOD_BYTES = 2**20

_Count = Annotated[int, msgspec.Meta(ge=0)]
_PeriodName = Annotated[str, msgspec.Meta(pattern=r"\A2\d{3}-\d\d(-\d\d(T\d\d)?)?\Z")]
# Key, model, requests, prompt tokens, completion tokens.
_decode_rows = msgspec.json.Decoder(list[tuple[str, str, _Count, _Count, _Count]]).decode

UsageBatch = Mapping[str, UsageTable]
"""Usage by period name."""


class UsageFormatError(LLMServiceError):
    """Stored usage is corrupt, or has a format version that this release cannot read."""


class _VersionHeader(Struct, rename="camel"):
    format_version: int


class UsageLedger(Struct, frozen=True, rename="camel"):
    format_version: int = FORMAT_VERSION
    revision: _Count = 0  # the number of batches added
    writers: dict[str, _Count] = {}  # the revision that each recent router process wrote last
    periods: dict[_PeriodName, bytes] = {}  # zlib-compressed JSON rows

    def read_period(self, period: str) -> UsageTable:
        decompressor = zlib.decompressobj()
        try:
            rows = _decode_rows(decompressor.decompress(self.periods[period], _MAX_PERIOD_BYTES))
            if not decompressor.eof:
                raise ValueError(f"it is truncated, or exceeds {_MAX_PERIOD_BYTES} bytes")
        except (ValueError, zlib.error) as error:
            raise UsageFormatError(f"data.periods[{period}] is corrupt: {error}") from None
        return {Series(*row[:2]): UsageCounts(*row[2:]) for row in rows}

    def add_batch(self, batch: UsageBatch, writer_id: str, now: datetime) -> "UsageLedger":
        """Return the next revision, with `batch` added and old periods downsampled or removed."""
        targets = {period: downsample_period(period, now) for period in self.periods}
        unchanged = {old: self.periods[old] for old, new in targets.items() if old == new}
        tables = defaultdict[str, list[UsageTable]](list)
        for period, target in targets.items():
            if target and target != period:
                tables[target].append(self.read_period(period))
        for period, table in batch.items():
            if target := downsample_period(period, now):
                tables[target].append(table)
        for period in tables.keys() & unchanged.keys():
            tables[period].append(self.read_period(period))
        changed = {period: _encode_period(parts) for period, parts in tables.items()}

        writers = self.writers | {writer_id: self.revision + 1}
        recent_writers = heapq.nlargest(MAX_WRITERS, writers.items(), key=lambda item: item[1])
        return UsageLedger(
            revision=self.revision + 1, writers=dict(recent_writers), periods=unchanged | changed
        )

    def may_have_write(self, writer_id: str, revision: int) -> bool:
        """Return whether `writer_id` wrote `revision`, or its entry may have been evicted since."""
        if writer_id in self.writers:
            return self.writers[writer_id] == revision
        return len(self.writers) >= MAX_WRITERS and min(self.writers.values()) > revision


def parse_ledger(data: Any) -> UsageLedger:
    """Parse an LLMUsage's `data`, or raise UsageFormatError."""
    try:
        version = msgspec.convert(data, _VersionHeader).format_version
        if version > FORMAT_VERSION:
            raise UsageFormatError(
                f"data.formatVersion is {version}, and this release reads only {FORMAT_VERSION}; "
                "upgrade llmservice"
            )
        ledger = msgspec.convert(data, UsageLedger)
        for period in ledger.periods:
            parse_period(period)
    except ValueError as error:
        raise UsageFormatError(f"data is corrupt: {error}") from None
    return ledger


def _encode_period(tables: list[UsageTable]) -> bytes:
    """Encode the sum of `tables`. Long names lower the limits, to bound the size.

    A server may echo any model name that a client sends, so only key names lower the limit on keys.
    """
    table = sum_by_group(itertools.chain.from_iterable(table.items() for table in tables))
    key_limit = series_limit = MAX_SERIES
    while not (encoded := _encode_table(limit_cardinality(table, key_limit, series_limit))):
        series_limit = series_limit * 3 // 4
        if not _encode_table(limit_cardinality(table, key_limit, series_limit=0)):
            key_limit = key_limit * 3 // 4
    return encoded


def _encode_table(table: UsageTable) -> bytes | None:
    """Return the compressed rows, or None if they exceed a period's size limits."""
    encoded = msgspec.json.encode(sorted((*series, *counts) for series, counts in table.items()))
    compressed = zlib.compress(encoded)
    is_small = len(compressed) <= _MAX_COMPRESSED_PERIOD_BYTES and len(encoded) < _MAX_PERIOD_BYTES
    return compressed if is_small else None
