"""llama.cpp's server, on a Q8_0 conversion of a Llama-layout model with SmolLM2's tokenizer."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import gguf
from safetensors.torch import load_file

from benchmarks.servers import Contender
from llm_core.model_files.file_io import read_json
from llm_runtime import hardware
from tests.support.binaries import ensure_binary
from tests.support.paths import CACHE_DIRECTORY


def build_llama_cpp_contender(model_directory: Path) -> Contender:
    return _build_contender("--model", str(_ensure_gguf(model_directory)))


def build_llama_cpp_router_contender(
    model_directory: Path, root: Path, names: Iterable[str]
) -> Contender:
    """Describe its multi-model server, with one of `names` loaded at a time."""
    root.mkdir()
    for name in names:
        (root / f"{name}.gguf").symlink_to(_ensure_gguf(model_directory))
    return _build_contender("--models-dir", str(root), "--models-max", "1")


def _build_contender(*model_flags: str) -> Contender:
    flags = (*model_flags, "--threads", str(hardware.get_cpu_count()), "--ctx-size", "4096")
    return Contender("llama.cpp Q8_0", (str(ensure_binary("llama-server")), *flags))


def _ensure_gguf(model_directory: Path) -> Path:
    gguf_path: Path = CACHE_DIRECTORY / "gguf" / f"{model_directory.name}.gguf"
    if not gguf_path.exists():
        gguf_path.parent.mkdir(parents=True, exist_ok=True)
        _convert_to_gguf(model_directory, partial := gguf_path.with_suffix(".partial"))
        partial.rename(gguf_path)
    return gguf_path


def _convert_to_gguf(model_directory: Path, path: Path) -> None:
    config = read_json(model_directory / "config.json")
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    _add_vocabulary(writer, model_directory)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    quantization_type = gguf.GGMLQuantizationType.Q8_0
    for name, tensor in load_file(model_directory / "model.safetensors").items():
        weight = tensor.float().numpy()
        if count := heads.get(name.split(".")[-2]):
            # llama.cpp rotates neighbouring pairs of a head, and transformers its two halves.
            weight = (
                weight.reshape(count, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
            )
        new_name = str(names.get_name(name, try_suffixes=[".weight"]))
        if weight.ndim == 2:
            writer.add_tensor(
                new_name, gguf.quantize(weight, quantization_type), raw_dtype=quantization_type
            )
        else:
            writer.add_tensor(new_name, weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_vocabulary(writer: Any, model_directory: Path) -> None:
    tokenizer = read_json(model_directory / "tokenizer.json")
    ids = tokenizer["model"]["vocab"]
    special = {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(ids, key=ids.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    token_types = gguf.TokenType
    writer.add_token_types(
        [token_types.CONTROL if token in special else token_types.NORMAL for token in tokens]
    )
    writer.add_add_bos_token(False)
    gguf.SpecialVocab(model_directory, load_merges=True).add_to_gguf(writer, quiet=True)
