"""Which objects and fields the operator writes, reverts and leaves unchanged."""

import json
import os
import signal

import pytest

from llm_operator.kube.kinds import POD_DISRUPTION_BUDGET
from tests.operator.fake_kubelet import (
    build_minimal_service,
    deploy_service,
    list_pod_names,
    start_pod,
)
from tests.operator.manifest_builders import SERVICE_NAME, get_container
from tests.operator.status_helpers import list_event_reasons, wait_for_reconcile
from tests.support.llmservices import wait_for_reason
from tests.support.shell import wait_for

POD_SPEC = "/spec/template/spec"
EDITS = {
    "image": ("deployment", "replace", f"{POD_SPEC}/containers/0/image", "other:1"),
    "replicas": ("deployment", "replace", "/spec/replicas", 3),
    "order of arguments": (
        "deployment",
        "replace",
        f"{POD_SPEC}/containers/0/args",
        ["a", "--model-id"],
    ),
    "strategy": ("deployment", "replace", "/spec/strategy", {"type": "Recreate"}),
    "probe removed": ("deployment", "remove", f"{POD_SPEC}/containers/0/livenessProbe", None),
    "token allowed": ("deployment", "remove", f"{POD_SPEC}/automountServiceAccountToken", None),
    "variable added": ("deployment", "add", f"{POD_SPEC}/containers/0/env/-", {"name": "A"}),
    "sidecar added": ("deployment", "add", f"{POD_SPEC}/containers/-", {"name": "a", "image": "a"}),
    "paused": ("deployment", "add", "/spec/paused", True),
    "label removed": ("deployment", "remove", "/metadata/labels/llmservice.dev~1service", None),
    "label changed": ("service", "replace", "/metadata/labels/llmservice.dev~1service", "other"),
    "selector": ("service", "replace", "/spec/selector", {"app": "other"}),
    "port": ("service", "replace", "/spec/ports/0/port", 80),
    "exposed": ("service", "replace", "/spec/type", "NodePort"),
}


def get_spec_and_labels(live):
    return live["spec"], live["metadata"]["labels"]


@pytest.mark.parametrize(("kind", "operation", "path", "value"), EDITS.values(), ids=EDITS)
def test_reconcile_reverts_edit_of_child(kubectl, kind, operation, path, value):
    kubectl.apply(build_minimal_service(args=["--model-id", "a"]))
    before = wait_for(kind, lambda: kubectl.get(kind, SERVICE_NAME))
    patch = json.dumps([{"op": operation, "path": path, "value": value}])
    edited = kubectl(
        "patch", kind, SERVICE_NAME, "--type=json", f"--patch={patch}", "--output=json"
    )
    assert get_spec_and_labels(json.loads(edited)) != get_spec_and_labels(before)
    wait_for(
        "the revert",
        lambda: get_spec_and_labels(kubectl.get(kind, SERVICE_NAME)) == get_spec_and_labels(before),
    )


@pytest.mark.parametrize("kind", ["deployment", "service", "poddisruptionbudget"])
def test_reconcile_recreates_deleted_child(kubectl, kind):
    kubectl.apply(build_minimal_service(replicas=2))
    before = wait_for(kind, lambda: kubectl.get(kind, SERVICE_NAME))
    kubectl("delete", kind, SERVICE_NAME, "--wait=false")
    after = wait_for(f"a new {kind}", lambda: kubectl.get(kind, SERVICE_NAME))
    assert after["metadata"]["uid"] != before["metadata"]["uid"]


def test_reconcile_prunes_child_that_is_no_longer_desired(kubectl):
    kubectl.apply(
        build_minimal_service(replicas=2, allowAnonymous=True, ingress={"host": "llm.example"})
    )
    wait_for(
        "both children", lambda: len(kubectl.list_objects("ingresses,poddisruptionbudgets")) == 2
    )
    kubectl.apply(build_minimal_service())
    wait_for("their deletion", lambda: not kubectl.list_objects("ingresses,poddisruptionbudgets"))
    assert len(kubectl.list_objects("deployments,services")) == 2


def test_field_removed_from_spec_is_removed_from_pod_template(kubectl):
    deploy_service(
        kubectl, env=[{"name": "MODEL_ID", "value": "a"}], resources={"limits": {"cpu": 1}}
    )
    kubectl.apply(build_minimal_service())
    start_pod(kubectl)
    wait_for_reason(kubectl, SERVICE_NAME, "Serving")
    container = get_container(kubectl.get("deployment", SERVICE_NAME))
    assert "MODEL_ID" not in {variable["name"] for variable in container["env"]}
    assert "cpu" not in container["resources"].get("limits", {})


def test_revert_keeps_rollout_restart_and_foreign_annotations(kubectl):
    deploy_service(kubectl)
    kubectl("annotate", "deployment", SERVICE_NAME, "team=search")
    kubectl("rollout", "restart", f"deployment/{SERVICE_NAME}")
    kubectl("scale", f"deployment/{SERVICE_NAME}", "--replicas=0")
    wait_for("the revert", lambda: kubectl.get("deployment", SERVICE_NAME)["spec"]["replicas"] == 1)
    deployment = kubectl.get("deployment", SERVICE_NAME)
    assert deployment["metadata"]["annotations"]["team"] == "search"
    annotations = deployment["spec"]["template"]["metadata"]["annotations"]
    assert "kubectl.kubernetes.io/restartedAt" in annotations


def test_reconcile_never_adopts_unowned_object(installation, kubectl):
    # The operator sets none of its fields, so a server-side apply would report no conflict.
    kubectl.apply(
        {**POD_DISRUPTION_BUDGET.type_meta, "metadata": {"name": SERVICE_NAME}, "spec": {}}
    )
    kubectl("create", "service", "clusterip", SERVICE_NAME, "--tcp=80")
    unowned_service = kubectl.get("service", SERVICE_NAME)
    kubectl.apply(build_minimal_service(replicas=2))
    wait_for_reason(
        kubectl,
        SERVICE_NAME,
        "NameTaken",
        message_contains=f"A Service named {SERVICE_NAME} exists",
    )
    wait_for_reconcile(kubectl)
    assert kubectl.get("service", SERVICE_NAME) == unowned_service
    assert installation.list_audited_writes(kubectl.namespace).count(("patch", "services")) == 1
    assert not kubectl.get("deployment", SERVICE_NAME)
    assert list_event_reasons(kubectl) == ["NameTaken", "RolloutStarted"]

    kubectl("delete", "service", SERVICE_NAME)
    wait_for_reason(kubectl, SERVICE_NAME, "NameTaken", message_contains="A PodDisruptionBudget")
    kubectl.apply(build_minimal_service())
    start_pod(kubectl)
    wait_for_reason(kubectl, SERVICE_NAME, "Serving")
    assert kubectl.get("poddisruptionbudget", SERVICE_NAME)["spec"] == {}


def test_operator_writes_nothing_when_idle_or_restarted(installation, kubectl):
    normalized_by_api_server = {
        "resources": {"requests": {"cpu": "0.5", "memory": "2048Mi"}, "limits": {}},
        "env": [
            {"name": "EMPTY", "value": ""},
            {"name": "POD", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}},
        ],
        "podTemplate": {"spec": {"hostNetwork": False, "nodeSelector": {}}},
    }
    deploy_service(kubectl, gpu={"type": "H100"}, **normalized_by_api_server)
    wait_for_reconcile(kubectl)
    before = installation.list_audited_writes(kubectl.namespace)
    assert before.count(("patch", "deployments")) == before.count(("patch", "services")) == 1

    os.kill(installation.daemons.get_pid("operator"), signal.SIGTERM)
    wait_for("a clean exit", lambda: not installation.daemons.get_pid("operator"))
    installation.start_operator()
    wait_for("a reconcile", lambda: kubectl.namespace in installation.fetch("/metrics"))
    assert installation.list_audited_writes(kubectl.namespace) == before

    wait_for_reconcile(kubectl)
    status_writes = 2 * [("patch", "llmservices")]
    assert installation.list_audited_writes(kubectl.namespace) == before + status_writes


def test_service_has_no_finalizer_and_deletion_needs_no_operator(installation, kubectl):
    deploy_service(kubectl)
    metadata = kubectl.get("llm", SERVICE_NAME)["metadata"]
    assert "finalizers" not in metadata
    assert set(metadata["annotations"]) == {"kubectl.kubernetes.io/last-applied-configuration"}

    installation.stop_operator()
    kubectl("delete", "llm", SERVICE_NAME)
    wait_for(
        "the garbage collector",
        lambda: not kubectl.list_objects("deployments,services,pods,controllerrevisions"),
    )


def test_resync_recreates_children_deleted_during_watch_outage(installation, kubectl):
    pod = deploy_service(kubectl)
    operator = installation.daemons.get_pid("operator")
    os.kill(operator, signal.SIGSTOP)
    try:
        # The second API server has no record of the deletion to send to a resumed watch.
        installation.control_plane.restart_api_server()
        kubectl("delete", "service", SERVICE_NAME, "--wait=false")
        installation.control_plane.restart_api_server()
    finally:
        os.kill(operator, signal.SIGCONT)
    wait_for("a new Service", lambda: kubectl.get("service", SERVICE_NAME))
    assert installation.daemons.get_pid("operator") == operator
    assert list_pod_names(kubectl) == [pod]
