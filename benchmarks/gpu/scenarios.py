"""Each benchmark's workload, baseline and target."""

import time
from collections.abc import Callable, Iterator
from functools import partial

from benchmarks.gpu.model_pool import measure_model_density, measure_model_switch
from benchmarks.gpu.testbed import GpuTestbed
from benchmarks.gpu.traffic import Traffic, time_completions
from benchmarks.results import BenchmarkResult

_PROMPT_LENGTH = 128
_COMPLETION_LENGTH = 128
# Together these exceed the KV cache three times over, and fit in the offload tier.
_CONVERSATION_COUNT = 24
_HISTORY_LENGTH = 7000
_CONVERSATION_STREAM_COUNT = 6
_TURN_PROMPT_LENGTH = 64
_TURN_COMPLETION_LENGTH = 32


def _measure_throughput(
    url: str, traffic: Traffic, *, stream_count: int, is_quoting: bool = False
) -> float:
    """Return tokens per second. By default, requests alternate between greedy and sampled."""
    completions = [
        traffic.build_completion(_PROMPT_LENGTH, _COMPLETION_LENGTH, is_quoting=is_quoting)
        for _ in range(max(2, stream_count))
    ]
    seconds = time_completions(url, completions, stream_count)
    return len(completions) * _COMPLETION_LENGTH / seconds


def _compare_throughput(
    testbed: GpuTestbed,
    names: tuple[str, str],
    stream_counts: tuple[int, ...],
    target: float,
    *,
    is_quoting: bool = False,
) -> Iterator[BenchmarkResult]:
    for stream_count in stream_counts:
        measure = partial(_measure_throughput, stream_count=stream_count, is_quoting=is_quoting)
        own, baseline = testbed.run_alternating_rounds(testbed.bind_servers(names, measure))
        yield BenchmarkResult(_describe_streams(stream_count), "tokens/s", own, baseline, target)


def _describe_streams(count: int) -> str:
    return "1 stream" if count == 1 else f"{count} streams"


def measure_cold_start(testbed: GpuTestbed) -> Iterator[BenchmarkResult]:
    def measure(name: str) -> float:
        return testbed.restart_server(name).seconds_to_first_token

    starts = {name: partial(measure, name) for name in ("default", "stock")}
    own, stock = testbed.run_alternating_rounds(starts, warm_up=False)
    yield BenchmarkResult("process start to first token", "s", own, stock, 5, is_lower_better=True)


def measure_multi_turn(testbed: GpuTestbed) -> Iterator[BenchmarkResult]:
    """Send every conversation's next turn. The warm-up round sends their first."""
    source = testbed.create_traffic()
    histories = [source.sample_token_ids(_HISTORY_LENGTH) for _ in range(_CONVERSATION_COUNT)]

    def measure(url: str, traffic: Traffic) -> float:
        turns = [
            traffic.build_completion(_TURN_PROMPT_LENGTH, _TURN_COMPLETION_LENGTH)
            for _ in histories
        ]
        for turn, history in zip(turns, histories, strict=True):
            turn.prompt_token_ids[:0] = history
        return len(turns) / time_completions(url, turns, _CONVERSATION_STREAM_COUNT)

    own, stock = testbed.run_alternating_rounds(testbed.bind_servers(("offload", "stock"), measure))
    yield BenchmarkResult(f"{_CONVERSATION_COUNT} conversations", "turns/s", own, stock, 3)


def measure_deepspeed(testbed: GpuTestbed) -> Iterator[BenchmarkResult]:
    """Compare the DeepSpeed engine, over HTTP, with `init_inference` and `generate`."""
    testbed.stop_servers()
    import deepspeed
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(
        testbed.model_directory, dtype=torch.bfloat16, device_map="cuda"
    )
    engine = deepspeed.init_inference(model, dtype=torch.bfloat16)
    traffic = testbed.create_traffic(is_greedy=True)  # `generate` takes one setting for a batch

    def measure_server(url: str, _: Traffic, stream_count: int) -> float:
        return _measure_throughput(url, traffic, stream_count=stream_count)

    def measure_generate(stream_count: int) -> float:
        prompts = [
            traffic.build_completion(_PROMPT_LENGTH, _COMPLETION_LENGTH).prompt_token_ids
            for _ in range(stream_count)
        ]
        start_time = time.perf_counter()
        token_ids = engine.generate(
            torch.tensor(prompts, device="cuda"), max_new_tokens=_COMPLETION_LENGTH, do_sample=False
        )[:, _PROMPT_LENGTH:].cpu()
        return float(token_ids.numel() / (time.perf_counter() - start_time))

    for stream_count in (1, 16):
        measure = partial(measure_server, stream_count=stream_count)
        measurements = testbed.bind_servers(["deepspeed"], measure)
        measurements["generate"] = partial(measure_generate, stream_count)
        own, baseline = testbed.run_alternating_rounds(measurements)
        yield BenchmarkResult(_describe_streams(stream_count), "tokens/s", own, baseline, 2)


# In an order that restarts few servers.
BENCHMARKS: dict[str, Callable[[GpuTestbed], Iterator[BenchmarkResult]]] = {
    "cold-start": measure_cold_start,
    "decode": partial(
        _compare_throughput, names=("default", "stock"), stream_counts=(1, 16, 128), target=0.97
    ),
    "decode-quantized": partial(
        _compare_throughput, names=("ifq", "stock"), stream_counts=(1,), target=1.5
    ),
    "no-drafts": partial(
        _compare_throughput, names=("lookahead", "default"), stream_counts=(1, 128), target=0.97
    ),
    "quoting": partial(
        _compare_throughput,
        names=("lookahead", "stock"),
        stream_counts=(1,),
        target=4,
        is_quoting=True,
    ),
    "multi-turn": measure_multi_turn,
    "no-reuse": partial(
        _compare_throughput, names=("offload", "default"), stream_counts=(1, 128), target=0.97
    ),
    "deepspeed": measure_deepspeed,
    "model-switch": measure_model_switch,
    "model-density": measure_model_density,
}
