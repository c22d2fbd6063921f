"""Replaces linear layers with ones that have a faster kernel, LoRA adapters, or both."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import Conv1D

from llm_core.errors import ModelError
from llm_runtime.engines.cpu_precision import can_pack_as_float16, create_float16_matmul
from llm_runtime.engines.deepspeed import internals
from llm_runtime.engines.deepspeed.model.kernels import (
    can_pack_for_onednn,
    create_gpu_int8_matmul,
    create_onednn_matmul,
)
from llm_runtime.quantization.int8 import (
    Matmul,
    Tensor,
    create_hadamard_matmul,
    wrap_with_float32_cast,
)

_LINEAR_TYPES = (torch.nn.Linear, Conv1D, *internals.SHARDED_LINEAR_TYPES)
# Models access these layers' weights directly, so the layers cannot be packed or quantized.
_DIRECTLY_ACCESSED_LAYERS = ("dt_proj", "kv_b_proj", "gate", "router")


class LoraWeights(NamedTuple):
    """One layer's weight delta, `lora_b @ lora_a`."""

    lora_a: Tensor
    lora_b: Tensor


class LoraAdapter(NamedTuple):
    directory: Path
    weights_by_layer: dict[str, LoraWeights]


@dataclass
class ActiveAdapter:
    """The adapter of the current forward pass. All layers of a model share one instance."""

    name: str | None = None


class KernelLinear(torch.nn.Module):  # type: ignore[misc]
    """A linear layer with a custom matmul. `prototype` gives its dtype and device."""

    def __init__(
        self,
        matmul: Matmul,
        *,
        prototype: Tensor,
        bias: Tensor | None,
        shard_info: internals.ShardInfo,
        active_adapter: ActiveAdapter,
        dense_weight: Tensor | None = None,
    ) -> None:
        super().__init__()
        self._prototype, self._dense_weight = prototype, dense_weight
        self._matmul, self._shard_info = matmul, shard_info
        self._bias = None if bias is None else bias.to(prototype)
        self._lora_weights: dict[str, LoraWeights] = {}
        self._active_adapter = active_adapter

    @property
    def weight(self) -> Tensor:
        """The weight, for a model that reads it. Empty if that would skip a kernel or an adapter.

        T5 reads only its dtype.
        """
        if self._dense_weight is None or self._active_adapter.name in self._lora_weights:
            return self._prototype
        return self._dense_weight

    def add_adapter(self, key: str, weights: LoraWeights) -> None:
        # Copied, since the tensors may be mapped from a file.
        copies = (tensor.to(self._prototype, copy=True) for tensor in weights)
        self._lora_weights[key] = LoraWeights(*copies)

    def remove_adapter(self, key: str) -> None:
        self._lora_weights.pop(key, None)

    def forward(self, x: Tensor) -> Tensor:
        input_slice, reduce_group = self._shard_info
        if input_slice:
            x = x[..., input_slice].contiguous()
        y = self._matmul(x)
        if weights := self._lora_weights.get(self._active_adapter.name or ""):
            y += x @ weights.lora_a.T @ weights.lora_b.T
        if reduce_group is not None:
            torch.distributed.all_reduce(y, group=reduce_group)
        return y if self._bias is None else y.add_(self._bias)


def replace_linear_layers(
    model: Any,
    *,
    device: str,
    dtype: torch.dtype,
    int8: bool,
    allow_packing: bool,
    active_adapter: ActiveAdapter,
) -> int:
    """Replace `model`'s linear layers in place, and return the bytes of the new layers' weights.

    Those weights are no longer in `model.parameters()`.
    """
    lm_head = model.get_output_embeddings()

    def replace_layer(name: str) -> int:
        layer = model.get_submodule(name)
        weight = layer.weight.data.T if isinstance(layer, Conv1D) else layer.weight.data
        # The layers that transformers has kept in float32 would overflow in a 16-bit dtype.
        prototype = torch.empty(0, dtype=torch.promote_types(weight.dtype, dtype), device=device)
        is_accessed_directly = name.rpartition(".")[2] in _DIRECTLY_ACCESSED_LAYERS
        is_replaceable = not is_accessed_directly and _is_standard_linear(layer)
        is_packable = is_replaceable and allow_packing and device == "cpu"
        # Reading the LM head for every token is slow on a CPU. A GPU keeps it unquantized.
        if is_replaceable and int8 and (device == "cpu" or layer is not lm_head):
            matmul, weight_bytes = _create_int8_matmul(weight, prototype), weight.numel()
        elif is_packable and can_pack_as_float16(weight):
            matmul, weight_bytes = create_float16_matmul(weight.contiguous()), 2 * weight.numel()
        elif is_packable and can_pack_for_onednn(weight):
            matmul, weight_bytes = create_onednn_matmul(weight.contiguous()), weight.nbytes
        else:
            return 0
        shard_info = internals.ShardInfo.from_layer(layer)
        new_layer = KernelLinear(
            matmul,
            prototype=prototype,
            bias=layer.bias,
            shard_info=shard_info,
            active_adapter=active_adapter,
        )
        model.set_submodule(name, new_layer)
        return int(weight_bytes)

    names = list(get_linear_layers(model))
    if device != "cpu":
        return sum(map(replace_layer, names))  # a new thread would default to rank 0's GPU
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return sum(pool.map(replace_layer, names))


def get_linear_layers(model: Any) -> dict[str, Any]:
    layers = model.named_modules()
    return {name: layer for name, layer in layers if isinstance(layer, _LINEAR_TYPES)}


def make_adaptable(model: Any, name: str, active_adapter: ActiveAdapter) -> KernelLinear:
    """Return the layer `name` as a KernelLinear. A new one shares the layer's weight."""
    layer = model.get_submodule(name)
    if isinstance(layer, KernelLinear):
        return layer
    weight = layer.weight.data.T if isinstance(layer, Conv1D) else layer.weight.data
    if not weight.is_floating_point():
        raise ModelError(f"it adapts {name}, which is stored quantized; merge it first")
    new_layer = KernelLinear(
        _create_dense_matmul(weight),
        prototype=weight.new_empty(0),
        bias=layer.bias,
        shard_info=internals.ShardInfo.from_layer(layer),
        active_adapter=active_adapter,
        dense_weight=layer.weight.data,
    )
    model.set_submodule(name, new_layer)
    return new_layer


def _is_standard_linear(layer: Any) -> bool:
    """Return False for a pre-quantized layer, or a subclass that may do more than a matmul."""
    is_known = type(layer).__name__ in ("Linear", "Conv1D", "FalconLinear")
    return (
        is_known or isinstance(layer, internals.SHARDED_LINEAR_TYPES)
    ) and layer.weight.is_floating_point()


def _create_dense_matmul(weight: Tensor) -> Matmul:
    return lambda x: torch.nn.functional.linear(x, weight)


def _create_int8_matmul(weight: Tensor, prototype: Tensor) -> Matmul:
    if not prototype.is_cpu:
        return create_gpu_int8_matmul(weight.to(prototype))
    matmul = create_hadamard_matmul(weight.contiguous())
    return matmul if prototype.dtype is torch.float32 else wrap_with_float32_cast(matmul)
