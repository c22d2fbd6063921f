"""A pooled service's plan, while its pool or its exposure changes."""

from datetime import UTC, datetime

import pytest

from llm_core.contracts.pool_routes import LoadResult, RouteReport, parse_route
from llm_operator.api.llmpool import LLMPool
from llm_operator.api.status import LLMServiceStatus
from llm_operator.config import OperatorConfig
from llm_operator.controller.pooled_plan import build_pooled_plan
from llm_operator.kube.kinds import ROLE, ROLE_BINDING
from llm_operator.state.observed import ObservedState
from llm_operator.state.pool import PoolState
from tests.operator.manifest_builders import PVC_SOURCE, SERVICE_NAME, parse_unresolved_service
from tests.support.llmservices import build_pool, build_pooled_service

EXPOSURES = {
    "Ingress": {"ingress": {"host": "llm.example"}},
    "HTTPRoute": {"httpRoute": {"parentRefs": [{"name": "public"}]}},
}
API_KEYS = {"secretName": "a10-keys"}


def build_pool_state(*results, ready_version="old"):
    rollout = {"version": "new", "strategy": "Auto", "readyVersion": ready_version}
    resource = build_pool("a10", storage=PVC_SOURCE) | {"status": {"rollout": rollout}}
    return PoolState(LLMPool.model_validate(resource), [{SERVICE_NAME: RouteReport("", results)}])


def build_plan(pool, previous=None, children=(), **spec):
    resource = build_pooled_service(SERVICE_NAME, "a10", "chat", preflight=False, **spec)
    status = LLMServiceStatus(rollout=previous and previous.rollout.status)
    service = parse_unresolved_service(resource).model_copy(update={"status": status})
    observed = ObservedState(children=list(children), pods=[])
    return build_pooled_plan(service, pool, 10_000, observed, OperatorConfig(), datetime.now(UTC))


def list_manifests(plan):
    return [write.manifest for write in plan.writes if write.kind not in (ROLE, ROLE_BINDING)]


def get_route(plan):
    return parse_route(list_manifests(plan)[0]["metadata"]["annotations"])


def test_failed_trial_is_repeated_once_when_the_pool_completes_a_rollout():
    started = build_plan(build_pool_state())
    failure = LoadResult(get_route(started).candidate.version, "out of memory")
    failed = build_plan(build_pool_state(failure), started)
    assert build_plan(build_pool_state(), failed).diagnosis.reason == "LoadFailed"

    # The report still has the outdated pod's result.
    waiting = build_plan(build_pool_state(failure, ready_version="new"), failed)
    retried = build_plan(build_pool_state(ready_version="new"), waiting)
    assert get_route(retried) == get_route(started)

    failed = build_plan(build_pool_state(failure, ready_version="new"), retried)
    final = build_plan(build_pool_state(ready_version="new"), failed)
    assert (final.diagnosis.reason, get_route(final).candidate) == ("LoadFailed", None)


def test_first_rollout_of_the_pool_repeats_no_trial():
    started = build_plan(build_pool_state(ready_version=None))
    failure = LoadResult(get_route(started).candidate.version, "truncated")
    failed = build_plan(build_pool_state(failure, ready_version=None), started)
    assert get_route(build_plan(build_pool_state(ready_version="new"), failed)).candidate is None


@pytest.mark.parametrize(
    ("old_spec", "new_spec", "is_route_live", "expected"),
    [
        ({"apiKeys": API_KEYS}, {}, True, True),
        ({"apiKeys": API_KEYS}, {}, False, False),
        ({"apiKeys": API_KEYS}, {"allowAnonymous": True}, True, False),
        ({"allowAnonymous": True}, {}, True, False),
    ],
)
@pytest.mark.parametrize("kind", EXPOSURES)
def test_removed_keys_are_required_until_the_external_route_is_deleted(
    kind, old_spec, new_spec, is_route_live, expected
):
    pool = build_pool_state()
    service, route = list_manifests(build_plan(pool, **EXPOSURES[kind], **old_spec))
    children = [service, route] if is_route_live else [service]
    assert get_route(build_plan(pool, children=children, **new_spec)).requires_api_key is expected


@pytest.mark.parametrize("kind", EXPOSURES)
def test_external_route_is_not_written_after_a_rejected_service(kind):
    plan = build_plan(build_pool_state(), **EXPOSURES[kind], apiKeys=API_KEYS)
    writes = [(write.kind.name, write.is_independent) for write in plan.writes]
    assert writes[-2:] == [("Service", True), (kind, False)]
