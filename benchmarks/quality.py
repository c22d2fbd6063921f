"""The `perplexity` and `weight-memory` benchmarks of the quantization modes."""

import contextlib
import math
import statistics
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import psutil
import requests

from benchmarks import workloads
from benchmarks.results import BenchmarkResult, Samples, report_progress
from benchmarks.servers import ServerProcess, build_own_contender
from benchmarks.testbed import Testbed
from llm_core.model_files import model_directory
from llm_runtime.hardware import release_free_memory
from llm_runtime.quantization.quantize import quantize_model

_PASSAGE_COUNT = 24
_PASSAGE_LENGTH = 2000
_MIB = 2**20


def measure_perplexities(testbed: Testbed) -> Iterator[BenchmarkResult]:
    """Measure each mode's perplexity once, on text that calibration does not use."""
    testbed.stop_all_servers()
    unquantized = _measure_perplexity(testbed.model_directory, "none", name="unquantized")
    with create_symlinked_copy(testbed.model_directory) as directory:
        quantize_model(directory, None, lambda *_: None, trust_remote_code=False)
        smoothed = _measure_perplexity(directory, "smoothquant")
    with create_symlinked_copy(testbed.model_directory) as directory:
        _round_with_bitsandbytes(directory)
        bitsandbytes_nf4 = _measure_perplexity(directory, "none", name="bitsandbytes' NF4")
    for own, baseline, max_ratio in [
        (_measure_perplexity(testbed.model_directory, "ifq"), unquantized, 1.02),
        (smoothed, unquantized, 1.04),
        (_measure_perplexity(testbed.model_directory, "ifq_nf4"), bitsandbytes_nf4, 1),
    ]:
        yield BenchmarkResult(
            own.name, "perplexity", own, baseline, 1 / max_ratio, is_lower_better=True
        )


def measure_layer_memory(testbed: Testbed) -> Iterator[BenchmarkResult]:
    """Measure the quantized layers' memory outside a server, whose other memory would mask it."""
    for mode, max_ratio in [("ifq", 0.55), ("ifq_nf4", 0.32)]:
        with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as executor:
            measurements = list(
                executor.map(
                    _measure_resident_mib,
                    [testbed.model_directory] * testbed.round_count,
                    [mode] * testbed.round_count,
                )
            )
        own, baseline = map(Samples, (mode, "16-bit"), zip(*measurements, strict=True))
        yield BenchmarkResult(
            f"{mode}'s layers", "MiB", own, baseline, 1 / max_ratio, is_lower_better=True
        )


def _measure_resident_mib(model: Path, mode: str) -> tuple[float, float]:
    """Return the RSS that the layers take when quantized with `mode`, and their 16-bit size."""
    import torch
    from safetensors.torch import load_file

    from llm_runtime.quantization import int8, nf4

    def get_private_rss() -> int:
        release_free_memory()
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared

    kernel = {"ifq": int8.create_hadamard_matmul, "ifq_nf4": nf4.create_matmul}[mode]
    tensors = [
        item
        for path in model_directory.list_weight_files(model)
        for item in load_file(path).items()
    ]
    weights = [weight for name, weight in tensors if _is_linear(name)]
    kernel(weights[0])(torch.ones(1, weights[0].shape[1]))  # excludes one-time allocations
    before = get_private_rss()
    matmuls = [kernel(weight.float()) for weight in weights]
    for matmul, weight in zip(matmuls, weights, strict=True):
        matmul(torch.ones(1, weight.shape[1]))
    return (get_private_rss() - before) / _MIB, sum(2 * weight.numel() for weight in weights) / _MIB


def _measure_perplexity(directory: Path, mode: str, name: str = "") -> Samples:
    passages = workloads.get_manual_passages(_PASSAGE_LENGTH)
    logprobs = []
    server = ServerProcess(build_own_contender(directory, f"--quantization={mode}"))
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(server.stop)
        cleanup.enter_context(server.resume())
        for passage in passages[:: len(passages) // _PASSAGE_COUNT][:_PASSAGE_COUNT]:
            body: dict[str, Any] = {"prompt": passage, "echo": True, "logprobs": 0, "max_tokens": 0}
            response = requests.post(f"{server.url}/v1/completions", json=body, timeout=600)
            response.raise_for_status()
            logprobs += response.json()["choices"][0]["logprobs"]["token_logprobs"][1:]
    perplexity = math.exp(-statistics.mean(logprobs))
    report_progress(f"perplexity: {name or mode}: {perplexity:.3f} over {len(logprobs)} tokens")
    return Samples(name or mode, [perplexity])


@contextlib.contextmanager
def create_symlinked_copy(model: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as directory:
        for path in model.iterdir():
            Path(directory, path.name).symlink_to(path.resolve())
        yield Path(directory)


def _round_with_bitsandbytes(directory: Path) -> None:
    """Replace the weights in `directory` with their bitsandbytes NF4 values, in float32."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit
    from safetensors.torch import load_file, save_file

    for path in model_directory.list_weight_files(directory):
        tensors = load_file(path)
        for name in filter(_is_linear, tensors):
            tensors[name] = dequantize_4bit(*quantize_4bit(tensors[name].float(), quant_type="nf4"))
        path.unlink()
        save_file(tensors, path)


def _is_linear(name: str) -> bool:
    return name.endswith("_proj.weight")
