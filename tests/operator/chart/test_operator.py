"""The operator, its RBAC rules and the monitoring objects as the chart installs them."""

import json
import re
import shutil
from importlib.metadata import version

import pytest
import yaml

from llm_core.contracts.router_contract import ROUTER_METRICS_PATH
from llm_gateway.proxy.metrics import GatewayMetrics
from llm_operator.config import OperatorConfig
from llm_operator.controller import metrics as operator_metrics
from llm_runtime.metrics import RuntimeMetrics
from tests.operator.helm_chart import parse_operator_config, render_chart, render_component
from tests.operator.installation import OPERATOR_SERVICE_ACCOUNT
from tests.operator.manifest_builders import (
    SERVICE_NAME,
    build_llm_service,
    build_model_objects,
    build_router_objects_by_kind,
    get_container,
    get_pod_spec,
)
from tests.support.paths import CHART_DIRECTORY
from tests.support.shell import SetupError, is_command_successful

MONITORING_VALUES = [f"monitoring.{part}=true" for part in ("podMonitor", "alerts", "dashboard")]


def test_chart_defaults_and_version_match_operator():
    objects = render_component("registry=localhost/llmservice")
    assert parse_operator_config(objects) == OperatorConfig()
    chart = yaml.safe_load((CHART_DIRECTORY / "Chart.yaml").read_text())
    assert chart["version"] == version("llmservice")


def test_registry_and_pull_secrets_apply_to_every_pod():
    objects = render_component("registry=r.example:5000/ai/", "tag=v2", "imagePullSecrets={login}")
    assert get_container(objects["Deployment"])["image"] == "r.example:5000/ai/operator:v2"
    assert get_pod_spec(objects["Deployment"])["imagePullSecrets"] == [{"name": "login"}]
    assert parse_operator_config(objects).operator_image == "r.example:5000/ai/operator:v2"
    assert parse_operator_config(objects).image_pull_secrets == ["login"]
    assert parse_operator_config(objects).images["angel-vllm"].to_manifest() == {
        "gpu": "r.example:5000/ai/angel-vllm:v2",
        "cpu": "r.example:5000/ai/angel-vllm-cpu:v2",
    }


def test_config_change_restarts_operator():
    before, after = (
        render_component("registry=r", f"gpu.runtimeClassName={name}") for name in "ab"
    )
    assert before["Deployment"]["spec"]["template"] != after["Deployment"]["spec"]["template"]


@pytest.mark.parametrize(
    ("value", "expected_error"),
    [
        ("registry=", "registry is required"),
        ("registry=https://r.example", "/registry"),
        ("gpu.resourcename=x", "'resourcename' not allowed"),
        ("images.mine.gpu=x", "missing property 'cpu'"),
        ("storage.allowedHosts={10.0.0.0/8}", "/storage/allowedHosts"),
        ("namespaces=team", "/namespaces"),
    ],
)
def test_chart_rejects_invalid_operator_values(value, expected_error):
    with pytest.raises(SetupError, match=expected_error):
        render_component("registry=r", value)


def test_operator_pod_meets_restricted_pod_security_level(kubectl):
    template = render_component("registry=r")["Deployment"]["spec"]["template"]
    kubectl("create", "serviceaccount", template["spec"]["serviceAccountName"])
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}, "spec": template["spec"]}
    kubectl.apply(pod)
    assert kubectl.get("pod", "a")


@pytest.mark.parametrize(
    ("action", "allowed"),
    [
        ("list pods", True),
        ("patch pods", True),
        ("get secrets", False),
        ("list secrets", False),
        ("create pods", False),
        ("create pods --subresource=exec", False),
        ("patch configmaps", True),
        ("patch nodes", False),
        ("update leases/llmservice-operator", True),
        ("update leases/another", False),
        ("create roles", True),
        ("escalate roles", False),
        ("bind roles", False),
        ("create clusterroles", False),
        ("create serviceaccounts --subresource=token", False),
        ("patch llmservices", False),
    ],
)
def test_operator_rbac_allows_only_required_actions(installation, action, allowed):
    command = installation.kubectl.build_command(
        "auth", "can-i", f"--as={OPERATOR_SERVICE_ACCOUNT}", *action.split()
    )
    assert is_command_successful(*command) is allowed


def test_namespaced_operator_has_no_permissions_in_other_namespaces(installation, kubectl):
    release_kubectl, unwatched_kubectl = kubectl.create_namespace(), kubectl.create_namespace()
    values = f"--set=registry=r,crd.install=false,namespaces={{{kubectl.namespace}}}"
    installation.run_helm(
        "install", "confined", CHART_DIRECTORY, values, f"--namespace={release_kubectl.namespace}"
    )

    def is_allowed(namespace_kubectl, action):
        account = f"--as=system:serviceaccount:{release_kubectl.namespace}:confined-operator"
        return is_command_successful(
            *namespace_kubectl.build_command("auth", "can-i", account, *action.split())
        )

    assert is_allowed(kubectl, "patch deployments")
    assert is_allowed(kubectl, "create rolebindings")
    assert is_allowed(kubectl, "watch endpointslices")
    assert not is_allowed(release_kubectl, "create rolebindings")
    assert is_allowed(release_kubectl, "update leases/confined-operator")
    assert not is_allowed(unwatched_kubectl, "list llmservices")
    assert not is_allowed(release_kubectl, "patch deployments")
    assert not is_allowed(kubectl, "create persistentvolumes")
    assert not is_allowed(kubectl, "list nodes")
    settings = parse_operator_config(
        {"ConfigMap": release_kubectl.get("configmap", "confined-operator")}
    )
    assert settings.namespaces == [kubectl.namespace]


def test_monitoring_is_disabled_by_default():
    assert not {"PodMonitor", "PrometheusRule"} & render_component("registry=r").keys()


def test_pod_monitors_match_pod_labels_and_ports():
    values = ("gateway.enabled=true", "monitoring.labels.release=prometheus")
    objects = render_chart("registry=r", *MONITORING_VALUES, *values)
    gateway, operator = (manifest for manifest in objects if manifest["kind"] == "Deployment")
    deployments = (
        operator,
        build_model_objects()["Deployment"],
        build_router_objects_by_kind()["Deployment"],
        gateway,
    )
    monitors = [manifest for manifest in objects if manifest["kind"] == "PodMonitor"]
    for monitor, deployment in zip(monitors, deployments, strict=True):
        selector = monitor["spec"]["selector"]
        labels = deployment["spec"]["template"]["metadata"]["labels"]
        (endpoint,) = monitor["spec"]["podMetricsEndpoints"]
        assert selector["matchLabels"].items() <= labels.items()
        assert all(match["key"] in labels for match in selector.get("matchExpressions", []))
        assert endpoint["port"] == get_container(deployment)["ports"][0]["name"]
        assert monitor["metadata"]["labels"]["release"] == "prometheus"
    assert monitors[2]["spec"]["podMetricsEndpoints"][0]["path"] == ROUTER_METRICS_PATH


def test_alerts_and_dashboard_query_only_exported_metrics():
    suffixes = {"counter": "_total", "histogram": "_bucket"}
    families = [*RuntimeMetrics().registry.collect(), *operator_metrics.REGISTRY.collect()]
    exported = {family.name + suffixes.get(family.type, "") for family in families}
    exported |= set(re.findall(r"# TYPE (\w+)", GatewayMetrics().render_text().decode()))

    objects = render_chart("registry=r", *MONITORING_VALUES)
    (rules,) = (manifest["spec"] for manifest in objects if manifest["kind"] == "PrometheusRule")
    (dashboard_json,) = filter(
        None, (manifest.get("data", {}).get("llmservice.json") for manifest in objects)
    )
    alert_queries = [rule["expr"] for group in rules["groups"] for rule in group["rules"]]
    panel_queries = [
        query["expr"]
        for panel in json.loads(dashboard_json)["panels"]
        for query in panel["targets"]
    ]
    assert alert_queries
    assert panel_queries
    for query in alert_queries + panel_queries:
        assert set() < set(re.findall(r"llmservice_\w+", query)) <= exported, query


def test_crd_is_upgraded_and_survives_uninstall(installation, kubectl, tmp_path):
    kubectl.apply(build_llm_service())
    installation.stop_operator()
    crd = shutil.copytree(CHART_DIRECTORY, tmp_path / "chart") / "files/crd.yaml"
    manifest = yaml.safe_load(crd.read_text())
    manifest["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["description"] = "Upgraded CRD"
    crd.write_text(yaml.safe_dump(manifest))
    try:
        installation.install_chart(tmp_path / "chart")
        assert "Upgraded CRD" in str(kubectl.get("crd", "llmservices.llmservice.dev"))
        installation.run_helm("uninstall", "llmservice")
        assert not installation.kubectl.get("deployment", "llmservice-operator")
        assert kubectl.get("llm", SERVICE_NAME)
    finally:
        installation.install_chart()
