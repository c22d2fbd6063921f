"""A canary on two replicas with no spare pod, under load."""

from e2e.clients import build_chat_request
from llm_core.contracts.canary import VERSION_HEADER
from tests.support.llmservices import wait_for_pods, wait_for_reason
from tests.support.shell import run_command, wait_for

NAME = "chat"
STEPS = [{"weight": 20, "pauseSeconds": 1}, {"weight": 50}]
CONVERSATIONS = [build_chat_request(f"Count to {number}.") for number in range(60)]


def test_canary_is_promoted_and_a_failing_one_is_rolled_back_with_no_request_lost(
    cluster, kubectl, client, apply_fake_service
):
    def apply_version(**variables):
        rollout = {"strategy": "InPlace", "canary": {"steps": STEPS}}
        apply_fake_service(NAME, variables, replicas=2, rollout=rollout)

    apply_version(MODEL_ID="old")
    wait_for_reason(kubectl, NAME, "Serving")

    service_client = client.connect_to_service(NAME)
    with service_client.run_steady_load(*CONVERSATIONS, client_count=4) as results:
        results.wait_for_response_from("old")
        apply_version(MODEL_ID="new")
        wait_for_reason(kubectl, NAME, "CanaryPaused", message_contains="gets 50%")
        start = len(results.responses)
        end = start + len(CONVERSATIONS)
        wait_for("a response to each conversation", lambda: len(results.responses) >= end)

        def get_reported_versions():
            versions = kubectl.get("llm", NAME)["status"]["versions"]
            return all(version["requests"] for version in versions) and versions

        stable, canary = wait_for("both versions' statistics", get_reported_versions)
        responses = results.responses[start:end]
        served = [(response.model, response.headers.get(VERSION_HEADER)) for response in responses]
        assert set(served) == {("old", stable["version"]), ("new", canary["version"])}
        # 30 are expected, with a standard deviation of 4.
        assert 12 <= served.count(("new", canary["version"])) <= 48

        namespace = f"--namespace={kubectl.namespace}"
        run_command(*cluster.build_command("llmservice"), "promote", NAME, namespace)
        wait_for_reason(kubectl, NAME, "Serving")
        promoted_at = len(results.responses)

        apply_version(MODEL_ID="bad", ERROR_STATUS="500")
        wait_for_reason(kubectl, NAME, "RolledBack", message_contains="The canary failed")
        wait_for("the canary's deletion", lambda: len(kubectl.list_objects("deployments")) == 2)
        wait_for_pods(kubectl, NAME, 2)
        results.wait_for_response_from("new")

    print(results.success_counts)
    assert results.errors == []
    assert {response.model for response in results.responses[promoted_at:]} == {"new"}
    assert kubectl.get("llm", NAME)["status"]["rollout"]["readyVersion"] == canary["version"]
