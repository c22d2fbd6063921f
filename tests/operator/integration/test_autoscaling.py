"""Autoscaling on a real control plane. Tests simulate elapsed time by backdating the status."""

from datetime import UTC, datetime, timedelta

from llm_core.contracts.router_contract import parse_demand_records
from llm_operator.kube.accessors import format_timestamp
from tests.operator.fake_kubelet import (
    add_node,
    finish_draining,
    list_pod_names,
    list_pods,
    report_crash,
    report_pod_status,
    start_pod,
    wait_for_new_group,
    wait_for_new_pod,
)
from tests.operator.fake_router import (
    ROUTER_NAME,
    build_routed_service,
    deploy_routed_service,
    report_demand,
    start_router,
    wait_for_replica_count,
)
from tests.operator.manifest_builders import SERVICE_NAME
from tests.operator.status_helpers import (
    backdate_status,
    get_conditions,
    get_status,
    wait_for_reconcile,
)
from tests.support.llmservices import wait_for_reason
from tests.support.shell import wait_for

POLICY = {"minReplicas": 0, "maxReplicas": 3, "targetConcurrency": 10, "idleSeconds": 3600}
A10 = {"type": "A10", "count": 1}


def scale_to_zero(kubectl):
    backdate_status(
        kubectl, "autoscaling/idleSince", until=lambda status: status["desiredReplicas"] == 0
    )
    wait_for_reason(kubectl, SERVICE_NAME, "WillWake")


def test_autoscaler_scales_up_and_down_to_zero_across_operator_restart(installation, kubectl):
    _, router = deploy_routed_service(kubectl, autoscaling=POLICY)
    report_demand(kubectl, router, 25)
    wait_for_replica_count(kubectl, 3)
    report_demand(kubectl, router, 12)
    wait_for("the stabilization window", lambda: "lull" in get_status(kubectl)["autoscaling"])
    wait_for_reason(kubectl, SERVICE_NAME, "Unschedulable")
    wait_for_reconcile(kubectl)

    writes = installation.list_audited_writes(kubectl.namespace)
    state = get_status(kubectl)["autoscaling"]
    installation.stop_operator()
    installation.start_operator()
    wait_for("a reconcile", lambda: kubectl.namespace in installation.fetch("/metrics"))
    assert get_status(kubectl)["autoscaling"] == state
    new_writes = installation.list_audited_writes(kubectl.namespace)[len(writes) :]
    assert ("patch", "deployments") not in new_writes

    backdate_status(
        kubectl, "autoscaling/lull/since", until=lambda status: status["desiredReplicas"] == 2
    )
    wait_for_replica_count(kubectl, 2)
    report_demand(kubectl, router, 0, seconds_ago=7200)
    scale_to_zero(kubectl)
    wait_for_replica_count(kubectl, 0)
    kubectl("wait", f"llm/{SERVICE_NAME}", "--for=condition=Ready", "--timeout=2m")
    assert get_status(kubectl)["phase"] == "Idle"

    report_demand(kubectl, router, 1)
    start_pod(kubectl)
    wait_for_reason(kubectl, SERVICE_NAME, "Serving")
    assert kubectl.get("llm", SERVICE_NAME)["metadata"]["generation"] == 1


def test_demand_records_of_deleted_routers_are_ignored_and_removed(kubectl):
    _, router = deploy_routed_service(kubectl, autoscaling=POLICY)
    report_demand(kubectl, router, 1)
    report_demand(kubectl, "departed", 500, seconds_ago=60)

    def list_reporting_routers():
        return list(
            parse_demand_records(kubectl.get("lease", ROUTER_NAME)["metadata"]["annotations"])
        )

    wait_for("the stale record's removal", lambda: list_reporting_routers() == [router])
    assert kubectl.get("deployment", SERVICE_NAME)["spec"]["replicas"] == 1


def test_change_at_zero_is_tried_and_rolled_back_before_any_request(kubectl):
    _, router = deploy_routed_service(kubectl, autoscaling=POLICY)
    scale_to_zero(kubectl)
    model = {"huggingface": {"id": "team/chat-v3"}}
    kubectl.apply(build_routed_service(autoscaling=POLICY, model=model))
    report_crash(
        kubectl, wait_for_new_pod(kubectl), "loading\nthe tokenizer is damaged", crash_count=3
    )
    assert "kubectl logs" not in wait_for_reason(kubectl, SERVICE_NAME, "RolledBack")
    wait_for("no pods", lambda: not list_pod_names(kubectl))
    assert get_status(kubectl)["lastFailure"]["log"] == "loading\nthe tokenizer is damaged"
    wait_for("the restored model", lambda: "team/chat-7b" in kubectl("get", "llm", SERVICE_NAME))

    report_demand(kubectl, router, 1)
    _sidecar, download, *_ = kubectl.get("pod", start_pod(kubectl))["spec"]["initContainers"]
    assert download["args"][0] == "team/chat-7b"
    wait_for("the Available condition", lambda: get_conditions(kubectl)["Available"] == "True")


def test_deferred_first_version_holds_no_pod_until_a_request(kubectl):
    kubectl.apply(build_routed_service(autoscaling=POLICY, gpu=A10))
    router = start_router(kubectl)
    wait_for_reason(kubectl, SERVICE_NAME, "NoSuchGpu")
    minute_ago = format_timestamp(datetime.now(UTC) - timedelta(minutes=1))
    backdate_status(
        kubectl,
        "rollout/since",
        minute_ago,
        until=lambda status: "trialDeferred" in status["rollout"],
    )
    wait_for_reason(kubectl, SERVICE_NAME, "TrialDeferred", message_contains="NoSuchGpu")
    wait_for("no pods", lambda: not list_pod_names(kubectl))

    report_demand(kubectl, router, 1)
    start_pod(kubectl)
    wait_for_reason(kubectl, SERVICE_NAME, "Serving")


def test_only_pod_is_replaced_in_place_while_demand_requires_more_replicas(kubectl):
    add_node(kubectl, gpus=1, product="NVIDIA-A10")
    old, router = deploy_routed_service(kubectl, autoscaling=POLICY, gpu=A10, scheduled=True)
    report_demand(kubectl, router, 30)
    wait_for_reason(kubectl, SERVICE_NAME, "GpusTaken", message_contains="maxReplicas")

    kubectl.apply(build_routed_service(autoscaling=POLICY, gpu=A10, args=["--max-model-len=99"]))
    finish_draining(kubectl, old)
    new = wait_for_new_pod(kubectl, scheduled=True)
    assert list_pod_names(kubectl) == [new]
    report_pod_status(kubectl, new, ready=True)
    wait_for_replica_count(kubectl, 3)
    rollout = get_status(kubectl)["rollout"]
    assert rollout["readyVersion"] == rollout["version"]


def test_groups_scale_to_zero_and_from_zero(kubectl):
    kubectl.apply(build_routed_service(autoscaling=POLICY, nodes=2))
    router = start_router(kubectl)
    for rank in wait_for_new_group(kubectl, 2):
        report_pod_status(kubectl, rank, ready=True)
    wait_for_reason(kubectl, SERVICE_NAME, "Serving")
    scale_to_zero(kubectl)
    wait_for(
        "the group's deletion",
        lambda: not kubectl.list_objects("statefulsets") and not list_pods(kubectl),
    )

    report_demand(kubectl, router, 11)
    wait_for_new_group(kubectl, 4)
    assert len(kubectl.list_objects("statefulsets")) == 2
