"""Adds ALiBi or dynamic NTK scaling to a transformers model whose config enables it.

Hooks remain in effect when linear layers are replaced with sharded, quantized or LoRA layers.
"""

from functools import partial
from typing import Any

import torch
from transformers.masking_utils import create_causal_mask

from llm_runtime.families.cache_parameter import find_cache_parameter
from llm_runtime.families.positions import DynamicNTKScaling, Tensor, compute_alibi_slopes

type _Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def add_position_hooks(model: Any) -> None:
    """Install the hooks on `model`.

    With dynamic NTK, its forward pass then requires `prompt_lengths`, which must broadcast to
    `position_ids`.
    """
    decoder = model.base_model
    if model.config.model_type == "llama" and getattr(model.config, "alibi", False):
        decoder.rotary_emb.register_forward_hook(_disable_rotary_embedding)
        add_alibi = partial(_add_alibi_to_mask, find_cache_parameter(decoder))
        decoder.register_forward_pre_hook(add_alibi, with_kwargs=True)
    if ntk_scaling := DynamicNTKScaling.from_config(model.config):
        for layer in decoder.layers:
            attention = layer.self_attn
            attention.forward = partial(_attend_with_dynamic_ntk, attention, ntk_scaling)


def _disable_rotary_embedding(
    _module: Any, _args: Any, rotation: tuple[Tensor, Tensor]
) -> tuple[Tensor, Tensor]:
    cos, sin = rotation
    return torch.ones_like(cos), torch.zeros_like(sin)


def _add_alibi_to_mask(
    cache_parameter: str, decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> _Arguments:
    input_embeddings = kwargs.get("inputs_embeds")
    if input_embeddings is None:
        input_embeddings = decoder.embed_tokens(args[0] if args else kwargs["input_ids"])
    mask = create_causal_mask(
        decoder.config,
        input_embeddings,
        kwargs.get("attention_mask"),
        kwargs.get(cache_parameter),
        allow_is_causal_skip=False,
    )
    visible = mask if mask.dtype is torch.bool else mask == 0
    # Counting visible keys gives correct distances wherever the cache contains padding.
    distances = visible.sum(-1, keepdim=True) - visible.cumsum(-1)
    slopes = _get_local_alibi_slopes(decoder.config.num_attention_heads, input_embeddings.device)
    bias = (-slopes[:, None, None] * distances).to(input_embeddings.dtype)
    bias.masked_fill_(~visible, torch.finfo(bias.dtype).min)
    return args, kwargs | {"attention_mask": bias}


def _get_local_alibi_slopes(head_count: int, device: Any) -> Tensor:
    """Return the slopes of this tensor-parallel rank's contiguous shard of the heads."""
    slopes = compute_alibi_slopes(head_count, device)
    if not torch.distributed.is_initialized():
        return slopes
    return slopes.chunk(torch.distributed.get_world_size())[torch.distributed.get_rank()]


def _attend_with_dynamic_ntk(
    attention: Any, ntk_scaling: DynamicNTKScaling, *, hidden_states: Tensor, **kwargs: Any
) -> Any:
    positions, dtype = kwargs["position_ids"], hidden_states.dtype
    ntk_steps = ntk_scaling.compute_ntk_steps(kwargs.pop("prompt_lengths"))
    angles = ntk_scaling.compute_angles(positions, ntk_steps).tile(2)
    kwargs["position_embeddings"] = angles.cos().to(dtype), angles.sin().to(dtype)
    scales = ntk_scaling.compute_query_scales(positions).to(dtype)
    with attention.q_proj.register_forward_hook(lambda _layer, _args, query: query * scales):
        return type(attention).forward(attention, hidden_states, **kwargs)
