"""The shared gateway as the chart installs it."""

import base64
import hashlib
import shutil

import pytest

from llm_operator.kube.accessors import get_node_name, is_terminating
from llm_operator.manifests.router_pod import build_router_template
from tests.operator import fake_kubelet
from tests.operator.helm_chart import parse_operator_config, render_chart, render_component
from tests.operator.manifest_builders import (
    RELEASED_FIXTURES_DIRECTORY,
    build_llm_service,
    build_model_objects,
    get_container,
    get_pod_spec,
    parse_gateway_options,
    parse_service,
)
from tests.support.paths import CHART_DIRECTORY
from tests.support.shell import SetupError, is_command_successful

ALL_GATEWAY_VALUES = (
    "keysSecret=keys",
    "endpointsSecret=hosted",
    "aliases.chat=team/$(qwen)",
    "limits.tokensPerMinute=20000000",
    "limits.keys[0].name=batch",
    "limits.keys[0].tokensPerMinute=90000000",
    "limits.keys[0].concurrentRequests=2",
    "moderation.url=https://moderator.example/v1/moderations",
    "moderation.keySecret=moderator",
    "envFrom[0].secretRef.name=providers",
    "service.type=NodePort",
    "ingress.host=llm.example",
    "ingress.tlsSecretName=tls",
)


def build_gateway_values(*values):
    return ["registry=r", *(f"gateway.{value}" for value in ("enabled=true", *values))]


def render_gateway(*values):
    return render_component(*build_gateway_values(*values), component="gateway")


def test_gateway_is_disabled_by_default():
    assert render_component("registry=r", component="gateway") == {}


def test_gateway_values_reach_command_options_unchanged():
    deployment = render_gateway(*ALL_GATEWAY_VALUES)["Deployment"]
    options = parse_gateway_options(deployment)
    assert options["shared"]
    assert list(options["alias"]) == ["chat=team/$(qwen)"]
    assert options["tokens_per_minute"] == 20_000_000
    assert list(options["key_limits"]) == ["batch:concurrentRequests=2,tokensPerMinute=90000000"]
    assert options["peers_service"] == deployment["metadata"]["name"]
    assert options["moderation_url"] == "https://moderator.example/v1/moderations"

    volumes = {volume["name"]: volume for volume in get_pod_spec(deployment)["volumes"]}
    mounts = get_container(deployment)["volumeMounts"]
    volumes_by_path = {mount["mountPath"]: volumes[mount["name"]] for mount in mounts}
    endpoints_directory, _, file_name = str(options["endpoints_file"]).rpartition("/")
    assert (volumes_by_path[endpoints_directory]["secret"], file_name) == (
        {"secretName": "hosted"},
        "api_endpoints.json",
    )
    assert volumes_by_path[options["api_keys_dir"]]["secret"] == {"secretName": "keys"}
    assert "persistentVolumeClaim" in volumes_by_path[str(options["votes_file"]).rpartition("/")[0]]


def test_pod_monitors_send_generated_token_that_routers_and_gateway_accept():
    objects = render_chart(*build_gateway_values(), "monitoring.podMonitor=true")
    manifests_by_key = {
        (manifest["kind"], manifest["metadata"]["name"]): manifest for manifest in objects
    }
    settings = parse_operator_config(
        {"ConfigMap": manifests_by_key["ConfigMap", "release-name-operator"]}
    )
    router_template = build_router_template(parse_service(build_llm_service()), settings)
    deployments = {
        "routers": {"spec": {"template": router_template}},
        "gateway": manifests_by_key["Deployment", "release-name-gateway"],
    }
    for name, deployment in deployments.items():
        (endpoint,) = manifests_by_key["PodMonitor", f"release-name-{name}"]["spec"][
            "podMetricsEndpoints"
        ]
        reference = endpoint["authorization"]["credentials"]
        token = base64.b64decode(
            manifests_by_key["Secret", reference["name"]]["data"][reference["key"]]
        )
        assert len(token) == 40
        expected_digest = hashlib.sha256(token).hexdigest()
        assert parse_gateway_options(deployment)["metrics_token_sha256"] == expected_digest


def test_gateway_exposes_public_port_with_same_ingress_annotations_as_llmservice():
    objects = render_gateway(*ALL_GATEWAY_VALUES)
    ports = {
        port["name"]: port["containerPort"]
        for port in get_container(objects["Deployment"])["ports"]
    }
    (port,) = objects["Service"]["spec"]["ports"]
    assert ports[port["targetPort"]] == parse_gateway_options(objects["Deployment"])["public_port"]
    service_objects = build_model_objects(allowAnonymous=True, ingress={"host": "a.example"})
    service_ingress = service_objects["Ingress"]
    del service_ingress["metadata"]["annotations"]["llmservice.dev/digest"]
    assert (
        objects["Ingress"]["metadata"]["annotations"] == service_ingress["metadata"]["annotations"]
    )


def test_votes_volume_is_an_existing_claim_or_ephemeral():
    existing_claim_objects = render_gateway("votes.existingClaim=mine")
    assert "PersistentVolumeClaim" not in existing_claim_objects
    volume = get_pod_spec(existing_claim_objects["Deployment"])["volumes"][0]
    assert volume["persistentVolumeClaim"]["claimName"] == "mine"
    replicated_objects = render_gateway("votes.persistent=false", "replicas=2")
    assert get_pod_spec(replicated_objects["Deployment"])["volumes"] == [
        {"name": "votes", "emptyDir": {}}
    ]
    assert "affinity" not in get_pod_spec(replicated_objects["Deployment"])


def test_replicated_gateway_enables_session_affinity():
    replicated_objects = render_gateway(*ALL_GATEWAY_VALUES, "votes.persistent=false", "replicas=2")
    assert replicated_objects["Service"]["spec"]["sessionAffinity"] == "ClientIP"
    annotations = replicated_objects["Ingress"]["metadata"]["annotations"]
    assert annotations["nginx.ingress.kubernetes.io/affinity"] == "cookie"


@pytest.mark.parametrize(
    ("value", "expected_error"),
    [
        ("endpointsSecret=hosted", "gateway.endpointsSecret is set without API keys"),
        ("service.type=LoadBalancer", "type=LoadBalancer exposes the gateway"),
        ("ingress.host=llm.example", 'host="llm.example" .* exposes the gateway'),
        ("replicas=2", "gateway.replicas is 2, .* confines the pods to one node"),
        ("aliases.team/qwen=other/qwen", "team/qwen"),
        ("limits.tokensPerHour=1", "'tokensPerHour' not allowed"),
        ("limits.keys[0].name=batch", "/gateway/limits/keys/0"),
        ("moderation.url=moderator", "/gateway/moderation/url"),
    ],
)
def test_chart_rejects_invalid_gateway_values(value, expected_error):
    with pytest.raises(SetupError, match=expected_error):
        render_gateway(value)


def test_allow_anonymous_permits_hosted_models_without_keys():
    deployment = render_gateway("endpointsSecret=hosted", "allowAnonymous=true")["Deployment"]
    assert parse_gateway_options(deployment)["allow_anonymous"]


@pytest.mark.parametrize(
    "values", [["registry=r"], build_gateway_values(), build_gateway_values(*ALL_GATEWAY_VALUES)]
)
def test_released_default_values_render_same_manifests_as_current_ones(tmp_path, values):
    """`helm upgrade --reuse-values` replaces this chart's defaults with the released chart's."""
    chart = shutil.copytree(CHART_DIRECTORY, tmp_path / "chart")
    shutil.copy(RELEASED_FIXTURES_DIRECTORY / "values.yaml", chart)

    def normalize_manifests(objects):
        manifests_by_key = {
            (manifest["kind"], manifest["metadata"]["name"]): manifest for manifest in objects
        }
        settings = parse_operator_config(
            {"ConfigMap": manifests_by_key.pop(("ConfigMap", "release-name-operator"))}
        )
        del manifests_by_key["Deployment", "release-name-operator"]["spec"]["template"]["metadata"]
        return settings, manifests_by_key

    values = [*values, "monitoring.podMonitor=true", f"monitoring.token={'t' * 16}"]
    assert normalize_manifests(render_chart(*values, chart=chart)) == normalize_manifests(
        render_chart(*values)
    )


@pytest.mark.parametrize("is_confined", [False, True])
def test_installed_gateway_has_read_only_rbac_and_votes_survive_uninstall(
    installation, kubectl, is_confined
):
    release_namespace = release = kubectl.namespace
    values = [
        *build_gateway_values(*ALL_GATEWAY_VALUES),
        "crd.install=false",
        "operator.replicas=0",
    ]
    values += [f"namespaces={{{release_namespace}}}"] if is_confined else []
    installation.run_helm(
        "install",
        release,
        CHART_DIRECTORY,
        f"--set={','.join(values)}",
        f"--namespace={release_namespace}",
    )

    def is_allowed(action, namespace=release_namespace):
        account = f"--as=system:serviceaccount:{release_namespace}:{release}-gateway"
        arguments = ("auth", "can-i", account, f"--namespace={namespace}", *action.split())
        return is_command_successful(*kubectl.build_command(*arguments))

    assert is_allowed("watch services")
    assert is_allowed("list services", "default") is not is_confined
    assert is_allowed("watch endpointslices")
    assert not is_allowed("list endpointslices", "default")
    assert not any(map(is_allowed, ("patch services", "list secrets", "list llmservices")))
    deployment = kubectl.get("deployment", f"{release}-gateway")
    del get_container(deployment)["env"]  # the API server adds a field that EnvVar rejects
    options = parse_gateway_options(deployment)
    assert list(options["namespace"] or []) == [release_namespace] * is_confined
    fake_kubelet.wait_for_new_pod(kubectl, "gateway")  # the namespace admits only restricted pods

    installation.run_helm("uninstall", release, f"--namespace={release_namespace}")
    assert not kubectl.get("deployment", f"{release}-gateway")
    assert not is_terminating(kubectl.get("pvc", f"{release}-gateway-votes"))


def test_new_pod_starts_on_the_old_pods_node_unless_that_node_is_drained(installation, kubectl):
    release = kubectl.namespace
    capacity = {"cpu": 8, "memory": "8Gi", "pods": 10}
    for name in (f"{release}-1", f"{release}-2"):
        metadata = {"name": name, "labels": {"kubernetes.io/hostname": name}}
        node = {"apiVersion": "v1", "kind": "Node", "metadata": metadata}
        fake_kubelet.create_object(kubectl, node | {"status": {"allocatable": capacity}})
    volume_spec = {
        "accessModes": ["ReadWriteOnce"],
        "capacity": {"storage": "1Gi"},
        "claimRef": {"namespace": release, "name": f"{release}-gateway-votes"},
        "hostPath": {"path": "/votes"},
    }
    volume = {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": release}}
    kubectl.apply(volume | {"spec": volume_spec})

    def deploy_gateway(drain_seconds):
        values = build_gateway_values(f"drainSeconds={drain_seconds}")
        values += ["crd.install=false", "operator.replicas=0", f"namespaces={{{release}}}"]
        options = "--install", f"--set={','.join(values)}", f"--namespace={release}"
        installation.run_helm("upgrade", release, CHART_DIRECTORY, *options)
        return fake_kubelet.wait_for_new_pod(kubectl, "gateway", scheduled=True)

    old_pod = deploy_gateway(60)
    fake_kubelet.report_pod_status(kubectl, old_pod, ready=True)
    new_pod = deploy_gateway(61)
    pods = [kubectl.get("pod", name) for name in (old_pod, new_pod)]
    assert get_node_name(pods[0]) == get_node_name(pods[1])
    assert not is_terminating(pods[0])
    fake_kubelet.report_pod_status(kubectl, new_pod, ready=True)
    fake_kubelet.finish_draining(kubectl, old_pod)

    kubectl("cordon", get_node_name(pods[1]))
    kubectl("delete", "pod", new_pod, "--wait=false")
    fake_kubelet.wait_for_new_pod(kubectl, "gateway", scheduled=True)
    installation.run_helm("uninstall", release, f"--namespace={release}")


def test_upgrade_keeps_generated_metrics_token(installation, kubectl, tmp_path):
    chart = shutil.copytree(CHART_DIRECTORY, tmp_path / "chart")
    (chart / "templates/monitoring.yaml").unlink()  # this cluster has no PodMonitor CRD
    token = "generated-by-the-installation"
    kubectl.apply_secret("kept-metrics", {"token": token})
    values = "--set=registry=r,crd.install=false,monitoring.podMonitor=true"
    namespace = f"--namespace={kubectl.namespace}"
    manifests = installation.run_helm(
        "template", "kept", chart, values, namespace, "--dry-run=server"
    )
    assert hashlib.sha256(token.encode()).hexdigest() in manifests
