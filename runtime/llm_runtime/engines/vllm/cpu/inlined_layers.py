"""Runs a Llama-style decoder layer as an inlined sequence of vLLM and torch kernels.

In eager mode such a layer calls a dozen modules and about forty operators, and on a CPU that
dispatch overhead takes as long as the arithmetic. Compilation removes it too, but takes a minute.
"""

from collections.abc import Callable
from typing import Any

import torch
from vllm.model_executor.layers.attention.attention import Attention, get_attention_context
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackendImpl

Tensor = Any

# Matched by exact class name, since a subclass may override `forward`.
_DECODER_LAYER_CLASSES = {"LlamaDecoderLayer", "Qwen2DecoderLayer", "Qwen3DecoderLayer"}
_ATTENTION_CLASSES = {"LlamaAttention", "Qwen2Attention", "Qwen3Attention"}
_MLP_CLASSES = {"LlamaMLP", "Qwen2MLP"}


def inline_decoder_layers(model: Any) -> None:
    """Replace `forward` of each Llama-style decoder layer in `model` with the inlined version."""
    for layer in model.modules():
        if _is_llama_style_layer(layer):
            layer.forward = _build_inlined_forward(layer)


def _get_kernel(name: str) -> Any:
    """Return one of vLLM's C++ operators, without the Python wrappers that cost more than it."""
    return getattr(torch.ops._C, name).default._op


def _is_llama_style_layer(layer: Any) -> bool:
    return (
        type(layer).__name__ in _DECODER_LAYER_CLASSES
        and type(layer.self_attn).__name__ in _ATTENTION_CLASSES
        and type(layer.mlp).__name__ in _MLP_CLASSES
        and type(layer.input_layernorm).__name__ == "RMSNorm"
        and type(attention := layer.self_attn.attn) is Attention
        and type(attention.impl) is CPUAttentionBackendImpl
        and attention.impl.attn_type == "decoder"
        and attention.kv_cache_dtype == "auto"
        and attention.kv_sharing_target_layer_name is None
    )


def _build_inlined_forward(layer: Any) -> Callable[..., tuple[Tensor, Tensor]]:
    add_and_normalize = _get_kernel("fused_add_rms_norm")
    silu = torch.nn.functional.silu  # with the multiply, still faster than vLLM's fused kernel
    attend = _build_inlined_attention(layer.self_attn)
    project_gate_up = _build_projection(layer.mlp.gate_up_proj)
    project_down = _build_projection(layer.mlp.down_proj)
    input_norm, post_attention_norm = (
        (norm.weight.data, norm.variance_epsilon)
        for norm in (layer.input_layernorm, layer.post_attention_layernorm)
    )

    def forward(
        positions: Tensor, hidden_states: Tensor, residual: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        if residual is None:  # the first layer must not overwrite the caller's input
            hidden_states, residual = hidden_states.clone(), torch.zeros_like(hidden_states)
        add_and_normalize(hidden_states, residual, *input_norm)
        hidden = attend(positions, hidden_states)
        add_and_normalize(hidden, residual, *post_attention_norm)
        gate, up = project_gate_up(hidden).chunk(2, 1)
        return project_down(silu(gate).mul_(up)), residual

    return forward


def _build_inlined_attention(attention: Any) -> Callable[[Tensor, Tensor], Tensor]:
    write_kv_cache = _get_kernel("cpu_attn_reshape_and_cache")
    attention_kernel = _get_kernel("cpu_attention_with_kv_cache")
    get_context = get_attention_context
    project_in = _build_projection(attention.qkv_proj)
    project_out = _build_projection(attention.o_proj)
    encode_positions = _build_position_encoder(attention)
    name, impl, head_size = (
        attention.attn.layer_name,
        attention.attn.impl,
        attention.head_dim,
    )
    qkv_sizes = (attention.q_size, attention.kv_size, attention.kv_size)
    last_kv_cache, keys, values = None, None, None

    def attend(positions: Tensor, hidden: Tensor) -> Tensor:
        nonlocal last_kv_cache, keys, values
        metadata, layer, cache, slots = get_context(name)
        if metadata is None:  # a warm-up, with no cache yet
            return attention(positions, hidden)
        if cache is not last_kv_cache:
            block_count, kv_head_count, block_size, _ = cache.shape
            keys, values = cache.view(block_count, kv_head_count, 2 * block_size, -1).chunk(
                2, dim=2
            )
            last_kv_cache = cache
        query, key, value = project_in(hidden).split_with_sizes(qkv_sizes, 1)
        query, key = encode_positions(positions, query, key)
        token_count = hidden.shape[0]
        per_head_shape = (token_count, -1, head_size)
        query, key, value = (
            query.view(per_head_shape),
            key.view(per_head_shape),
            value.view(per_head_shape),
        )
        write_kv_cache(key, value, keys, values, slots, layer.isa)
        output = query.new_empty(query.shape)
        attention_kernel(
            query, keys, values, output, metadata.query_start_loc, metadata.seq_lens, impl.scale,
            metadata.causal, impl.alibi_slopes, impl.sliding_window, metadata.block_table,
            impl.logits_soft_cap, metadata.scheduler_metadata, impl.sinks, metadata.dynamic_causal,
        )  # fmt: skip
        return project_out(output.view(token_count, -1))

    return attend


def _build_position_encoder(
    attention: Any,
) -> Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]:
    rope = attention.rotary_emb
    rotate = _get_kernel("rotary_embedding")
    is_standard_rope = type(rope).forward_cpu is RotaryEmbedding.forward_cpu
    rope_args = (
        (rope.head_size, rope.cos_sin_cache, rope.is_neox_style) if is_standard_rope else None
    )
    has_norms = hasattr(attention, "q_norm")

    def normalize_heads(norm: Any, heads: Tensor) -> Tensor:
        return norm(heads.unflatten(1, (-1, attention.head_dim))).flatten(1)

    def encode_positions(positions: Tensor, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        if has_norms:
            query, key = (
                normalize_heads(attention.q_norm, query),
                normalize_heads(attention.k_norm, key),
            )
        if rope_args is None:
            query, key = rope(positions, query, key)
        else:
            rotate(positions, query, key, *rope_args)
        return query, key

    return encode_positions


def _build_projection(linear: Any) -> Callable[[Tensor], Tensor]:
    """Return a direct call to `linear`'s kernel, unless it has adapters or several ranks."""
    # Not `hasattr`: a LoRA wrapper forwards attribute lookups to its base layer.
    if "cpu_linear" in vars(linear) and linear.tp_size == 1:
        kernel, weight, bias = linear.cpu_linear, linear.weight, linear.bias
        return lambda x: kernel(x, weight, bias)
    return lambda x: linear(x)[0]
