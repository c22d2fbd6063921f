"""One service on real vLLM, behind its two routers. Each scenario restores the service's state."""

from functools import partial

import pytest

from e2e.clients import build_chat_request
from e2e.pods.http_client import ClientRequest
from llm_core.contracts.container import PORT
from llm_operator.kube.accessors import get_name
from tests.support.llmservices import (
    build_small_service,
    get_container_ids,
    list_model_pods,
    list_router_pods,
    read_metric,
    read_router_metric,
    wait_for_pods,
    wait_for_reason,
    wait_for_routers,
)
from tests.support.shell import wait_for

NAME = "chat"
KEYS = {name: f"{name}-secret" for name in ("web", "crowd", "batch", "rotating")}
CLIENT_COUNT = 4
CONCURRENCY_LIMIT = 2 * CLIENT_COUNT
# Counting has no near-tied logits for rounding to flip, and shows a lost or repeated token.
COUNTING_REQUEST = ClientRequest(
    "/v1/completions",
    {
        "prompt": ", ".join(map(str, range(1, 21))),
        "max_tokens": 200,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
    },
)


@pytest.fixture(scope="module")
def web_client(shared_kubectl, shared_client):
    shared_kubectl.apply_secret("keys", KEYS)
    router = {"limits": {"concurrentRequests": CONCURRENCY_LIMIT}}
    shared_kubectl.apply(build_small_service(NAME, apiKeys={"secretName": "keys"}, router=router))
    wait_for_reason(shared_kubectl, NAME, "Serving")
    wait_for_routers(shared_kubectl, NAME)
    return shared_client.connect_to_service(NAME, KEYS["web"])


def test_router_fails_no_request_during_scaling_and_resumes_stream_of_killed_pod(
    cluster, shared_kubectl, shared_client, web_client
):
    baseline = web_client.send(COUNTING_REQUEST)
    assert baseline.text.startswith(", 21, 22, 23")
    address = list_model_pods(shared_kubectl, NAME)[0]["status"]["podIP"]
    pod_client = shared_client.connect_to_url(f"http://{address}:{PORT}", KEYS["web"])
    wait_for(
        "a direct call's 403",
        lambda: pod_client.send(build_chat_request(max_tokens=1)).status == 403,
    )

    with web_client.run_steady_load(client_count=CLIENT_COUNT) as scale_up_results:
        scale_up_results.wait_for_response_from(NAME)
        shared_kubectl("scale", f"llm/{NAME}", "--replicas=3")
        pods = wait_for_pods(shared_kubectl, NAME, 3)
        scale_up_results.wait_for_response_from(NAME)
    assert scale_up_results.errors == []

    def kill_serving_pod():
        cluster.kill_container(
            next(pod for pod in pods if read_metric(shared_kubectl, pod, "requests_running"))
        )

    resume_count = read_router_metric(shared_kubectl, NAME, "resumes_total")
    resumed = web_client.send(COUNTING_REQUEST, on_first_chunk=kill_serving_pod)
    assert read_router_metric(shared_kubectl, NAME, "resumes_total") == resume_count + 1
    assert (resumed.error, resumed.text, len(resumed.ids)) == (None, baseline.text, 1)
    for usage_field in ("prompt_tokens", "completion_tokens"):
        assert resumed.usage[usage_field] == baseline.usage[usage_field]

    with web_client.run_steady_load(
        build_chat_request(max_tokens=32), client_count=CLIENT_COUNT
    ) as scale_down_results:
        scale_down_results.wait_for_response_from(NAME)
        shared_kubectl("scale", f"llm/{NAME}", "--replicas=1")
        wait_for_pods(shared_kubectl, NAME, 1)
        scale_down_results.wait_for_response_from(NAME)
    assert scale_down_results.errors == []


def test_draining_a_router_fails_no_request(shared_kubectl, web_client):
    """Delete each router in turn, so that every keep-alive connection experiences a drain."""
    with web_client.run_steady_load(
        build_chat_request(max_tokens=24), client_count=CLIENT_COUNT
    ) as results:
        results.wait_for_response_from(NAME)
        for router in list_router_pods(shared_kubectl, NAME):
            shared_kubectl("delete", "pod", get_name(router), "--timeout=3m")
            wait_for_routers(shared_kubectl, NAME)
        results.wait_for_response_from(NAME)
    assert results.errors == []


def test_rotated_key_takes_effect_without_restart(
    shared_kubectl, shared_client, web_client, rotate_keys
):
    old_key, new_key = KEYS["rotating"], "a-new-secret"
    pods = list_router_pods(shared_kubectl, NAME) + list_model_pods(shared_kubectl, NAME)
    assert shared_client.connect_to_service(NAME, old_key).send(build_chat_request()).error is None
    assert shared_client.connect_to_service(NAME, new_key).send(build_chat_request()).status == 401

    rotate_keys(shared_kubectl, "keys", KEYS | {"rotating": new_key})
    for pod in pods:
        pod_client = shared_client.connect_to_url(
            f"http://{pod['status']['podIP']}:{PORT}", new_key
        )
        wait_for(
            "the new key",
            lambda target=pod_client: target.send(ClientRequest("/v1/models")).status == 200,
        )

    assert shared_client.connect_to_service(NAME, new_key).send(build_chat_request()).error is None
    assert shared_client.connect_to_service(NAME, old_key).send(build_chat_request()).status == 401
    current_pods = list_router_pods(shared_kubectl, NAME) + list_model_pods(shared_kubectl, NAME)
    assert get_container_ids(current_pods) == get_container_ids(pods)


def test_concurrency_limit_returns_429_and_per_key_metrics_match_usage(
    shared_kubectl, shared_client, web_client
):
    streaming_request = build_chat_request(max_tokens=24, stream_options={"include_usage": True})
    crowd_client = shared_client.connect_to_service(NAME, KEYS["crowd"])
    with crowd_client.run_steady_load(
        streaming_request, client_count=CONCURRENCY_LIMIT + 2
    ) as results:
        wait_for("a rejected request", lambda: results.errors)
        batch_response = shared_client.connect_to_service(NAME, KEYS["batch"]).send(
            build_chat_request(stream=False)
        )

    rejected = [response for response in results.responses if response.error]
    succeeded = [response for response in results.responses if not response.error]
    assert {response.status for response in rejected} == {429}
    assert all(int(response.headers["retry-after"]) > 0 for response in rejected)
    assert succeeded
    assert batch_response.error is None, "limits must apply to each key separately"

    for router in list_router_pods(shared_kubectl, NAME):
        assert "Sharing limits with" in shared_kubectl("logs", get_name(router))
        assert "crowd" not in shared_kubectl.fetch_from_pod(get_name(router), PORT, "/metrics")

    read_total = partial(read_router_metric, shared_kubectl, NAME)
    assert read_total("requests_total", key="crowd", status="429") == len(rejected)
    for key, responses in {"crowd": succeeded, "batch": [batch_response]}.items():
        assert read_total("requests_total", key=key, status="200") == len(responses)
        for usage_field in ("prompt_tokens", "completion_tokens"):
            reported_tokens = sum(response.usage[usage_field] for response in responses)
            assert read_total(f"{usage_field}_total", key=key) == reported_tokens
