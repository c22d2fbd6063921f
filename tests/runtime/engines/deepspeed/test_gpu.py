"""The GPU code paths, on random weights. Those that can also run on a CPU do so."""

from functools import partial
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks import deepspeed_gpu
from llm_core.settings import Settings
from llm_runtime.engines.deepspeed.engine import DeepSpeedEngine
from llm_runtime.engines.deepspeed.model import kernels
from llm_runtime.engines.deepspeed.model.sharded_model import ShardedModel
from llm_runtime.engines.deepspeed.runner_factory import create_runner
from llm_runtime.engines.deepspeed.runners.cuda_graphs import CudaGraphCache
from llm_runtime.quantization.int8 import quantize_rows
from tests.runtime.engines.deepspeed.engine_harness import (
    assert_matches_greedy_reference,
    build_prompt,
    build_request,
    create_small_model,
    run_requests,
)

GPU_MARKS = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
DEVICES = ["cpu", pytest.param("cuda", marks=GPU_MARKS)]
SETTINGS = Settings(engine="deepspeed", use_lookahead=True, batch_wait_timeout=0)


class FakeCudaGraph(TorchDispatchMode):
    """Like a CUDA graph, replays operators on the same tensors and cannot read a value."""

    def __init__(self, function):
        super().__init__()
        self._calls = []
        with self:
            self._result = function()

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        call = partial(operator, *args, **kwargs or {})
        results = call()
        if isinstance(results, int | float):
            raise RuntimeError(f"{operator} waits for the device")
        self._calls.append((call, tree_leaves(results)))
        return results

    def __call__(self):
        for call, static_outputs in self._calls:
            for static_output, values in zip(static_outputs, tree_leaves(call()), strict=True):
                if static_output.data_ptr() != values.data_ptr():
                    static_output.copy_(values)
        return self._result


def create_mistral_runner(device):
    model = ShardedModel(create_small_model("mistral"), device=device, dtype=torch.float32)
    return create_runner(model, SETTINGS, Path())


@pytest.mark.parametrize("device", DEVICES)
def test_graph_replay_matches_transformers(device):
    runner = create_mistral_runner(device)
    if device == "cpu":
        runner._graphs = CudaGraphCache(runner.capabilities, FakeCudaGraph)
    engine = DeepSpeedEngine(runner, SETTINGS)
    for _ in range(2):  # with drafts the second time
        requests = [
            build_request(build_prompt(250), 12),
            build_request(build_prompt(70), 9),
            build_request(build_prompt(80), 5),
        ]
        results = run_requests(engine, requests)
        assert_matches_greedy_reference(create_small_model("mistral"), requests, results)
    shapes = [shape for shape, _ in runner._graphs._graphs]
    assert {shape.kv_length for shape in shapes} == {256, 512}
    assert max(shape.batch_size for shape in shapes) == 4
    assert max(shape.query_length for shape in shapes) > 1


def test_runner_falls_back_to_eager_when_capture_fails(caplog):
    def capture_with_sync(function):
        return FakeCudaGraph(lambda: function().sum().item())

    runner = create_mistral_runner("cpu")
    runner._graphs = CudaGraphCache(runner.capabilities, capture_with_sync)
    requests = [build_request(build_prompt(9))]
    results = run_requests(DeepSpeedEngine(runner, SETTINGS), requests)
    assert_matches_greedy_reference(create_small_model("mistral"), requests, results)
    assert caplog.text.count("No more CUDA graphs") == 1


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shape", [(1, 1, 512), (2, 3, 512)])
def test_int8_matmul_approximates_product_without_float16_overflow(device, shape):
    torch.manual_seed(0)
    weight, x = 0.02 * torch.randn(96, 512, device=device), 100 * torch.randn(shape, device=device)
    expected = x @ weight.T
    product = kernels.create_gpu_int8_matmul(weight.half())(x.half())
    assert (product.shape, product.dtype) == (expected.shape, torch.float16)
    assert (product - expected).norm() < 0.015 * expected.norm()
    single_row = kernels.multiply_single_row(
        x[0, :1].half(), *quantize_rows(weight, for_avx2=False)
    )
    assert (single_row - expected[0, 0]).norm() < 0.015 * expected[0, 0].norm()


@pytest.mark.parametrize("device", DEVICES)
def test_gpu_benchmark_reports_positive_measurements(device):
    results = list(
        deepspeed_gpu.measure_engine(deepspeed_gpu.TINY, device, round_count=1, token_count=4)
    )
    assert [result.target for result in results] == [2, 1.6]
    assert all(min(*result.ours.values, *result.baseline.values) > 0 for result in results)
