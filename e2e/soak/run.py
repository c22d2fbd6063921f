"""Runs the soak test and prints its report."""

import itertools
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack

from e2e.clients import start_client_pod
from e2e.cluster.base import LocalCluster
from e2e.install import NAMESPACE, console, get_installed_image, report_step
from e2e.pods.http_client import RecordedResponse
from e2e.soak.faults import REPLICAS, Fault, FaultInjector
from e2e.soak.memory import MemorySampler
from e2e.soak.workloads import API_KEY, deploy_pool, deploy_service
from tests.support.kubectl import Kubectl

_CLIENT_COUNT = 8
_FAULT_INTERVAL_SECONDS = 10
_EXTRA_POD_LIFETIME_SECONDS = 1800  # for the last fault and the last responses
_NO_FAULT = Fault("none yet", lambda: None)


def run_soak(cluster: LocalCluster, minutes: int, *, uses_pool: bool = False) -> bool:
    """Run the soak test, and return whether only connection-breaking faults lost requests."""
    system_kubectl = Kubectl(cluster.build_command("kubectl"), NAMESPACE)
    kubectl = system_kubectl.create_namespace()
    memory = MemorySampler(system_kubectl, cluster.list_nodes(), [NAMESPACE, kubectl.namespace])
    image, seconds = get_installed_image(cluster, "operator"), 60 * minutes
    try:
        with ExitStack() as stack:
            with report_step(f"Starting {REPLICAS} replicas"):
                workload = stack.enter_context(
                    (deploy_pool if uses_pool else deploy_service)(kubectl)
                )
                injector = FaultInjector(cluster, kubectl, system_kubectl, workload.fault_target)
                injector.wait_until_healthy()
            client = stack.enter_context(
                start_client_pod(kubectl, image, seconds=seconds + _EXTRA_POD_LIFETIME_SECONDS)
            ).connect_to_service(workload.default_service, API_KEY)
            with client.run_detached_load(workload.requests, _CLIENT_COUNT, seconds) as results:
                faults_by_start_time = _inject_faults(injector.list_faults(), memory, seconds)
    finally:
        kubectl.delete_namespace()

    attributed_responses = [
        (_find_preceding_fault(response, faults_by_start_time), response)
        for response in results.responses
    ]
    _print_table(_format_loss_table(faults_by_start_time.values(), attributed_responses))
    _print_table(memory.format_table())
    lost = [(fault, response) for fault, response in attributed_responses if response.error]
    causes = Counter(f"{fault.name}: {str(response.error)[:120]}" for fault, response in lost)
    for cause, count in causes.items():
        console.print(f"{count} × {cause}")
    return bool(attributed_responses) and all(fault.is_connection_breaking for fault, _ in lost)


def _inject_faults(faults: list[Fault], memory: MemorySampler, seconds: int) -> dict[float, Fault]:
    """Inject `faults` round-robin for `seconds`, and return them by start time."""
    start_time = time.time()
    faults_by_start_time = {0.0: _NO_FAULT}
    for fault in itertools.cycle(faults):
        time.sleep(_FAULT_INTERVAL_SECONDS)
        memory.record_sample((time.time() - start_time) / 60)
        if time.time() > start_time + seconds - _FAULT_INTERVAL_SECONDS:
            break
        faults_by_start_time[time.time()] = fault
        with report_step(fault.name):
            fault.inject()
    return faults_by_start_time


def _find_preceding_fault(
    response: RecordedResponse, faults_by_start_time: dict[float, Fault]
) -> Fault:
    """Return the last fault that began before `response` ended."""
    start_times = list(faults_by_start_time)
    index = bisect_left(start_times, response.ended_at or response.sent_at) - 1
    return faults_by_start_time[start_times[index]]


def _format_loss_table(
    faults: Iterable[Fault], attributed_responses: list[tuple[Fault, RecordedResponse]]
) -> Iterator[list[str]]:
    yield ["fault", "times", "requests", "lost", "longest wait for a first token, s"]
    for fault, injection_count in Counter(faults).items():
        responses = [response for cause, response in attributed_responses if cause is fault]
        lost = sum(bool(response.error) for response in responses)
        first_token_latencies = [
            response.first_delta_at - response.sent_at
            for response in responses
            if response.first_delta_at
        ]
        yield [
            fault.name,
            *map(str, (injection_count, len(responses), lost)),
            f"{max(first_token_latencies, default=0):.1f}",
        ]


def _print_table(rows: Iterator[list[str]]) -> None:
    header = next(rows)
    console.print()
    for row in (header, ["---"] * len(header), *rows):
        console.print(f"| {' | '.join(row)} |")
