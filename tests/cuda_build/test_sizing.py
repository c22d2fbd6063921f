"""Compares `inspect` with the configuration code of vLLM's GPU release."""

from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS

from llm_core.sizing.engine_support import NON_VLLM_QUANT_METHODS
from tests.support import vllm_comparison


def test_every_architecture_is_read_as_vllm_reads_it(tmp_path):
    vllm_comparison.assert_all_architectures_match(tmp_path)


def test_context_variants_are_read_as_vllm_reads_them(tmp_path):
    vllm_comparison.assert_context_variants_match(tmp_path)


def test_methods_that_are_rejected_are_absent_from_vllm():
    assert not set(NON_VLLM_QUANT_METHODS) & set(QUANTIZATION_METHODS)
