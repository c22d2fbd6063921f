"""The tensor layouts for GPU kernels, checked on the CPU against vLLM and bitsandbytes."""

import pytest
import torch

from llm_runtime.quantization import int8, nf4
from llm_runtime.quantization.smoothing import SmoothQuantWeights


@pytest.fixture
def gpu_quantization(monkeypatch):
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.model_executor import parameter

    from llm_runtime.engines.vllm.gpu import quantization

    monkeypatch.setattr(parameter, "get_tensor_model_parallel_rank", lambda: 0)
    monkeypatch.setattr(parameter, "get_tensor_model_parallel_world_size", lambda: 1)
    torch.manual_seed(0)
    with set_current_vllm_config(VllmConfig()):
        yield quantization


def test_pack_int8_matches_vllm_packing(gpu_quantization):
    from vllm.model_executor.layers.quantization.utils import quant_utils
    from vllm.model_executor.parameter import permute_param_layout_
    from vllm.scalar_type import scalar_types

    weight = torch.randn(192, 128).half()
    packed, scales = gpu_quantization.pack_int8(weight)
    # The Marlin and Machete kernels apply this permutation first.
    permute_param_layout_(packed, input_dim=0, output_dim=1, packed_dim=0)
    permute_param_layout_(scales, input_dim=0, output_dim=1)

    values = int8.quantize_rows(weight, for_avx2=False)[0].T.int() + scalar_types.uint8b128.bias
    assert packed.data.equal(quant_utils.gptq_pack(values, 8, *values.shape))
    restored = (values - 128) * scales.data
    assert restored.dtype is torch.float16
    assert (restored - weight.T).abs().le(0.65 * scales.data).all()


def test_gpu_nf4_method_matches_cpu_matmul(gpu_quantization):
    weight, x, bias = torch.randn(96, 128), torch.randn(5, 128), torch.randn(96)
    method, layer = object.__new__(gpu_quantization.GpuNf4LinearMethod), torch.nn.Module()
    method.quantize(layer, weight)
    torch.testing.assert_close(
        method.apply(layer, x, bias), nf4.create_matmul(weight)(x) + bias, atol=1e-4, rtol=0
    )


def test_gpu_smoothquant_method_matches_simulation(gpu_quantization):
    smoothed = SmoothQuantWeights.from_weight(torch.randn(96, 128), 1 + torch.rand(128))
    x = torch.randn(5, 128)
    method, layer = gpu_quantization.GpuSmoothQuantLinearMethod(), torch.nn.Module()
    layer.params_dtype = torch.float32
    method.install_weights(layer, *smoothed)
    torch.testing.assert_close(
        method.apply(layer, x), smoothed.simulate_matmul(x), atol=0.05, rtol=0
    )
