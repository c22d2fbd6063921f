"""The names in `router.limits.keys` that match no API key, as the routers report them."""

from llm_core.contracts.rate_limits import (
    KeyLimitsReport,
    parse_key_limits_reports,
)
from llm_operator.kube.accessors import get_name
from llm_operator.state.routers import RouterState


def read_unknown_key_names(routers: RouterState) -> set[str]:
    reports = parse_key_limits_reports(routers.lease_annotations)
    return {
        name
        for pod in routers.ready_pods
        for name in reports.get(get_name(pod), KeyLimitsReport()).unknown_key_names
    }
