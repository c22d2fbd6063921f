"""Adds LoRA adapters to a model's layers and removes them, between forward passes."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from llm_core.errors import ModelError
from llm_runtime.engines.adapter_cache import describe_adapter_error
from llm_runtime.engines.deepspeed import internals
from llm_runtime.engines.deepspeed.model import layers
from llm_runtime.engines.deepspeed.model.lora import load_lora_adapter, validate_adapter_shapes
from llm_runtime.engines.interface import AdapterRef
from llm_runtime.families.mapping import FamilyMapping


class LayerAdapterStore:
    def __init__(
        self,
        module: Any,
        layer_shapes: dict[str, list[int]],
        mapping: FamilyMapping | None,
        rank_count: int,
    ) -> None:
        """`module` is sharded and has its original linear layers. `layer_shapes` is unsharded."""
        self.active_adapter = layers.ActiveAdapter()
        self.unload_callbacks: list[Callable[[str], None]] = []
        self._module = module
        self._layer_shapes = layer_shapes
        self._mapping = mapping
        self._rank_count = rank_count
        self._sharders = {
            name: internals.create_lora_sharder(layer)
            for name, layer in layers.get_linear_layers(module).items()
        }
        self._layers_by_key: dict[str, list[layers.KernelLinear]] = {}

    def activate(self, key: str | None) -> None:
        if key is not None and key not in self._layers_by_key:
            raise ModelError(f"the adapter {key} is not loaded")
        self.active_adapter.name = key

    def load(self, adapter: AdapterRef) -> None:
        """Load `adapter`. All ranks must call this, and all raise if it fails on one."""
        errors: list[str | None] = [None] * self._rank_count
        try:
            if adapter.key not in self._layers_by_key:
                self._add_to_layers(adapter)
        except Exception as error:
            errors[0] = describe_adapter_error(error)
        if self._rank_count > 1:
            torch.distributed.all_gather_object(errors, errors[0])
        if reason := next(filter(None, errors), None):
            raise ModelError(reason)

    def unload(self, adapter: AdapterRef) -> None:
        for callback in self.unload_callbacks:
            callback(adapter.key)
        for layer in self._layers_by_key.pop(adapter.key, ()):
            layer.remove_adapter(adapter.key)

    def _add_to_layers(self, adapter: AdapterRef) -> None:
        checkpoint = load_lora_adapter(Path(adapter.path), self._mapping)
        validate_adapter_shapes(checkpoint, self._layer_shapes)
        adapted_layers = self._layers_by_key[adapter.key] = []
        for name, weights in checkpoint.weights_by_layer.items():
            layer = layers.make_adaptable(self._module, name, self.active_adapter)
            adapted_layers.append(layer)
            layer.add_adapter(adapter.key, layers.LoraWeights(*self._sharders[name](*weights)))
        adapter.verify_files()
