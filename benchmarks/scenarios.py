"""Each CPU benchmark's workload, baseline and target."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from benchmarks import model_pool, quality, workloads
from benchmarks.llama_cpp import build_llama_cpp_contender
from benchmarks.load_generator import ChatBody, run_chats
from benchmarks.results import BenchmarkResult, Samples, report_progress
from benchmarks.servers import Contender, ServerProcess, build_own_contender, build_stock_contender
from benchmarks.testbed import Testbed
from benchmarks.workloads import Workload
from llm_runtime.engines.cpu_precision import get_default_cpu_dtype


@dataclass(frozen=True)
class Scenario:
    measure: Callable[[Testbed], Iterator[BenchmarkResult]]
    stock_workloads: tuple[Workload, ...] = ()
    runs_on_every_model: bool = True


def _compare_contenders(
    testbed: Testbed, workload: Workload, contender: Contender, targets: dict[Contender, float]
) -> Iterator[BenchmarkResult]:
    own, *baselines = testbed.measure_contenders(workload, contender, *targets)
    for baseline, target in zip(baselines, targets.values(), strict=True):
        yield BenchmarkResult(
            workload.name, workload.unit, own, baseline, target, workload.measures_first_token
        )


def measure_cold_start(testbed: Testbed) -> Iterator[BenchmarkResult]:
    eager = build_stock_contender(
        testbed.model_directory,
        "float32 eager" if get_default_cpu_dtype() == "float32" else "eager",
    )
    times: dict[Contender, list[float]] = {
        build_own_contender(testbed.model_directory): [],
        eager: [],
    }
    for _ in range(testbed.round_count):
        for contender, seconds in times.items():
            server = ServerProcess(contender)
            server.stop()
            seconds.append(server.seconds_to_first_token)
            report_progress(f"start: {contender.name}: {seconds[-1]:.1f}")
    own, baseline = (Samples(contender.name, seconds) for contender, seconds in times.items())
    yield BenchmarkResult(
        "process start to first token", "s", own, baseline, 3, is_lower_better=True
    )


def measure_decode(testbed: Testbed) -> Iterator[BenchmarkResult]:
    contender = build_own_contender(testbed.model_directory)
    yield from _compare_contenders(
        testbed, workloads.CHAT, contender, {testbed.get_fastest_stock(workloads.CHAT): 1.5}
    )
    testbed.stop_servers(contender)


def _build_quantized_contender(testbed: Testbed) -> Contender:
    return build_own_contender(testbed.model_directory, "--quantization=ifq", name="lookahead off")


def _build_lookahead_contender(testbed: Testbed) -> Contender:
    return build_own_contender(testbed.model_directory, "--quantization=ifq", "--use-lookahead")


def measure_quantized_decode(testbed: Testbed) -> Iterator[BenchmarkResult]:
    targets = {
        testbed.get_fastest_stock(workloads.CHAT): 2.5,
        build_llama_cpp_contender(testbed.model_directory): 1,
    }
    yield from _compare_contenders(
        testbed, workloads.CHAT, _build_lookahead_contender(testbed), targets
    )


def measure_quoting(testbed: Testbed) -> Iterator[BenchmarkResult]:
    plain, peer = (
        testbed.get_fastest_stock(workloads.QUOTING),
        build_llama_cpp_contender(testbed.model_directory),
    )
    drafts = {"method": "ngram", "num_speculative_tokens": 8, "prompt_lookup_max": 4}
    drafts |= {"prompt_lookup_min": 2}
    drafting = plain.add_flags("n-gram drafts", f"--speculative-config={json.dumps(drafts)}")
    yield from _compare_contenders(
        testbed,
        workloads.QUOTING,
        _build_lookahead_contender(testbed),
        {plain: 4, drafting: 2, peer: 2},
    )
    testbed.stop_servers(drafting)
    # No n-gram baseline: on a CPU, stock verifies sampled drafts at an uninitialized temperature.
    plain = testbed.get_fastest_stock(workloads.SAMPLED_QUOTING)
    yield from _compare_contenders(
        testbed, workloads.SAMPLED_QUOTING, _build_lookahead_contender(testbed), {plain: 4, peer: 2}
    )
    testbed.stop_servers(peer)


def measure_compute_bound(testbed: Testbed) -> Iterator[BenchmarkResult]:
    for workload in (workloads.CONCURRENT_CHAT, workloads.LONG_PROMPT):
        yield from _compare_contenders(
            testbed,
            workload,
            _build_quantized_contender(testbed),
            {testbed.get_fastest_stock(workload): 2},
        )


def measure_no_drafts(testbed: Testbed) -> Iterator[BenchmarkResult]:
    for workload in (workloads.UNDRAFTABLE, workloads.UNDRAFTABLE_STREAMS):
        yield from _compare_contenders(
            testbed,
            workload,
            _build_lookahead_contender(testbed),
            {_build_quantized_contender(testbed): 0.95},
        )


def measure_deepspeed(testbed: Testbed) -> Iterator[BenchmarkResult]:
    from benchmarks.deepspeed_batching import measure_mixed_lengths  # it imports transformers

    testbed.stop_all_servers()
    yield from measure_mixed_lengths(testbed)


def measure_api_cpu(testbed: Testbed) -> Iterator[BenchmarkResult]:
    def measure_microseconds_per_token(
        server: ServerProcess, workload: Workload, chats: list[ChatBody]
    ) -> float:
        before = server.get_api_cpu_seconds()
        timing = run_chats(server.url, chats, workload.stream_count)
        return 1e6 * (server.get_api_cpu_seconds() - before) / timing.token_count

    # The stock variant does not affect the API process.
    contenders = (
        build_own_contender(testbed.model_directory, "--limit-worker-concurrency=256"),
        build_stock_contender(testbed.model_directory, "float32 eager", cache_gib=3),
    )
    testbed.stop_all_servers()
    own, baseline = testbed.measure_contenders(
        workloads.HIGH_CONCURRENCY, *contenders, measure=measure_microseconds_per_token
    )
    yield BenchmarkResult(
        "API CPU per token, 256 streams", "µs", own, baseline, 2, is_lower_better=True
    )


SCENARIOS = {
    "cold-start": Scenario(measure_cold_start),
    "decode": Scenario(measure_decode, (workloads.CHAT,)),
    "decode-quantized": Scenario(measure_quantized_decode, (workloads.CHAT,)),
    "quoting": Scenario(measure_quoting, (workloads.QUOTING, workloads.SAMPLED_QUOTING)),
    "compute-bound": Scenario(
        measure_compute_bound, (workloads.CONCURRENT_CHAT, workloads.LONG_PROMPT)
    ),
    "no-drafts": Scenario(measure_no_drafts),
    "perplexity": Scenario(quality.measure_perplexities),
    "weight-memory": Scenario(quality.measure_layer_memory),
    "deepspeed": Scenario(measure_deepspeed),
    "api-cpu": Scenario(measure_api_cpu, runs_on_every_model=False),
    "model-switch": Scenario(model_pool.measure_model_switch, runs_on_every_model=False),
    "pooled-decode": Scenario(model_pool.measure_pooled_decode, runs_on_every_model=False),
}
