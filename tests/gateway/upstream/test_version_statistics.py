import math
import random

import pytest

from llm_core.contracts.canary import (
    CANARY_REPORT_PREFIX,
    FIRST_TOKEN,
    LATENCY_MEASURES,
    CanaryReport,
    VersionStatistics,
    compare_latency,
    parse_canary_reports,
    sum_statistics,
)
from llm_gateway.upstream.version_statistics import LatencySample, StatisticsRecorder


def simulate_version(seed, slowdown, long_request_share):
    """Return the statistics of a version whose long requests take 50 times as long."""
    recorder, generator = StatisticsRecorder(), random.Random(seed)
    for index in range(400):
        scale = 50 if generator.random() < long_request_share else 1
        prompt_tokens = scale * generator.randint(100, 200)
        completion_tokens = scale * generator.randint(10, 20)
        factor = slowdown * generator.lognormvariate(0, 0.3)
        first_token_seconds = factor * prompt_tokens * 1e-3
        total_seconds = first_token_seconds + factor * completion_tokens * 0.02
        is_stream = index % 2
        recorder.record_latency(
            LatencySample(
                prompt_tokens,
                completion_tokens,
                first_token_seconds if is_stream else None,
                total_seconds,
            )
        )
    return recorder.build_snapshot()


@pytest.mark.parametrize("measure", LATENCY_MEASURES)
@pytest.mark.parametrize("slowdown", [1, 2])
def test_comparison_finds_the_slowdown_whatever_the_request_sizes(measure, slowdown):
    stable = sum_statistics(simulate_version(seed, 1, 0.2) for seed in (1, 2))
    comparison = compare_latency(stable, simulate_version(3, slowdown, 0.8), measure)
    assert 0.01 < comparison.standard_error < 0.05
    assert comparison.log_ratio == pytest.approx(math.log(slowdown), abs=0.1)


def test_comparison_needs_samples_of_both_versions():
    assert compare_latency(simulate_version(1, 1, 0), VersionStatistics(), FIRST_TOKEN) is None


def test_report_size_is_bounded():
    recorder = StatisticsRecorder()
    for prompt_bits in range(26):
        for completion_bits in range(33):
            recorder.record_latency(LatencySample(2**prompt_bits, 2**completion_bits, None, 0))
    report = CanaryReport(stable=recorder.build_snapshot(), canary=recorder.build_snapshot())
    assert len(report.to_json()) < 2500
    annotations = {CANARY_REPORT_PREFIX + "a": report.to_json(), CANARY_REPORT_PREFIX + "b": "{"}
    assert parse_canary_reports(annotations) == {"a": report, "b": CanaryReport()}
