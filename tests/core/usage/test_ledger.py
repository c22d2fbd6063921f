"""The stored usage format: its versions, its retention and its size limits."""

import base64
import json
import random
import zlib
from datetime import UTC, datetime, timedelta
from functools import reduce
from pathlib import Path

import msgspec
import pytest

from llm_core.usage.counts import OTHER, Series, UsageCounts, sum_by_group
from llm_core.usage.ledger import (
    MAX_SERIES,
    MAX_WRITERS,
    UsageFormatError,
    UsageLedger,
    parse_ledger,
)
from llm_core.usage.periods import downsample_period, format_hour, parse_period

VERSION_1 = json.loads((Path(__file__).parent / "formats/1.json").read_text())
NOW, HOUR = datetime(2027, 1, 8, 7, 30, tzinfo=UTC), "2027-01-08T07"
WEB = Series("web", "qwen")


def read_periods(ledger):
    return {period: ledger.read_period(period) for period in ledger.periods}


def sum_counts(table):
    return reduce(UsageCounts.add, table.values())


def store_table(table):
    return UsageLedger().add_batch({HOUR: table}, "writer", NOW)


def test_version_1_is_read_and_extended():
    ledger = parse_ledger(VERSION_1)
    assert read_periods(ledger) == {
        "2026-10": {(OTHER, OTHER): (4, 40, 8), WEB: (1000, 90_000, 20_000)},
        "2027-01-02": {("batch", "sql"): (30, 3000, 600), WEB: (20, 200, 50)},
        HOUR: {WEB: (2, 14, 6), ("web", "sql"): (1, 7, 3)},
    }
    updated = ledger.add_batch({HOUR: {WEB: UsageCounts(1, 10, 4)}}, "new", NOW)
    data = msgspec.to_builtins(updated)
    assert data == {
        "formatVersion": 1,
        "revision": 8,
        "writers": VERSION_1["writers"] | {"new": 8},
        "periods": VERSION_1["periods"] | {HOUR: data["periods"][HOUR]},
    }
    rows = json.loads(zlib.decompress(base64.b64decode(data["periods"][HOUR])))
    assert rows == [["web", "qwen", 3, 24, 10], ["web", "sql", 1, 7, 3]]


def build_data(content, period=HOUR):
    return VERSION_1 | {"periods": {period: base64.b64encode(content).decode()}}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"formatVersion": 2, "periods": []}, "formatVersion is 2, .* only 1; upgrade llmservice"),
        (None, "data is corrupt"),
        ({"periods": {}}, "formatVersion"),
        (build_data(b"", "2027-13"), "data is corrupt: month"),
        (build_data(b"", "9999-12"), "data is corrupt"),
        (build_data(b"text"), rf"periods\[{HOUR}\] is corrupt"),
        (build_data(zlib.compress(b'[["web","qwen",-1,0,0]]')), ">= 0"),
        (build_data(zlib.compress(b"[]" + b" " * 2**21)), "exceeds 1048576 bytes"),
    ],
)
def test_unreadable_data_is_rejected_with_its_cause(data, message):
    with pytest.raises(UsageFormatError, match=message):
        read_periods(parse_ledger(data))


@pytest.mark.parametrize(
    ("now", "expected"),
    [
        ("2027-01-09T23:59", HOUR),
        ("2027-01-10T00:00", "2027-01-08"),
        ("2027-03-07T23:59", "2027-01-08"),
        ("2027-03-08T00:00", "2027-01"),
        ("2028-02-01T23:59", "2027-01"),
        ("2028-02-02T00:00", None),
    ],
)
def test_period_is_downsampled_and_then_expires(now, expected):
    assert downsample_period(HOUR, datetime.fromisoformat(f"{now}Z")) == expected


def test_downsampling_keeps_every_unexpired_request():
    ledger, times = UsageLedger(), [NOW + timedelta(hours=17 * index) for index in range(640)]
    for now in times:
        batch = {format_hour(now.timestamp()): {WEB: UsageCounts(1, 7, 3)}}
        ledger = ledger.add_batch(batch, "writer", now)
    assert min(ledger.periods) == "2027-04"
    count = sum(time >= parse_period("2027-04")[0] for time in times)
    totals = sum_by_group(row for table in read_periods(ledger).values() for row in table.items())
    assert totals == {WEB: (count, 7 * count, 3 * count)}


def test_totals_are_exact_beyond_the_limit_on_keys():
    table = {Series(f"key-{n}", "qwen"): UsageCounts(n, 9973 * n, 991 * n) for n in range(1, 1001)}
    stored = store_table(table).read_period(HOUR)
    assert sum_counts(stored) == sum_counts(table)
    del stored[OTHER, OTHER]
    assert stored == dict(list(table.items())[-MAX_SERIES:])


def test_one_keys_long_model_names_hide_no_other_key():
    generator = random.Random(0)
    noisy_rows = {
        Series("noisy", generator.randbytes(126).hex()): UsageCounts(1, 7, 3) for _ in range(500)
    }
    other_rows = {Series(f"key-{n}", "qwen"): UsageCounts(1, 1, n) for n in range(150)}
    stored = store_table(noisy_rows | other_rows).read_period(HOUR)
    by_key = sum_by_group((series.key, counts) for series, counts in stored.items())
    expected = {series.key: counts for series, counts in other_rows.items()}
    assert by_key == expected | {"noisy": sum_counts(noisy_rows)}


def test_one_keys_many_models_hide_no_other_key():
    noisy_rows = {Series("noisy", f"model-{n}"): UsageCounts(1, 1000, n) for n in range(1000)}
    stored = store_table(noisy_rows | {WEB: UsageCounts(1, 1, 1)}).read_period(HOUR)
    assert len(stored) == MAX_SERIES + 2
    by_key = sum_by_group((series.key, counts) for series, counts in stored.items())
    assert by_key == {"noisy": sum_counts(noisy_rows), "web": (1, 1, 1)}


def test_long_compressible_names_stay_readable():
    table = {Series(f"key-{n}", "a" * 5500): UsageCounts(1, 7, 3) for n in range(MAX_SERIES)}
    assert sum_counts(store_table(table).read_period(HOUR)) == sum_counts(table)


def test_largest_ledger_fits_in_etcd():
    generator = random.Random(0)
    table = {
        Series(generator.randbytes(126).hex(), generator.randbytes(126).hex()): UsageCounts(
            *(generator.getrandbits(60) for _ in range(3))
        )
        for _ in range(MAX_SERIES)
    }
    ledger = store_table(table)
    assert sum_counts(ledger.read_period(HOUR)) == sum_counts(table)

    now = datetime(2027, 2, 4, 23, 30, tzinfo=UTC)  # December's days are about to be merged
    hours = (format_hour(now.timestamp() - 3600 * index) for index in range(24 * 430))
    periods = {downsample_period(hour, now) for hour in hours} - {None}
    largest = UsageLedger(periods=dict.fromkeys(periods, ledger.periods[HOUR]))
    assert len(msgspec.json.encode(largest)) < 1.1 * 2**20


def test_evicted_writer_never_repeats_a_write():
    ledger = UsageLedger().add_batch({}, "first", NOW)
    assert ledger.may_have_write("first", 1)
    assert not ledger.may_have_write("first", 2)
    assert not ledger.may_have_write("unknown", 1)
    for index in range(MAX_WRITERS):
        ledger = ledger.add_batch({}, f"writer-{index}", NOW)
    assert "first" not in ledger.writers
    assert ledger.may_have_write("first", 1)
    assert not ledger.may_have_write("first", ledger.revision)
