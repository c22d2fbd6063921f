import re

import pytest

from benchmarks.model_shapes import CONFIGS, write_model
from llm_core.sizing.gpus import find_gpu_type, resolve_gpu_type
from llm_core.sizing.report import format_parameter_count

GIB = 2**30
SMALL_MODELS = ["Llama-2-7B", "Llama-3-8B", "Qwen-7B", "Qwen2.5-7B", "Baichuan2-7B"]
MEDIUM_MODELS = ["Llama-2-13B", "Qwen-14B", "Qwen2.5-14B", "Baichuan2-13B"]
LARGE_MODELS = ["LLaMA-65B", "Llama-2-70B", "Llama-3.1-70B", "Qwen-72B", "Qwen2.5-72B"]
MUST_FIT = [
    *((model, gpu, 1) for model in SMALL_MODELS for gpu in ("PNV5b", "A10", "A100", "V100")),
    *((model, gpu, 1) for model in MEDIUM_MODELS for gpu in ("PNV5b", "A100")),
    *((model, gpu, 2) for model in MEDIUM_MODELS for gpu in ("A10", "V100")),
    *((model, gpu, 8) for model in LARGE_MODELS for gpu in ("PNV5b", "A100")),
]


@pytest.mark.parametrize(
    ("model", "published"),
    [
        ("Llama-2-7B", "6.7B"),
        ("Llama-3.1-70B", "70.6B"),
        ("Qwen-14B", "14.2B"),
        ("Baichuan2-13B", "13.9B"),
        ("Mixtral-8x7B", "46.7B"),
        ("DeepSeek-V2-Lite", "15.7B"),
        ("DeepSeek-V3", "670.9B"),
    ],
)
def test_parameter_count_matches_published_value(inspect, model, published):
    assert format_parameter_count(inspect(model).parameters) == published


@pytest.mark.parametrize(("model", "gpu", "count"), MUST_FIT)
def test_common_model_and_gpu_combinations_fit(inspect, model, gpu, count):
    assert inspect(model, gpu, count, custom_image=gpu == "V100").fits
    assert inspect(model, gpu, count, ENGINE="deepspeed", TP=count).fits


def test_memory_estimate_matches_vllm_log_from_h100(inspect):
    """Compare with the log of Llama 3 8B on an H100, in vLLM's pull request 10511."""
    one, two = (inspect("Llama-3-8B", "H100", count, ENFORCE_EAGER=1).memory for count in (1, 2))
    assert (one.weights / GIB, two.weights / GIB) == pytest.approx((14.96, 7.48), abs=0.01)
    assert one.usable / GIB == pytest.approx(71.29, abs=0.1)
    assert one.overhead / GIB == pytest.approx(1.26, abs=0.1)  # the activations' peak


def test_report_of_oversized_model_has_sizes_and_recommendations(inspect):
    report = inspect("Llama-2-70B", "a10", 1)
    assert (report.fits, report.reason) == (False, "DoesNotFit")
    assert "128.5 GiB of weights, 1.2 GiB of cache for 4,096 tokens" in report.message
    assert "has 19.8 GiB to use" in report.message
    assert report.remedies[:2] == ("8 × A10", "4 × A10 with QUANTIZATION=ifq")
    assert "2 × A100-80GB" in report.remedies


@pytest.mark.parametrize(
    ("model", "gpu", "count", "settings", "expected"),
    [
        ("Llama-2-70B", "A10", 1, {}, "8 × A10"),
        ("Llama-2-13B", "A10", 1, {}, "QUANTIZATION=ifq"),
        ("Llama-2-13B", "A10", 2, {"TP": 1}, "TP=2"),
        ("Llama-2-13B", "A10", 2, {"WORKER_NUM": 2}, "4 × A10"),
        ("Llama-2-13B", "A10", 2, {"ENGINE": "deepspeed"}, "TP=2"),
        ("Llama-2-13B", "T4", 1, {"ENGINE": "deepspeed"}, "2 × T4 with TP=2 and DS_DTYPE=int8"),
        ("Llama-2-7B", "A10", 1, {"DTYPE": "float32"}, "DTYPE=bfloat16"),
        ("Llama-3.1-70B", "A10", 8, {"MAX_MODEL_LEN": 131072}, "MAX_MODEL_LEN=50176"),
        ("Llama-2-7B", "A10", 1, {"GPU_MEMORY_UTILIZATION": 0.5}, "GPU_MEMORY_UTILIZATION=0.95"),
        ("Qwen2.5-7B", "A10", 8, {}, "1 × A10"),
        ("Mixtral-8x7B", "A10", 2, {}, "4 × A10 with QUANTIZATION=ifq"),
        ("DeepSeek-V3", "H100", 8, {}, "8 × H100 on each of 2 nodes"),
    ],
)
def test_every_recommendation_fits_when_applied(inspect, model, gpu, count, settings, expected):
    report = inspect(model, gpu, count, **settings)
    assert report.fits is False
    assert expected in report.remedies
    for recommendation in report.remedies:
        changes = dict(re.findall(r"(\w+)=(\S+)", recommendation))
        if nodes := re.search(r"each of (\d+) nodes", recommendation):
            changes["NUM_NODES"] = nodes[1]
        cards = re.match(r"(\d+) × (\S+)", recommendation)
        hardware = (cards[2], int(cards[1])) if cards else (gpu, count)
        assert inspect(model, *hardware, **settings | changes).fits, recommendation


@pytest.mark.parametrize(
    ("model", "gpu", "excluded_text"),
    [
        ("Mixtral-8x7B", "A10", "nf4"),
        ("DeepSeek-V3", "H100", "QUANT"),
        ("Qwen-72B", "V100", "ifq;"),
    ],
)
def test_unsupported_quantization_mode_is_not_recommended(inspect, model, gpu, excluded_text):
    report = inspect(model, gpu, 1, custom_image=True)
    assert report.remedies
    assert excluded_text not in report.explanation


@pytest.mark.parametrize(
    ("model", "gpu", "settings", "count"),
    [
        ("Llama-3-8B", "A10", {}, 1),
        ("Qwen-7B", "A10", {}, 2),  # one holds a sequence of 8,192 tokens, but not two
        ("Qwen-7B", "A10", {"MAX_MODEL_LEN": 2048}, 1),
        ("Llama-2-70B", "L20", {}, 4),
        ("Llama-2-70B", "L20", {"QUANTIZATION": "ifq"}, 2),
        ("Llama-2-70B", "L20", {"NUM_NODES": 2}, 2),
        ("Llama-3.1-70B", "A100", {}, 8),  # it may be scheduled on the 40 GB card
        ("Llama-3.1-70B", "A100-80GB", {}, 2),
        ("Qwen-72B", "A10", {}, 8),  # no count holds two sequences
        ("Baichuan2-13B", "A10", {"WORKER_NUM": 2}, 4),
        ("Llama-3-8B", "A10", {"TP": 4}, 4),
    ],
)
def test_inspect_chooses_fewest_gpus_with_kv_cache_headroom(inspect, model, gpu, settings, count):
    report = inspect(model, gpu, **settings)
    assert (report.fits, report.gpu_count) == (True, count)


def test_reported_context_length_is_the_largest_that_fits(inspect):
    def check_fit(context):
        return inspect("Llama-3.1-70B", "A10", 8, ENFORCE_EAGER=0, MAX_MODEL_LEN=context).fits

    context = inspect("Llama-3.1-70B", "A10", 8, ENFORCE_EAGER=0).context
    assert 4096 < context < 131072
    assert (check_fit(context), check_fit(context + 1), check_fit(131072)) == (True, None, False)


@pytest.mark.parametrize(
    ("gpu", "flags", "settings", "suggested"),
    [
        ("L20", [], {}, {}),
        ("A10", [], {}, {}),
        ("L20", [], {"ENFORCE_EAGER": "1"}, {}),
        ("L20", ["--enforce-eager"], {}, {}),
        ("L20", ["--", "--enforce-eager"], {}, {}),
        ("L20", [], {"ENGINE": "deepspeed"}, {}),
        ("T4", [], {"ENGINE": "deepspeed"}, {"TP": "2"}),
    ],
)
def test_inspect_suggests_only_unset_settings(inspect, gpu, flags, settings, suggested):
    assert inspect("Llama-3-8B", gpu, None, *flags, **settings).suggested_settings == suggested


def test_uncertain_estimate_does_not_reject_model(inspect, tmp_path):
    unknown_model = write_model(tmp_path / "m", CONFIGS["Llama-2-70B"] | {"model_type": "mystery"})
    offloaded = ("--", "--cpu-offload-gb", "200")
    reports = {
        "UnknownArchitecture": [
            inspect(unknown_model, "A10", 8),
            inspect(unknown_model, "A10", 1, *offloaded),
        ],
        "UnknownGpu": [inspect("Llama-2-70B", "Some-New-Card", 1)],
        "MayNotFit": [
            inspect("Llama-2-70B", "A100", 2),
            inspect("Llama-2-70B", "A10", 1, *offloaded),
        ],
    }
    for reason, reason_reports in reports.items():
        assert {(report.fits, report.reason) for report in reason_reports} == {(None, reason)}
    assert inspect(unknown_model, "L20").gpu_count == 4
    assert "2 × A100-80GB" in reports["MayNotFit"][0].remedies
    assert inspect("Llama-2-70B", "A10", 1, "--", "--tool-call-parser", "hermes").fits is False


def test_unknown_gpu_type_is_sized_from_given_memory(inspect):
    assert inspect("Llama-2-13B", resolve_gpu_type("Some-New-Card", [24_000]), 1).fits is False
    assert inspect("Llama-2-13B", resolve_gpu_type("Some-New-Card", [24_000])).gpu_count == 2


def test_v100_is_rejected_for_vllm_and_accepted_for_deepspeed(inspect):
    stock = inspect("Llama-2-7B", "V100", 1)
    assert (stock.fits, stock.reason) == (False, "GpuTooOld")
    assert "angel-deepspeed" in stock.message
    advised = inspect("Llama-2-13B", "V100", 1, ENGINE="deepspeed", DS_DTYPE="int8")
    assert advised.fits
    assert advised.memory.weights / GIB == pytest.approx(12.4, abs=0.1)


@pytest.mark.parametrize(
    ("count", "settings", "message"),
    [
        (1, {"QUANTIZATION": "fp8"}, "needs an Ada or Hopper GPU"),
        (1, {"QUANTIZATION": "int8"}, "QUANTIZATION=int8 is not allowed"),
        (2, {"TP": 2, "WORKER_NUM": 2}, "need 4 GPUs, not 2"),
    ],
)
def test_inspect_rejects_settings_that_cannot_run(inspect, count, settings, message):
    report = inspect("Llama-2-7B", "A10", count, **settings)
    assert (report.fits, report.reason) == (False, "InvalidSettings")
    assert message in report.message


def test_cpu_memory_estimate_scales_with_quantization_and_workers(inspect):
    def estimate_gib(**settings):
        return inspect("Llama-3-8B", **settings).memory_mib / 1024

    float32_weights = 8.03e9 * 4 / GIB
    assert float32_weights < estimate_gib() < 1.5 * float32_weights
    assert estimate_gib(QUANTIZATION="ifq") < estimate_gib() / 2
    assert estimate_gib(WORKER_NUM=2) == pytest.approx(2 * estimate_gib(), abs=1)


def test_find_gpu_type_ignores_case_and_accepts_product_label():
    assert find_gpu_type("pnv5B").products == ["NVIDIA-L20"]
    assert find_gpu_type("PNV4").serverless.name == "A10*PNV4"
    assert find_gpu_type("NVIDIA-A100-SXM4-80GB").smallest_card.memory_mib == 81_920
    assert find_gpu_type("A1") is None


@pytest.mark.parametrize("engine", ["vllm", "deepspeed"])
def test_inspect_rejects_max_model_len_above_model_limit(inspect, engine):
    assert inspect("Llama-2-7B", "A10", ENGINE=engine, MAX_MODEL_LEN=4096).fits
    report = inspect("Llama-2-7B", "A10", ENGINE=engine, MAX_MODEL_LEN=4097)
    assert report.fits is False
    assert "context of 4096 tokens" in report.message


def test_inspect_accepts_long_max_model_len_with_vllm_override(inspect):
    assert inspect("Llama-2-7B", "A10", MAX_MODEL_LEN=8192, VLLM_ALLOW_LONG_MAX_MODEL_LEN=1).fits
    assert inspect("Llama-2-7B", "A10", 1, "--", "--hf-overrides={}", MAX_MODEL_LEN=8192).fits


def test_deepspeed_accepts_settings_suggested_for_vllm(inspect):
    suggested = inspect("Llama-2-7B", "A10", 1, GPU_MEMORY_UTILIZATION=0.72).suggested_settings
    assert suggested == {"ENFORCE_EAGER": "1"}
    assert inspect("Llama-2-7B", "H100", ENGINE="deepspeed", **suggested).fits


@pytest.mark.parametrize(
    ("config", "gpu", "settings", "dtype_bytes"),
    [
        ({"model_type": "gemma2"}, "T4", {}, 4),
        ({"model_type": "gemma2"}, "T4", {"DTYPE": "auto"}, 4),
        ({"model_type": "gemma2"}, "V100", {"ENGINE": "deepspeed"}, 4),
        ({"model_type": "gemma2"}, "V100", {"ENGINE": "deepspeed", "DS_DTYPE": "float16"}, 2),
        ({"model_type": "gemma2"}, "A10", {}, 2),
        ({"torch_dtype": "float32"}, "A10", {"ENGINE": "deepspeed", "DTYPE": "auto"}, 4),
        ({"torch_dtype": "bfloat16"}, "A10", {"ENGINE": "deepspeed", "DTYPE": "auto"}, 2),
        ({"torch_dtype": "float32"}, "A10", {"ENGINE": "deepspeed"}, 2),
        ({"torch_dtype": "float32"}, "A10", {"DTYPE": "auto"}, 2),
    ],
)
def test_weights_are_sized_in_effective_dtype(
    inspect, tmp_path, config, gpu, settings, dtype_bytes
):
    directory = write_model(tmp_path / "model", CONFIGS["Llama-2-7B"] | config)
    report = inspect(directory, gpu, 1, **settings)
    assert report.memory.weights == dtype_bytes * report.parameters


@pytest.mark.parametrize(("model_type", "dtype"), [("llama", "float16"), ("gemma2", "bfloat16")])
def test_recommended_dtype_does_not_overflow(inspect, tmp_path, model_type, dtype):
    config = CONFIGS["Llama-2-7B"] | {"model_type": model_type, "torch_dtype": "float16"}
    directory = write_model(tmp_path / "model", config)
    assert f"DTYPE={dtype}" in inspect(directory, "A10", 1, DTYPE="float32").remedies
