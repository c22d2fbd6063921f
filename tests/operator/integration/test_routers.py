"""Enabling, reconciling and disabling a service's routers, on a real control plane."""

import json

from llm_core.contracts.router_contract import ROUTER_TOKEN_VARIABLE
from llm_operator.manifests.metadata import get_annotation
from llm_operator.manifests.tokens import ROUTER_TOKEN_ANNOTATION
from tests.gateway.fake_api_server import FakeApiServer
from tests.operator.fake_kubelet import (
    build_minimal_service,
    deploy_service,
    list_pod_names,
    report_pod_status,
    start_pod,
    wait_for_new_pod,
)
from tests.operator.fake_router import (
    ROUTER_NAME,
    build_routed_service,
    deploy_routed_service,
    is_routed,
    start_router,
)
from tests.operator.manifest_builders import SERVICE_NAME
from tests.operator.status_helpers import get_conditions, list_event_reasons, wait_for_reconcile
from tests.support.gateway import wait_until
from tests.support.llmservices import wait_for_reason
from tests.support.shell import wait_for

ROUTER_KINDS = "deployments,services,serviceaccounts,roles,rolebindings,leases"
KEY_LIMITS_FLAG_PREFIXES = ("--router-for=", "--pods-service=", "--key-limits")


def list_router_objects(kubectl):
    return kubectl.list_objects(ROUTER_KINDS, "--selector=app.kubernetes.io/component=router")


def test_service_selects_routers_only_once_one_is_ready(installation, kubectl):
    pod = deploy_service(kubectl)
    kubectl.apply(build_routed_service())
    router = wait_for_new_pod(kubectl, "router")
    image_pull_backoff = {"waiting": {"reason": "ImagePullBackOff"}}
    report_pod_status(kubectl, router, ready=False, state=image_pull_backoff)
    wait_for_reason(
        kubectl, SERVICE_NAME, "RouterImageNotPulled", message_contains="imagePullSecrets"
    )
    assert not is_routed(kubectl)
    assert get_conditions(kubectl).items() >= {"Ready": "False", "Available": "True"}.items()

    report_pod_status(kubectl, router, ready=True)
    wait_for_reason(kubectl, SERVICE_NAME, "Serving")
    assert is_routed(kubectl)
    assert list_pod_names(kubectl) == [pod]
    assert list_event_reasons(kubectl).count("RouterImageNotPulled") == 1

    wait_for_reconcile(kubectl)
    before = installation.list_audited_writes(kubectl.namespace)
    wait_for_reconcile(kubectl)
    status_writes = 2 * [("patch", "llmservices")]
    assert installation.list_audited_writes(kubectl.namespace) == before + status_writes

    report_pod_status(kubectl, router, ready=False)
    wait_for("Available=False", lambda: get_conditions(kubectl)["Available"] == "False")
    assert is_routed(kubectl)


def test_disabled_routers_remain_until_model_pod_is_ready(kubectl):
    kubectl.apply(build_routed_service(replicas=0))
    start_router(kubectl)
    wait_for("the Service to select routers", lambda: is_routed(kubectl))
    before = len(list_router_objects(kubectl))

    kubectl.apply(build_minimal_service())
    pod = wait_for_new_pod(kubectl)
    wait_for_reconcile(kubectl)
    assert is_routed(kubectl)
    assert len(list_router_objects(kubectl)) == before

    report_pod_status(kubectl, pod, ready=True)
    wait_for_reason(kubectl, SERVICE_NAME, "Serving")
    assert not is_routed(kubectl)
    wait_for("the router objects' deletion", lambda: not list_router_objects(kubectl))


def read_mounted_token(kubectl, pod):
    """Return the content that a kubelet would write to the pod's token file."""
    volume = kubectl.get("pod", pod)["spec"]["volumes"][-1]
    return kubectl.get("configmap", volume["configMap"]["name"])["data"]["token"]


def test_pods_require_the_router_token_only_while_the_service_selects_routers(
    installation, kubectl
):
    def get_token(pod):
        return get_annotation(kubectl.get("pod", pod), ROUTER_TOKEN_ANNOTATION)

    pod = deploy_service(kubectl)
    kubectl.apply(build_routed_service())
    router = wait_for_new_pod(kubectl, "router")
    wait_for_reconcile(kubectl)
    assert (get_token(pod), read_mounted_token(kubectl, pod)) == (None, "")

    report_pod_status(kubectl, router, ready=True)
    token = wait_for("the token", lambda: get_token(pod))
    assert is_routed(kubectl)
    (container,) = kubectl.get("pod", router)["spec"]["containers"]
    assert {"name": ROUTER_TOKEN_VARIABLE, "value": token} in container["env"]
    assert list_pod_names(kubectl) == [pod]

    installation.stop_operator()
    kubectl("delete", "pod", pod, "--force", "--wait=false")
    pod = start_pod(kubectl)
    assert (get_token(pod), read_mounted_token(kubectl, pod)) == (None, token)

    kubectl.apply(build_minimal_service())
    installation.start_operator()
    wait_for("the Service to select the model's pods", lambda: not is_routed(kubectl))
    assert (get_token(pod), read_mounted_token(kubectl, pod)) == (None, "")
    assert list_pod_names(kubectl) == [pod]


async def test_misspelled_key_name_is_reported_until_it_is_corrected(kubectl, run_llm, tmp_path):
    def build_spec(key_name):
        limits = {"keys": [{"name": name, "requestsPerMinute": 1} for name in ("web", key_name)]}
        return {"apiKeys": {"secretName": "keys"}, "router": {"replicas": 1, "limits": limits}}

    _, router = deploy_routed_service(kubectl, **build_spec("bacth"))
    (keys_directory := tmp_path / "keys").mkdir()
    for name in ("web", "batch"):
        (keys_directory / name).write_text(f"{name}-key")
    (container,) = kubectl.get("pod", router)["spec"]["containers"]
    flags = [flag for flag in container["args"] if flag.startswith(KEY_LIMITS_FLAG_PREFIXES)]
    async with (
        FakeApiServer(tmp_path) as api,
        api.create_gateway(*flags, f"--api-keys-dir={keys_directory}", pod=router) as process,
    ):
        await wait_until(lambda: api.annotations and "no effect for 'bacth'" in process.log)
        assert "did you mean batch" in process.log
    kubectl.patch("lease", ROUTER_NAME, {"metadata": {"annotations": api.annotations}})

    wait_for("the Event", lambda: "UnknownKeyName" in list_event_reasons(kubectl))
    wait_for("the condition", lambda: get_conditions(kubectl).get("KeyLimitsIgnored") == "True")
    assert get_conditions(kubectl)["Ready"] == "True"
    assert "no effect for bacth: " in " ".join(run_llm("status", SERVICE_NAME).split())

    kubectl.apply(build_routed_service(**build_spec("batch")))
    wait_for("the condition's removal", lambda: "KeyLimitsIgnored" not in get_conditions(kubectl))


def test_service_is_available_when_quota_blocks_routers(kubectl):
    kubectl.create_quota("tight", "services=1,pods=1")
    kubectl.apply(build_routed_service())
    start_pod(kubectl)
    wait_for_reason(kubectl, SERVICE_NAME, "Refused", message_contains="services=1")
    wait_for("the Available condition", lambda: get_conditions(kubectl)["Available"] == "True")

    kubectl.patch("quota", "tight", {"spec": {"hard": {"services": "2"}}})
    wait_for(
        "the new limit", lambda: kubectl.get("quota", "tight")["status"]["hard"]["services"] == "2"
    )
    wait_for_reconcile(kubectl)  # instead of the requeue delay
    wait_for_reason(kubectl, SERVICE_NAME, "RouterQuotaExceeded", message_contains="pods=1")
    assert not is_routed(kubectl)
    assert get_conditions(kubectl)["Available"] == "True"


def test_reconcile_reverts_additions_to_router_rbac(kubectl):
    deploy_routed_service(kubectl)
    secrets = {"apiGroups": [""], "resources": ["secrets"], "verbs": ["get"]}
    extra_subject = {"kind": "User", "name": "stranger"}
    for kind, field, added in (
        ("role", "rules", secrets),
        ("rolebinding", "subjects", extra_subject),
    ):
        before = kubectl.get(kind, ROUTER_NAME)[field]
        patch = json.dumps([{"op": "add", "path": f"/{field}/-", "value": added}])
        kubectl("patch", kind, ROUTER_NAME, "--type=json", f"--patch={patch}")
        wait_for(
            f"the {field}", lambda k=kind, f=field, b=before: kubectl.get(k, ROUTER_NAME)[f] == b
        )
