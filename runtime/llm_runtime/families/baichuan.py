"""Baichuan and Baichuan2: Llama with a fused QKV projection.

The 13B models use ALiBi instead of rotary embeddings, and Baichuan2 normalizes each row of its LM
head to unit length. `config.json` records neither.
"""

from llm_runtime.families.llama_variants import build_llama_config
from llm_runtime.families.mapping import FamilyMapping, SourceCheckpoint, build_row_ranges

_13B_HIDDEN_SIZE = 5120
_BAICHUAN2_VOCABULARY_SIZE = 125_696


def build_mapping(source: SourceCheckpoint) -> FamilyMapping:
    config = build_llama_config(source)
    hidden_size = config["hidden_size"]
    is_13b = hidden_size == _13B_HIDDEN_SIZE or "max_position_embeddings" not in source.config
    has_baichuan2_vocabulary = config["vocab_size"] >= _BAICHUAN2_VOCABULARY_SIZE
    is_baichuan2 = source.search_remote_code(
        r"lm_head = NormHead\(", default=has_baichuan2_vocabulary
    )
    template = "baichuan2-chat" if is_baichuan2 else "baichuan-chat"
    return FamilyMapping(
        config | {"alibi": source.search_remote_code(r"def \w*alibi", default=is_13b)},
        fused_layers={
            "W_pack": build_row_ranges(q_proj=hidden_size, k_proj=hidden_size, v_proj=hidden_size)
        },
        should_normalize_lm_head=is_baichuan2,
        template=template if "user_token_id" in source.generation_config else None,
    )
