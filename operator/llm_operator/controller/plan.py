"""Plans the writes and deletions, as a pure function of a service and its observed state."""

from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial

from llm_operator.api.llmservice import LLMService, PartialLLMService
from llm_operator.api.status import AdapterSet, AutoscalingStatus, PreflightStatus
from llm_operator.autoscaling.autoscaler import compute_scaling_decision, has_demand
from llm_operator.autoscaling.load import (
    find_stale_demand_annotations,
    get_next_record_expiry,
    read_load,
)
from llm_operator.config import OperatorConfig
from llm_operator.controller.diff import (
    ObjectWrite,
    build_adapter_list_writes,
    build_annotation_removal,
    build_router_token_writes,
    build_scale_down_patch,
    find_objects_to_prune,
    find_router_objects_to_prune,
    plan_writes,
)
from llm_operator.diagnosis.result import (
    Diagnosis,
    build_failed_diagnosis,
    build_starting_diagnosis,
)
from llm_operator.errors import SpecError
from llm_operator.kube.accessors import get_name
from llm_operator.kube.kinds import STATEFUL_SET, WORKLOAD_KINDS, KubeObject, get_kind
from llm_operator.kube.objects import PodTemplate, Resource
from llm_operator.manifests.canary import build_canary_deployment, build_canary_service
from llm_operator.manifests.context import BuildContext
from llm_operator.manifests.metadata import MODEL_COMPONENT, ROUTER_COMPONENT
from llm_operator.manifests.network import build_network_objects
from llm_operator.manifests.node_cache import build_node_cache_objects, is_node_cache_allowed
from llm_operator.manifests.pod import build_pod_template
from llm_operator.manifests.router import build_router_objects
from llm_operator.manifests.spec_hash import get_desired_version
from llm_operator.manifests.tokens import build_token_objects
from llm_operator.manifests.volumes import build_volume_objects
from llm_operator.manifests.workload import build_controller_revision, build_workload_objects
from llm_operator.preflight.evaluation import PreflightDecision, evaluate_preflight
from llm_operator.preflight.restored_version import repin_restored_version
from llm_operator.rollout.adapters import (
    build_adapter_list_objects,
    has_spec_adapters,
    select_version,
    update_adapter_sets,
)
from llm_operator.rollout.canary import validate_stable_version
from llm_operator.rollout.canary_workload import select_canary_route, split_replicas
from llm_operator.rollout.groups import GroupRestart, get_deferred_groups, plan_group_restarts
from llm_operator.rollout.progress import resolve_revisions
from llm_operator.state.observed import ObservedState
from llm_operator.state.revisions import Revisions, add_rollback_annotation, load_revisions
from llm_operator.state.routers import RouterState, should_use_routers
from llm_operator.state.workload import WorkloadState
from llm_operator.validation.checks import validate_service
from llm_operator.validation.pool import validate_pool_workload


@dataclass(frozen=True)
class ReconcilePlan:
    service: PartialLLMService
    """An LLMService if it matches the schema, and a ResolvedService if it is valid too."""
    workload: WorkloadState
    blocking_diagnosis: Diagnosis | None = None
    """Why the current spec cannot be rolled out. The previous version is still reconciled."""
    preflight: PreflightStatus | None = None
    autoscaling: AutoscalingStatus | None = None
    adapter_sets: list[AdapterSet] | None = None
    """None if the stored ones stay."""
    writes: list[ObjectWrite] = field(default_factory=list)
    last_ready_scale_writes: list[ObjectWrite] = field(default_factory=list)
    """Scale the last ready version, if a rejected write blocks the new one."""
    router_writes: list[ObjectWrite] = field(default_factory=list)
    """Separate from `writes`, so that a rejection in one list does not block the other."""
    deletions: list[Resource] = field(default_factory=list)
    group_restarts: list[GroupRestart] = field(default_factory=list)
    """Skipped if this reconcile writes a StatefulSet."""
    requeue_after: float | None = None


def build_reconcile_plan(
    service: LLMService, observed: ObservedState, config: OperatorConfig, now: datetime
) -> ReconcilePlan:
    context, routers = _to_build_context(observed), RouterState(service.metadata, observed)
    try:
        validate = validate_pool_workload if service.metadata.is_pool else validate_service
        service = validate(service, config, context)
        stored = load_revisions(service, observed)
        validate_stable_version(service, stored)
        decision = evaluate_preflight(service, config, observed, now)
        version = (
            select_version(service, stored, decision.result)
            if decision.can_create_pods
            else get_desired_version(service)
        )
        revisions = resolve_revisions(
            service,
            stored,
            version,
            partial(
                build_pod_template,
                service,
                config,
                decision.sizing,
                # A pool's models are pinned by their descriptors.
                preflight=None if service.metadata.is_pool else decision.result,
                allows_node_cache=is_node_cache_allowed(service, config, context),
            ),
            can_build=decision.can_create_pods,
        )
    except SpecError as error:
        revisions = load_revisions(service, observed)
        plan = _plan_replicas(service, routers, revisions, config, now)
        uses_routers = (
            routers.is_service_backend
            if routers.client_service
            else should_use_routers(service.spec, routers, plan.workload)
        )
        context = replace(context, uses_routers=uses_routers)
        invalid_spec_plan = replace(
            plan, blocking_diagnosis=build_failed_diagnosis("InvalidSpec", str(error))
        )
        return _add_model_changes(invalid_spec_plan, service, routers, context, [])

    repin = repin_restored_version(
        service, config, WorkloadState(observed, revisions, service.spec.replicas, config.gpu, now)
    )
    plan = _plan_replicas(service, routers, repin.revisions, config, now)
    checked_template = revisions.templates[version] if decision.can_create_pods else None
    adapter_sets = update_adapter_sets(
        service, repin.revisions, plan.workload.pods, checked_template, decision.result.commit
    )
    router_objects = build_router_objects(service, config, plan.workload.serving_template)
    context = replace(
        context, uses_routers=should_use_routers(service.spec, routers, plan.workload)
    )
    plan = replace(
        plan,
        blocking_diagnosis=_check_preflight_gate(
            service, revisions, version, adapter_sets, decision
        ),
        adapter_sets=adapter_sets,
        preflight=decision.result,
        router_writes=[
            *plan_writes(router_objects, observed),
            *build_annotation_removal(
                routers.demand_lease,
                [
                    *find_stale_demand_annotations(routers, now),
                    *routers.find_stale_report_annotations(now),
                ],
            ),
        ],
        deletions=find_router_objects_to_prune(router_objects, routers),
        requeue_after=min(
            filter(None, (plan.requeue_after, decision.retry_after, repin.retry_after)),
            default=None,
        ),
    )
    prerequisites = [
        *build_volume_objects(service, config, context),
        *build_node_cache_objects(service, config, context, repin.revisions.desired_template),
        *filter(None, [decision.job, repin.job]),
    ]
    return _add_model_changes(plan, service, routers, context, prerequisites)


def _plan_replicas(
    service: LLMService,
    routers: RouterState,
    revisions: Revisions,
    config: OperatorConfig,
    now: datetime,
) -> ReconcilePlan:
    policy, rollout = service.spec.autoscaling, revisions.rollout
    desired_replicas, autoscaling, delay = service.spec.replicas, None, None
    workload = WorkloadState(routers.observed, revisions, desired_replicas, config.gpu, now, policy)
    if policy:
        load = read_load(routers, now)
        workload = replace(workload, has_demand=has_demand(policy, load, now))
        autoscaling, scale_down_time = compute_scaling_decision(
            policy, service.status.autoscaling, load, workload
        )
        deadlines = filter(None, (scale_down_time, get_next_record_expiry(routers, now)))
        delay = min(((deadline - now).total_seconds() for deadline in deadlines), default=None)
        desired_replicas = autoscaling.replicas
        if not desired_replicas and rollout and rollout.needs_trial:
            desired_replicas, workload = 1, replace(workload, is_trial=True)
    if rollout and rollout.is_capacity_limited:
        # Unschedulable replicas count as unavailable, and would stall the rolling update.
        desired_replicas = min(desired_replicas, rollout.scheduled_replicas)
    return ReconcilePlan(
        service,
        replace(workload, desired_replicas=desired_replicas),
        autoscaling=autoscaling,
        requeue_after=delay,
    )


def _add_model_changes(
    plan: ReconcilePlan,
    service: LLMService,
    routers: RouterState,
    context: BuildContext,
    prerequisites: list[KubeObject],
) -> ReconcilePlan:
    workload, revisions = plan.workload, plan.workload.revisions
    if revisions.last_ready_template and not workload.is_rollout_complete:
        # Even if it has no pods now, a rollback would recreate them behind the Service.
        context = replace(context, model_pods=[*context.model_pods, revisions.last_ready_template])
    stored_sets = service.status.adapter_sets or []
    adapter_sets = stored_sets if plan.adapter_sets is None else plan.adapter_sets
    token = routers.get_required_token(routers_enabled=service.spec.router.enabled)
    pods_and_templates = [
        *revisions.retained_templates.values(),
        *workload.pods,
        *workload.observed.pod_templates,
    ]
    desired = [
        *prerequisites,
        *build_token_objects(service.metadata, pods_and_templates, token),
        *build_adapter_list_objects(
            service.metadata, pods_and_templates, adapter_sets, workload.observed
        ),
        *build_network_objects(service, context),
        *(
            build_controller_revision(service.metadata, name, template)
            for name, template in revisions.retained_templates.items()
        ),
        *_build_desired_workload(service, workload, routers),
    ]
    is_new_revision = not (workload.is_template_applied or workload.has_been_ready)
    should_scale_last_ready = is_new_revision and not workload.is_trial
    last_ready_objects = (
        _build_workload_for_template(revisions.last_ready_template, service, workload)
        if should_scale_last_ready
        else []
    )
    deferred_groups = get_deferred_groups(workload)
    writes = [
        replace(write, is_independent=not is_new_revision)
        if write.kind in WORKLOAD_KINDS
        else write
        for write in plan_writes(desired, workload.observed)
        if not (write.kind is STATEFUL_SET and get_name(write.manifest) in deferred_groups)
    ]
    return replace(
        plan,
        writes=[*writes, *build_scale_down_patch(workload)],
        last_ready_scale_writes=[
            write
            for write in plan_writes(last_ready_objects, workload.observed)
            if write.kind in WORKLOAD_KINDS
        ],
        router_writes=[
            *plan.router_writes,
            *build_adapter_list_writes(workload.active_pods, adapter_sets),
            *build_router_token_writes(routers, token),
        ],
        deletions=[*find_objects_to_prune(desired, workload, routers), *plan.deletions],
        group_restarts=plan_group_restarts(workload.groups, workload.now),
    )


def _check_preflight_gate(
    service: LLMService,
    revisions: Revisions,
    version: str,
    adapter_sets: list[AdapterSet],
    decision: PreflightDecision,
) -> Diagnosis | None:
    """Return why preflight blocks `version` or its adapters. An existing one is never blocked."""
    is_started = revisions.rollout and revisions.rollout.version == version
    if is_started and has_spec_adapters(service, revisions.templates[version], adapter_sets):
        return None
    result = decision.result
    build_diagnosis = build_failed_diagnosis if result.fits == "False" else build_starting_diagnosis
    return build_diagnosis(result.reason, result.message)


def _build_desired_workload(
    service: LLMService, workload: WorkloadState, routers: RouterState
) -> list[KubeObject]:
    split = split_replicas(workload, routers)
    objects = _build_workload_for_template(
        split.main_template,
        service,
        replace(workload, desired_replicas=split.main_replicas),
        in_place=split.is_main_in_place,
    )
    if template := split.canary_template:
        objects.append(build_canary_deployment(service.metadata, template, split.canary_replicas))
    if route := select_canary_route(workload, routers):
        objects.append(build_canary_service(service.metadata, route))
    return objects


def _build_workload_for_template(
    template: PodTemplate | None,
    service: LLMService,
    workload: WorkloadState,
    *,
    in_place: bool = False,
) -> list[KubeObject]:
    if not (template and (rollout := workload.revisions.rollout)):
        return []
    # A surge would leave a failed version's pods on the GPUs that the restored version needs.
    has_only_failed_pods = bool(
        rollout.rolled_back and workload.outdated_pods and not workload.ready_replicas
    )
    in_place = in_place or rollout.in_place or has_only_failed_pods
    objects = build_workload_objects(
        service, template, replicas=workload.desired_replicas, in_place=in_place
    )
    last_ready_template = workload.revisions.last_ready_template
    if last_ready_template is None or last_ready_template is template:
        return objects
    return [
        add_rollback_annotation(manifest, last_ready_template)
        if get_kind(manifest) in WORKLOAD_KINDS
        else manifest
        for manifest in objects
    ]


def _to_build_context(observed: ObservedState) -> BuildContext:
    return BuildContext(
        has_cfs_driver=observed.cluster.has_cfs_driver,
        has_gateway_api=observed.has_gateway_api,
        is_namespace_restricted=observed.cluster.is_namespace_restricted,
        namespace_uid=observed.cluster.namespace_uid,
        has_serverless_nodes=observed.cluster.has_serverless_nodes,
        model_pods=observed.get_pods(MODEL_COMPONENT),
        router_pods=observed.get_pods(ROUTER_COMPONENT),
        children=observed.children,
    )
