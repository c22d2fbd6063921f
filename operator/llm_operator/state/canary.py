"""The state of a canary, as the routers report it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from llm_core.contracts.canary import (
    CanaryReport,
    CanaryRoute,
    VersionStatistics,
    parse_canary_reports,
    parse_canary_route,
    sum_statistics,
)
from llm_operator.kube.accessors import get_name
from llm_operator.kube.kinds import SERVICE
from llm_operator.manifests.metadata import get_canary_service_name
from llm_operator.state.routers import RouterState


@dataclass(frozen=True)
class CanaryTraffic:
    is_route_applied: bool = False
    """Whether a router is ready, and every ready router applies the route."""
    stable: VersionStatistics = field(default_factory=VersionStatistics)
    canary: VersionStatistics = field(default_factory=VersionStatistics)


def sum_canary_reports(route: CanaryRoute, reports: Sequence[CanaryReport]) -> CanaryTraffic:
    """Combine `reports`, which has one entry for each ready router."""
    current = [report for report in reports if report.analysis_id == route.analysis_id]
    return CanaryTraffic(
        is_route_applied={report.digest for report in reports} == {route.digest},
        stable=sum_statistics(report.stable for report in current),
        canary=sum_statistics(report.canary for report in current),
    )


def read_canary_traffic(route: CanaryRoute, routers: RouterState) -> CanaryTraffic:
    reports = parse_canary_reports(routers.lease_annotations)
    # Until the client Service selects the routers, requests bypass the route.
    ready_pods = routers.ready_pods if routers.is_service_backend else []
    return sum_canary_reports(
        route, [reports.get(get_name(pod), CanaryReport()) for pod in ready_pods]
    )


def read_live_canary_route(routers: RouterState) -> CanaryRoute | None:
    live = routers.observed.find_child(SERVICE, get_canary_service_name(routers.metadata))
    return parse_canary_route(live["metadata"].get("annotations", {})) if live else None
