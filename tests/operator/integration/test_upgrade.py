"""An upgrade from commit c91e41f restarts no model pod, starts no trial and keeps the status.

Each file in released/ contains an LLMService and then its children, as that commit's operator
stored them on a real API server. UIDs, cluster IPs and the children's status are removed.
released/values.yaml is that commit's chart defaults.
"""

import json
from dataclasses import replace

import pytest

from llm_operator.kube.accessors import get_name, is_ready, is_terminating
from llm_operator.kube.kinds import LLM_SERVICE
from llm_operator.manifests.metadata import FIELD_MANAGER
from llm_operator.manifests.spec_hash import compute_spec_hash
from tests.operator.fake_kubelet import list_pods, report_pod_status, start_pod
from tests.operator.fake_router import ROUTER_NAME, is_routed, report_demand
from tests.operator.manifest_builders import (
    RELEASED_FIXTURES_DIRECTORY,
    SERVICE_NAME,
    get_container,
    get_pod_spec,
    parse_service,
)
from tests.operator.status_helpers import get_conditions, get_status, wait_for_reconcile
from tests.support.llmservices import wait_for_reason
from tests.support.shell import wait_for

CASES = {
    path.stem: [json.loads(line) for line in path.read_text().splitlines()]
    for path in sorted(RELEASED_FIXTURES_DIRECTORY.glob("*.jsonl"))
}
WORKLOAD_KINDS = "deployments,replicasets,statefulsets,controllerrevisions,jobs,pods"
NEW_TAG = "next"


def select_stored_fields(actual, stored):
    """Return `actual` without the fields, at any depth, that `stored` does not have."""
    if isinstance(stored, dict) and isinstance(actual, dict):
        return {name: select_stored_fields(actual.get(name), stored[name]) for name in stored}
    return actual


@pytest.mark.parametrize("case", CASES)
def test_stored_service_parses_without_loss_and_keeps_its_spec_hash(case):
    resource = CASES[case][0]
    service = parse_service(resource)
    stored = {field: resource[field] for field in ("spec", "status")}
    assert select_stored_fields(service.to_manifest(), stored) == stored
    assert compute_spec_hash(service) == resource["status"]["rollout"]["version"]


def restore_service(installation, resource, *children):
    """Recreate the stored objects with every pod ready, and return their namespace's kubectl."""
    # The status and the routers' RoleBinding contain the namespace's name.
    kubectl = replace(installation.kubectl, namespace=resource["metadata"]["namespace"])
    kubectl("create", "namespace", kubectl.namespace)
    spec, status = resource["spec"], resource["status"]
    manifest = resource | {"metadata": {"name": SERVICE_NAME}}
    for generation in range(1, resource["metadata"]["generation"]):  # each change increments it
        kubectl.apply(manifest | {"spec": spec | {"replicas": spec["replicas"] + generation}})
    kubectl.apply(manifest)
    kubectl.patch("llm", SERVICE_NAME, {"status": status}, "--subresource=status")

    uid = kubectl.get("llm", SERVICE_NAME)["metadata"]["uid"]
    owner = {**LLM_SERVICE.type_meta, "name": SERVICE_NAME, "uid": uid, "controller": True}
    items = [
        child | {"metadata": child["metadata"] | {"ownerReferences": [owner]}} for child in children
    ]
    child_list = {"apiVersion": "v1", "kind": "List", "items": items}
    kubectl.apply(child_list, "--server-side", f"--field-manager={FIELD_MANAGER}")
    complete_rollouts(kubectl)
    return kubectl


def complete_rollouts(kubectl):
    """Report pods as ready until each Deployment and StatefulSet has only ready, updated pods."""

    def is_rolled_out(workload):
        status, replica_count = workload["status"], workload["spec"]["replicas"]
        return status.get("observedGeneration") == workload["metadata"]["generation"] and all(
            status.get(field, 0) == replica_count
            for field in ("replicas", "updatedReplicas", "readyReplicas")
        )

    def start_pending_pods():
        for pod in kubectl.list_objects("pods"):
            if not is_ready(pod) and not is_terminating(pod):
                report_pod_status(kubectl, get_name(pod), ready=True)
        return all(map(is_rolled_out, kubectl.list_objects("deployments,statefulsets")))

    wait_for(f"the rollouts in {kubectl.namespace}", start_pending_pods)


def snapshot_model_workload(kubectl):
    """Return the model's pods and their controllers. `generation` reveals a reverted change.

    A Deployment's is omitted: it counts annotation changes too, and the digest annotation depends
    on the owner's UID, which cannot be restored. Its ReplicaSet's generation is included.
    """
    selector = "--selector=llmservice.dev/service,app.kubernetes.io/component!=router"
    return {
        (live["kind"], live["metadata"]["uid"]): (
            None if live["kind"] == "Deployment" else live["metadata"].get("generation"),
            live.get("spec"),
            live.get("data"),
            is_terminating(live),
        )
        for live in kubectl.list_objects(WORKLOAD_KINDS, selector)
    }


def get_stored_child(case, kind, name):
    (child,) = (
        stored for stored in CASES[case] if (stored["kind"], get_name(stored)) == (kind, name)
    )
    return child


def assert_status_is_kept(kubectl, stored_status):
    """Compare every stored field, apart from the differences that an upgrade is meant to cause."""

    def normalize_condition(condition):
        # Messages may be reworded. Ready and Progressing change while the routers are replaced.
        is_transient = condition["type"] in ("Ready", "Progressing")
        ignored_fields = ["message", "lastTransitionTime"] if is_transient else ["message"]
        return condition | dict.fromkeys(ignored_fields)

    def normalize_status(status):
        conditions = {item["type"]: normalize_condition(item) for item in status["conditions"]}
        normalized = status | {"conditions": conditions}
        if failure := status.get("lastFailure"):  # the hint is removed once its pod is gone
            message = failure["message"].partition(" See `kubectl logs")[0]
            normalized["lastFailure"] = failure | {"message": message}
        return normalized

    expected = normalize_status(stored_status)
    assert select_stored_fields(normalize_status(get_status(kubectl)), expected) == expected


def assert_routers_are_upgraded(kubectl, stored_deployment):
    """They have the new image, and keep the variables and volumes that supply their API keys."""
    deployment = kubectl.get("deployment", ROUTER_NAME)
    assert get_container(deployment)["image"].endswith(f":{NEW_TAG}")
    for variable in get_container(stored_deployment)["env"]:
        assert variable in get_container(deployment)["env"]
    for volume in get_pod_spec(stored_deployment).get("volumes", []):
        assert volume in get_pod_spec(deployment)["volumes"]


def assert_request_starts_stored_template(kubectl, case):
    report_demand(kubectl, get_name(list_pods(kubectl, "router")[0]), 1)
    start_pod(kubectl)
    wait_for_reason(kubectl, SERVICE_NAME, "Serving")
    stored_template = get_stored_child(case, "Deployment", SERVICE_NAME)["spec"]["template"]
    assert kubectl.get("deployment", SERVICE_NAME)["spec"]["template"] == stored_template


def test_upgrade_keeps_model_pods_and_status_and_starts_no_trial(installation, upgrade, subtests):
    installation.stop_operator()
    kubectl_by_case = {case: restore_service(installation, *CASES[case]) for case in CASES}
    snapshots = {case: snapshot_model_workload(kubectl_by_case[case]) for case in CASES}
    upgrade(f"tag={NEW_TAG}")

    for case, kubectl in kubectl_by_case.items():
        with subtests.test(case):
            wait_for_reconcile(kubectl)
            assert get_conditions(kubectl)["Available"] == "True"
            assert is_routed(kubectl)
            assert snapshot_model_workload(kubectl) == snapshots[case]

            complete_rollouts(kubectl)
            wait_for_reconcile(kubectl)
            assert snapshot_model_workload(kubectl) == snapshots[case]
            assert ("patch", "jobs") not in installation.list_audited_writes(kubectl.namespace)
            assert_status_is_kept(kubectl, CASES[case][0]["status"])
            assert_routers_are_upgraded(kubectl, get_stored_child(case, "Deployment", ROUTER_NAME))
            stored_spec = get_stored_child(case, "Service", SERVICE_NAME)["spec"]
            service_spec = kubectl.get("service", SERVICE_NAME)["spec"]
            assert select_stored_fields(service_spec, stored_spec) == stored_spec
            stored_policies = [child for child in CASES[case] if child["kind"] == "NetworkPolicy"]
            policies = kubectl.list_objects("networkpolicies")
            assert list(map(get_name, policies)) == list(map(get_name, stored_policies))
            if case == "scaled-to-zero":
                assert_request_starts_stored_template(kubectl, case)

    for kubectl in kubectl_by_case.values():
        kubectl("delete", "llm", SERVICE_NAME, "--wait=false")
