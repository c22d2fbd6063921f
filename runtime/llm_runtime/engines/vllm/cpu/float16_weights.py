"""Makes vLLM's linear layers use the kernel that keeps weights in 16 bits."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from vllm.model_executor.layers import utils as layer_utils
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from llm_runtime.engines.cpu_precision import can_pack_as_float16, create_float16_matmul


@contextlib.contextmanager
def pack_weights_as_float16() -> Iterator[None]:
    """Pack the layers that load within the block, if float16 represents their weights.

    This replaces vLLM's CPU GEMM dispatch, and falls back to it for all other layers.
    """
    upstream_dispatch = layer_utils.dispatch_cpu_unquantized_gemm
    embeddings: list[VocabParallelEmbedding] = []
    has_head = False
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        futures = []

        def dispatch_gemm(layer: Any, remove_weight: bool) -> None:
            nonlocal has_head
            has_head |= isinstance(layer, ParallelLMHead)
            if type(layer) is VocabParallelEmbedding:
                layer.cpu_linear = torch.nn.functional.linear
                embeddings.append(layer)
            else:
                submit_layer(layer, remove_weight)

        def submit_layer(layer: Any, remove_weight: bool) -> None:
            weight = layer.weight.data
            if not can_pack_as_float16(weight):
                upstream_dispatch(layer, remove_weight)
                return
            futures.append(pool.submit(_pack_layer, layer, weight))
            if remove_weight:
                layer.weight = torch.nn.Parameter(weight.new_empty(0), requires_grad=False)

        layer_utils.dispatch_cpu_unquantized_gemm = dispatch_gemm
        try:
            yield
        finally:
            layer_utils.dispatch_cpu_unquantized_gemm = upstream_dispatch
        # vLLM packs a copy of every embedding, but only a model with no head multiplies by it.
        for layer in () if has_head else embeddings:
            submit_layer(layer, remove_weight=False)
    for future in futures:
        future.result()


def _pack_layer(layer: Any, weight: Any) -> None:
    matmul = create_float16_matmul(weight)

    def linear(x: Any, _weight: Any, bias: Any) -> Any:
        product = matmul(x)
        return product if bias is None else product.add_(bias)

    layer.cpu_linear = linear
