"""Accumulates a service's usage in memory, until it is written to the API server."""

import time
from collections.abc import Callable, Sequence
from datetime import UTC, datetime

from llm_core.usage.counts import Series, UsageCounts, UsageTable, limit_cardinality, sum_by_group
from llm_core.usage.ledger import MAX_SERIES, UsageBatch
from llm_core.usage.periods import downsample_period, format_hour

_SECONDS_PER_HOUR = 3600
_MAX_PENDING_SERIES = 10 * MAX_SERIES  # per period; the margin amortizes `limit_cardinality`
_NO_USAGE = UsageCounts()


class UsageMeter:
    """Its memory stays bounded during an outage, since it has the ledger's resolution."""

    def __init__(self, model_ids: Sequence[str], clock: Callable[[], float] = time.time) -> None:
        self.model_ids = model_ids  # the model's, then its adapters'
        self._clock = clock
        self._tables: dict[str, UsageTable] = {}
        self._current_table: UsageTable = {}
        self._current_hour_index: float | None = None

    def resolve_model(self, requested_model: str | None) -> str:
        """Return the model that serves `requested_model`. A single model accepts any name."""
        if requested_model and requested_model in self.model_ids:
            return requested_model
        return self.model_ids[0]

    def record_usage(self, series: Series, counts: UsageCounts) -> None:
        now = self._clock()
        if now // _SECONDS_PER_HOUR != self._current_hour_index:
            self._start_hour(now)
        table = self._current_table
        table[series] = table.get(series, _NO_USAGE).add(counts)
        if len(table) > _MAX_PENDING_SERIES:
            self._tables[format_hour(now)] = limit_cardinality(table, MAX_SERIES, MAX_SERIES)
            self._current_hour_index = None

    def drain_usage(self) -> UsageBatch:
        """Return and remove the usage recorded since the last call."""
        batch, self._tables, self._current_hour_index = self._tables, {}, None
        return batch

    def _start_hour(self, timestamp: float) -> None:
        now = datetime.fromtimestamp(timestamp, UTC)
        for period in list(self._tables):
            if (target := downsample_period(period, now)) != period:
                rows = [*self._tables.pop(period).items()]
                if target:
                    rows += self._tables.get(target, {}).items()
                    self._tables[target] = limit_cardinality(
                        sum_by_group(rows), MAX_SERIES, MAX_SERIES
                    )
        self._current_hour_index = timestamp // _SECONDS_PER_HOUR
        self._current_table = self._tables.setdefault(format_hour(timestamp), {})
