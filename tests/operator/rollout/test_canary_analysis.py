"""The rule that rolls a canary back: what it detects, and how rarely it is wrong."""

import math
import random

import pytest

from llm_core.contracts.canary import LATENCY_MEASURES, LogMoments, VersionStatistics
from llm_operator.api.canary import CanarySpec
from llm_operator.rollout.canary_analysis import (
    describe_error_regression,
    describe_performance_regression,
)

SPEC = CanarySpec(steps=[{"weight": 10}])


def build_latency(count, median_seconds, log_deviation=0.5):
    mean = math.log(median_seconds)
    moments = LogMoments(count, count * mean, count * (mean**2 + log_deviation**2))
    return VersionStatistics(count, latency={"ttft/0": moments})


@pytest.mark.parametrize(
    ("stable", "canary", "expected"),
    [
        # Each pair is a request count and an error count. The guide quotes these cases.
        ((20, 0), (20, 20), True),
        ((900, 0), (100, 12), True),
        ((9000, 0), (1000, 35), True),
        ((900, 0), (100, 3), False),
        ((1000, 0), (19, 19), False),  # below the minimum sample
        ((19, 0), (1000, 1000), False),
        ((900, 450), (100, 55), False),  # an outage that affects both
        ((10**7, 0), (10**6, 9000), False),  # certain, but within the limit
        ((100, 0), (100, 101), False),  # a corrupt report
        ((2**53, 0), (2**53, 2**53), True),
    ],
)
def test_error_rate_must_be_clearly_above_the_limit(stable, canary, expected):
    message = describe_error_regression(
        SPEC, VersionStatistics(*stable), VersionStatistics(*canary)
    )
    assert bool(message) is expected


def test_unanswered_requests_count_only_in_the_performance_comparison():
    stable, canary = VersionStatistics(100), VersionStatistics(100, unavailable=60)
    assert describe_error_regression(SPEC, stable, canary) is None
    assert "did not answer 60 of 100" in describe_performance_regression(SPEC, stable, canary, ())


@pytest.mark.parametrize(
    ("count", "ratio", "expected"),
    [(20, 4, True), (19, 100, False), (20, 2, False), (200, 2, True), (10**6, 1.49, False)],
)
def test_latency_must_be_clearly_above_the_limit(count, ratio, expected):
    stable, canary = build_latency(count, 0.2), build_latency(count, 0.2 * ratio)
    message = describe_performance_regression(SPEC, stable, canary, LATENCY_MEASURES)
    assert bool(message) is expected
    assert not message or f"time to first token was {100 * ratio}%" in message
    assert describe_performance_regression(SPEC, stable, canary, ["tpot"]) is None


def test_repeated_tests_rarely_roll_back_an_equal_version():
    strict_spec = CanarySpec(
        steps=SPEC.steps, max_error_increase_percent=0, max_latency_increase_percent=0
    )
    generator = random.Random(0)

    def add_requests(previous, count):
        logs = [generator.gauss() for _ in range(count)]
        moments = LogMoments(count, sum(logs), math.sumprod(logs, logs))
        return VersionStatistics(
            previous.requests + count,
            previous.errors + generator.binomialvariate(count, 0.2),
            latency={"ttft/0": previous.latency.get("ttft/0", LogMoments()) + moments},
        )

    def is_rolled_back():
        stable = canary = VersionStatistics()
        for _ in range(50):
            stable, canary = add_requests(stable, 15), add_requests(canary, 5)
            if describe_performance_regression(strict_spec, stable, canary, LATENCY_MEASURES):
                return True
        return False

    assert sum(is_rolled_back() for _ in range(200)) <= 2
