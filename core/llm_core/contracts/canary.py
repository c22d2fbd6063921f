"""What the operator and the routers exchange during a canary rollout.

The operator publishes a `CanaryRoute`. Each router applies it without a restart, and writes a
`CanaryReport`, which acknowledges the route and has the statistics of both versions.

A service with its own pods:

- The route is the annotation `CANARY_ANNOTATION` of the canary Service, which is headless, exists
  only during a canary, and selects the canary version's pods.
- The model Service still selects the pods of both versions, and alone decides which are ready. A
  pod is a canary if it is in the canary Service's EndpointSlices, and stable otherwise.
- The report is an annotation of the routers' Lease. A router removes its own when the canary ends,
  and the operator removes those of deleted routers.

A pooled service: the route is `PoolRoute.canary`, which splits requests between `serving` and
`candidate`, and the report is `RouteReport.canary`.

Without a route, a router balances over all pods. The operator therefore publishes the route with
weight 0 and waits for every router to report its digest before it creates a canary pod. In a
rollback it sets weight 0, and deletes the canary Service only after the canary pods.
"""

import hashlib
import math
from collections.abc import Iterable, Mapping
from typing import Annotated, NamedTuple, Self

import msgspec
from msgspec import Meta, Struct

from llm_core.contracts.decoding import decode_or_none, parse_lease_reports

CANARY_ANNOTATION = "llmservice.dev/canary"
CANARY_REPORT_PREFIX = "canary.llmservice.dev/"  # followed by the router pod's name

# In a request: STABLE, CANARY or a version. In a response: the version that served it.
VERSION_HEADER = "x-llmservice-version"
STABLE, CANARY = "stable", "canary"

_Version = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9._-]{1,63}\Z")]
_Count = Annotated[int, Meta(ge=0, le=2**53)]
_Sum = Annotated[float, Meta(ge=-1e18, le=1e18)]


class CanaryRoute(Struct, frozen=True, rename="camel"):
    stable_version: _Version
    canary_version: _Version
    # The percentage of conversations that go to the canary. A higher weight only adds to them.
    # At 0 it gets only requests that name it, or that find no ready stable replica.
    weight: Annotated[int, Meta(ge=0, le=100)]
    # Routers reset their statistics when this or a version changes, and keep them otherwise.
    analysis_id: str = ""

    @property
    def digest(self) -> str:
        return hashlib.sha256(msgspec.json.encode(self)).hexdigest()[:12]

    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()


class LogMoments(Struct, frozen=True, array_like=True):
    """The moments of ln(seconds). They add up across routers, and outliers have little effect."""

    count: _Count = 0
    total: _Sum = 0.0
    total_of_squares: _Sum = 0.0

    def __add__(self, other: Self) -> "LogMoments":
        return LogMoments(
            self.count + other.count,
            self.total + other.total,
            self.total_of_squares + other.total_of_squares,
        )

    @property
    def mean(self) -> float:
        return self.total / self.count

    @property
    def squared_deviation(self) -> float:
        """The sum of the squared differences from the mean."""
        return max(0.0, self.total_of_squares - self.total * self.mean)


# A stratum's key is one of these measures, then "/" and the size classes of its requests.
FIRST_TOKEN = "ttft"  # a stream's time to its first token
OUTPUT_TOKEN = "tpot"  # a stream's time per later token
RESPONSE = "e2e"  # a non-streaming response's time, per output token if it has any
LATENCY_MEASURES = (FIRST_TOKEN, OUTPUT_TOKEN, RESPONSE)


class VersionStatistics(Struct, frozen=True, omit_defaults=True):
    """One version's outcomes. A request that falls back counts once for each version.

    Not counted: requests that name a version, and those that no version serves because of a 4xx
    status.
    """

    requests: _Count = 0  # includes `errors` and `unavailable`, which are disjoint
    # A 5xx status, a broken connection, or a 4xx status for a request that the other version
    # served. It counts even if a retry succeeded.
    errors: _Count = 0
    # No replica of this version was ready, the status was 429, or the client disconnected before
    # the response started, which is how a version that hangs appears.
    unavailable: _Count = 0
    latency: dict[str, LogMoments] = {}  # by stratum, of requests that succeeded at once


class CanaryReport(Struct, frozen=True):
    """One router's totals since the analysis began, or since its container started if later.

    It is written at once for a new route, and at most every 5 seconds for new statistics.
    """

    digest: str = ""  # of the route that the router applies
    analysis_id: str = ""
    stable: VersionStatistics = VersionStatistics()
    canary: VersionStatistics = VersionStatistics()

    def to_json(self) -> str:
        return msgspec.json.encode(self, order="deterministic").decode()


class LatencyComparison(NamedTuple):
    log_ratio: float  # ln(canary / stable), for requests of the same size
    standard_error: float  # of `log_ratio`
    sample_count: int  # the smaller version's, summed over the strata that both have


def parse_canary_route(annotations: Mapping[str, str]) -> CanaryRoute | None:
    """Parse the canary Service's route. Return None if it is missing or malformed."""
    return decode_or_none(annotations.get(CANARY_ANNOTATION, ""), CanaryRoute)


def parse_canary_reports(annotations: Mapping[str, str]) -> dict[str, CanaryReport]:
    return parse_lease_reports(annotations, CANARY_REPORT_PREFIX, CanaryReport)


def sum_statistics(statistics: Iterable[VersionStatistics]) -> VersionStatistics:
    """Add up one version's statistics from several routers."""
    requests = errors = unavailable = 0
    latency: dict[str, LogMoments] = {}
    for item in statistics:
        requests += item.requests
        errors += item.errors
        unavailable += item.unavailable
        for stratum, moments in item.latency.items():
            latency[stratum] = latency.get(stratum, LogMoments()) + moments
    return VersionStatistics(requests, errors, unavailable, latency)


def compare_latency(
    stable: VersionStatistics, canary: VersionStatistics, measure: str
) -> LatencyComparison | None:
    """Estimate the versions' ratio in one of LATENCY_MEASURES. Return None without enough data.

    This is a least-squares fit with one intercept per stratum, so a version that happens to get
    the longer prompts does not appear slower.
    """
    pairs = [
        (old, new)
        for stratum, old in stable.latency.items()
        if stratum.partition("/")[0] == measure
        and old.count
        and (new := canary.latency.get(stratum, LogMoments())).count
    ]
    degrees_of_freedom = sum(old.count + new.count - 2 for old, new in pairs)
    if not degrees_of_freedom:
        return None
    weights = [old.count * new.count / (old.count + new.count) for old, new in pairs]
    differences = [new.mean - old.mean for old, new in pairs]
    squared_deviation = sum(old.squared_deviation + new.squared_deviation for old, new in pairs)
    return LatencyComparison(
        math.sumprod(weights, differences) / sum(weights),
        math.sqrt(squared_deviation / degrees_of_freedom / sum(weights)),
        sum(min(old.count, new.count) for old, new in pairs),
    )
