"""Loads model families that vLLM and transformers do not support as equivalent Llama or Qwen2.

Each family's module builds a `FamilyMapping`: the equivalent config, the tensor renames and the
fused layers to split. Both engines apply it while loading (`weights`, `lora`), so nothing is
written to disk and the model's remote code never runs. `tokenizer` rebuilds the families' Python
tokenizers as fast ones, and `positions` implements the position encodings that Llama and Qwen2
lack.
"""

from collections.abc import Callable
from pathlib import Path

from llm_core.model_files import architectures, model_directory
from llm_core.model_files.file_io import read_optional_json
from llm_runtime.families import baichuan, chatglm, llama_variants, qwen
from llm_runtime.families.mapping import FamilyMapping, SourceCheckpoint

_MAPPING_BUILDERS: dict[str, Callable[[SourceCheckpoint], FamilyMapping]] = {
    "aquila": llama_variants.build_aquila_mapping,
    "baichuan": baichuan.build_mapping,
    "chatglm": chatglm.build_mapping,
    "internlm": llama_variants.build_internlm_mapping,
    "qwen": qwen.build_mapping,
}


def find_family_mapping(directory: Path, max_model_len: int | None = None) -> FamilyMapping | None:
    """Build the mapping for the model in `directory`, or return None if it needs none.

    `max_model_len` is MAX_MODEL_LEN, if set.
    """
    config = read_optional_json(directory / model_directory.CONFIG_FILE)
    if not architectures.is_mapped_family(config):
        return None
    return _MAPPING_BUILDERS[architectures.get_model_type(config)](
        SourceCheckpoint(directory, config, max_model_len)
    )
