"""Rollouts of the example on the real engines, under load."""

import json

from e2e.adapters import write_zero_adapter
from llm_operator.kube.accessors import get_name
from tests.support.llmservices import list_model_pods, wait_for_reason
from tests.support.paths import MODELS_DIRECTORY
from tests.support.shell import wait_for

NAME = "smollm"


def set_adapters(example, model_directory, *names):
    """Return `example` with new adapters in its spec."""
    adapters = []
    for name in names:
        directory = write_zero_adapter(model_directory, name)
        adapters.append({"name": name, "path": str(directory.relative_to(MODELS_DIRECTORY))})
    model = example["spec"]["model"] | {"adapters": adapters}
    return example | {"spec": example["spec"] | {"model": model}}


def list_model_ids(kubectl, pod):
    url = "http://localhost:8501/v1/models"
    script = f"import urllib.request as r; print(r.urlopen({url!r}).read().decode())"
    output = kubectl("exec", get_name(pod), "--", "python3", "-c", script)
    return [card["id"] for card in json.loads(output)["data"]]


def roll_out_version(kubectl, example, image, **variables):
    """Roll out a version and return its pod. MODEL_ID identifies the version in responses."""
    variables["OMP_NUM_THREADS"] = "1"  # busy-waiting threads would starve concurrent scenarios
    env = [{"name": key, "value": value} for key, value in variables.items()]
    kubectl.apply(example | {"spec": example["spec"] | {"image": image, "env": env}})
    wait_for_reason(kubectl, NAME, "Serving")
    (pod,) = list_model_pods(kubectl, NAME)
    return pod


def assert_completion_streams(client):
    deltas = list(client.connect_to_service(NAME).stream_with_sdk("What is the capital of France?"))
    assert len(deltas) > 1
    assert "Paris" in "".join(deltas)


def test_quantization_and_engine_rollouts_fail_no_request(
    kubectl, client, example, get_image, model_directory
):
    roll_out_version(kubectl, example, "angel-vllm", MODEL_ID="plain")
    assert_completion_streams(client)

    with client.connect_to_service(NAME).run_steady_load() as results:
        results.wait_for_response_from("plain")
        int8 = {"MODEL_ID": "int8", "QUANTIZATION": "ifq"}
        pod = roll_out_version(kubectl, example, "angel-vllm", **int8)
        results.wait_for_response_from("int8")

        example = set_adapters(example, model_directory, "first")
        assert get_name(roll_out_version(kubectl, example, "angel-vllm", **int8)) == get_name(pod)
        wait_for(
            "the first adapter",
            lambda: list_model_ids(kubectl, pod) == ["int8", "first"],
            timeout_seconds=kubectl.rollout_timeout_seconds,  # the engine loads the model again
        )

        pod = roll_out_version(kubectl, example, "angel-deepspeed", MODEL_ID="deepspeed")
        results.wait_for_response_from("deepspeed")
        wait_for(
            "the old pods to be deleted",
            lambda: len(list_model_pods(kubectl, NAME, include_terminating=True)) == 1,
        )

        example = set_adapters(example, model_directory, "second")
        same_pod = roll_out_version(kubectl, example, "angel-deepspeed", MODEL_ID="deepspeed")
        assert get_name(same_pod) == get_name(pod)
        assert kubectl.get("llm", NAME)["status"]["adapters"] == ["second"]
        wait_for("the adapter", lambda: list_model_ids(kubectl, pod) == ["deepspeed", "second"])
    print(results.success_counts)
    assert results.errors == []

    assert pod["spec"]["containers"][0]["image"] == get_image("angel-deepspeed-cpu")
    engine = kubectl("exec", pod["metadata"]["name"], "--", "printenv", "ENGINE")
    assert engine.strip() == "deepspeed"
    assert_completion_streams(client)
