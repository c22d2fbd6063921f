"""Every use of DeepSpeed's internals. A test fails when an upgrade changes one."""

import contextlib
import copy
import importlib
import io
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import deepspeed
import torch
from deepspeed.inference.engine import InferenceEngine
from deepspeed.module_inject import layers

from llm_runtime.quantization.int8 import Tensor

torch_backend = importlib.import_module("deepspeed.comm.torch")  # its package shadows the name

# The layer types with which automatic tensor parallelism replaces linear layers.
SHARDED_LINEAR_TYPES = (layers.LinearLayer, layers.LinearAllreduce)


def init_inference(model: Any, *, rank_count: int) -> Any:
    """Shard `model` in place, without changing its dtypes or device. Return DeepSpeed's engine."""
    with (
        # DeepSpeed would also cast buffers, which rounds the rotary frequencies, and the layers
        # that T5 keeps in float32.
        mock.patch.object(InferenceEngine, "_convert_to_dtype"),
        # Its shared-memory all-reduce needs a compiler, and then crashes.
        mock.patch.object(torch_backend, "build_shm_op", return_value=None),
        contextlib.redirect_stdout(io.StringIO()),  # it prints its sharding plan
    ):
        return deepspeed.init_inference(
            model,
            dtype=torch.float32,  # the only dtype that it accepts on every device
            tensor_parallel={"tp_size": rank_count},
            keep_module_on_host=True,  # so that only the quantized weights need to fit a GPU
        )


class ShardInfo(NamedTuple):
    """The input slicing and all-reduce that a sharded linear layer's replacement must perform."""

    input_slice: slice | None = None  # this rank's columns, if the layer gets the full input
    reduce_group: Any = None  # the process group to all-reduce over

    @classmethod
    def from_layer(cls, layer: Any) -> "ShardInfo":
        if not isinstance(layer, layers.LinearAllreduce):
            return cls()
        if not isinstance(layer, layers.LmHeadLinearAllreduce):
            return cls(reduce_group=layer.mp_group)
        start = sum(layer._partition_sizes[: layer.tp_index])
        return cls(slice(start, start + layer.weight.shape[1]), layer.mp_group)


def create_lora_sharder(layer: Any) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """Return `shard_lora_weights` for `layer`, in a form that does not keep its weights alive."""
    if not isinstance(layer, SHARDED_LINEAR_TYPES):
        return partial(shard_lora_weights, None)
    skeleton = copy.copy(layer)
    skeleton._parameters = {
        name: None if parameter is None else torch.nn.Parameter(parameter.to("meta"), False)
        for name, parameter in layer._parameters.items()
    }
    return partial(shard_lora_weights, skeleton)


def shard_lora_weights(layer: Any, lora_a: Tensor, lora_b: Tensor) -> tuple[Tensor, Tensor]:
    """Shard LoRA weights so that `lora_b @ lora_a` is sharded like `layer`'s weight."""
    if isinstance(layer, SHARDED_LINEAR_TYPES):
        lora_a, lora_b = lora_a.clone(), lora_b.clone()
        layer._tp_partition([lora_a if isinstance(layer, layers.LinearAllreduce) else lora_b])
    return lora_a.contiguous(), lora_b.contiguous()
