"""vLLM's Llama attention with ALiBi, dynamic NTK or linearly scaled rotary embeddings."""

from typing import Any

import torch
from transformers import ROPE_INIT_FUNCTIONS
from vllm.config import get_current_vllm_config
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.model_executor.layers.attention.attention import Attention
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding
from vllm.model_executor.models.llama import LlamaAttention

from llm_runtime.families.positions import DynamicNTKScaling, Tensor, compute_alibi_slopes


def build_rotary_embedding(config: Any) -> Any:
    """Build the rotary embedding that all layers share, or return None if vLLM's is correct."""
    if getattr(config, "alibi", False):
        return _IdentityRotaryEmbedding()
    context_length = config.max_position_embeddings
    if ntk_scaling := DynamicNTKScaling.from_config(config):
        return _DynamicNTKRotaryEmbedding(ntk_scaling, context_length)
    if (divisor := getattr(config, "position_divisor", 1)) != 1:
        inverse_frequencies, _ = ROPE_INIT_FUNCTIONS[config.rope_parameters["rope_type"]](config)
        return _build_rotary_from_angles(
            torch.outer(torch.arange(context_length).float() / divisor, inverse_frequencies)
        )
    return None


class MappedAttention(LlamaAttention):  # type: ignore[misc]
    def __init__(self, rotary_embedding: Any, *, config: Any, prefix: str, **options: Any) -> None:
        super().__init__(config=config, prefix=prefix, **options)
        self.rotary_emb = rotary_embedding
        if getattr(config, "alibi", False):
            slopes = compute_alibi_slopes(self.total_num_heads).split(self.num_heads)
            del get_current_vllm_config().compilation_config.static_forward_context[
                f"{prefix}.attn"
            ]
            self.attn = Attention(
                self.num_heads,
                self.head_dim,
                self.scaling,
                num_kv_heads=self.num_kv_heads,
                alibi_slopes=slopes[get_tensor_model_parallel_rank()].tolist(),
                cache_config=options["cache_config"],
                quant_config=options["quant_config"],
                prefix=f"{prefix}.attn",
            )


class _IdentityRotaryEmbedding(torch.nn.Module):  # type: ignore[misc]
    def forward(self, _positions: Tensor, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        return query, key


class _DynamicNTKRotaryEmbedding(torch.nn.Module):  # type: ignore[misc]
    """Concatenates one table per NTK step. A request's position offset selects its table."""

    def __init__(self, ntk_scaling: DynamicNTKScaling, context_length: int) -> None:
        super().__init__()
        self._ntk_scaling, self._context_length = ntk_scaling, context_length
        rows = torch.arange(self.get_position_offset(context_length) + context_length)
        positions, ntk_steps = rows % context_length, rows // context_length
        self.rotary_embedding = _build_rotary_from_angles(
            ntk_scaling.compute_angles(positions, ntk_steps)
        )
        self.register_buffer(
            "scales", ntk_scaling.compute_query_scales(positions), persistent=False
        )

    def get_position_offset(self, prompt_length: int) -> int:
        ntk_steps = self._ntk_scaling.compute_ntk_steps(torch.tensor(prompt_length, device="cpu"))
        return int(ntk_steps) * self._context_length

    def forward(self, positions: Tensor, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        query, key = self.rotary_embedding(positions, query, key)
        return query.mul_(self.scales[positions]), key


def _build_rotary_from_angles(angles: Tensor) -> Any:
    """Build vLLM's rotary embedding with a cos/sin cache from `angles`, one row per position."""
    head_size, dtype = 2 * angles.shape[1], torch.get_default_dtype()
    rotary_embedding = RotaryEmbedding(head_size, head_size, 1, 1, True, dtype)
    rotary_embedding.cos_sin_cache = torch.cat([angles.cos(), angles.sin()], dim=1).to(dtype)
    return rotary_embedding
