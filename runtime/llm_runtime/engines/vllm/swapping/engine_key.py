"""Decides which models can share an engine. The server process runs this, without vLLM."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from llm_core.model_files import lora, model_directory
from llm_core.model_files.file_io import read_optional_json
from llm_runtime.engines.interface import EngineConfig
from llm_runtime.engines.vllm.parser_selection import choose_parsers

# Only the server process reads these.
_SERVER_SETTINGS = {
    *("model_path", "model_id", "base_model_path", "adapter"),
    *("conv_template", "seed", "allowed_image_hosts"),
}
_INFORMATIONAL_KEYS = {
    *("_name_or_path", "transformers_version", "transformers.js_config", "unsloth_version"),
    *("use_cache", "initializer_range"),
}
# An encoder may derive its positions from these. A decoder gets them from its tokenizer's state.
_TOKEN_ID_KEYS = {"bos_token_id", "eos_token_id", "pad_token_id"}
# Files other than config.json that vLLM reads once, when it builds the model or its processor.
_ENGINE_FILE_PATTERNS = (
    *("*.py", "*processor_config.json", "*quant*config.json", "params.json"),
    *("modules.json", "sentence_*config.json", "[0-9]_*/*.json", "[0-9]_*/*.safetensors"),
    "[0-9]_*/*.bin",
)


def compute_engine_key(engine_config: EngineConfig) -> str:
    """Hash everything that an engine fixes at startup."""
    directory, settings = Path(engine_config.model_directory), engine_config.settings
    config = _read_normalized_config(directory)
    is_decoder = any("ForCausalLM" in str(name) for name in config.get("architectures") or ())
    ignored_keys = _INFORMATIONAL_KEYS | (_TOKEN_ID_KEYS if is_decoder else set())
    tokenizer_directory = Path(engine_config.tokenizer_directory)
    tokenizer_names = model_directory.list_file_names(tokenizer_directory)
    tokenizer_config = read_optional_json(tokenizer_directory / "tokenizer_config.json")
    inputs = [
        {name: value for name, value in settings.items() if name not in _SERVER_SETTINGS},
        {key: value for key, value in config.items() if key not in ignored_keys},
        _read_tensor_shapes(directory),
        _hash_engine_files(directory),
        (directory / model_directory.SMOOTHQUANT_FILE).exists(),
        # These select vLLM's tokenizer mode, and an encoder's context length.
        [name in tokenizer_names for name in ("tokenizer.json", "tekken.json")],
        None if is_decoder else tokenizer_config.get("model_max_length"),
        choose_parsers(engine_config.chat_template, settings["engine_args"]).reasoning_parser,
        _describe_lora_buffers(engine_config),
    ]
    return hashlib.sha256(json.dumps(inputs, sort_keys=True, default=str).encode()).hexdigest()


def _read_normalized_config(directory: Path) -> dict[str, Any]:
    """Fill in the defaults, since each release of transformers saves a different set of keys."""
    from transformers import CONFIG_MAPPING

    config = model_directory.read_config(directory)
    with suppress(Exception):  # a model with its own code is compared as written
        config_class = CONFIG_MAPPING[config["model_type"]]
        config = json.loads(config_class.from_dict(config).to_json_string(use_diff=False))
    return config


def _read_tensor_shapes(directory: Path) -> dict[str, Any]:
    return {
        name: [tensor.get("dtype"), tensor.get("shape")]
        for path in model_directory.list_weight_files(directory)
        if path.suffix == ".safetensors"
        for name, tensor in model_directory.read_safetensors_header(path).tensors.items()
    }


def _hash_engine_files(directory: Path) -> dict[str, str]:
    return {
        str(path.relative_to(directory)): hashlib.sha256(path.read_bytes()).hexdigest()
        for pattern in _ENGINE_FILE_PATTERNS
        for path in directory.glob(pattern)
    }


def _describe_lora_buffers(engine_config: EngineConfig) -> tuple[int, int, bool]:
    """With MAX_LORA_RANK every engine has buffers, so models with and without adapters share it."""
    configs = [
        read_optional_json(Path(path, model_directory.ADAPTER_CONFIG_FILE))
        for path in engine_config.adapters.values()
    ]
    reserved_rank = engine_config.settings["max_lora_rank"] or 0
    return (
        lora.round_up_vllm_rank(max([reserved_rank, *map(lora.get_rank, configs)])),
        0 if reserved_rank else len(configs),
        any(map(lora.targets_embeddings, configs)),
    )
