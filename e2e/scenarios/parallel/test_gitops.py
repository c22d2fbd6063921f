"""A rollout and `llmservice rollback` under load, through an HTTPRoute that Traefik serves."""

import shutil
from dataclasses import replace

import pytest

from e2e.clients import build_chat_request
from e2e.pods.http_client import ClientRequest
from llm_operator.kube.kinds import POD
from tests.support.binaries import ensure_binary
from tests.support.gateway_api import (
    GATEWAY_NAME,
    build_traefik_flags,
    create_gateway,
    install_gateway_api,
    wait_for_route_reason,
)
from tests.support.llmservices import list_events, wait_for_reason
from tests.support.paths import NODE_MODELS_PATH
from tests.support.shell import run_command, wait_for

NAME = "chat"
API_KEY = "gateway-key"
GATEWAY_PORT = 8000
RESPONSE_SECONDS = 4


@pytest.fixture
def gateway_hostname(kubectl, model_directory, get_image):
    """The host name of a Gateway. Traefik's pod mounts the binary from the models directory."""
    namespace = kubectl.namespace
    hostname = f"traefik.{namespace}.svc"
    install_gateway_api(kubectl)
    create_gateway(kubectl, GATEWAY_PORT, hostname)
    shutil.copy(ensure_binary("traefik"), model_directory.parent)
    kubectl("create", "serviceaccount", "traefik")
    binding = ("--clusterrole=cluster-admin", f"--serviceaccount={namespace}:traefik")
    kubectl("create", "clusterrolebinding", namespace, *binding)
    container = {
        "name": "traefik",
        "image": get_image("angel-vllm-cpu"),
        "command": ["/programs/traefik", *build_traefik_flags(f":{GATEWAY_PORT}", namespace)],
        "volumeMounts": [{"name": "programs", "mountPath": "/programs", "readOnly": True}],
        "resources": {"requests": {"cpu": "50m"}},
    }
    spec = {
        "serviceAccountName": "traefik",
        "enableServiceLinks": False,  # Traefik reads TRAEFIK_* variables as its configuration
        "containers": [container],
        "volumes": [{"name": "programs", "hostPath": {"path": f"{NODE_MODELS_PATH}/{namespace}"}}],
        "terminationGracePeriodSeconds": 1,
    }
    metadata = {"name": "traefik", "labels": {"app": "traefik"}}
    kubectl.apply({**POD.type_meta, "metadata": metadata, "spec": spec})
    kubectl("expose", "pod", "traefik", f"--port={GATEWAY_PORT}")
    yield hostname
    kubectl("delete", "clusterrolebinding", namespace)


def test_streams_through_a_gateway_survive_a_rollout_and_its_rollback(
    cluster, kubectl, client, apply_fake_service, gateway_hostname
):
    def apply_version(model_id):
        route = {
            "parentRefs": [{"name": GATEWAY_NAME}],
            "hostnames": [gateway_hostname],
            "path": "/chat",
        }
        variables = {"MODEL_ID": model_id, "RESPONSE_SECONDS": str(RESPONSE_SECONDS)}
        apply_fake_service(NAME, variables, apiKeys={"secretName": "keys"}, httpRoute=route)
        wait_for_reason(kubectl, NAME, "Serving")

    def run_llmservice(*arguments):
        namespace_flag = f"--namespace={kubectl.namespace}"
        return run_command(*cluster.build_command("llmservice"), *arguments, namespace_flag)

    kubectl.apply_secret("keys", {"web": API_KEY})
    apply_version("first")
    wait_for_route_reason(kubectl, NAME, "Accepted")

    url = f"http://{gateway_hostname}:{GATEWAY_PORT}/chat"
    request = replace(build_chat_request(), url=url)
    service_client = client.connect_to_service(NAME, API_KEY)
    wait_for(
        "the Gateway", lambda: not service_client.send(ClientRequest("/v1/models", url=url)).error
    )
    response = service_client.send(request)
    assert (response.error, response.finish_reason) == (None, "stop")
    assert response.first_delta_at < response.ended_at - RESPONSE_SECONDS / 4  # it is not buffered
    assert replace(service_client, api_key="").send(request).status == 401
    assert service_client.send(ClientRequest("/metrics", url=url)).status == 404

    with service_client.run_steady_load(request) as results:
        results.wait_for_response_from("first")
        apply_version("second")
        results.wait_for_response_from("second")
        assert "revision 1, which changes env.MODEL_ID" in run_llmservice("rollback", NAME)
        wait_for_reason(kubectl, NAME, "Serving")
        results.wait_for_response_from("first")
    assert results.errors == []

    _, *rows = map(str.split, run_llmservice("history", NAME).splitlines())
    revisions, _, versions = zip(*(row[:3] for row in rows), strict=True)
    assert revisions == ("1", "2", "3")
    assert versions[0] == versions[2] != versions[1]
    assert len(list_events(kubectl, NAME, "RolloutCompleted")) == 3
