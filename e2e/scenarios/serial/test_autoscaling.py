"""Autoscaling of real replicas from zero to two and back, across operator restarts."""

import time

from e2e.clients import build_chat_request
from e2e.install import OPERATOR_NAME, get_operator_leader
from e2e.pods.http_client import ClientRequest
from tests.support.llmservices import (
    build_small_service,
    get_container_ids,
    list_model_pods,
    wait_for_pods,
    wait_for_reason,
    wait_for_routers,
)
from tests.support.shell import wait_for

NAME = "chat"
API_KEY = "web-secret"
AUTOSCALING = {"minReplicas": 0, "maxReplicas": 2, "targetConcurrency": 2}
DEMAND_REPORT_SECONDS = 5  # the maximum delay before a router reports its demand


def restart_operator(system_kubectl):
    leader = wait_for("a leader", lambda: get_operator_leader(system_kubectl))
    system_kubectl("rollout", "restart", f"deployment/{OPERATOR_NAME}")
    system_kubectl("rollout", "status", f"deployment/{OPERATOR_NAME}", "--timeout=3m")
    wait_for("another leader", lambda: get_operator_leader(system_kubectl) not in ("", leader))


def get_playground_state(web_client):
    (model,) = web_client.send(ClientRequest("/playground/models")).json_body["models"]
    return {name for name in ("is_asleep", "is_down") if model[name]}


def test_autoscaler_scales_from_zero_to_two_and_back_across_operator_restarts(
    kubectl, system_kubectl, client, apply_fake_service
):
    def get_deployment_generation():
        return kubectl.get("deployment", NAME)["metadata"]["generation"]

    kubectl.apply_secret("keys", {"web": API_KEY})
    # Start with replicas=0, since a new service keeps its first replica for idleSeconds. A trial
    # replica stops as soon as it is ready.
    kubectl.apply(build_small_service(NAME, apiKeys={"secretName": "keys"}, replicas=0))
    wait_for_reason(kubectl, NAME, "ScaledToZero")
    kubectl.patch("llm", NAME, {"spec": {"autoscaling": AUTOSCALING}})
    apply_fake_service("spare", {"MODEL_ID": "spare"}, router={"enabled": False})
    wait_for_reason(kubectl, NAME, "WillWake")
    wait_for_routers(kubectl, NAME)
    wait_for_pods(kubectl, NAME, 0)
    web_client = client.connect_to_service(NAME, API_KEY)

    idle_generation = get_deployment_generation()
    assert client.connect_to_service(NAME, "a-wrong-key").send(build_chat_request()).status == 401
    wait_for(
        "the playground to show zero", lambda: get_playground_state(web_client) == {"is_asleep"}
    )
    time.sleep(DEMAND_REPORT_SECONDS + 1)
    assert get_deployment_generation() == idle_generation

    cold_start_response = web_client.send(build_chat_request("What is the capital of France?"))
    assert cold_start_response.error is None
    assert "Paris" in cold_start_response.text
    wait_for("the playground to show a replica", lambda: not get_playground_state(web_client))

    with web_client.run_steady_load(build_chat_request(max_tokens=48), client_count=6) as results:
        container_ids = get_container_ids(wait_for_pods(kubectl, NAME, 2))
        loaded_generation = get_deployment_generation()
        restart_operator(system_kubectl)
        results.wait_for_response_from(NAME)
    assert results.errors == []
    assert get_deployment_generation() == loaded_generation
    assert get_container_ids(list_model_pods(kubectl, NAME)) == container_ids

    # Shorten idleSeconds only now, or a pause in the load could have counted as idle. The idle
    # period must survive a restart of the operator, and of the routers that reported the load.
    idle_spec = {"autoscaling": {"idleSeconds": 10}, "router": {"fallback": {"service": "spare"}}}
    kubectl.patch("llm", NAME, {"spec": idle_spec})
    restart_operator(system_kubectl)
    wait_for_reason(kubectl, NAME, "WillWake")
    wait_for_routers(kubectl, NAME)
    wait_for_pods(kubectl, NAME, 0)

    fallback_response = web_client.send(build_chat_request())
    assert (fallback_response.error, fallback_response.model) == (None, "spare")
    assert fallback_response.headers["x-llmservice-fallback"] == "spare"
    wait_for("that request to trigger a scale-up", lambda: list_model_pods(kubectl, NAME))
