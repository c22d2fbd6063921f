"""ChatGLM2 and ChatGLM3: Qwen2 with fused layers, and rotary embeddings on half of each head.

ChatGLM rotates adjacent pairs of a head's dimensions, while Qwen2 pairs the first half with the
second. Attention is invariant when queries and keys are permuted identically, so the rows of both
projections are reordered.
"""

from typing import Any

from llm_runtime.families.mapping import (
    FamilyMapping,
    FusedLayerRows,
    SourceCheckpoint,
    build_row_ranges,
)

_ROTARY_BASE = 10_000
_CHATGLM2_32K_ROPE_RATIO = 16
_RENAMES = {
    "transformer.embedding.word_embeddings.": "model.embed_tokens.",
    "transformer.encoder.layers.": "model.layers.",
    "transformer.encoder.final_layernorm.": "model.norm.",
    "transformer.output_layer.": "lm_head.",
    ".self_attention.dense.": ".self_attn.o_proj.",
    ".self_attention.": ".self_attn.",
    ".dense_4h_to_h.": ".down_proj.",
}


def build_mapping(source: SourceCheckpoint) -> FamilyMapping:
    source.require_values(
        add_bias_linear=False,
        add_qkv_bias=True,
        apply_residual_connection_post_layernorm=False,
        multi_query_attention=True,
        post_layer_norm=True,
        rmsnorm=True,
    )
    head_count = source.get_positive_int("num_attention_heads")
    kv_head_count = source.get_positive_int("multi_query_group_num")
    head_size = source.get_positive_int("kv_channels")
    intermediate_size = source.get_positive_int("ffn_hidden_size")
    config = {
        "model_type": "qwen2",
        "vocab_size": source.get_positive_int("padded_vocab_size"),
        "hidden_size": source.get_positive_int("hidden_size"),
        "intermediate_size": intermediate_size,
        "num_hidden_layers": source.get_positive_int("num_layers"),
        "num_attention_heads": head_count,
        "num_key_value_heads": kv_head_count,
        "head_dim": head_size,
        "max_position_embeddings": source.get_positive_int("seq_length"),
        "rms_norm_eps": source.get_positive_float("layernorm_epsilon", 1e-5),
        "rope_parameters": _build_rope_parameters(source),
        **source.get_passthrough_config(),
    }
    rows = build_row_ranges(
        q_proj=head_count * head_size,
        k_proj=kv_head_count * head_size,
        v_proj=kv_head_count * head_size,
    )
    reordered = {name: _deinterleave_rows(rows[name], head_size) for name in ("q_proj", "k_proj")}
    fused: FusedLayerRows = {
        "query_key_value": {**rows, **reordered},
        "dense_h_to_4h": build_row_ranges(gate_proj=intermediate_size, up_proj=intermediate_size),
    }
    has_chatglm3_name = "chatglm3" in str(source.config.get("_name_or_path")).lower()
    is_chatglm3 = source.search_remote_code(
        r"<\|user\|>", default=has_chatglm3_name, module="tokenization"
    )
    return FamilyMapping(
        config, _RENAMES, fused, template="chatglm3" if is_chatglm3 else "chatglm2"
    )


def _build_rope_parameters(source: SourceCheckpoint) -> dict[str, Any]:
    """Apply `rope_ratio`: ChatGLM2 divides positions by it, and ChatGLM3 multiplies the base."""
    ratio = source.get_positive_float("rope_ratio", 1)
    is_position_scaled = source.search_remote_code(
        r"/ self\.rope_ratio", default=ratio == _CHATGLM2_32K_ROPE_RATIO
    )
    base = _ROTARY_BASE if is_position_scaled else _ROTARY_BASE * ratio
    return {
        "rope_type": "proportional",
        "partial_rotary_factor": 0.5,
        # This rope_type divides exponents by the full head size, halving them; square the base.
        "rope_theta": float(base) ** 2,
        **({"factor": ratio} if is_position_scaled else {}),
    }


def _deinterleave_rows(rows: range, head_size: int) -> list[int]:
    heads = (rows[start : start + head_size] for start in range(0, len(rows), head_size))
    return [row for head in heads for row in (*head[::2], *head[1::2])]
