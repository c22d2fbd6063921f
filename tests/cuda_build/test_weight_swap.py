"""The GPU's weight store and swap sequence, on vLLM's real models and scheduler in host memory."""

import gc
import shutil
import weakref
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from vllm.config import set_current_vllm_config
from vllm.lora.punica_wrapper import punica_gpu
from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager
from vllm.platforms import current_platform

from llm_runtime.engines.interface import (
    EngineRequest,
    Grammar,
    SamplingOptions,
)
from llm_runtime.engines.vllm.gpu import backend, pinned_memory, weight_store
from llm_runtime.engines.vllm.swapping.inventory import TensorInventory
from llm_runtime.engines.vllm.swapping.staging import (
    IncompatibleWeightsError,
    build_model,
    derive_config,
)
from llm_runtime.quantization.quantize import quantize_model
from tests.cuda_build import fake_platform
from tests.cuda_build.engine_builders import (
    build_engine_config,
    build_fake_vllm_config,
    load_fake_engine,
)
from tests.cuda_build.fake_executor import FakeWorker
from tests.cuda_build.test_model_loading import load_model  # noqa: F401  # a fixture
from tests.support.model_repository import customize_frontend, write_fine_tune

REPOSITORY = {"MODEL_REPOSITORY": "/models"}


@pytest.fixture(autouse=True)
def _replace_driver_calls(monkeypatch):
    monkeypatch.setattr(type(current_platform), "is_cumem_allocator_available", lambda *_: True)
    monkeypatch.setattr(torch.cuda, "synchronize", Mock())
    runtime = Mock(**{"cudaHostRegister.return_value": 0})
    monkeypatch.setattr(pinned_memory, "CudaRTLibrary", lambda: runtime)


@pytest.fixture
def create_store(load_model, tmp_path):  # noqa: F811
    """Load the fine-tune `first`, and return it with a store and a function that names others."""

    def create(**variables):
        model, config = load_model(tmp_path / "first", **REPOSITORY, **variables)

        def get_config(name):
            return derive_config(config, build_engine_config(tmp_path / name))

        store = weight_store.GpuWeightStore(SimpleNamespace(get_model=lambda: model))
        return model, store, get_config

    return create


def copy_tensors(model):
    tensors = TensorInventory.get_attached(model).get_tensors()
    assert {id(tensor) for tensor in model.parameters() if tensor.numel()} <= set(
        map(id, tensors.values())
    )
    return {path: tensor.detach().clone() for path, tensor in tensors.items()}


def list_differences(actual, expected):
    def to_bytes(tensor):
        return tensor.contiguous().flatten().view(torch.uint8)

    return [path for path in expected if not to_bytes(actual[path]).equal(to_bytes(expected[path]))]


@pytest.mark.parametrize(
    ("quantization", "capability", "config"),
    [
        ("none", fake_platform.H100, {}),
        ("ifq", fake_platform.H100, {}),
        ("ifq", fake_platform.A10, {}),
        ("ifq_nf4", fake_platform.H100, {}),
        ("smoothquant", fake_platform.H100, {}),
        ("ifq", fake_platform.H100, {"model_type": "mixtral", "num_local_experts": 4}),
    ],
)
def test_swap_equals_fresh_load_at_same_addresses(
    create_store, tmp_path, monkeypatch, quantization, capability, config
):
    monkeypatch.setattr(fake_platform.device, "capability", capability)
    for name in ("first", "second"):
        write_fine_tune(tmp_path / name, **config)
        if quantization == "smoothquant":
            quantize_model(tmp_path / name, None, lambda *_: None, trust_remote_code=False)
    model, store, get_config = create_store(QUANTIZATION=quantization)
    addresses = [parameter.data_ptr() for parameter in model.parameters()]
    first, second = copy_tensors(model), copy_tensors(build_model(get_config("second")))
    assert "lm_head._parameters.weight" in list_differences(first, second)

    store.save_active("first")
    store.load("second", get_config("second"))
    for key, expected in [("second", second), ("first", first)]:
        for parameter in model.parameters():
            parameter.data.zero_()  # as a sleep does
        store.activate(key)
        assert list_differences(copy_tensors(model), expected) == []
    assert [parameter.data_ptr() for parameter in model.parameters()] == addresses


def test_second_instance_is_freed_and_lora_layers_are_swapped(create_store, tmp_path, monkeypatch):
    monkeypatch.setattr(punica_gpu, "LoRAKernelMeta", Mock(), raising=False)  # needs Triton
    for name in ("first", "second"):
        write_fine_tune(tmp_path / name)
    model, store, get_config = create_store(MAX_LORA_RANK="8")
    config, references = get_config("first"), []
    with set_current_vllm_config(config):
        manager = LRUCacheWorkerLoRAManager(config, torch.device("cpu"), model.embedding_modules)
        manager.create_lora_manager(model, config)

    def build_and_record(config):
        second_model = build_model(config)
        references.extend(map(weakref.ref, second_model.parameters()))
        return second_model

    monkeypatch.setattr(weight_store, "build_model", build_and_record)
    layer = model.model.layers[0].mlp.down_proj.base_layer
    first_weight = layer.weight.clone()
    store.load("second", get_config("second"))
    gc.collect()
    assert references
    assert all(reference() is None for reference in references)
    store.activate("second")
    assert not layer.weight.equal(first_weight)


def test_state_that_a_copy_would_miss_is_rejected(create_store, tmp_path):
    for name in ("first", "second"):
        write_fine_tune(tmp_path / name)
    model, store, get_config = create_store()
    untied_config = get_config("untied")
    write_fine_tune(tmp_path / "untied", tie_word_embeddings=False)
    untied_config.model_config.hf_config.tie_word_embeddings = False
    with pytest.raises(IncompatibleWeightsError, match="lm_head"):
        store.load("untied", untied_config)
    model.lm_head.transposed = model.lm_head.weight.T.contiguous()
    with pytest.raises(IncompatibleWeightsError, match=r"has created lm_head\.transposed"):
        store.load("second", get_config("second"))


def generate(engine, request_id, **fields):
    sampling = SamplingOptions(max_tokens=1, stop_token_ids=(2,))
    engine.add(engine.prepare(EngineRequest([5] * 100, sampling, id=request_id, **fields)))
    outputs = []
    while engine.has_work():
        outputs += engine.step().outputs
    return outputs[0]


def test_engine_sleeps_only_to_load_from_disk(tmp_path, monkeypatch):
    worker_calls = Mock()
    for name in ("sleep", "wake_up", "synchronize_device", "reset_mm_cache", "reset_encoder_cache"):
        monkeypatch.setattr(FakeWorker, name, getattr(worker_calls, name), raising=False)
    monkeypatch.setattr(FakeWorker, "vllm_config", property(lambda self: self.config), False)
    monkeypatch.setattr(backend, "create_weight_store", lambda _: worker_calls.store)
    first = write_fine_tune(tmp_path / "first")
    customize_frontend(second := shutil.copytree(first, tmp_path / "second"))
    engine = load_fake_engine(first, **REPOSITORY)
    assert engine.info.can_swap

    def swap(directory):
        worker_calls.reset_mock()
        config = build_engine_config(directory, **REPOSITORY)
        assert engine.swap_model(config, keep_weights=True).error is None
        names = [name for name, *_ in worker_calls.mock_calls]
        return [name for name in names if name.startswith(("store", "sleep", "wake"))]

    grammar = Grammar("regex", "a")
    first_token_ids = generate(engine, 1, grammar=grammar).token_ids
    assert swap(second) == ["store.save_active", "sleep", "store.load", "wake_up", "store.activate"]
    assert generate(engine, 2, grammar=grammar).token_ids != first_token_ids
    assert generate(engine, 3).cached_tokens > 0
    assert swap(first) == ["store.activate"]
    output = generate(engine, 4, grammar=grammar)
    assert (output.token_ids, output.cached_tokens) == (first_token_ids, 0)


def test_no_flag_shares_draft_history_between_models(tmp_path):
    flag = '--speculative-config={"method":"suffix","suffix_decoding_max_cached_requests":9}'
    variables = REPOSITORY | {"SHARE_CACHE_ACROSS_KEYS": "1"}
    config = build_fake_vllm_config(write_fine_tune(tmp_path), flag, **variables)
    assert config.speculative_config.suffix_decoding_max_cached_requests == 0
