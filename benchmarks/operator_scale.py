"""The `operator-scale` benchmark: 1,000 services, against applying their children directly.

Each run has a new control plane, with the real controllers and scheduler but no node. Timing
starts at the first request. It stops when every model and router pod is marked unschedulable and,
with the operator, every service's status reports that. After the last service is applied, when the
work queue is longest, one more service is scaled up from zero.
"""

import argparse
import asyncio
import os
import re
import sys
import tempfile
import time
import urllib.request
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import msgspec
import psutil

from benchmarks.results import BenchmarkResult, Samples, order_for_round, report_progress
from benchmarks.scale_from_zero_probe import ScaleFromZeroProbe
from llm_operator.api.llmservice import LLMService
from llm_operator.api.router import RouterSpec
from llm_operator.config import OperatorConfig
from llm_operator.controller.plan import build_reconcile_plan
from llm_operator.kube.accessors import get_condition, get_name
from llm_operator.kube.client import KubeClient, connect
from llm_operator.kube.kinds import LLM_SERVICE, POD, Kind, KubeObject, get_kind
from llm_operator.state.observed import ObservedState
from tests.support.control_plane import LoopbackControlPlane, reserve_free_port
from tests.support.paths import REPOSITORY_ROOT
from tests.support.shell import run_command, wait_for

TARGET = 1 / 1.5
MEMORY_TARGET_MIB = 250

_PODS_PER_SERVICE = 1 + RouterSpec().replicas
_NAMESPACE = "default"
_CLIENT_COUNT = 16  # as many as the operator has workers
_IDLE_SECONDS = 11  # the operator requeues a pending service after 10 s
_TIMEOUT_SECONDS = 900


@dataclass(frozen=True)
class OperatorRun:
    seconds: float
    peak_mib: float
    cpu_seconds: float
    """The operator's CPU time while the services converge."""
    write_count: int
    """Writes of children, statuses and Events."""
    scale_up_seconds: float
    """From a router's demand record until the Deployment has one replica."""
    redundant_write_count: int
    """Writes while idle and after a restart."""


class OperatorProcess:
    def __init__(self, control_plane: LoopbackControlPlane) -> None:
        self._daemons = control_plane.daemons
        self._port = reserve_free_port()
        command = Path(sys.executable).with_name("llmservice")
        self._pid = self._daemons.start(
            "operator", command, "operator", f"--health-port={self._port}"
        )
        wait_for("the operator", lambda: self.sum_metric("llmservice_operator_leader"))

    def stop(self) -> None:
        self._daemons.stop("operator")

    @property
    def peak_mib(self) -> float:
        status = Path(f"/proc/{self._pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) / 1024

    @property
    def cpu_seconds(self) -> float:
        return sum(psutil.Process(self._pid).cpu_times()[:2])

    @property
    def write_count(self) -> int:
        return self.sum_metric("llmservice_operator_writes_total")

    def sum_metric(self, metric: str) -> int:
        try:
            with urllib.request.urlopen(f"http://127.0.0.1:{self._port}/metrics") as response:
                text = response.read().decode()
        except OSError:
            return 0
        return int(sum(map(float, re.findall(rf"^{metric}\b.* (\S+)$", text, re.MULTILINE))))


def measure_with_operator(services: list[KubeObject]) -> OperatorRun:
    with _start_control_plane() as control_plane:
        operator = OperatorProcess(control_plane)
        batches = [[service] for service in services]
        expected_counts = {LLM_SERVICE: len(services), POD: _PODS_PER_SERVICE * len(services)}
        probe = ScaleFromZeroProbe(_build_service(0))
        asyncio.run(probe.create_service())
        writes_at_start, cpu_at_start = operator.write_count, operator.cpu_seconds
        seconds = asyncio.run(
            _time_convergence(batches, expected_counts, after_apply=probe.measure_scale_up)
        )
        converged_write_count, cpu = operator.write_count, operator.cpu_seconds - cpu_at_start
        time.sleep(_IDLE_SECONDS)
        idle_writes, peak = operator.write_count - converged_write_count, operator.peak_mib

        operator.stop()
        operator = OperatorProcess(control_plane)
        reconcile_metric = "llmservice_operator_reconciles_total"
        wait_for(
            "a reconcile of each service",
            lambda: operator.sum_metric(reconcile_metric) >= len(services),
        )
        peak = max(peak, operator.peak_mib)
        return OperatorRun(
            seconds,
            peak,
            cpu,
            converged_write_count - writes_at_start,
            probe.seconds,
            idle_writes + operator.write_count,
        )


def measure_direct_apply(services: list[KubeObject]) -> float:
    batches = [_build_children(service) for service in services]
    with _start_control_plane():
        return asyncio.run(_time_convergence(batches, {POD: _PODS_PER_SERVICE * len(services)}))


def measure_convergence(count: int, round_count: int) -> tuple[BenchmarkResult, list[OperatorRun]]:
    services = [_build_service(index) for index in range(count)]
    runs: list[OperatorRun] = []
    baseline: list[float] = []
    steps: tuple[Callable[[], None], ...] = (
        lambda: runs.append(measure_with_operator(services)),
        lambda: baseline.append(measure_direct_apply(services)),
    )
    for index in range(round_count):
        for step in order_for_round(steps, index):
            step()
        report_progress(f"{runs[-1]}; directly, {baseline[-1]:.1f} s")
    ours = Samples("the operator", [each.seconds for each in runs])
    direct = Samples("applied directly", baseline)
    work = f"{count:,} services converge"
    return BenchmarkResult(work, "s", ours, direct, TARGET, is_lower_better=True), runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--services", type=int, default=1000)
    options = parser.parse_args()
    result, runs = measure_convergence(options.services, options.rounds)
    times = Samples("", [1 / ratio for ratio in result.ratios.values])
    memory = Samples("", [each.peak_mib for each in runs])
    print(f"{result.workload_name}: {result.ours} s, against {result.baseline} s directly")
    print(f"times as long: {times}; the target is {1 / TARGET:g} at most")
    print(f"peak memory: {memory} MiB; the target is under {MEMORY_TARGET_MIB}")
    cpu = Samples("", [1000 * each.cpu_seconds / options.services for each in runs])
    writes = Samples("", [each.write_count / options.services for each in runs])
    print(f"for each service: {cpu} ms of the operator's CPU time, and {writes} writes")
    print(
        f"a concurrent scale from zero: {Samples('', [each.scale_up_seconds for each in runs])} s"
    )
    print(f"writes when idle or restarted: {sum(each.redundant_write_count for each in runs)}")


def _build_service(index: int) -> KubeObject:
    spec = {
        "model": {"hostPath": {"path": "/models"}, "path": f"model-{index}"},
        "env": [{"name": "QUANTIZATION", "value": "ifq"}],
        "preflight": False,
    }
    metadata = {"name": f"service-{index}", "namespace": _NAMESPACE}
    return {**LLM_SERVICE.type_meta, "metadata": metadata, "spec": spec}


def _build_children(service: KubeObject) -> list[KubeObject]:
    """Build the service's children without owner references, which would get them collected."""
    plan = build_reconcile_plan(
        LLMService.model_validate(service), ObservedState(), OperatorConfig(), datetime.now(UTC)
    )
    manifests = [write.manifest for write in (*plan.writes, *plan.router_writes)]
    for manifest in manifests:
        del manifest["metadata"]["ownerReferences"]
    return manifests


@contextmanager
def _start_control_plane() -> Iterator[LoopbackControlPlane]:
    with tempfile.TemporaryDirectory() as directory:
        control_plane = LoopbackControlPlane(Path(directory))
        os.environ.pop("KUBERNETES_SERVICE_HOST", None)
        os.environ["KUBECONFIG"] = str(control_plane.kubeconfig)
        try:
            control_plane.start()
            run_command(
                *control_plane.build_command("kubectl"),
                "apply",
                "--server-side",
                "--filename",
                REPOSITORY_ROOT / "crds",
            )
            control_plane.wait_for_daemon("kube-apiserver", f"--raw={LLM_SERVICE.build_path()}")
            yield control_plane
        finally:
            control_plane.daemons.stop_all()


def _is_unschedulable(live: KubeObject) -> bool:
    name = "PodScheduled" if live["kind"] == POD.name else "Ready"
    return bool(get_condition(live, name).get("reason") == "Unschedulable")


async def _time_convergence(
    batches: Sequence[list[KubeObject]],
    expected_counts: Mapping[Kind, int],
    after_apply: Callable[[KubeClient], Awaitable[None]] | None = None,
) -> float:
    """Apply each batch in order, and wait for `expected_counts` unschedulable objects."""
    remaining_batches = iter(batches)

    async def apply_batches(api: KubeClient) -> None:
        for batch in remaining_batches:
            for manifest in batch:
                await api.apply_new(get_kind(manifest), manifest)

    async def apply_all(api: KubeClient) -> None:
        await asyncio.gather(*(apply_batches(api) for _ in range(_CLIENT_COUNT)))
        if after_apply:
            await after_apply(api)

    async with connect(os.environ["KUBECONFIG"]) as api, asyncio.timeout(_TIMEOUT_SECONDS):
        start_time = time.perf_counter()
        watches = (
            _wait_until_unschedulable(api, kind, count) for kind, count in expected_counts.items()
        )
        await asyncio.gather(*watches, apply_all(api))
        return time.perf_counter() - start_time


async def _wait_until_unschedulable(api: KubeClient, kind: Kind, count: int) -> None:
    done: set[str] = set()
    url = f"{api.api_client.configuration.host}{kind.build_path(_NAMESPACE)}?watch=true"
    while len(done) < count:  # the API server ends a watch that falls behind
        response = await api.api_client.call_api("GET", url, _request_timeout=_TIMEOUT_SECONDS)
        async for line in response.response.content:
            event = msgspec.json.decode(line)
            if event["type"] != "ERROR" and _is_unschedulable(event["object"]):
                done.add(get_name(event["object"]))
            if len(done) == count:
                break
        response.response.close()


if __name__ == "__main__":
    main()
