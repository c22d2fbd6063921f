"""A rollout of a service whose only pod holds the cluster's only GPU."""

from tests.support.llmservices import (
    build_small_service,
    list_events,
    wait_for_pods,
    wait_for_reason,
)

NAME = "chat"


def test_router_queues_requests_while_only_pod_is_replaced(
    kubectl, client, get_image, advertise_gpus
):
    def roll_out_version(version):
        # The GPU exists only for the scheduler, so use the CPU image.
        gpu_spec = {"gpu": {"type": "A10", "count": 1}, "image": get_image("angel-vllm-cpu")}
        kubectl.apply(build_small_service(NAME, {"MODEL_ID": version}, **gpu_spec))
        wait_for_reason(kubectl, NAME, "Serving")

    advertise_gpus("NVIDIA-A10", 1)
    roll_out_version("old")
    with client.connect_to_service(NAME).run_steady_load() as results:
        results.wait_for_response_from("old")
        roll_out_version("new")
        results.wait_for_response_from("new")
        wait_for_pods(kubectl, NAME, 1)
    assert results.errors == []
    assert list_events(kubectl, NAME, "ReplacingInPlace")
