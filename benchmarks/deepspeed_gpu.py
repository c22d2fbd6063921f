"""One stream of the DeepSpeed engine, and its int8 layers, on a 7B-shaped model.

The weights are random, so nothing is downloaded. `--tiny` only shows that the code runs.
"""

import argparse
import copy
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import deepspeed
import torch
import transformers

from benchmarks.results import BenchmarkResult, Samples, order_for_round
from llm_core.settings import Settings
from llm_runtime.engines.deepspeed.engine import DeepSpeedEngine
from llm_runtime.engines.deepspeed.model.kernels import create_gpu_int8_matmul
from llm_runtime.engines.deepspeed.model.sharded_model import ShardedModel
from llm_runtime.engines.deepspeed.runner_factory import create_runner
from llm_runtime.engines.deepspeed.runners.cuda_graphs import CudaGraphCapturer
from llm_runtime.engines.interface import EngineRequest, SamplingOptions

Shape = Mapping[str, int]
Operation = Callable[[], object]

LLAMA_7B = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32}
TINY = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
_PROMPT_LENGTH = 128


def measure_engine(
    shape: Shape, device: str, *, round_count: int, token_count: int
) -> Iterator[BenchmarkResult]:
    dtype = torch.float16 if device == "cuda" else torch.bfloat16
    with torch.device(device):
        config = transformers.LlamaConfig(**shape, eos_token_id=None)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    streams = {
        "llmservice": _build_engine_stream(copy.deepcopy(model), device, token_count),
        "generate": _build_generate_stream(model, token_count),
    }
    yield BenchmarkResult(
        "one stream",
        "tokens/s",
        *_run_alternating_rounds(streams, round_count, token_count),
        target=2,
    )

    # Each pass reads every layer, so no weight stays in the GPU's L2 cache between passes.
    layers = [part for part in model.model.modules() if isinstance(part, torch.nn.Linear)]
    layer_passes = {
        "int8": _build_layer_passes(
            layers, lambda layer: create_gpu_int8_matmul(layer.weight.data), token_count
        ),
        "16 bits": _build_layer_passes(layers, lambda layer: layer, token_count),
    }
    yield BenchmarkResult(
        "layers at batch 1",
        "passes/s",
        *_run_alternating_rounds(layer_passes, round_count, token_count),
        target=1.6,
    )


def _build_engine_stream(
    module: transformers.PreTrainedModel, device: str, token_count: int
) -> Operation:
    settings = Settings(engine="deepspeed", max_batch_size=1)
    runner = create_runner(
        ShardedModel(module, device=device, dtype=module.dtype), settings, Path()
    )
    engine = DeepSpeedEngine(runner, settings)

    def run_stream() -> None:
        engine.add(
            engine.prepare(EngineRequest(_sample_prompt().tolist(), SamplingOptions(token_count)))
        )
        count = 0
        while engine.has_work():
            count += sum(len(output.token_ids) for output in engine.step().outputs)
        assert count == token_count

    return run_stream


def _build_generate_stream(model: transformers.PreTrainedModel, token_count: int) -> Operation:
    engine = deepspeed.init_inference(model, dtype=model.dtype)
    return lambda: engine.generate(
        _sample_prompt()[None].to(model.device), max_new_tokens=token_count
    )


def _build_layer_passes(
    layers: list[torch.nn.Linear],
    build_kernel: Callable[[torch.nn.Linear], Callable[[torch.Tensor], torch.Tensor]],
    count: int,
) -> Operation:
    """Build `count` forward passes. They replay a CUDA graph, which excludes launch overhead."""
    with torch.inference_mode():
        calls = [(build_kernel(each), torch.randn_like(each.weight[None, :1])) for each in layers]

        def run_pass() -> torch.Tensor:
            return [kernel(row) for kernel, row in calls][-1]

        replay = CudaGraphCapturer()(run_pass) if layers[0].weight.is_cuda else run_pass
    return lambda: [replay() for _ in range(count)]


def _sample_prompt() -> torch.Tensor:
    return torch.randint(1000, (_PROMPT_LENGTH,))


def _run_alternating_rounds(
    contenders: dict[str, Operation], round_count: int, count: int
) -> tuple[Samples, Samples]:
    """Return each contender's rate (`count` per elapsed second), after one warm-up round."""
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for round_index in range(round_count + 1):
        for name in order_for_round(contenders, round_index):
            start_time = time.perf_counter()
            with torch.inference_mode():
                contenders[name]()
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            rates[name].append(count / (time.perf_counter() - start_time))
    own, baseline = (Samples(name, values[1:]) for name, values in rates.items())
    return own, baseline


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tiny", action="store_true", help="use a tiny model, which needs no GPU")
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu" and not args.tiny:
        parser.error("this needs a GPU with 40 GiB of memory; or add --tiny")
    for result in measure_engine(
        TINY if args.tiny else LLAMA_7B, device, round_count=args.rounds, token_count=128
    ):
        figures = f"{result.ours} against {result.baseline} {result.unit}"
        print(f"{result.workload_name}: {figures}: {result.ratios} times")


if __name__ == "__main__":
    main()
