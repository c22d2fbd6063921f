"""vLLM's Llama, with a family mapping applied to its weights and LoRA adapters."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from vllm.lora.lora_model import LoRAModel
from vllm.model_executor.models.llama import LlamaDecoderLayer, LlamaForCausalLM

from llm_core.errors import ModelError
from llm_runtime.engines.vllm.mapped_families import attention
from llm_runtime.families import find_family_mapping
from llm_runtime.families.lora import load_lora_checkpoint
from llm_runtime.families.mapping import FamilyMapping
from llm_runtime.families.positions import Tensor
from llm_runtime.families.weights import NamedTensors, map_weights


class MappedForCausalLM(LlamaForCausalLM):  # type: ignore[misc]
    supports_mrope = True  # used only where the configuration has an mrope_section

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        model_config = vllm_config.model_config
        rotary_embedding = attention.build_rotary_embedding(model_config.hf_config)
        layer_type: Any = LlamaDecoderLayer
        if rotary_embedding is not None:
            layer_type = partial(
                layer_type, attn_layer_type=partial(attention.MappedAttention, rotary_embedding)
            )
        super().__init__(vllm_config=vllm_config, prefix=prefix, layer_type=layer_type)
        self._get_position_offset = getattr(rotary_embedding, "get_position_offset", None)
        mapping = find_family_mapping(Path(model_config.model))
        assert mapping, "MappedConfigParser selects this class only for a mapped family"
        self._mapping = mapping
        if vllm_config.lora_config:
            LoRAModel.from_local_checkpoint = partial(_load_lora_checkpoint, mapping)  # type: ignore[method-assign, unused-ignore]

    def load_weights(self, weights: NamedTensors) -> Any:
        return super().load_weights(map_weights(weights, self._mapping))

    def forward(
        self,
        input_ids: Tensor,
        positions: Tensor,
        intermediate_tensors: Any = None,
        inputs_embeds: Tensor = None,
    ) -> Any:
        positions = positions[0] if positions.ndim == 2 else positions  # M-RoPE rows are identical
        return super().forward(input_ids, positions, intermediate_tensors, inputs_embeds)

    def get_mrope_input_positions(self, input_tokens: list[int], _: Any) -> tuple[Tensor, int]:
        """Return the prompt's positions, and the offset that vLLM adds for generated tokens."""
        assert self._get_position_offset, "only a dynamic NTK model has an mrope_section"
        position_offset = self._get_position_offset(len(input_tokens))
        positions = torch.arange(position_offset, position_offset + len(input_tokens))
        return positions.expand(3, -1), position_offset


def _load_lora_checkpoint(
    mapping: FamilyMapping,
    directory: str,
    known_modules: set[str],
    *,
    lora_model_id: int,
    peft_helper: Any,
    moe_ep_spec: None,
    **options: Any,
) -> Any:
    """Replace vLLM's LoRA loader, which can rename tensors but cannot split them."""
    config, tensors = load_lora_checkpoint(Path(directory), mapping)
    for module in config["target_modules"]:
        if (
            not module.startswith(("model.", "lm_head"))
            or module.split(".")[-1] not in known_modules
        ):
            raise ModelError(f"{directory} adapts {module}, which this model does not have")
    mapped_peft_helper = type(peft_helper).from_dict(config)
    return LoRAModel.from_lora_tensors(lora_model_id, tensors, mapped_peft_helper, **options)
