"""Reconciles one service or pool: observe, plan, apply, evaluate, report."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import cast

from pydantic import ValidationError

from llm_operator.api.llmpool import LLM_POOL_VALIDATOR, PartialLLMPool
from llm_operator.api.llmservice import LLM_SERVICE_VALIDATOR, LLMService, PartialLLMService
from llm_operator.api.schema import format_validation_error
from llm_operator.api.status import LLMServiceStatus, get_desired_replicas
from llm_operator.config import OperatorConfig
from llm_operator.controller import metrics
from llm_operator.controller.apply import PlanApplier
from llm_operator.controller.cache import ObjectCache, to_pool_key
from llm_operator.controller.diff import find_orphaned_volumes
from llm_operator.controller.optional_watch import OptionalKindWatch
from llm_operator.controller.outcome import evaluate_outcome
from llm_operator.controller.plan import ReconcilePlan, build_reconcile_plan
from llm_operator.controller.pool_reads import PoolReader
from llm_operator.controller.pooled_plan import build_pooled_plan
from llm_operator.controller.requeue import (
    REJECTION_REQUEUE_SECONDS,
    get_canary_delay,
    get_gateway_api_delay,
    get_requeue_delay,
    get_shortest_delay,
)
from llm_operator.controller.uncached_reads import UncachedReader
from llm_operator.diagnosis.http_route import evaluate_route_acceptance
from llm_operator.diagnosis.key_limits import evaluate_key_limits
from llm_operator.diagnosis.result import build_failed_diagnosis
from llm_operator.errors import ApiError
from llm_operator.kube.accessors import is_terminating
from llm_operator.kube.client import KubeClient
from llm_operator.kube.kinds import (
    LLM_POOL,
    LLM_SERVICE,
    PERSISTENT_VOLUME,
    STATEFUL_SET,
    Kind,
    KubeObject,
    ObjectKey,
    get_key,
    get_kind,
)
from llm_operator.kube.objects import PersistentVolume, Resource
from llm_operator.manifests.pool import to_partial_workload, to_workload
from llm_operator.manifests.pooled_service import to_standalone_service
from llm_operator.rollout.history import update_history
from llm_operator.state.observed import ObservedState, build_observed_state
from llm_operator.state.revisions import load_revisions
from llm_operator.state.workload import WorkloadState
from llm_operator.status.builder import build_status
from llm_operator.status.events import build_group_restart_event, build_status_events
from llm_operator.status.pool import build_pool_status, build_pooled_service_status

logger = logging.getLogger(__name__)


class Reconciler:
    def __init__(
        self,
        client: KubeClient,
        cache: ObjectCache,
        config: OperatorConfig,
        enqueue: Callable[[ObjectKey, Kind], None],
        http_route_watch: OptionalKindWatch,
    ) -> None:
        self._client = client
        self._cache = cache
        self._config = config
        self._http_route_watch = http_route_watch
        self._uncached_reader = UncachedReader(client, config)
        self._pool_reader = PoolReader(cache, enqueue)

    async def reconcile(self, key: ObjectKey) -> float | None:
        """Reconcile the service or pool `key`. Return the requeue delay in seconds, or None."""
        self._pool_reader.refresh_state(key)
        objects_by_kind = self._cache.get_service_objects(key)
        resource = next(
            iter(objects_by_kind.get(LLM_POOL) or objects_by_kind.get(LLM_SERVICE, [])), None
        )
        owner_uid = resource["metadata"]["uid"] if resource else None
        volumes = cast("list[PersistentVolume]", objects_by_kind.get(PERSISTENT_VOLUME, []))
        await self._delete_objects(find_orphaned_volumes(volumes, owner_uid))
        if resource is None or is_terminating(resource):
            metrics.SERVICE_COLLECTOR.statuses.pop(key, None)
            return None  # the garbage collector removes the other children

        now = datetime.now(UTC)
        try:
            parsed = _parse_resource(resource)
        except ValidationError as error:
            plan = self._plan_invalid_resource(resource, objects_by_kind, error, now)
        else:
            observed = build_observed_state(parsed.metadata, objects_by_kind, resource)
            if parsed.spec.http_route and not await self._http_route_watch.check_installed():
                observed = replace(observed, has_gateway_api=False)
            if parsed.spec.pool:
                return await self._reconcile_pooled_service(key, resource, parsed, observed, now)
            cluster = await self._uncached_reader.fetch_cluster_context(parsed, observed, now)
            plan = build_reconcile_plan(
                parsed, replace(observed, cluster=cluster), self._config, now
            )
        return await self._execute_plan(key, resource, plan, now)

    async def _execute_plan(
        self, key: ObjectKey, resource: Resource, plan: ReconcilePlan, now: datetime
    ) -> float | None:
        service, workload = plan.service, plan.workload
        applier = PlanApplier(self._client, self._cache, service, now)
        rejection, router_rejection = await applier.apply_plan(plan)
        if applier.written_kinds:
            is_new = not (workload.observed.children or service.status.phase)
            if is_new and not (rejection or router_rejection):
                return (
                    0  # under load the next reconcile has newer state, which saves a status write
                )
            children = build_observed_state(
                service.metadata, self._cache.get_service_objects(key), resource
            ).children
            workload = replace(workload, observed=replace(workload.observed, children=children))

        outcome = evaluate_outcome(replace(plan, workload=workload), rejection, router_rejection)
        status = (
            build_pool_status(outcome, self._config, len(self._cache.list_pooled_services(key)))
            if service.metadata.is_pool
            else build_status(outcome, self._config)
        )
        await _report_status(key, resource, service, status, applier, now)

        # Delete last: these objects may be the only evidence for the new status.
        await self._delete_objects(plan.deletions)
        for restart in [] if STATEFUL_SET in applier.written_kinds else plan.group_restarts:
            await applier.record_event(build_group_restart_event(service.metadata, restart, now))
            await self._delete_objects(restart.pods)

        return get_shortest_delay(
            plan.requeue_after,
            get_requeue_delay(status, workload),
            get_gateway_api_delay(workload.observed),
            get_canary_delay(status, now),
        )

    def _plan_invalid_resource(
        self,
        resource: Resource,
        objects_by_kind: dict[Kind, list[Resource]],
        error: ValidationError,
        now: datetime,
    ) -> ReconcilePlan:
        stored = (
            to_partial_workload(PartialLLMPool.model_validate(resource))
            if get_kind(resource) is LLM_POOL
            else PartialLLMService.model_validate(resource)
        )
        observed = build_observed_state(stored.metadata, objects_by_kind, resource)
        revisions, desired_replicas = (
            load_revisions(stored, observed),
            get_desired_replicas(resource),
        )
        workload = WorkloadState(observed, revisions, desired_replicas, self._config.gpu, now)
        diagnosis = build_failed_diagnosis("InvalidSpec", format_validation_error(error))
        return ReconcilePlan(stored, workload, diagnosis, autoscaling=stored.status.autoscaling)

    async def _reconcile_pooled_service(
        self,
        key: ObjectKey,
        resource: Resource,
        service: LLMService,
        observed: ObservedState,
        now: datetime,
    ) -> float | None:
        pool_key = to_pool_key(key.namespace, str(service.spec.pool))
        if pool := self._pool_reader.refresh_state(pool_key):
            standalone = to_standalone_service(service, pool.pool)
            cluster = await self._uncached_reader.fetch_cluster_context(standalone, observed, now)
            observed = replace(observed, cluster=cluster)
        port = self._pool_reader.get_port(service, pool_key)
        plan = build_pooled_plan(service, pool, port, observed, self._config, now)
        applier = PlanApplier(self._client, self._cache, service, now)
        rejection = await applier.apply_writes(plan.writes)
        unknown_key_names = pool.get_unknown_key_names(service.metadata.name) if pool else set()
        status = build_pooled_service_status(
            service,
            pool.pool if pool else None,
            diagnosis=rejection or plan.diagnosis,
            availability=plan.availability,
            route_acceptance=evaluate_route_acceptance(service, observed),
            preflight=plan.preflight,
            rollout=plan.rollout,
            now=now,
            ignored_key_limits=evaluate_key_limits(service, unknown_key_names),
        )
        await _report_status(key, resource, service, status, applier, now)
        await self._delete_objects(plan.deletions)
        return get_shortest_delay(
            REJECTION_REQUEUE_SECONDS if rejection else plan.requeue_after,
            get_gateway_api_delay(observed),
            get_canary_delay(status, now),
        )

    async def _delete_objects(self, objects: Sequence[Resource]) -> None:
        for live in objects:
            try:
                terminating = await self._client.delete(get_kind(live), live)
            except ApiError as error:
                if not error.is_rejection:
                    raise
                logger.warning("cannot delete %s %s: %s", live["kind"], get_key(live), error)
                continue
            if terminating:
                self._cache.put(get_kind(live), terminating)
            logger.info("deleted %s %s", live["kind"], get_key(live))


def _parse_resource(resource: Resource) -> LLMService:
    if get_kind(resource) is LLM_POOL:
        return to_workload(LLM_POOL_VALIDATOR.validate_python(resource))
    return LLM_SERVICE_VALIDATOR.validate_python(resource)


async def _report_status(
    key: ObjectKey,
    resource: Resource,
    service: PartialLLMService,
    status: LLMServiceStatus,
    applier: PlanApplier,
    now: datetime,
) -> None:
    history = update_history(cast("KubeObject", resource), service.status, status, now)
    status = status.model_copy(update={"history": history})
    if status != service.status:
        for event in build_status_events(service, status, now):
            await applier.record_event(event)
        await applier.update_status(status)  # triggers the reconcile that acts on it
        _record_status_change(key, service.status, status)
    metrics.SERVICE_COLLECTOR.statuses[key] = status


def _record_status_change(
    key: ObjectKey, previous: LLMServiceStatus, current: LLMServiceStatus
) -> None:
    previous_ready, ready = previous.get_condition("Ready"), current.get_condition("Ready")
    if ready and (previous_ready is None or previous_ready.reason != ready.reason):
        fields = {"service": str(key), "phase": current.phase, "reason": ready.reason}
        logger.info("%s", ready.message, extra=fields)
    rolled_back = current.rollout and current.rollout.rolled_back
    if rolled_back and rolled_back != (previous.rollout and previous.rollout.rolled_back):
        metrics.ROLLBACKS.inc()
