"""Compares the estimates with what vLLM itself derives from the same models."""

import re
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest

from benchmarks.model_shapes import CONFIGS
from llm_core.sizing.engine_support import NON_VLLM_QUANT_METHODS, load_built_in_model_types
from llm_core.sizing.precision import FLOAT16_OVERFLOW_MODEL_TYPES
from tests.support import vllm_comparison
from tests.support.servers import start_runtime


def test_kv_cache_bytes_per_token_match_running_vllm(inspect, smollm):
    settings = {"VLLM_CONFIGURE_LOGGING": "1", "VLLM_CPU_KVCACHE_SPACE": "1"}
    with start_runtime(smollm, DTYPE="float32", **settings) as server:
        tokens = int(re.search(r"KV cache size: ([\d,]+) tokens", server.log)[1].replace(",", ""))
    memory = inspect(smollm, DTYPE="float32").memory
    assert memory.cache / memory.cache_tokens == pytest.approx(2**30 / tokens, rel=0.01)


@pytest.mark.parametrize(
    "name", [name for name, c in CONFIGS.items() if c["model_type"] not in ("qwen", "baichuan")]
)
def test_large_model_dimensions_match_vllm(tmp_path, name):
    assert vllm_comparison.find_differences(CONFIGS[name], tmp_path) == []


def test_dimensions_of_every_architecture_match_vllm(tmp_path):
    # In a subprocess, since vLLM registers its own classes with transformers as it reads them.
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        executor.submit(vllm_comparison.assert_all_architectures_match, tmp_path).result()


def test_context_length_variants_match_vllm(tmp_path):
    vllm_comparison.assert_context_variants_match(tmp_path)


def test_rejected_quantization_methods_are_absent_from_vllm():
    from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS

    assert not set(NON_VLLM_QUANT_METHODS) & set(QUANTIZATION_METHODS)


def test_built_in_model_types_match_installed_libraries():
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES
    from vllm.transformers_utils.config import _CONFIG_REGISTRY

    native = set(CONFIG_MAPPING_NAMES)
    assert load_built_in_model_types()["transformers"] == native
    # The list covers both the GPU release and the CPU release, and only one is installed.
    assert set(_CONFIG_REGISTRY) - native <= load_built_in_model_types()["vllm"]


def test_float16_overflow_types_include_all_that_vllm_rejects():
    from vllm.config.model import _FLOAT16_NOT_SUPPORTED_MODELS

    assert set(_FLOAT16_NOT_SUPPORTED_MODELS) <= set(FLOAT16_OVERFLOW_MODEL_TYPES)
