"""The `scale-from-zero` benchmark: time to first token at zero replicas, on the local cluster.

The baseline is the same pod, created directly and called at its own IP address once it is ready.
"""

import argparse
import statistics
import time

from benchmarks.results import Samples, order_for_round, report_progress
from e2e.clients import ClientPod, build_chat_request, start_client_pod
from e2e.install import choose_cluster, get_installed_image, install
from e2e.pods.http_client import RecordedResponse
from llm_core.contracts.container import PORT
from llm_operator.kube.kinds import POD
from tests.support.kubectl import Kubectl
from tests.support.llmservices import load_example, wait_for_pods, wait_for_routers
from tests.support.shell import SetupError, wait_for

TARGET_SECONDS = 3

_NAME = "scale-from-zero"
_AUTOSCALING = {"minReplicas": 0, "maxReplicas": 1, "idleSeconds": 5}
_SETTLE_SECONDS = 3


def measure_scale_from_zero(round_count: int) -> tuple[Samples, Samples]:
    cluster = choose_cluster()
    install(cluster, node_count=None)
    kubectl = Kubectl(cluster.build_command("kubectl")).create_namespace()
    seconds = {_time_scale_from_zero: list[float](), _time_direct_start: list[float]()}
    try:
        spec = load_example()["spec"] | {"autoscaling": _AUTOSCALING}
        kubectl.apply(load_example() | {"metadata": {"name": _NAME}, "spec": spec})
        wait_for_routers(kubectl, _NAME)
        with start_client_pod(kubectl, get_installed_image(cluster, "operator")) as client:
            _time_scale_from_zero(kubectl, client)  # this fills the page cache
            for round_index in range(round_count):
                for measure in order_for_round(seconds, round_index):
                    wait_for_pods(kubectl, _NAME, 0)
                    time.sleep(_SETTLE_SECONDS)
                    seconds[measure].append(measure(kubectl, client))
                    report_progress(f"{measure.__name__}: {seconds[measure][-1]:.1f} s")
    finally:
        kubectl.delete_namespace()
    return Samples("from zero", seconds[_time_scale_from_zero]), Samples(
        "own start", seconds[_time_direct_start]
    )


def _time_scale_from_zero(kubectl: Kubectl, client: ClientPod) -> float:
    response = client.connect_to_service(_NAME).send(build_chat_request())
    return _get_first_token_time(response) - response.sent_at


def _time_direct_start(kubectl: Kubectl, client: ClientPod) -> float:
    spec = kubectl.get("deployment", _NAME)["spec"]["template"]["spec"]
    name = kubectl.create({**POD.type_meta, "metadata": {"generateName": "direct-"}, "spec": spec})
    created_at = time.time()
    address = wait_for(
        "the pod's IP address", lambda: kubectl.get("pod", name)["status"].get("podIP")
    )
    response = client.connect_to_url(f"http://{address}:{PORT}").send(build_chat_request())
    kubectl("delete", "pod", name, "--now")
    return _get_first_token_time(response) - created_at


def _get_first_token_time(response: RecordedResponse) -> float:
    if response.error or not response.first_delta_at:
        raise SetupError(f"the request failed: {response.error}")
    return response.first_delta_at


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    from_zero, own = measure_scale_from_zero(parser.parse_args().rounds)
    overhead = Samples("more", [a - b for a, b in zip(from_zero.values, own.values, strict=True)])
    verdict = "met" if statistics.median(overhead.values) <= TARGET_SECONDS else "missed"
    print(f"| from zero, s | the pod's own start, s | more, s | at most {TARGET_SECONDS} s more |")
    print(f"|---|---|---|---|\n| {from_zero} | {own} | {overhead} | {verdict} |")


if __name__ == "__main__":
    main()
