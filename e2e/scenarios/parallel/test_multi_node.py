"""Multi-node serving: one model sharded across two pods on two nodes."""

from e2e.install import download_model
from llm_operator.kube.accessors import get_name, get_node_name
from llm_operator.manifests.workload import GROUP_LABEL
from tests.support.llmservices import (
    list_events,
    list_model_pods,
    wait_for_pods_restarted,
    wait_for_reason,
)

NAME = "wide"
MODEL = "distilbert/distilgpt2"  # the example's attention head count is odd
KILL_ENGINE_SCRIPT = "import psutil; psutil.Process(1).children()[0].kill()"
GROUP_SELECTOR = {"matchExpressions": [{"key": GROUP_LABEL, "operator": "Exists"}]}
ANTI_AFFINITY = {
    "podAntiAffinity": {
        "requiredDuringSchedulingIgnoredDuringExecution": [
            {"topologyKey": "kubernetes.io/hostname", "labelSelector": GROUP_SELECTOR}
        ]
    }
}


def generate_text(client):
    return "".join(client.connect_to_service(NAME).stream_with_sdk("Hello", max_tokens=12))


def test_vllm_group_serves_from_two_nodes_and_recovers_when_either_rank_is_killed(
    kubectl, client, example
):
    spec = {
        "model": example["spec"]["model"] | {"path": download_model(MODEL)},
        "nodes": 2,
        "router": {"replicas": 1},
        "env": [{"name": "OMP_NUM_THREADS", "value": "1"}],
        "resources": {"requests": {"cpu": "500m"}},
        "podTemplate": {"spec": {"affinity": ANTI_AFFINITY}},
    }
    kubectl.apply(example | {"metadata": {"name": NAME}, "spec": spec})
    wait_for_reason(kubectl, NAME, "Serving")
    pods = list_model_pods(kubectl, NAME)
    assert len(set(map(get_node_name, pods))) == 2
    first_text = generate_text(client)
    assert first_text.strip()

    kubectl("exec", get_name(pods[1]), "--", "python3", "-c", KILL_ENGINE_SCRIPT)
    pods = wait_for_pods_restarted(kubectl, NAME, pods)
    assert generate_text(client) == first_text
    crashes = [event["message"] for event in list_events(kubectl, NAME, "Crashed")]
    assert crashes
    assert all("the engine's process was killed" in message for message in crashes)

    kubectl("delete", "pod", get_name(pods[0]), "--now", "--wait=false")
    wait_for_pods_restarted(kubectl, NAME, pods)
    assert generate_text(client) == first_text
