"""Plans a pooled service's writes and its next status, as a pure function of it and its pool."""

from dataclasses import dataclass, replace
from datetime import datetime

from llm_core.contracts.pool_routes import PoolRoute, parse_route
from llm_operator.api.llmservice import LLMService
from llm_operator.api.status import PreflightStatus
from llm_operator.config import OperatorConfig
from llm_operator.controller.diff import ObjectWrite, find_undesired_children, plan_writes
from llm_operator.diagnosis.canary import diagnose_canary_step
from llm_operator.diagnosis.pooled import (
    build_load_failure,
    check_pool,
    diagnose_missing_pool,
    diagnose_serving_model,
    is_pool_available,
)
from llm_operator.diagnosis.result import (
    ConditionFields,
    Diagnosis,
    build_failed_diagnosis,
    build_starting_diagnosis,
)
from llm_operator.errors import SpecError
from llm_operator.kube.kinds import EXTERNAL_ROUTE_KINDS, SERVICE, KubeObject
from llm_operator.kube.objects import Resource
from llm_operator.manifests.pooled_service import (
    build_pooled_model,
    build_pooled_objects,
    build_route,
)
from llm_operator.manifests.spec_hash import get_desired_version
from llm_operator.preflight.evaluation import evaluate_preflight
from llm_operator.rollout.pooled import PooledRollout, evaluate_pooled_rollout, load_pooled_rollout
from llm_operator.state.observed import ObservedState
from llm_operator.state.pool import PoolState
from llm_operator.state.stored_status import was_ready
from llm_operator.validation.pool import validate_pooled_service


@dataclass(frozen=True)
class PooledPlan:
    writes: list[ObjectWrite]
    deletions: list[Resource]
    diagnosis: Diagnosis
    availability: ConditionFields
    preflight: PreflightStatus | None
    rollout: PooledRollout
    requeue_after: float | None


@dataclass(frozen=True)
class _VersionDecision:
    rollout: PooledRollout
    blocking_diagnosis: Diagnosis | None = None
    """Why the spec's version cannot be tried. The ready version keeps serving."""
    preflight: PreflightStatus | None = None
    job: KubeObject | None = None
    retry_after: float | None = None


def build_pooled_plan(
    service: LLMService,
    pool: PoolState | None,
    port: int,
    observed: ObservedState,
    config: OperatorConfig,
    now: datetime,
) -> PooledPlan:
    stored_rollout = load_pooled_rollout(service.status)
    if pool is None:
        decision = _VersionDecision(stored_rollout, diagnose_missing_pool(service))
    else:
        try:
            decision = _decide_version(service, pool, observed, config, now)
        except SpecError as error:
            diagnosis = build_failed_diagnosis("InvalidSpec", str(error))
            decision = _VersionDecision(stored_rollout, diagnosis)
    rollout, blocking_diagnosis = decision.rollout, decision.blocking_diagnosis
    route = build_route(
        service,
        port,
        rollout.candidate,
        has_failed=blocking_diagnosis.is_failure if blocking_diagnosis else bool(rollout.failure),
        retains_api_keys=_is_exposed_with_api_keys(observed) and not service.spec.allow_anonymous,
    )
    desired = [
        *build_pooled_objects(service, route, has_gateway_api=observed.has_gateway_api),
        *filter(None, [decision.job]),
    ]
    return PooledPlan(
        # No rejection may keep new keys from reaching the routers. An Ingress or HTTPRoute waits
        # for the Service write, since it would expose the previous route, which may require no key.
        writes=[
            replace(write, is_independent=write.kind not in EXTERNAL_ROUTE_KINDS)
            for write in plan_writes(desired, observed)
        ],
        deletions=find_undesired_children(desired, observed),
        diagnosis=blocking_diagnosis or _diagnose_rollout(service, rollout, route, pool),
        availability=_evaluate_availability(rollout, route, pool),
        preflight=decision.preflight,
        rollout=rollout,
        requeue_after=decision.retry_after,
    )


def _is_exposed_with_api_keys(observed: ObservedState) -> bool:
    """Return whether a live Ingress or HTTPRoute relies on the keys. Its deletion can be slow."""
    is_exposed = any(map(observed.get_children, EXTERNAL_ROUTE_KINDS))
    services = observed.get_children(SERVICE) if is_exposed else []
    routes = (parse_route(live["metadata"].get("annotations", {})) for live in services)
    return any(route and route.requires_api_key for route in routes)


def _decide_version(
    service: LLMService,
    pool: PoolState,
    observed: ObservedState,
    config: OperatorConfig,
    now: datetime,
) -> _VersionDecision:
    standalone = validate_pooled_service(service, pool.pool, config)
    preflight = evaluate_preflight(standalone, config, observed, now)
    result, ready_model = preflight.result, service.status.ready_model
    desired = blocking_diagnosis = None
    if ready_model and ready_model.version == get_desired_version(standalone):
        desired = ready_model
    elif preflight.can_create_pods:
        desired = build_pooled_model(service, get_desired_version(standalone), result.fingerprint)
    elif result.fits == "False":
        blocking_diagnosis = build_failed_diagnosis(result.reason, result.message)
    else:
        blocking_diagnosis = build_starting_diagnosis(result.reason, result.message)
    rollout = evaluate_pooled_rollout(standalone, desired, pool, now)
    return _VersionDecision(
        rollout, blocking_diagnosis, result, preflight.job, preflight.retry_after
    )


def _diagnose_rollout(
    service: LLMService, rollout: PooledRollout, route: PoolRoute, pool: PoolState | None
) -> Diagnosis:
    assert pool  # a missing pool is a blocking diagnosis
    if (failure := rollout.failure) and rollout.ready_model:
        message = f"The new version failed, so the last one that loaded serves. {failure.message}"
        return build_failed_diagnosis("RolledBack", message)
    if failure:
        return build_failed_diagnosis(failure.reason, failure.message)
    if diagnosis := check_pool(pool.pool):
        return diagnosis
    if rollout.status and rollout.status.canary:
        return diagnose_canary_step(rollout.status.canary, rollout.canary_traffic)
    if rollout.candidate:
        return build_starting_diagnosis("Loading", "The pool is loading the model, as a trial.")
    if rollout.serving_error:
        return build_load_failure(rollout.serving_error)
    # A ready service stays Ready while a new router has yet to write its first report.
    if not (pool.is_route_applied(service.metadata.name, route.digest) or was_ready(service)):
        return build_starting_diagnosis("Updating", "The pool's routers are applying the spec.")
    return diagnose_serving_model(pool.pool)


def _evaluate_availability(
    rollout: PooledRollout, route: PoolRoute, pool: PoolState | None
) -> ConditionFields:
    if not (pool and is_pool_available(pool.pool)):
        return "False", "PoolUnavailable", "The pool takes no requests."
    if not route.serving or rollout.serving_error:
        return "False", "NoVersionReady", "No version of the model loads."
    return "True", "PoolAvailable", "The pool takes the service's requests."
