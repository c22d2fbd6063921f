"""Decides whether a canary is clearly worse than the stable version.

The statistics are tested after every report, so a fixed-sample test would eventually reject any
version. These are confidence sequences (Robbins, 1970), which hold at all sample sizes at once.
"""

import math
from bisect import bisect_left
from collections.abc import Iterable

from llm_core.contracts.canary import (
    FIRST_TOKEN,
    OUTPUT_TOKEN,
    RESPONSE,
    LatencyComparison,
    VersionStatistics,
    compare_latency,
)
from llm_operator.api.canary import CanarySpec

MIN_SAMPLE_COUNT = 20
"""The requests that each version needs before a comparison."""
# A step uses at most 7 sequences: 2 for each of two rates, and 3 for latency. Together they roll
# back a version that is within the limits with a probability under 1%.
_ALPHA = 0.01 / 7
_PRIOR_SAMPLE_COUNT = 10  # the normal mixture's parameter; it affects power, and not validity
_RATE_RESOLUTION = 100_000
_MAX_LOG_RATIO = 10
_MEASURE_NAMES = {
    FIRST_TOKEN: "time to first token",
    OUTPUT_TOKEN: "time per output token",
    RESPONSE: "non-streaming response time",
}


def describe_error_regression(
    spec: CanarySpec, stable: VersionStatistics, canary: VersionStatistics
) -> str | None:
    """Compare the error rates of the requests that the versions accepted."""
    samples = ((item.errors, item.requests - item.unavailable) for item in (stable, canary))
    return _describe_rate_regression(spec, "failed", *samples)


def describe_performance_regression(
    spec: CanarySpec, stable: VersionStatistics, canary: VersionStatistics, measures: Iterable[str]
) -> str | None:
    """Compare what also depends on load: requests that got no response, and latency `measures`."""
    samples = ((item.errors + item.unavailable, item.requests) for item in (stable, canary))
    if message := _describe_rate_regression(spec, "failed, rejected or did not answer", *samples):
        return message
    log_limit = math.log1p(spec.max_latency_increase_percent / 100)
    for measure in measures:
        comparison = compare_latency(stable, canary, measure)
        if not comparison or comparison.sample_count < MIN_SAMPLE_COUNT:
            continue
        if _compute_log_ratio_lower_bound(comparison) > log_limit:
            return (
                f"The canary's {_MEASURE_NAMES[measure]} was {to_percent(comparison)}% of the "
                f"stable version's, over {comparison.sample_count} requests; "
                f"maxLatencyIncreasePercent is {spec.max_latency_increase_percent}."
            )
    return None


def to_percent(comparison: LatencyComparison) -> int:
    """Return the canary's latency as a percentage of the stable version's."""
    return round(100 * math.exp(min(comparison.log_ratio, _MAX_LOG_RATIO)))


def _describe_rate_regression(
    spec: CanarySpec, verb: str, stable: tuple[int, int], canary: tuple[int, int]
) -> str | None:
    """Compare two samples, each a failure count and a request count."""
    (stable_failures, stable_total), (canary_failures, canary_total) = stable, canary
    # Anyone who can edit the Lease can write counts that are inconsistent.
    if any(total < max(failures, MIN_SAMPLE_COUNT) for failures, total in (stable, canary)):
        return None
    lower_bound = _compute_rate_lower_bound(canary_failures, canary_total)
    upper_bound = 1 - _compute_rate_lower_bound(stable_total - stable_failures, stable_total)
    if lower_bound - upper_bound <= spec.max_error_increase_percent / 100:
        return None
    return (
        f"The canary {verb} {canary_failures} of {canary_total} requests, and the stable version "
        f"{stable_failures} of {stable_total}; maxErrorIncreasePercent is "
        f"{spec.max_error_increase_percent}."
    )


def _compute_rate_lower_bound(count: int, total: int) -> float:
    """Return the lowest rate at which (total + 1) * Binomial(count; total, rate) >= _ALPHA."""
    log_coefficient = (
        math.lgamma(total + 2) - math.lgamma(count + 1) - math.lgamma(total - count + 1)
    )

    def is_plausible(index: int) -> bool:
        rate = index / _RATE_RESOLUTION
        log_likelihood = count * math.log(rate) + (total - count) * math.log1p(-rate)
        return log_coefficient + log_likelihood >= math.log(_ALPHA)

    # The likelihood rises up to the observed rate. The result is rounded down.
    indices = range(1, count * _RATE_RESOLUTION // total)
    return bisect_left(indices, True, key=is_plausible) / _RATE_RESOLUTION


def _compute_log_ratio_lower_bound(comparison: LatencyComparison) -> float:
    """Apply the normal mixture boundary. It is asymptotic, since the variance is estimated."""
    information = comparison.sample_count / _PRIOR_SAMPLE_COUNT
    radius = math.sqrt((1 + 1 / information) * math.log((1 + information) / _ALPHA**2))
    return comparison.log_ratio - radius * comparison.standard_error
