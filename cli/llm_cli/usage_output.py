"""Prints usage as a table, JSON or CSV."""

import csv
import json
import re
import sys
from collections.abc import Mapping, Sequence
from datetime import datetime

from llm_cli.printing import print_table
from llm_core.errors import escape_unprintable
from llm_core.usage.counts import UsageCounts, sum_by_group

UsageRows = Mapping[tuple[str, ...], UsageCounts]
"""Counts by the values of the label columns."""

_COUNT_COLUMNS = (*UsageCounts._fields, "total_tokens")
# In some locales, spreadsheets split a line at each semicolon.
_FORMULA_START_PATTERN = re.compile(r'(^|;)(?=[\s"]*[-=+@])')


def print_usage_table(label_columns: Sequence[str], rows: UsageRows) -> None:
    total_labels = ("TOTAL", *[""] * (len(label_columns) - 1))
    total_row = sum_by_group((total_labels, counts) for counts in rows.values())
    header = [name.upper().replace("_", " ") for name in (*label_columns, *_COUNT_COLUMNS)]
    lines = [
        [*labels, *(f"{count:,}" for count in _list_counts(counts))]
        for labels, counts in (*rows.items(), *total_row.items())
    ]
    print_table([header, *lines])


def print_usage_json(
    label_columns: Sequence[str], rows: UsageRows, since: datetime, until: datetime | None
) -> None:
    columns = (*label_columns, *_COUNT_COLUMNS)
    items = [
        dict(zip(columns, (*labels, *_list_counts(counts)), strict=True))
        for labels, counts in rows.items()
    ]
    report = {"since": since, "until": until, "usage": items}
    print(json.dumps(report, indent=2, default=format_time))


def print_usage_csv(label_columns: Sequence[str], rows: UsageRows) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow((*label_columns, *_COUNT_COLUMNS))
    writer.writerows(
        (*map(_escape_formula, labels), *_list_counts(counts)) for labels, counts in rows.items()
    )


def format_time(utc_time: datetime) -> str:
    return utc_time.isoformat(timespec="seconds").replace("+00:00", "Z")


def _list_counts(counts: UsageCounts) -> tuple[int, ...]:
    return *counts, counts.total_tokens


def _escape_formula(text: str) -> str:
    """Prefix an apostrophe to anything that a spreadsheet would evaluate."""
    return _FORMULA_START_PATTERN.sub(r"\1'", escape_unprintable(text))
