"""One rank's shard of a transformers model, wrapped by DeepSpeed and moved to its device."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch

from llm_runtime.engines.deepspeed import internals
from llm_runtime.engines.deepspeed.model.adapter_store import LayerAdapterStore
from llm_runtime.engines.deepspeed.model.attention import use_grouped_attention
from llm_runtime.engines.deepspeed.model.layers import (
    get_linear_layers,
    replace_linear_layers,
)
from llm_runtime.families.cache_parameter import find_cache_parameter
from llm_runtime.families.mapping import FamilyMapping
from llm_runtime.families.positions import DynamicNTKScaling
from llm_runtime.quantization.int8 import Tensor

_OPTIONAL_INPUTS = ("position_ids", "logits_to_keep", "prompt_lengths")


class ShardedModel:
    def __init__(
        self,
        module: Any,
        *,
        device: str,
        dtype: torch.dtype,
        int8: bool = False,
        mapping: FamilyMapping | None = None,
        rank_count: int = 1,
    ) -> None:
        """Shard `module` in place, and move it from host memory to `device`."""
        self.config = module.config.get_text_config()
        self.device, self.dtype, self.rank_count = device, dtype, rank_count
        self.can_generate = module.can_generate()
        self.is_cross_encoder = type(module).__name__.endswith("ForSequenceClassification")
        self.is_causal = any(
            getattr(submodule, "is_causal", False) for submodule in module.modules()
        )
        self.decoder_start_token_id: int | None = None
        if self.can_generate and module.config.is_encoder_decoder:
            self.decoder_start_token_id = module.generation_config.decoder_start_token_id
        self.is_remote_code = type(module).__module__.startswith("transformers_modules")
        self.has_dynamic_ntk = DynamicNTKScaling.from_config(self.config) is not None
        self.has_static_shapes = getattr(module, "_can_compile_fullgraph", False)
        self.vocabulary_size = len(module.get_input_embeddings().weight)
        self.cache_parameter = find_cache_parameter(module)
        self._input_names = set(inspect.signature(module.forward).parameters)
        if self.has_dynamic_ntk:
            self._input_names.add("prompt_lengths")
        layer_shapes = {
            name: list(layer.weight.shape) for name, layer in get_linear_layers(module).items()
        }

        use_grouped_attention(module)
        self._engine = internals.init_inference(
            module.eval().requires_grad_(False), rank_count=rank_count
        )
        self.adapters = LayerAdapterStore(module, layer_shapes, mapping, rank_count)
        self.weight_bytes = replace_linear_layers(
            module,
            device=device,
            dtype=dtype,
            int8=int8,
            allow_packing=not self.is_remote_code,
            active_adapter=self.adapters.active_adapter,
        )
        if dtype is torch.float32:
            module.float()  # for int8 it was loaded in the checkpoint's dtype
        module.to(device)
        self.weight_bytes += sum(parameter.nbytes for parameter in module.parameters())

    def __call__(self, adapter: str | None, **inputs: Any) -> Any:
        self.adapters.activate(adapter)
        for name in _OPTIONAL_INPUTS:
            if not self.has_input(name):
                inputs.pop(name, None)
        return self._engine(**inputs)

    def has_input(self, name: str) -> bool:
        return name in self._input_names

    def create_tensor(self, rows: Sequence[Sequence[int]]) -> Tensor:
        return torch.tensor(rows, device=self.device)
