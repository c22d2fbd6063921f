"""Switches between fine-tunes of the synthetic model, against a stock start and vLLM's sleep mode.

Both benchmarks share one pass, since the stock start and the first loads take most of its time.
"""

import dataclasses
import itertools
import json
import multiprocessing
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.gpu.synthetic_model import build_word_cycle
from benchmarks.gpu.testbed import GPU_MEMORY_UTILIZATION, GpuTestbed
from benchmarks.results import BenchmarkResult, Samples, report_progress
from benchmarks.servers import Contender, ServerProcess
from llm_core.model_files.model_directory import list_weight_files, read_config
from llm_runtime import hardware

MODEL_NAMES = ("model", "tuned-1", "tuned-2", "tuned-3")
_MODEL_CACHE_GIB = 62  # holds all four
_TARGET_SECONDS = 1
_PROMPT_LENGTH = 128


class _Measurements(NamedTuple):
    stock_start_seconds: float
    switch: Samples
    wake: Samples
    slowest_switch: Samples
    unloaded_model_mib: float
    sleeping_process_mib: float


def write_repository(model_directory: Path, root: Path) -> None:
    """Write fine-tunes that share the layers' files. The nth skips n words of the cycle."""
    import torch
    from safetensors.torch import load_file, save_file

    head_path = list_weight_files(model_directory)[0]
    tensors = load_file(head_path)
    cycle = build_word_cycle(read_config(model_directory)["vocab_size"])
    token_ids = torch.tensor([token_id for token_id, _ in cycle])
    for skip_count, name in enumerate(MODEL_NAMES):
        (root / name).mkdir()
        for path in model_directory.iterdir():
            if path != head_path or not skip_count:
                (root / name / path.name).symlink_to(path.absolute())
        if skip_count:
            head = tensors["lm_head.weight"].clone()
            head[token_ids.roll(-skip_count)] = head[token_ids]
            save_file(tensors | {"lm_head.weight": head}, root / name / head_path.name)


def build_pool_contender(root: Path) -> Contender:
    flags = (
        *(f"--model-repository={root}", "--max-loaded-models=1"),
        f"--model-cache-gib={_MODEL_CACHE_GIB}",
        f"--gpu-memory-utilization={GPU_MEMORY_UTILIZATION}",
    )
    return Contender("pool", (sys.executable, "-m", "llm_cli.run", *flags))


class FirstTokenTimer:
    """Sends a new prompt each time, and checks that the model of that name has answered."""

    def __init__(self, model_directory: Path) -> None:
        self._cycle = build_word_cycle(read_config(model_directory)["vocab_size"])
        self._offsets = itertools.count()

    def time_first_token(self, url: str, name: str) -> float:
        start = next(self._offsets)
        prompt = [token_id for token_id, _ in self._cycle[start : start + _PROMPT_LENGTH]]
        body = {"model": name, "prompt": prompt, "max_tokens": 1, "temperature": 0}
        start_time = time.perf_counter()
        text = json.loads(_post(f"{url}/v1/completions", body))["choices"][0]["text"]
        seconds = time.perf_counter() - start_time
        _, expected = self._cycle[start + _PROMPT_LENGTH + MODEL_NAMES.index(name)]
        if text != expected:
            raise RuntimeError(f"{name} generated {text!r}, not {expected!r}")
        return seconds


def _post(url: str, body: Any = None) -> bytes:
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request) as response:
        return bytes(response.read())


def _get_used_gpu_mib() -> int:
    query = ["--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    gpu = hardware.list_visible_gpus()[0]
    return int(subprocess.check_output(["nvidia-smi", f"--id={gpu}", *query]))


def _start_sleeping_stock(testbed: GpuTestbed) -> tuple[ServerProcess, int]:
    """Return the server, asleep, and the GPU memory that it holds."""
    stock = testbed.contenders["stock"].add_flags("sleep mode", "--enable-sleep-mode")
    environment = {**stock.environment, "VLLM_SERVER_DEV_MODE": "1"}
    testbed.contenders[stock.name] = dataclasses.replace(stock, environment=environment)
    idle_mib = _get_used_gpu_mib()
    server = testbed.restart_server(stock.name)
    with server.resume():
        _post(f"{server.url}/sleep?level=1")
    return server, _get_used_gpu_mib() - idle_mib


@cache
def _measure(testbed: GpuTestbed) -> _Measurements:
    timer, switch_times = FirstTokenTimer(testbed.model_directory), []

    def switch_models(pool: ServerProcess) -> float:
        with pool.resume():
            times = [timer.time_first_token(pool.url, name) for name in MODEL_NAMES]
        switch_times.append(max(times))
        return sum(times) / len(times)

    def wake_stock(stock: ServerProcess) -> float:
        with stock.resume():
            start_time = time.perf_counter()
            _post(f"{stock.url}/wake_up")
            seconds = time.perf_counter() - start_time + timer.time_first_token(stock.url, "model")
            _post(f"{stock.url}/sleep?level=1")
        return seconds

    testbed.stop_servers()
    with ExitStack() as cleanup:
        root = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        with multiprocessing.get_context("fork").Pool(1) as writer:  # keeps torch out of here
            writer.apply(write_repository, (testbed.model_directory, root))
        pool = ServerProcess(build_pool_contender(root))
        cleanup.callback(pool.stop)
        with pool.resume():
            timer.time_first_token(pool.url, MODEL_NAMES[0])
            one_model_mib = _get_used_gpu_mib()
            for name in MODEL_NAMES[1:]:
                report_progress(f"{name} from disk: {timer.time_first_token(pool.url, name):.1f} s")
        report_progress(f"from host memory: {switch_models(pool):.2f} s")
        switch_times.clear()
        added_mib = _get_used_gpu_mib() - one_model_mib
        cleanup.callback(testbed.stop_servers)
        stock, sleeping_mib = _start_sleeping_stock(testbed)
        switch, wake = testbed.run_alternating_rounds(
            {"pool": partial(switch_models, pool), "sleep mode": partial(wake_stock, stock)},
            warm_up=False,
        )
    return _Measurements(
        stock.seconds_to_first_token,
        switch,
        wake,
        Samples("pool", switch_times),
        max(1, added_mib / (len(MODEL_NAMES) - 1)),  # nvidia-smi counts whole MiB
        sleeping_mib,
    )


def _compare_with_constant(
    workload: str, samples: Samples, name: str, seconds: float, target: float
) -> BenchmarkResult:
    baseline = Samples(name, [seconds] * len(samples.values))
    return BenchmarkResult(workload, "s", samples, baseline, target, is_lower_better=True)


def measure_model_switch(testbed: GpuTestbed) -> Iterator[BenchmarkResult]:
    result, workload = _measure(testbed), "first token from host memory"
    stock_seconds = result.stock_start_seconds
    yield _compare_with_constant(workload, result.switch, "one stock start", stock_seconds, 100)
    yield _compare_with_constant(workload, result.switch, "the target", _TARGET_SECONDS, 1)
    yield BenchmarkResult(workload, "s", result.switch, result.wake, 1, is_lower_better=True)


def measure_model_density(testbed: GpuTestbed) -> Iterator[BenchmarkResult]:
    result = _measure(testbed)
    own = Samples("pool", [result.unloaded_model_mib])
    baseline = Samples("sleep mode", [result.sleeping_process_mib])
    workload = "GPU memory for each unloaded model"
    yield BenchmarkResult(workload, "MiB", own, baseline, 20, is_lower_better=True)
    workload = f"slowest first token of {len(MODEL_NAMES)} models"
    yield _compare_with_constant(workload, result.slowest_switch, "the target", _TARGET_SECONDS, 1)
