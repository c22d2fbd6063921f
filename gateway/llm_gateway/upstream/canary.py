"""A service's two versions during a canary rollout, and the split of requests between them."""

import time
from collections.abc import Collection, Mapping

from llm_core.contracts.canary import CANARY, STABLE, VERSION_HEADER, CanaryReport, CanaryRoute
from llm_core.errors import RequestError
from llm_gateway.upstream.replica import Replica
from llm_gateway.upstream.version_statistics import StatisticsRecorder

_SNAPSHOT_INTERVAL_SECONDS = 5


class Version:
    """A version that every replica can serve."""

    def __init__(self, name: str, model_headers: Mapping[str, str] = {}) -> None:
        self.name = name
        self.model_headers = model_headers  # select it on a model pool's replicas
        self.statistics = StatisticsRecorder()

    def filter_replicas(self, replicas: list[Replica]) -> list[Replica]:
        return replicas

    def is_loaded(self, replica: Replica) -> bool:
        """Return whether a request to `replica` would not wait for the model to load."""
        return True


class PodVersion(Version):
    """A version that has its own pods."""

    def __init__(self, name: str, canary_hosts: Collection[str], *, is_canary: bool) -> None:
        super().__init__(name)
        self._canary_hosts, self._is_canary = canary_hosts, is_canary

    def filter_replicas(self, replicas: list[Replica]) -> list[Replica]:
        return [
            replica
            for replica in replicas
            if (replica.host in self._canary_hosts) is self._is_canary
        ]


class CanarySplit:
    """One route. It takes over the statistics of `previous` if the analysis is the same."""

    def __init__(
        self, route: CanaryRoute, stable: Version, canary: Version, previous: "CanarySplit | None"
    ) -> None:
        self.route, self.stable, self.canary = route, stable, canary
        if previous and _get_analysis_key(previous.route) == _get_analysis_key(route):
            stable.statistics = previous.stable.statistics
            canary.statistics = previous.canary.statistics
        self._snapshot: tuple[float, CanaryReport] | None = None

    def find_version(self, name: str) -> Version:
        """Return the version that a request's VERSION_HEADER names, or raise RequestError."""
        if name in (STABLE, self.stable.name):
            return self.stable
        if name in (CANARY, self.canary.name):
            return self.canary
        raise RequestError(
            f"the header {VERSION_HEADER} must be {STABLE}, {CANARY}, {self.stable.name} or "
            f"{self.canary.name}, not {name[:100]!r}",
            code="unknown_version",
        )

    def rank_versions(self, percentile: int) -> tuple[Version, Version]:
        """Return the version for a request at `percentile` (0 to 99), and then the other one."""
        if percentile < self.route.weight:
            return self.canary, self.stable
        return self.stable, self.canary

    def get_report(self) -> CanaryReport:
        """Return a recent snapshot.

        The snapshots of a pool's services all change at the same time, so they cost one write.
        """
        interval_index = time.monotonic() // _SNAPSHOT_INTERVAL_SECONDS
        if not self._snapshot or self._snapshot[0] != interval_index:
            report = CanaryReport(
                self.route.digest,
                self.route.analysis_id,
                self.stable.statistics.build_snapshot(),
                self.canary.statistics.build_snapshot(),
            )
            self._snapshot = interval_index, report
        return self._snapshot[1]


def _get_analysis_key(route: CanaryRoute) -> tuple[str, str, str]:
    return route.stable_version, route.canary_version, route.analysis_id
