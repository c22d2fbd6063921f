"""Stored usage and a key's own limit, while the routers are replaced and the model scales to 0."""

import json
import time

from e2e.clients import build_chat_request
from llm_operator.kube.accessors import get_name
from tests.support.llmservices import (
    list_router_pods,
    wait_for_pods,
    wait_for_reason,
    wait_for_routers,
)
from tests.support.shell import run_command, wait_for

NAME, MODEL_ID = "metered", "qwen"
KEYS = {"web": "web-secret", "batch": "batch-secret"}
BATCH_REQUESTS_PER_MINUTE = 6
REQUEST = build_chat_request(stream_options={"include_usage": True})


def build_expected_row(key, responses):
    usages = [response.usage for response in responses if not response.error]
    token_fields = "prompt_tokens", "completion_tokens", "total_tokens"
    tokens = {field: sum(usage[field] for usage in usages) for field in token_fields}
    return {"service": NAME, "key": key, "model": MODEL_ID, "requests": len(usages), **tokens}


def test_usage_equals_the_clients_counts_after_router_replacement_and_scale_to_zero(
    cluster, kubectl, client, apply_fake_service
):
    def read_usage():
        arguments = "usage", NAME, f"--namespace={kubectl.namespace}", "--since=7d", "--output=json"
        output = run_command(*cluster.build_command("llmservice"), *arguments)
        return {row["key"]: row for row in json.loads(output)["usage"]}

    def assert_usage_matches(responses_by_key):
        expected = {key: build_expected_row(key, items) for key, items in responses_by_key.items()}
        request_count = sum(row["requests"] for row in expected.values())
        wait_for(
            f"{request_count} requests in the stored usage",
            lambda: sum(row["requests"] for row in read_usage().values()) >= request_count,
        )
        assert read_usage() == expected

    kubectl.apply_secret("keys", KEYS)
    batch_limits = {"name": "batch", "requestsPerMinute": BATCH_REQUESTS_PER_MINUTE}
    apply_fake_service(
        NAME,
        {"MODEL_ID": MODEL_ID, "RESPONSE_SECONDS": "0.5"},
        apiKeys={"secretName": "keys"},
        autoscaling={"minReplicas": 0, "maxReplicas": 1},
        router={"limits": {"requestsPerMinute": 6000, "keys": [batch_limits]}},
    )
    wait_for_reason(kubectl, NAME, "Serving")
    routers = wait_for_routers(kubectl, NAME)
    web_client, batch_client = (client.connect_to_service(NAME, key) for key in KEYS.values())

    start_time = time.monotonic()
    with (
        web_client.run_steady_load(REQUEST) as web_results,
        batch_client.run_steady_load(REQUEST) as batch_results,
    ):
        wait_for("the batch key's limit", lambda: batch_results.errors)
        for router in routers:
            kubectl("delete", "pod", get_name(router), "--timeout=3m")
            wait_for_routers(kubectl, NAME)
            web_results.wait_for_response_from(MODEL_ID)
    load_minutes = (time.monotonic() - start_time) / 60

    assert {*map(get_name, routers)}.isdisjoint(map(get_name, list_router_pods(kubectl, NAME)))
    assert web_results.errors == []
    assert {response.status for response in batch_results.responses if response.error} == {429}
    # The full bucket, its refill, and one request for each router that had not synced yet.
    allowance = BATCH_REQUESTS_PER_MINUTE * (1 + load_minutes) + len(routers)
    assert BATCH_REQUESTS_PER_MINUTE <= batch_results.success_counts[MODEL_ID] <= allowance

    kubectl.patch("llm", NAME, {"spec": {"autoscaling": {"idleSeconds": 5}}})
    wait_for_reason(kubectl, NAME, "WillWake")
    wait_for_pods(kubectl, NAME, 0)
    responses_by_key = {"web": web_results.responses, "batch": batch_results.responses}
    assert_usage_matches(responses_by_key)

    cold_start_response = web_client.send(REQUEST)
    assert cold_start_response.error is None
    responses_by_key["web"].append(cold_start_response)
    assert_usage_matches(responses_by_key)
