"""Rollouts that replace pods in place, under load."""

from llm_operator.kube.accessors import get_name, is_ready
from tests.support.llmservices import (
    list_events,
    list_model_pods,
    wait_for_pods_restarted,
    wait_for_reason,
)
from tests.support.shell import wait_for

NAME = "chat"
# Longer than a terminating pod's delay for endpoint removal, so that it must drain requests.
SLOW_RESPONSE_ENV = {"RESPONSE_SECONDS": "7"}


def test_rollout_without_spare_gpu_completes_and_rolls_back_crashing_version(
    kubectl, client, apply_fake_service, advertise_gpus
):
    def apply_version(**variables):
        apply_fake_service(
            NAME, SLOW_RESPONSE_ENV | variables, gpu={"type": "A10", "count": 1}, replicas=2
        )

    advertise_gpus("NVIDIA-A10", 2)
    apply_version(MODEL_ID="plain")
    wait_for_reason(kubectl, NAME, "Serving")

    with client.connect_to_service(NAME).run_steady_load() as results:
        results.wait_for_response_from("plain")
        apply_version(MODEL_ID="int8", QUANTIZATION="ifq")
        wait_for_reason(kubectl, NAME, "Serving")
        assert list_events(kubectl, NAME, "ReplacingInPlace")
        results.wait_for_response_from("int8")

        apply_version(MODEL_ID="fp8", QUANTIZATION="fp8", FAULT="this GPU has no FP8")
        wait_for_reason(kubectl, NAME, "RolledBack", message_contains="this GPU has no FP8")
        wait_for(
            "both replicas to be restored",
            lambda: (
                list(map(is_ready, list_model_pods(kubectl, NAME, include_terminating=True)))
                == [True, True]
            ),
        )
    print(results.success_counts)
    assert results.errors == []
    assert set(results.success_counts) == {"plain", "int8"}
    assert "no FP8" in kubectl.get("llm", NAME)["status"]["lastFailure"]["log"]


def test_rollout_replaces_groups_one_at_a_time_and_fails_no_request(
    kubectl, client, apply_fake_service
):
    # A router's retries would mask requests sent to a starting or terminating pod.
    group_spec = {"nodes": 2, "replicas": 2, "router": {"enabled": False}}
    apply_fake_service(NAME, {"MODEL_ID": "old"}, **group_spec)
    wait_for_reason(kubectl, NAME, "Serving")
    pods = list_model_pods(kubectl, NAME)
    (endpoints,) = kubectl.list_objects(
        "endpointslices", f"--selector=kubernetes.io/service-name={NAME}"
    )
    endpoint_pods = {endpoint["targetRef"]["name"] for endpoint in endpoints["endpoints"]}
    assert endpoint_pods == {get_name(pods[0]), get_name(pods[2])}

    with client.connect_to_service(NAME).run_steady_load() as results:
        results.wait_for_response_from("old")
        apply_fake_service(NAME, {"MODEL_ID": "new"}, **group_spec)
        wait_for_pods_restarted(kubectl, NAME, pods)
        results.wait_for_response_from("new")
    assert results.errors == []
    assert list_events(kubectl, NAME, "GroupReplaced")
