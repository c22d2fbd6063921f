"""Builders of cluster states for unit tests. Manifests come from the production builders."""

from copy import deepcopy
from datetime import UTC, datetime, timedelta

from llm_operator.api.llmservice import LLMService
from llm_operator.api.status import RolloutStatus
from llm_operator.config import OperatorConfig
from llm_operator.controller.outcome import evaluate_outcome
from llm_operator.controller.plan import ReconcilePlan
from llm_operator.kube.accessors import format_timestamp
from llm_operator.manifests.context import BuildContext
from llm_operator.manifests.network import build_network_objects
from llm_operator.manifests.pod import build_pod_template
from llm_operator.manifests.router import build_router_objects
from llm_operator.manifests.router_pod import build_router_template
from llm_operator.manifests.runtime_settings import resolve_service
from llm_operator.manifests.workload import build_workload_objects
from llm_operator.state.observed import ClusterContext, ObservedState
from llm_operator.state.revisions import Revisions
from llm_operator.state.workload import WorkloadState
from llm_operator.status.builder import build_status
from tests.operator.manifest_builders import NO_ROUTER, build_llm_service

NOW = datetime(2026, 1, 1, tzinfo=UTC)
CONFIG = OperatorConfig()
GPU_RESOURCE = CONFIG.gpu.resource_name
A10 = {"type": "A10", "count": 1}
INSUFFICIENT_GPU_MESSAGE = (
    f"0/2 nodes are available: 2 Insufficient {GPU_RESOURCE}. preemption: not helpful."
)


def format_time_ago(seconds):
    return format_timestamp(NOW - timedelta(seconds=seconds))


def make_unresolved_service(**spec):
    resource = build_llm_service(**{"gpu": A10, "router": NO_ROUTER, **spec})
    resource["metadata"]["uid"] = "service-uid"
    return LLMService.model_validate(resource)


def make_service(**spec):
    return resolve_service(make_unresolved_service(**spec))


def make_template(**spec):
    return build_pod_template(make_service(**spec), CONFIG)


OLD_TEMPLATE, NEW_TEMPLATE = make_template(args=["--model-id=old"]), make_template()


def make_pod(template=NEW_TEMPLATE, *, node="gpu-1", age=600, status=None, **metadata):
    pod = deepcopy(template)
    pod["metadata"] |= {
        "name": "demo-1",
        "uid": "pod-uid",
        "creationTimestamp": format_time_ago(age),
    }
    pod["metadata"] |= metadata
    pod["spec"]["nodeName"] = node
    return pod | {"kind": "Pod", "status": status or {}}


def make_ready_pod(template=NEW_TEMPLATE, **overrides):
    return make_pod(
        template, status={"conditions": [{"type": "Ready", "status": "True"}]}, **overrides
    )


def make_draining_pod(template=OLD_TEMPLATE, *, seconds_left=60):
    return make_ready_pod(template, deletionTimestamp=format_time_ago(-seconds_left))


def make_unschedulable_pod(scheduler_message, template=NEW_TEMPLATE, **overrides):
    condition = {"type": "PodScheduled", "reason": "Unschedulable", "message": scheduler_message}
    return make_pod(template, node=None, status={"conditions": [condition]}, **overrides)


def make_waiting_pod(reason, message="", template=NEW_TEMPLATE):
    state = {"waiting": {"reason": reason, "message": message}}
    containers = [{"image": "r.example/x:1", "state": state}]
    return make_pod(template, status={"containerStatuses": containers})


def make_exited_pod(
    message="", *, crash_count=1, template=NEW_TEMPLATE, field="containerStatuses", **termination
):
    state = {"terminated": {"exitCode": 1, "message": message, **termination}}
    name = "model" if field == "containerStatuses" else "download"
    container = {"name": name, "state": state, "restartCount": crash_count - 1}
    return make_pod(template, status={field: [container]})


def make_node(product, gpus=1, name="gpu-1"):
    labels = {CONFIG.gpu.product_label: product} if product else {}
    return {
        "metadata": {"name": name, "labels": labels},
        "status": {"allocatable": {GPU_RESOURCE: gpus}},
    }


def make_rollout(**fields):
    """Build the status of a rollout from version "old" to version "new"."""
    return RolloutStatus(**{"version": "new", "strategy": "Auto", "ready_version": "old", **fields})


def make_workload_state(
    *pods,
    new=NEW_TEMPLATE,
    state=None,
    replicas=1,
    creation_error=None,
    children=(),
    **cluster_context,
):
    """`creation_error` is the message of the Deployment's ReplicaFailure condition."""
    (deployment,) = build_workload_objects(make_service(), NEW_TEMPLATE, replicas=replicas)
    deployment["metadata"]["generation"] = 1
    failure = {
        "type": "ReplicaFailure",
        "status": str(bool(creation_error)),
        "message": creation_error,
    }
    deployment["status"] = {"observedGeneration": 1, "conditions": [failure]}
    observed_state = ObservedState([deployment, *children], pods, ClusterContext(**cluster_context))
    revisions = Revisions({"old": OLD_TEMPLATE, "new": new}, state or make_rollout())
    return WorkloadState(observed_state, revisions, replicas, CONFIG.gpu, NOW)


def compute_status(service, workload, router_rejection=None, **plan_fields):
    """Evaluate a plan for `workload` and build its status, as the reconciler does."""
    plan = ReconcilePlan(service, workload, **plan_fields)
    return build_status(evaluate_outcome(plan, router_rejection=router_rejection), CONFIG)


ROUTED_SERVICE = make_service(router={}, autoscaling={"minReplicas": 0, "maxReplicas": 8})
ROUTER_TEMPLATE = build_router_template(ROUTED_SERVICE, CONFIG)


def make_routing_objects(demand_records=None, *, is_routed=True, excluded_kind=None):
    """Build the client Service and router objects. `demand_records` annotate the Lease."""
    context = BuildContext(uses_routers=is_routed)
    objects = [
        *build_router_objects(ROUTED_SERVICE, CONFIG),
        *build_network_objects(ROUTED_SERVICE, context),
    ]
    for manifest in objects:
        manifest["metadata"]["generation"] = 1
        if manifest["kind"] == "Lease":
            manifest["metadata"]["annotations"] |= demand_records or {}
    return [manifest for manifest in objects if manifest["kind"] != excluded_kind]


def format_quota_error(name, *, requested, used, limited):
    quantities = f"requested: {name}={requested}, used: {name}={used}, limited: {name}={limited}"
    return f'pods "demo-x1" is forbidden: exceeded quota: team, {quantities}'
