"""Finds every tensor that loading has left in a model, wherever it is stored.

Parameters and buffers are not all: attention layers keep derived matrices as plain attributes, and
quantization methods keep scales in their kernel objects.
"""

from collections.abc import Iterable
from typing import Any

import torch
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

_ATTRIBUTE = "llmservice_inventory"
_SEARCHED_PACKAGES = (
    *("vllm.model_executor", "vllm.models", "vllm.v1.attention"),
    *("llm_runtime", "bitsandbytes", "triton_kernels"),
)


class TensorInventory:
    """Records where each tensor is held, so that it is found after vLLM wraps layers for LoRA."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.modules = dict(model.named_modules())
        self.scales: dict[str, float] = {}  # Python numbers, which CUDA graphs hold as constants
        self._locations: dict[str, tuple[Any, Any]] = {}
        self._visited_ids = {id(module) for module in self.modules.values()}
        self._searched_modules = {
            name: module for name, module in self.modules.items() if not _is_position_table(module)
        }
        for name, module in self._searched_modules.items():
            self._search(name, vars(module))

    def attach(self) -> None:
        vars(self.modules[""])[_ATTRIBUTE] = self

    @staticmethod
    def get_attached(model: torch.nn.Module) -> "TensorInventory":
        inventory: TensorInventory = vars(model)[_ATTRIBUTE]
        return inventory

    def get_tensors(self) -> dict[str, torch.Tensor]:
        return {path: container[key] for path, (container, key) in self._locations.items()}

    def find_added_tensors(self) -> list[str]:
        """Return the floating-point tensors that layers have created since, except for KV caches.

        A layer may have derived them from its weights in a forward pass.
        """
        known_ids = {id(tensor) for tensor in self.get_tensors().values()}
        return [
            f"{name}.{attribute}"
            for name, module in self._searched_modules.items()
            for attribute, value in (vars(module) | module._parameters | module._buffers).items()
            if isinstance(value, torch.Tensor)
            and value.is_floating_point()
            and id(value) not in known_ids
            and "cache" not in attribute
        ]

    def _search(self, path: str, container: Any) -> None:
        items: Iterable[tuple[Any, Any]] = (
            container.items() if isinstance(container, dict) else enumerate(container)
        )
        for key, value in items:
            item_path = f"{path}.{key}"
            if isinstance(value, float) and "scale" in str(key):
                self.scales[item_path] = value
            if isinstance(value, torch.Tensor) and value.numel() and not value.is_meta:
                self._locations[item_path] = container, key
            if id(value) not in self._visited_ids and (children := _get_children(value)):
                self._visited_ids.add(id(value))
                self._search(item_path, children)


def _is_position_table(module: torch.nn.Module) -> bool:
    """A rotary embedding depends only on the config, and recasts its table in a forward pass."""
    return ".rotary_embedding" in type(module).__module__ and not list(module.parameters())


def _get_children(value: Any) -> Any:
    if isinstance(value, dict | list | tuple):
        return value
    is_searched = isinstance(value, torch.Tensor | torch.nn.Module) or (
        type(value).__module__.startswith(_SEARCHED_PACKAGES)
        and not isinstance(value, QuantizationConfig)  # all instances of the model share it
    )
    return getattr(value, "__dict__", None) if is_searched else None
