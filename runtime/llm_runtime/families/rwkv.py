"""Converts a raw RWKV-4 checkpoint to a model directory: `python -m llm_runtime.families.rwkv`."""

import argparse
import pickle
import sys
from pathlib import Path
from typing import Any

from llm_core.errors import LLMServiceError, ModelError
from llm_runtime.torch_libraries import block_incompatible_torch_libraries

_RENAMES = {
    "rwkv.emb.": "rwkv.embeddings.",
    "rwkv.head.": "head.",
    ".ln0.": ".pre_ln.",
    ".att.": ".attention.",
    ".ffn.": ".feed_forward.",
}
_TIME_MIX_RENAMES = {
    f"time_mix_{name[0]}": f"time_mix_{name}" for name in ("key", "value", "receptance")
}


def convert_checkpoint(
    checkpoint: Path, directory: Path, tokenizer_source: str, context_length: int
) -> None:
    block_incompatible_torch_libraries()
    import torch
    import transformers

    if directory.exists() and any(directory.iterdir()):
        raise ModelError(f"{directory} is not empty; specify a new output directory")
    raw_weights = torch.load(checkpoint, map_location="cpu", weights_only=True)
    if "blocks.0.att.time_first" not in raw_weights or "blocks.0.att.ln_x.weight" in raw_weights:
        raise ModelError(f"{checkpoint} is not RWKV-4, the only version that transformers supports")
    vocabulary_size, hidden_size = raw_weights["emb.weight"].shape
    config = transformers.RwkvConfig(
        vocab_size=vocabulary_size,
        hidden_size=hidden_size,
        intermediate_size=len(raw_weights["blocks.0.ffn.key.weight"]),
        num_hidden_layers=sum(name.endswith(".att.time_first") for name in raw_weights),
        context_length=context_length,
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_source)
    if len(tokenizer) > vocabulary_size or len(tokenizer) < 0.9 * vocabulary_size:
        raise ModelError(
            f"{checkpoint} has {vocabulary_size} tokens, but {tokenizer_source} has "
            f"{len(tokenizer)}; set --tokenizer to the model's tokenizer"
        )
    weights: dict[str, Any] = {_rename_tensor(name): tensor for name, tensor in raw_weights.items()}
    model = transformers.RwkvForCausalLM.from_pretrained(
        None, config=config, state_dict=weights, use_kernels=False
    )
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)


def _rename_tensor(raw_name: str) -> str:
    module, _, parameter = f"rwkv.{raw_name}".rpartition(".")
    name = f"{module}.{_TIME_MIX_RENAMES.get(parameter, parameter)}"
    for old, new in _RENAMES.items():
        name = name.replace(old, new)
    return name


def main() -> None:
    parser = argparse.ArgumentParser(description="Converts a raw RWKV-4 .pth to a model directory.")
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument(
        "--tokenizer", default="EleutherAI/gpt-neox-20b", help="directory or Hub id"
    )
    parser.add_argument(
        "--context",
        type=int,
        default=1024,
        help="context length (ctx in the checkpoint's file name)",
    )
    args = parser.parse_args()
    try:
        convert_checkpoint(args.checkpoint, args.output_directory, args.tokenizer, args.context)
    except (LLMServiceError, OSError, pickle.UnpicklingError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
