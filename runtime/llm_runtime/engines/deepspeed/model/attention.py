"""Grouped-query attention that does not copy keys and values for each query head."""

from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from llm_runtime.quantization.int8 import Tensor

_IMPLEMENTATION_NAME = "grouped_sdpa"
_sdpa = AttentionInterface()["sdpa"]


def use_grouped_attention(model: Any) -> None:
    """Switch `model` to grouped SDPA if it supports that, or to eager if it soft-caps logits."""
    config = model.config.get_text_config()
    if getattr(config, "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # torch's kernel cannot cap the scores
    elif config._attn_implementation == "sdpa" and model.is_backend_compatible():
        model.set_attn_implementation(_IMPLEMENTATION_NAME)


def _compute_grouped_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor, **options: Any
) -> tuple[Tensor, None]:
    """Compute attention, passing each group's heads to torch as extra queries of one head."""
    batch_size, head_count, query_length, head_size = query.shape
    group_size, mask = head_count // key.shape[1], attention_mask
    if group_size == 1 or mask is None or mask.shape[1] > 1 or "position_bias" in options:
        return _sdpa(module, query, key, value, mask, **options)[0], None
    output = torch.nn.functional.scaled_dot_product_attention(
        query.reshape(batch_size, -1, group_size * query_length, head_size),
        key,
        value,
        attn_mask=mask if query_length == 1 else mask.repeat(1, 1, group_size, 1),
        scale=options.get("scaling"),
    )
    output = output.reshape(batch_size, head_count, query_length, -1)
    return output.transpose(1, 2).contiguous(), None


AttentionInterface.register(_IMPLEMENTATION_NAME, _compute_grouped_attention)
AttentionMaskInterface.register(_IMPLEMENTATION_NAME, AttentionMaskInterface()["sdpa"])
