"""The operator's own process: leader election, namespace scoping, metrics and logs."""

import json
import os
import signal

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.operator.fake_kubelet import (
    add_node,
    build_minimal_service,
    deploy_service,
    list_pod_names,
)
from tests.operator.manifest_builders import SERVICE_NAME
from tests.operator.status_helpers import get_status
from tests.support.llmservices import wait_for_reason
from tests.support.shell import wait_for

LEASE = "llmservice-operator"


def get_metric(installation, name, replica="operator", **labels):
    families = text_string_to_metric_families(installation.fetch("/metrics", replica))
    return sum(
        sample.value
        for family in families
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    )


@pytest.fixture
def replicas(installation):
    """The names of two operator replicas: the leader and a standby."""
    installation.stop_operator()
    try:
        for name in ("first", "second"):
            installation.start_operator(f"--lease=llmservice/{LEASE}", name=name)
            wait_for(
                "a leader", lambda: get_metric(installation, "llmservice_operator_leader", "first")
            )
        yield "first", "second"
    finally:
        for name in ("first", "second"):
            installation.daemons.stop(name)
        installation.kubectl("delete", "lease", LEASE, "--ignore-not-found")


def test_only_leader_reconciles_and_stalled_leader_steps_down(installation, kubectl, replicas):
    def is_leader(name):
        return get_metric(installation, "llmservice_operator_leader", name)

    first, second = replicas
    pod = deploy_service(kubectl)
    assert get_metric(installation, "llmservice_operator_writes_total", second) == 0

    os.kill(installation.daemons.get_pid(first), signal.SIGSTOP)
    kubectl("delete", "service", SERVICE_NAME, "--wait=false")
    wait_for("the other replica", lambda: kubectl.get("service", SERVICE_NAME))
    os.kill(installation.daemons.get_pid(first), signal.SIGCONT)
    wait_for("the first to stand by", lambda: not is_leader(first))
    assert is_leader(second)
    assert list_pod_names(kubectl) == [pod]

    installation.daemons.stop(first)
    os.kill(installation.daemons.get_pid(second), signal.SIGTERM)
    wait_for("a clean exit", lambda: not installation.daemons.get_pid(second))
    assert "holderIdentity" not in installation.kubectl.get("lease", LEASE)["spec"]


def test_namespace_scoped_operator_needs_no_cluster_role(installation, kubectl, upgrade):
    unwatched = kubectl.create_namespace()
    upgrade(f"namespaces={{{kubectl.namespace}}}")
    assert not kubectl.get("clusterrole", "llmservice-operator")
    unwatched.apply(build_minimal_service())

    add_node(kubectl, gpus=1, product="Tesla-T4")
    kubectl.apply(build_minimal_service(gpu={"type": "A10"}))
    wait_for_reason(kubectl, SERVICE_NAME, "NoSuchGpu", message_contains="NVIDIA-A10")
    assert get_status(unwatched) == {"observedGeneration": -1}
    unwatched("delete", "llm", SERVICE_NAME)


def test_operator_exports_service_metrics_until_deletion_and_logs_json(installation, kubectl):
    def get_ready_metric():
        labels = {
            "service_namespace": kubectl.namespace,
            "service": SERVICE_NAME,
            "reason": "Serving",
        }
        return get_metric(installation, "llmservice_service_ready", **labels)

    deploy_service(kubectl)
    wait_for("the series", get_ready_metric)
    kubectl("delete", "llm", SERVICE_NAME)
    wait_for("the series' removal", lambda: kubectl.namespace not in installation.fetch("/metrics"))

    lines = installation.daemons.get_log_path("operator").read_text().split("\n")[:-1]
    service_records = [
        line
        for line in map(json.loads, lines)
        if line.get("service", "").startswith(kubectl.namespace)
    ]
    assert (
        service_records[-1].items()
        >= {"severity": "info", "phase": "Ready", "reason": "Serving"}.items()
    )
