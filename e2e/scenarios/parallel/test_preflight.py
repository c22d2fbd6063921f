"""Invalid model changes to a service that is running on the node's only GPU."""

import time

from benchmarks.model_shapes import CONFIGS, write_model
from llm_operator.manifests.metadata import COMPONENT_LABEL
from tests.support.llmservices import (
    get_container_ids,
    list_events,
    list_model_pods,
    wait_for_reason,
)
from tests.support.shell import run_command, wait_for

NAME = "chat"


def test_preflight_rejects_bad_model_without_claiming_gpu_or_stopping_old_version(
    kubectl, client, apply_fake_service, model_directory, advertise_gpus
):
    # The weight files are sparse, and use no disk space.
    large = write_model(model_directory.with_name("large"), CONFIGS["Llama-3.1-70B"])
    incomplete = write_model(model_directory.with_name("partial"), CONFIGS["Llama-3.1-70B"])
    missing_shard = max(incomplete.glob("*.safetensors"))
    missing_shard.unlink()
    run_command("chmod", "-R", "a+rX", large, incomplete)
    expected_failures = {
        "caht": ("BadModelFiles", f"{kubectl.namespace}/{model_directory.name}"),
        incomplete.name: ("BadModelFiles", missing_shard.name),
        large.name: ("DoesNotFit", "A10"),
    }

    advertise_gpus("NVIDIA-A10", 1)
    apply_fake_service(NAME, gpu={"type": "A10", "count": 1}, preflight=True)
    wait_for_reason(kubectl, NAME, "Serving")
    initial_ids = get_container_ids(list_model_pods(kubectl, NAME))

    with client.connect_to_service(NAME).run_steady_load() as results:
        results.wait_for_response_from("model")
        for directory, (reason, fragment) in expected_failures.items():
            start_time = time.monotonic()
            path = f"{kubectl.namespace}/{directory}"
            kubectl.patch("llm", NAME, {"spec": {"model": {"path": path}}})
            message = wait_for_reason(kubectl, NAME, reason, message_contains=fragment)
            print(f"After {time.monotonic() - start_time:.0f} s: {message}")
            assert fragment in kubectl("describe", "llm", NAME)
    assert results.errors == []
    wait_for("an Event", lambda: list_events(kubectl, NAME, "DoesNotFit"))

    assert (
        get_container_ids(list_model_pods(kubectl, NAME, include_terminating=True)) == initial_ids
    )
    replica_sets = kubectl.list_objects("replicasets", f"--selector={COMPONENT_LABEL}=model")
    assert len(replica_sets) == 1, "another version's pod would have claimed a GPU"
