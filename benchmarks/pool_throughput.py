"""The `pool-throughput` benchmark: 25 fine-tunes, Zipf traffic and two replicas, on one machine.

The baseline scales each model to zero: a request starts its model's own server, in place of the
least recently used idle one of two. It pays for no scheduler, image or probe, as a cluster would.
"""

import argparse
import asyncio
import contextlib
import json
import random
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from pathlib import Path

import aiohttp
from yarl import URL

from benchmarks.load_generator import stream_chat
from benchmarks.results import (
    HEADINGS,
    BenchmarkResult,
    Samples,
    format_row,
    order_for_round,
    report_progress,
)
from llm_cli.local_server import LocalServer
from llm_core.contracts import model_pool, pool_routes
from llm_core.contracts.router_contract import ROUTER_TOKEN_VARIABLE
from tests.gateway.fake_api_server import (
    FakeApiServer,
    build_pool_endpoint_slice,
    build_route_service,
)
from tests.support.gateway import wait_until
from tests.support.paths import REPOSITORY_ROOT
from tests.support.servers import download_model

TARGET_RATIO = 10

_REPLICA_COUNT, _CLIENT_COUNT, _MAX_TOKENS = 2, 2, 8
_ROUTER_TOKEN = "benchmark"
_ENVIRONMENT = {"OMP_NUM_THREADS": "1"}  # each replica has one core
_TRIAL_TIMEOUT_SECONDS = 900
_TUNED_TENSOR = "model.norm.weight"

type Connector = Callable[[str], contextlib.AbstractAsyncContextManager[str]]
"""Yields the URL of a server for the named model, once it accepts requests."""


def write_fine_tunes(root: Path, names: list[str]) -> None:
    """Write variants of SmolLM2 that differ in one tensor, and share the other shard's disk."""
    import torch
    from safetensors.torch import load_file, save_file

    source = download_model()
    tensors = load_file(source / "model.safetensors")
    tuned_tensor = tensors.pop(_TUNED_TENSOR)
    save_file(tensors, root / "base.safetensors", {"format": "pt"})
    weight_map = dict.fromkeys(tensors, "base.safetensors") | {_TUNED_TENSOR: "tuned.safetensors"}
    for name in names:
        (directory := root / name).mkdir()
        for path in (*source.glob("*.json"), *source.glob("*.txt")):
            (directory / path.name).write_bytes(path.read_bytes())
        (directory / "base.safetensors").hardlink_to(root / "base.safetensors")
        variant = {_TUNED_TENSOR: tuned_tensor * (1 + 0.05 * torch.randn_like(tuned_tensor))}
        save_file(variant, directory / "tuned.safetensors", {"format": "pt"})
        index = {"metadata": {}, "weight_map": weight_map}
        (directory / "model.safetensors.index.json").write_text(json.dumps(index))


@contextlib.asynccontextmanager
async def run_pool(root: Path, names: list[str]) -> AsyncIterator[Connector]:
    """Run real replicas and a real router, which gives each model its trial load."""
    (state_directory := root / ".state").mkdir(exist_ok=True)
    (token_file := root / ".token").write_text(_ROUTER_TOKEN)
    flags = (f"--model-repository={root}", f"--router-token-file={token_file}")
    async with contextlib.AsyncExitStack() as stack:
        api = await stack.enter_async_context(FakeApiServer(state_directory))
        api.environ[ROUTER_TOKEN_VARIABLE] = _ROUTER_TOKEN
        for index in range(_REPLICA_COUNT):
            server = LocalServer([*flags, "--max-loaded-models=1"], _ENVIRONMENT)
            url = URL(stack.enter_context(server).url)
            api.put(build_pool_endpoint_slice(url, name=str(index)))
        router_flags = ("--router-for=pool", "--pods-service=pods", "--lease=pool", "--pool=pool")
        router = await stack.enter_async_context(
            api.create_gateway(*router_flags, f"--pool-keys-dir={state_directory}")
        )
        await router.wait_for_metric("replicas_ready", _REPLICA_COUNT)
        ports = dict(zip(names, pool_routes.SERVICE_PORTS, strict=False))
        for name, port in ports.items():
            descriptor = model_pool.encode_descriptor(model_pool.ModelDescriptor(name, name))
            version = pool_routes.ModelVersion(name, descriptor, (name,))
            api.put(
                build_route_service(
                    name, pool_routes.PoolRoute(name, port, version, version), "pool"
                )
            )
        await wait_until(lambda: len(_list_results(api)) == len(names), _TRIAL_TIMEOUT_SECONDS)
        if errors := [result.error for result in _list_results(api) if result.error]:
            raise SystemExit(f"a trial load failed: {errors[0]}")
        yield lambda name: contextlib.nullcontext(f"http://127.0.0.1:{ports[name]}")


def _list_results(api: FakeApiServer) -> list[pool_routes.LoadResult]:
    reports = pool_routes.parse_router_reports(api.annotations).values()
    return [route.results[0] for item in reports for route in item.routes.values() if route.results]


class ScaleToZero:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._servers: dict[str, LocalServer] = {}  # least recently used first
        self._request_counts = Counter[str]()

    @contextlib.asynccontextmanager
    async def connect(self, name: str) -> AsyncIterator[str]:
        self._request_counts[name] += 1
        if name not in self._servers and len(self._servers) == _REPLICA_COUNT:
            # There are as many clients as replicas, so one replica is idle.
            self._stop_server(next(key for key in self._servers if not self._request_counts[key]))
        if name not in self._servers:
            self._servers[name] = LocalServer([f"--model-path={self._root / name}"], _ENVIRONMENT)
        server = self._servers[name] = self._servers.pop(name)
        try:
            await asyncio.to_thread(server.wait_until_ready)
            yield server.url
        finally:
            self._request_counts[name] -= 1

    def close(self) -> None:
        for name in list(self._servers):
            self._stop_server(name)

    def _stop_server(self, name: str) -> None:
        self._servers.pop(name).__exit__()


async def measure_p95(connect: Connector, requests: list[tuple[str, str]]) -> float:
    """Send each (model, prompt), and return the 95th percentile of the time to first token."""
    pending, latencies = iter(requests), []

    async def run_client() -> None:
        for name, prompt in pending:
            start_time = time.perf_counter()
            async with (
                connect(name) as url,
                aiohttp.ClientSession(url, raise_for_status=True) as session,
            ):
                wait_seconds = time.perf_counter() - start_time
                chat = {
                    "messages": [{"role": "user", "content": prompt}],
                    "max_tokens": _MAX_TOKENS,
                }
                _, first_token_seconds = await stream_chat(session, chat)
                latencies.append(wait_seconds + first_token_seconds)

    await asyncio.gather(*(run_client() for _ in range(_CLIENT_COUNT)))
    return statistics.quantiles(latencies, n=20, method="inclusive")[-1]


async def compare(model_count: int, request_count: int, round_count: int) -> BenchmarkResult:
    names = [f"model-{rank}" for rank in range(1, model_count + 1)]
    weights = [1 / rank for rank in range(1, model_count + 1)]
    prompts = (REPOSITORY_ROOT / "benchmarks/questions.txt").read_text().splitlines()
    ours, baseline = list[float](), list[float]()
    with tempfile.TemporaryDirectory() as directory:
        write_fine_tunes(root := Path(directory), names)
        # The pool is idle during the baseline's turns.
        async with run_pool(root, names) as connect_to_pool:
            for round_index in range(round_count):
                models = random.Random(round_index).choices(names, weights, k=request_count)
                requests = [
                    (name, f"{round_index}.{index} {prompts[index % len(prompts)]}")
                    for index, name in enumerate(models)
                ]
                with contextlib.closing(ScaleToZero(root)) as scale_to_zero:
                    contenders = [(ours, connect_to_pool), (baseline, scale_to_zero.connect)]
                    for samples, connect in order_for_round(contenders, round_index):
                        samples.append(await measure_p95(connect, requests))
                report_progress(f"p95: {ours[-1]:.2f} s, against {baseline[-1]:.2f} s")
    return BenchmarkResult(
        f"{model_count} models, Zipf traffic, {_REPLICA_COUNT} replicas",
        "s to first token, p95",
        Samples("pool", ours),
        Samples("scale to zero", baseline),
        TARGET_RATIO,
        is_lower_better=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, default=25)
    parser.add_argument("--requests", type=int, default=12, help="in each round")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    result = asyncio.run(compare(arguments.models, arguments.requests, arguments.rounds))
    cells = ["pool-throughput", result.workload_name, *result.format_cells()]
    print(*map(format_row, (HEADINGS, ["---"] * len(HEADINGS), cells)), sep="\n")


if __name__ == "__main__":
    main()
