"""The `routing` benchmark on simulated and real replicas, and `router-overhead`."""

import asyncio
import contextlib
import random
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.results import BenchmarkResult, Samples, order_for_round, report_progress
from benchmarks.router import overhead, real_replicas
from benchmarks.router.baselines import (
    BalancingPolicy,
    BoundedLoadHashing,
    RandomChoice,
    SharedCacheUpperBound,
)
from benchmarks.router.harness import start_harness
from benchmarks.router.routers import (
    CACHE_AWARE,
    GATEWAY,
    GATEWAY_WITHOUT_LOG,
    ROUND_ROBIN,
    TWO_GATEWAYS,
    RouterContender,
    start_routers,
)
from benchmarks.router.simulated_engine import StepCosts
from benchmarks.router.simulation import RoutedRequest, RoutingResult, Simulation
from benchmarks.router.traffic import CONVERSATIONS, Messages, TrafficPattern

RoutingContender = RouterContender | type[BalancingPolicy]

_CONTENDERS: list[RoutingContender] = [
    GATEWAY,
    TWO_GATEWAYS,
    CACHE_AWARE,
    BoundedLoadHashing,
    RandomChoice,
    SharedCacheUpperBound,
]
_SIMULATED_ONLY = (TWO_GATEWAYS, SharedCacheUpperBound)
_FIRST_SEED = 100  # the policy was tuned on lower ones


def measure_simulated_replicas(
    traffic: TrafficPattern, replica_count: int, costs: StepCosts, round_count: int
) -> Iterator[BenchmarkResult]:
    async def measure(contender: RoutingContender, seed: int) -> RoutingResult:
        if not isinstance(contender, RouterContender):
            policy, has_shared_cache = contender(replica_count), contender.has_shared_cache
            return await Simulation(
                policy, traffic, replica_count, costs, seed, has_shared_cache=has_shared_cache
            ).run()
        rng = random.Random(seed)
        async with (
            start_harness(replica_count) as harness,
            start_routers(contender, harness.urls) as processes,
        ):

            async def route(messages: Messages) -> RoutedRequest:
                return await harness.open_stream(rng.choice(processes).url, messages)

            return await Simulation(route, traffic, replica_count, costs, seed).run()

    results = _run_alternating_rounds(_CONTENDERS, measure, round_count)
    return _compare_results(f"{traffic.name}, {replica_count} simulated", traffic, results)


def measure_real_replicas(model: Path, round_count: int) -> Iterator[BenchmarkResult]:
    async def measure(contender: RoutingContender, seed: int) -> RoutingResult:
        async with _create_request_target(contender, urls) as target:
            return await real_replicas.run_conversations(target, seed)

    with real_replicas.start_replicas(model) as urls:
        results = _run_alternating_rounds(
            [each for each in _CONTENDERS if each not in _SIMULATED_ONLY], measure, round_count
        )
    return _compare_results(
        f"{CONVERSATIONS.name}, {real_replicas.REPLICA_COUNT} real", CONVERSATIONS, results
    )


def measure_router_overhead(round_count: int) -> Iterator[BenchmarkResult]:
    measured = _run_alternating_rounds(
        [GATEWAY, CACHE_AWARE, ROUND_ROBIN], overhead.measure_overhead, round_count
    )
    requests, chunks, memory = (
        [Samples(name, [each[field] for each in values]) for name, values in measured.items()]
        for field in range(3)
    )
    for workload_name, (ours, *baselines) in (
        ("CPU per request", requests),
        ("CPU per chunk", chunks),
    ):
        for baseline in baselines:
            yield BenchmarkResult(
                workload_name, "µs", ours, baseline, 1 / 1.2, is_lower_better=True
            )
    workload_name, limit = (
        f"memory, {overhead.OPEN_STREAMS} streams",
        Samples("the limit", [200] * round_count),
    )
    yield BenchmarkResult(workload_name, "MiB", memory[0], limit, 1, is_lower_better=True)


def measure_logging_overhead(round_count: int) -> BenchmarkResult:
    ours, baseline = zip(
        *(
            asyncio.run(overhead.measure_logging_overhead(_FIRST_SEED + round_index))
            for round_index in range(round_count)
        ),
        strict=True,
    )
    samples = Samples(GATEWAY.name, ours), Samples(GATEWAY_WITHOUT_LOG.name, baseline)
    return BenchmarkResult("CPU per request", "µs", *samples, 1 / 1.05, is_lower_better=True)


def _run_alternating_rounds[T](
    contenders: Sequence[Any], measure: Callable[[Any, int], Awaitable[T]], round_count: int
) -> dict[str, list[T]]:
    results: dict[str, list[T]] = {contender.name: [] for contender in contenders}

    async def run_rounds() -> None:
        for round_index in range(round_count):
            for contender in order_for_round(contenders, round_index):
                results[contender.name].append(await measure(contender, _FIRST_SEED + round_index))
                report_progress(f"{contender.name}: {results[contender.name][-1]}")

    asyncio.run(run_rounds())
    return results


def _compare_results(
    workload_name: str, traffic: TrafficPattern, results: Mapping[str, list[RoutingResult]]
) -> Iterator[BenchmarkResult]:
    def get_throughput(contender: RoutingContender) -> Samples:
        return Samples(contender.name, [each.tokens_per_second for each in results[contender.name]])

    def get_p90_latency(contender: RoutingContender) -> Samples:
        seconds = [each.p90_first_token_seconds for each in results[contender.name]]
        return Samples(contender.name, seconds)

    targets = (2, 1.2, 1.2) if traffic is CONVERSATIONS else (1, 1, 1)
    baselines: list[RoutingContender] = [RandomChoice, CACHE_AWARE, BoundedLoadHashing]
    for baseline, target in zip(baselines, targets, strict=True):
        yield BenchmarkResult(
            workload_name, "tokens/s", get_throughput(GATEWAY), get_throughput(baseline), target
        )
    if traffic is CONVERSATIONS:
        p90 = f"{workload_name}, p90 first token"
        yield BenchmarkResult(
            p90,
            "s",
            get_p90_latency(GATEWAY),
            get_p90_latency(RandomChoice),
            5,
            is_lower_better=True,
        )
    if TWO_GATEWAYS.name in results:
        yield BenchmarkResult(
            f"{workload_name}, two routers",
            "tokens/s",
            get_throughput(TWO_GATEWAYS),
            get_throughput(GATEWAY),
            1,
        )
    if SharedCacheUpperBound.name in results:  # whether any router could meet the target
        yield BenchmarkResult(
            f"{workload_name}, upper bound",
            "tokens/s",
            get_throughput(SharedCacheUpperBound),
            get_throughput(CACHE_AWARE),
            targets[1],
        )


@contextlib.asynccontextmanager
async def _create_request_target(
    contender: RoutingContender, urls: list[str]
) -> AsyncIterator[real_replicas.RequestTarget]:
    if isinstance(contender, RouterContender):
        async with start_routers(contender, urls) as (proxy,):

            @contextlib.asynccontextmanager
            async def target_router(
                messages: Messages,
            ) -> AsyncIterator[tuple[str, dict[str, Any]]]:
                if contender is CACHE_AWARE:  # it calls /tokenize only for text prompts
                    yield (
                        f"{proxy.url}/v1/completions",
                        {"prompt": real_replicas.render_chatml(messages)},
                    )
                else:
                    yield f"{proxy.url}/v1/chat/completions", {"messages": messages}

            yield target_router
        return
    policy = contender(len(urls))

    @contextlib.asynccontextmanager
    async def target_replica(messages: Messages) -> AsyncIterator[tuple[str, dict[str, Any]]]:
        selection = await policy(messages)
        yield f"{urls[selection.replica_index]}/v1/chat/completions", {"messages": messages}
        await selection.finish()

    yield target_replica
