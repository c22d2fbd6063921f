"""Qwen 1: Qwen2 with a fused QKV projection and dynamic NTK scaling."""

from typing import Any

from llm_runtime.families.mapping import FamilyMapping, SourceCheckpoint, build_row_ranges

_MAX_CONTEXT_LENGTH = 32_768
_RENAMES = {
    "transformer.wte.": "model.embed_tokens.",
    "transformer.h.": "model.layers.",
    "transformer.ln_f.": "model.norm.",
    ".ln_1.": ".input_layernorm.",
    ".ln_2.": ".post_attention_layernorm.",
    ".attn.c_proj.": ".self_attn.o_proj.",
    ".attn.": ".self_attn.",
    ".mlp.w1.": ".mlp.up_proj.",
    ".mlp.w2.": ".mlp.gate_proj.",
    ".mlp.c_proj.": ".mlp.down_proj.",
}


def build_mapping(source: SourceCheckpoint) -> FamilyMapping:
    """Build the mapping. Where a size has two keys, the second is from the August 2023 release."""
    source.require_values(no_bias=True, rotary_pct=1.0, scale_attn_weights=True)
    hidden_size = source.get_positive_int("hidden_size", "n_embd")
    head_count = source.get_positive_int("num_attention_heads", "n_head")
    config = {
        "model_type": "qwen2",
        "vocab_size": source.get_positive_int("vocab_size"),
        "hidden_size": hidden_size,
        "intermediate_size": source.get_positive_int("intermediate_size", "ffn_hidden_size") // 2,
        "num_hidden_layers": source.get_positive_int("num_hidden_layers", "n_layer"),
        "num_attention_heads": head_count,
        "num_key_value_heads": head_count,
        "rms_norm_eps": source.get_positive_float("layer_norm_epsilon", 1e-6),
        "rope_theta": source.get_positive_float("rotary_emb_base", 10_000),
        **source.get_passthrough_config("tie_word_embeddings"),
        **_build_context_config(source),
    }
    fused = {"c_attn": build_row_ranges(q_proj=hidden_size, k_proj=hidden_size, v_proj=hidden_size)}
    is_chat_model = source.generation_config.get("chat_format") == "chatml"
    return FamilyMapping(
        config, _RENAMES, fused, template="qwen-7b-chat" if is_chat_model else None
    )


def _build_context_config(source: SourceCheckpoint) -> dict[str, Any]:
    """Configure the context length, with `DynamicNTKScaling` only beyond the trained length."""
    trained_length = source.get_positive_int("seq_length")
    ntk, logn = (source.config.get(key, True) for key in ("use_dynamic_ntk", "use_logn_attn"))
    if not (ntk or logn):
        configured_length = source.get_positive_int(
            "max_position_embeddings", "n_positions", default=trained_length
        )
        return {"max_position_embeddings": max(trained_length, configured_length)}
    context_length = min(source.max_model_len or trained_length, _MAX_CONTEXT_LENGTH)
    if context_length <= trained_length:
        return {"max_position_embeddings": trained_length}
    ntk_scaling = {"trained_length": trained_length, "ntk": ntk, "logn": logn}
    return {"max_position_embeddings": context_length, "dynamic_ntk": ntk_scaling}
