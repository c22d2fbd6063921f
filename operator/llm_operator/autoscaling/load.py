"""Aggregates a service's load from the demand records that its routers write to its Lease.

The records are untrusted: anyone who can edit the Lease can write arbitrary values.
"""

from dataclasses import dataclass
from datetime import datetime, timedelta

from llm_core.contracts.router_contract import (
    DemandRecord,
    get_demand_annotation_key,
    parse_demand_records,
)
from llm_operator.kube.accessors import (
    get_grace_period_end,
    get_name,
    is_past_grace_period,
    is_terminating,
)
from llm_operator.manifests.router_pod import is_reporting_load
from llm_operator.state.routers import RouterState

_MAX_CLOCK_SKEW = timedelta(minutes=1)  # between a router's node and the operator's


@dataclass(frozen=True)
class ServiceLoad:
    request_count: int = 0
    """Running and queued requests."""
    last_active_time: datetime | None = None
    """When any router last had a request. Covers requests that ended between two reports."""
    is_complete: bool = True
    """If false, `request_count` is only a lower bound."""


def read_load(routers: RouterState, now: datetime) -> ServiceLoad:
    """Aggregate the routers' records. A router that has never had a request has none."""
    records, live_routers = _read_demand_records(routers), _get_live_router_names(routers, now)
    live_demands = [demand for router, demand in records.items() if router in live_routers]
    all_reporting = routers.demand_lease is not None and all(
        map(is_reporting_load, routers.ready_pods)
    )
    return ServiceLoad(
        request_count=sum(demand.requests for demand in live_demands if demand),
        last_active_time=max(_get_last_active_times(records, now).values(), default=None),
        is_complete=all_reporting and routers.is_serving and None not in live_demands,
    )


def get_next_record_expiry(routers: RouterState, now: datetime) -> datetime | None:
    """Return when the next terminating router's record expires.

    No watch event signals this if the router's node is unreachable.
    """
    expiry_times = (get_grace_period_end(pod) for pod in routers.pods if is_terminating(pod))
    return min((expiry_time for expiry_time in expiry_times if expiry_time > now), default=None)


def find_stale_demand_annotations(routers: RouterState, now: datetime) -> list[str]:
    """Return the annotation keys of deleted routers, except that of the last active router."""
    records = _read_demand_records(routers)
    last_active_times = _get_last_active_times(records, now)
    last_active_router = max(last_active_times, key=last_active_times.__getitem__, default=None)
    stale_routers = records.keys() - _get_live_router_names(routers, now) - {last_active_router}
    return sorted(map(get_demand_annotation_key, stale_routers))


def _read_demand_records(routers: RouterState) -> dict[str, DemandRecord | None]:
    return parse_demand_records(routers.lease_annotations)


def _get_live_router_names(routers: RouterState, now: datetime) -> set[str]:
    """Include draining routers, which may still have requests in flight."""
    return {get_name(pod) for pod in routers.pods if not is_past_grace_period(pod, now)}


def _get_last_active_times(
    records: dict[str, DemandRecord | None], now: datetime
) -> dict[str, datetime]:
    """Ignore future timestamps, which would prevent scaling to zero until then."""
    return {
        router: demand.active_at
        for router, demand in records.items()
        if demand and demand.active_at - now <= _MAX_CLOCK_SKEW
    }
