"""The usage that a router holds in memory while it cannot write it."""

from datetime import UTC, datetime

from llm_core.usage.counts import Series, UsageCounts, sum_by_group
from llm_gateway.access.usage_meter import UsageMeter

START_TIME = datetime(2027, 1, 8, 7, 59, 59, tzinfo=UTC).timestamp()
WEB, COUNTS = Series("web", "qwen"), UsageCounts(1, 7, 3)


def test_usage_keeps_its_hour_and_is_downsampled_during_a_long_outage():
    times = iter([START_TIME, START_TIME + 1, START_TIME + 2, START_TIME + 3 * 86_400] * 2)
    meter = UsageMeter(["qwen"], clock=lambda: next(times))
    for _ in range(4):
        meter.record_usage(WEB, COUNTS)
    assert meter.drain_usage() == {"2027-01-08": {WEB: (3, 21, 9)}, "2027-01-11T07": {WEB: COUNTS}}
    assert not meter.drain_usage()
    for _ in range(3):
        meter.record_usage(WEB, COUNTS)
    expected = {"2027-01-08T07": {WEB: COUNTS}, "2027-01-08T08": {WEB: (2, 14, 6)}}
    assert meter.drain_usage() == expected


def test_series_are_bounded_and_the_keys_total_is_exact():
    meter = UsageMeter(["qwen"], clock=lambda: START_TIME)
    for index in range(5000):
        meter.record_usage(Series("web", f"model-{index}"), COUNTS)
    (table,) = meter.drain_usage().values()
    assert len(table) <= 2000
    by_key = sum_by_group((series.key, counts) for series, counts in table.items())
    assert by_key == {"web": (5000, 35_000, 15_000)}
