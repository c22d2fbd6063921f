"""CUDA graphs, dtypes, KV offload and old GPUs, as `inspect` sizes them."""

import itertools

import pytest

from benchmarks.model_shapes import CONFIGS, write_model
from llm_core.sizing.gpus import find_capability, resolve_gpu_type
from llm_core.units import GIB

BFLOAT16_ONLY = [
    {"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}},
    {"model_type": "deepseek_v4"},
]


@pytest.mark.parametrize(
    ("flags", "settings", "graph_bytes"),
    [
        ([], {}, GIB),
        ([], {"ENFORCE_EAGER": 0}, GIB),
        (["--enforce-eager"], {}, 0),
        (["--", "--enforce-eager"], {"ENFORCE_EAGER": 0}, 0),
        (["--", "--no-enforce-eager"], {"ENFORCE_EAGER": 1}, GIB),
    ],
)
def test_overhead_includes_cuda_graphs_unless_eager(inspect, flags, settings, graph_bytes):
    eager = inspect("Llama-3-8B", "L20", 1, ENFORCE_EAGER=1)
    report = inspect("Llama-3-8B", "L20", 1, *flags, **settings)
    assert report.memory.overhead - eager.memory.overhead == graph_bytes
    assert report.suggested_settings == {}


def test_default_graphs_never_add_a_gpu_or_reject_a_model(inspect):
    suggestions = []
    for model, gpu, count in itertools.product(CONFIGS, ("T4", "A10", "L20", "A100"), (None, 1, 2)):
        eager, default = inspect(model, gpu, count, ENFORCE_EAGER=1), inspect(model, gpu, count)
        assert (default.fits, default.gpu_count) == (eager.fits, eager.gpu_count), (model, gpu)
        if eager.fits:
            assert default.context >= min(eager.context, 8192), (model, gpu)
            suggestions.append(default.suggested_settings)
    assert set(map(str, suggestions)) == {str({}), str({"ENFORCE_EAGER": "1"})}


def test_model_that_fits_only_without_graphs_gets_enforce_eager(inspect):
    settings = {"MAX_MODEL_LEN": inspect("Llama-3.1-70B", "A10", 8, ENFORCE_EAGER=1).context}
    report = inspect("Llama-3.1-70B", "A10", 8, **settings)
    assert (report.fits, report.suggested_settings) == (True, {"ENFORCE_EAGER": "1"})
    compiled = inspect("Llama-3.1-70B", "A10", 8, ENFORCE_EAGER=0, **settings)
    assert not compiled.fits
    assert "ENFORCE_EAGER=1" in compiled.remedies


@pytest.mark.parametrize("config", BFLOAT16_ONLY)
def test_bfloat16_only_model_is_rejected_on_t4_and_in_float16(inspect, tmp_path, config):
    model = write_model(tmp_path / "model", CONFIGS["Llama-2-7B"] | config)
    on_t4 = inspect(model, "T4")
    assert (on_t4.fits, on_t4.reason) == (False, "EngineCannotLoad")
    assert "compute capability 8.0 or higher" in on_t4.message
    in_float16 = inspect(model, "A10", DTYPE="float16")
    assert (in_float16.fits, in_float16.reason) == (False, "InvalidSettings")
    assert inspect(model, "A10").fits


def test_t4_is_not_recommended_for_bfloat16_only_model(inspect, tmp_path):
    def list_recommendations(name, config):
        model = write_model(tmp_path / name, CONFIGS["Llama-2-7B"] | small | config)
        return inspect(model, resolve_gpu_type("Small-Card", [2048]), 1).remedies

    small = {"num_hidden_layers": 8}
    assert "1 × T4" in list_recommendations("llama", {})
    assert "1 × T4" not in list_recommendations("deepseek", BFLOAT16_ONLY[1])


@pytest.mark.parametrize(
    ("model_type", "gpu", "dtype"), [("llama", "T4", "bfloat16"), ("gemma2", "A10", "float16")]
)
def test_dtype_that_vllm_rejects_is_invalid(inspect, tmp_path, model_type, gpu, dtype):
    model = write_model(tmp_path / "model", CONFIGS["Llama-2-7B"] | {"model_type": model_type})
    report = inspect(model, gpu, DTYPE=dtype)
    assert (report.fits, report.reason) == (False, "InvalidSettings")
    assert f"DTYPE={dtype}" in report.message


@pytest.mark.parametrize(
    ("gpu", "settings", "expected_bytes"),
    [
        ("L20", {}, None),
        ("L20", {"KV_OFFLOAD_GIB": 1.5}, 1.5 * GIB),
        ("L20", {"KV_OFFLOAD_GIB": 8, "TP": 2}, 8 * GIB),
        ("L20", {"KV_OFFLOAD_GIB": 8, "WORKER_NUM": 3}, 24 * GIB),
        ("L20", {"KV_OFFLOAD_GIB": 8, "NUM_NODES": 2}, 4 * GIB),
        ("Some-New-Card", {"KV_OFFLOAD_GIB": 8}, 8 * GIB),
    ],
)
def test_kv_offload_is_counted_for_each_pod(inspect, gpu, settings, expected_bytes):
    assert inspect("Llama-3-8B", gpu, **settings).kv_offload_bytes == expected_bytes


def test_kv_offload_is_rejected_on_cpu_and_on_deepspeed(inspect):
    assert inspect("Llama-3-8B", KV_OFFLOAD_GIB=0).fits
    on_cpu = inspect("Llama-3-8B", KV_OFFLOAD_GIB=8)
    assert (on_cpu.fits, on_cpu.reason) == (False, "InvalidSettings")
    assert "KV_OFFLOAD_GIB=8 needs a GPU" in on_cpu.message
    on_deepspeed = inspect("Llama-3-8B", "L20", ENGINE="deepspeed", KV_OFFLOAD_GIB=8)
    assert "is a setting of angel-vllm" in on_deepspeed.message


@pytest.mark.parametrize(
    ("name", "capability"),
    [
        ("v100", 70),
        ("Tesla-V100S-PCIE-32GB", 70),
        ("Tesla-P40", 61),
        ("Tesla-T4-SHARED", 75),
        ("NVIDIA-A100-SXM4-80GB-MIG-1g.10gb", 80),
        ("NVIDIA-RTX-A1000", None),
        ("Quadro-P4000", None),
    ],
)
def test_capability_is_found_within_product_label(name, capability):
    assert find_capability(name) == capability


@pytest.mark.parametrize(
    "gpu", ["V100", "Tesla-V100-PCIE-16GB", resolve_gpu_type("V100", [16_384])]
)
def test_v100_is_rejected_before_its_quantization_mode(inspect, gpu):
    report = inspect("Llama-2-7B", gpu, 1, QUANTIZATION="ifq")
    assert (report.fits, report.reason) == (False, "GpuTooOld")
    assert report.message.endswith("; remove QUANTIZATION; set DS_DTYPE=int8.")
