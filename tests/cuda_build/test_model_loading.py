"""vLLM's real model classes, loaded into host memory by the project's loader and methods."""

import contextlib
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file
from vllm.config import set_current_vllm_config
from vllm.distributed import (
    destroy_distributed_environment,
    destroy_model_parallel,
    init_distributed_environment,
    initialize_model_parallel,
)
from vllm.lora.punica_wrapper import punica_gpu
from vllm.lora.request import LoRARequest
from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager
from vllm.model_executor.model_loader import get_model

from tests.cuda_build import fake_platform
from tests.cuda_build.engine_builders import build_fake_vllm_config
from tests.runtime.families import source_checkpoints
from tests.support.generated_models import write_generated_model

LAYER = "model.layers.1.mlp.down_proj"
_REPACKING_KERNELS = ("machete_prepack_B", "gptq_marlin_repack")


@pytest.fixture
def load_model(tmp_path, monkeypatch):
    for name in _REPACKING_KERNELS:
        monkeypatch.setattr(torch.ops._C, name, lambda weight, *_: weight, raising=False)
    monkeypatch.setattr(torch.ops._C, "silu_and_mul", None, raising=False)

    def load(directory, **options):
        config = build_fake_vllm_config(directory, **options)
        config.load_config.device = "cpu"
        config.device_config.device = torch.device("cpu")
        cleanup.enter_context(set_current_vllm_config(config))
        init_distributed_environment(1, 0, f"file://{tmp_path}/rendezvous", 0, "gloo")
        cleanup.callback(destroy_distributed_environment)
        initialize_model_parallel(backend="gloo")
        cleanup.callback(destroy_model_parallel)
        return get_model(vllm_config=config), config

    with contextlib.ExitStack() as cleanup:
        yield load


def get_relative_error(actual, expected):
    return (actual.float() - expected.float()).norm() / expected.float().norm()


@pytest.fixture
def saved_weight(model_directory):
    return load_file(model_directory / "model.safetensors")[f"{LAYER}.weight"]


def test_loader_fills_parameters(model_directory, load_model, saved_weight):
    model, config = load_model(model_directory)
    assert config.load_config.load_format == "llmservice"
    assert model.get_submodule(LAYER).weight.equal(saved_weight)


@pytest.mark.parametrize("capability", [fake_platform.H100, fake_platform.A10])
def test_ifq_packs_weights_for_kernel(
    model_directory, load_model, saved_weight, monkeypatch, capability
):
    monkeypatch.setattr(fake_platform.device, "capability", capability)
    layer = load_model(model_directory, QUANTIZATION="ifq")[0].get_submodule(LAYER)
    assert layer.weight_packed.nbytes == saved_weight.numel()
    assert not hasattr(layer, "weight")


def test_ifq_quantizes_experts(tmp_path, load_model):
    directory = write_generated_model(tmp_path / "mixtral", "mixtral", num_local_experts=4)
    parameters = dict(load_model(directory, QUANTIZATION="ifq")[0].named_parameters())
    dtypes = {value.dtype for name, value in parameters.items() if name.endswith("w13_weight")}
    assert dtypes == {torch.int8}


def test_ifq_nf4_layer_approximates_weight(model_directory, load_model, saved_weight):
    layer = load_model(model_directory, QUANTIZATION="ifq_nf4")[0].get_submodule(LAYER)
    x = torch.randn(3, saved_weight.shape[1], dtype=torch.bfloat16)
    assert 0.03 < get_relative_error(layer.quant_method.apply(layer, x), x @ saved_weight.T) < 0.15


def test_smoothquant_layer_approximates_weight(smoothquant_directory, load_model, saved_weight):
    layer = load_model(smoothquant_directory, QUANTIZATION="smoothquant")[0].get_submodule(LAYER)
    restored = layer.weight.T * layer.weight_scale / layer.smoothing
    assert 0.001 < get_relative_error(restored, saved_weight) < 0.03


@pytest.mark.parametrize("family", ["baichuan2-13b", "qwen", "chatglm3"])
def test_mapped_family_loads_with_adapter(tmp_path, load_model, monkeypatch, family):
    monkeypatch.setattr(punica_gpu, "LoRAKernelMeta", Mock(), raising=False)  # needs Triton
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    directory = source_checkpoints.write_checkpoint(family, tmp_path / family)
    source_checkpoints.write_adapter(family, tmp_path / "tuned")
    adapters = {"tuned": str(tmp_path / "tuned")}
    model, config = load_model(directory, adapters=adapters, MAX_MODEL_LEN="64")
    manager = LRUCacheWorkerLoRAManager(config, torch.device("cpu"), model.embedding_modules)
    manager.create_lora_manager(model, config)
    assert manager.add_adapter(LoRARequest("tuned", 1, adapters["tuned"]))
    assert model.get_submodule("model.layers.0.self_attn.qkv_proj").lora_b_stacked[0].any()
