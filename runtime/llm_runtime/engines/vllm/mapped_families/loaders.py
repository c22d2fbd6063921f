"""Reads a mapped family's configuration and tokenizer for vLLM."""

from pathlib import Path
from typing import Any

from vllm.tokenizers.hf import get_cached_tokenizer
from vllm.transformers_utils.config import HFConfigParser

from llm_runtime.engines.vllm.mapped_families import ARCHITECTURE
from llm_runtime.families import find_family_mapping
from llm_runtime.families.loading import build_mapped_config
from llm_runtime.families.tokenizer import load_tokenizer

_LINEAR_LAYERS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


class MappedConfigParser(HFConfigParser):  # type: ignore[misc]
    def parse(self, model: str | Path, *args: Any, **kwargs: Any) -> Any:
        if not (mapping := find_family_mapping(Path(model))):
            return super().parse(model, *args, **kwargs)
        config = build_mapped_config(mapping)
        config.architectures, config.name_or_path = [ARCHITECTURE], str(model)
        if config.model_type == "qwen2":
            config.qkv_bias = True  # with this, vLLM's Llama is equivalent to Qwen2
        if config.rope_parameters["rope_type"] == "proportional":
            # vLLM would multiply the context length by `factor` without scaling the positions.
            config.position_divisor = config.rope_parameters.pop("factor", 1)
        if getattr(config, "quantization_config", {}).get("quant_method") == "gptq":
            # By default, vLLM would list the quantized layers under their unmapped names.
            config.quantization_config["modules_in_block_to_quantize"] = _LINEAR_LAYERS
        return config.to_dict(), config


class MappedTokenizer:
    @classmethod
    def from_pretrained(cls, directory: str | Path, **options: Any) -> Any:
        tokenizer = load_tokenizer(Path(directory), **options)
        tokenizer.name_or_path = str(directory)
        return get_cached_tokenizer(tokenizer)
