"""The state of a pool, as its routers report it and its services observe it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from llm_core.contracts.canary import CanaryReport
from llm_core.contracts.pool_routes import (
    LoadResult,
    RouteReport,
    RouterReport,
    parse_router_reports,
)
from llm_operator.api.llmpool import LLMPool
from llm_operator.kube.accessors import get_name
from llm_operator.state.routers import RouterState


@dataclass(frozen=True)
class PoolState:
    """What a pooled service's reconcile reads from its pool. Traffic never makes two unequal."""

    pool: LLMPool
    route_reports: Sequence[Mapping[str, RouteReport]]
    """Each ready router's reports, by service name."""
    canary_reports: Mapping[str, Sequence[CanaryReport]] = field(
        default_factory=dict, compare=False
    )
    """For each service with a canary, one report for each ready router."""

    @property
    def ready_version(self) -> str | None:
        """The version of the pool's pods. It changes when a rollout completes."""
        rollout = self.pool.status.rollout
        return (rollout.ready_version or rollout.version) if rollout else None

    def is_route_applied(self, service_name: str, digest: str) -> bool:
        """Return whether a router is ready, and every ready router applies the route."""
        reports = [reports.get(service_name) for reports in self.route_reports]
        return bool(reports) and all(report and report.digest == digest for report in reports)

    def get_unknown_key_names(self, service_name: str) -> set[str]:
        return {
            name
            for reports in self.route_reports
            if service_name in reports
            for name in reports[service_name].unknown_key_names
        }

    def find_load_result(self, service_name: str, version: str) -> LoadResult | None:
        """Return a router's result for `version`, preferring a success."""
        results = (
            result
            for reports in self.route_reports
            if service_name in reports
            for result in reports[service_name].results
            if result.version == version
        )
        return min(results, key=lambda result: result.error is not None, default=None)


def build_pool_state(pool: LLMPool, routers: RouterState) -> PoolState:
    status = pool.status.model_copy(
        update={"pods": [], "loaded": None, "services": None, "autoscaling": None}
    )
    reports = [report.routes for report in read_router_reports(routers)]
    canary_services = {name for routes in reports for name, route in routes.items() if route.canary}
    return PoolState(
        pool.model_copy(update={"status": status}),
        [
            {name: replace(route, canary=None) for name, route in routes.items()}
            for routes in reports
        ],
        {
            name: [_get_canary_report(routes, name) for routes in reports]
            for name in canary_services
        },
    )


def _get_canary_report(routes: Mapping[str, RouteReport], service_name: str) -> CanaryReport:
    route = routes.get(service_name)
    return route.canary if route and route.canary else CanaryReport()


def read_router_reports(routers: RouterState) -> list[RouterReport]:
    """Return each ready router's report, which is empty until it has written one."""
    reports = parse_router_reports(routers.lease_annotations)
    return [reports.get(get_name(pod), RouterReport()) for pod in routers.ready_pods]
