"""Loads the families of `llm_runtime.families` in vLLM, for the engine and vLLM's own server.

`configure_engine_args` detects a mapped family and registers a config parser and a tokenizer
(`loaders`), and a subclass of vLLM's Llama that maps weights while loading (`model`). An
environment variable makes vLLM's child processes register them too. Other models use unmodified
vLLM.
"""

import os
from pathlib import Path
from typing import Any

from llm_core.model_files import architectures, model_directory
from llm_core.model_files.file_io import read_optional_json
from llm_runtime.families import find_family_mapping
from llm_runtime.families.tokenizer import has_family_tokenizer

ARCHITECTURE = "MappedForCausalLM"
_TOKENIZER_MODE = "llmservice"
# Inherited by vLLM's child processes. When it is unset, they skip the imports and registration.
_ENABLED_VARIABLE = "LLMSERVICE_MAPS"


def register_families() -> None:
    """Register the model, config parser and tokenizer with vLLM in this process, if enabled."""
    from vllm import ModelRegistry

    if _ENABLED_VARIABLE not in os.environ or ARCHITECTURE in ModelRegistry.models:
        return
    from vllm.renderers.registry import RENDERER_REGISTRY
    from vllm.tokenizers.registry import TokenizerRegistry
    from vllm.transformers_utils.config import _CONFIG_FORMAT_TO_CONFIG_PARSER

    from llm_runtime.engines.vllm.mapped_families import loaders, model

    ModelRegistry.register_model(ARCHITECTURE, model.MappedForCausalLM)
    # Replace "hf" instead of adding a format: vLLM rereads the config as "hf" for the tokenizer.
    _CONFIG_FORMAT_TO_CONFIG_PARSER["hf"] = loaders.MappedConfigParser
    TokenizerRegistry.register(_TOKENIZER_MODE, loaders.__name__, loaders.MappedTokenizer.__name__)
    RENDERER_REGISTRY.renderers[_TOKENIZER_MODE] = RENDERER_REGISTRY.renderers["hf"]


def configure_engine_args(args: Any) -> None:
    """Update vLLM's `EngineArgs` for the local model directory `args.model`.

    If vLLM does not support the model, the error names the engine that does.
    """
    directory = Path(args.model)
    config = read_optional_json(directory / model_directory.CONFIG_FILE)
    architectures.check_engine_support(config, "vllm", trust_remote_code=args.trust_remote_code)
    mapping = find_family_mapping(directory, args.max_model_len)
    if mapping:
        args.trust_remote_code = False  # legacy commands set it, but that code is incompatible
        if "dynamic_ntk" in mapping.config:
            _configure_dynamic_ntk(args, mapping.config)
    else:
        _reject_untrusted_remote_code(config, args)
    needs_tokenizer = has_family_tokenizer(Path(args.tokenizer or args.model))
    if needs_tokenizer and args.tokenizer_mode in ("auto", "slow"):
        args.tokenizer_mode = _TOKENIZER_MODE
    if mapping or needs_tokenizer:
        os.environ[_ENABLED_VARIABLE] = "1"
        register_families()


def _configure_dynamic_ntk(args: Any, config: dict[str, Any]) -> None:
    args.hf_overrides = {
        "max_position_embeddings": config["max_position_embeddings"],
        "dynamic_ntk": config["dynamic_ntk"],
        # Makes vLLM call `get_mrope_input_positions` with each request's prompt.
        "mrope_section": [1],
        **args.hf_overrides,
    }
    if config["dynamic_ntk"]["ntk"]:
        args.enable_prefix_caching = False  # a prefix's keys depend on the whole prompt's length


def _reject_untrusted_remote_code(config: dict[str, Any], args: Any) -> None:
    from vllm import ModelRegistry

    architecture_names = config.get("architectures") or ()
    if "auto_map" not in config or not architecture_names or args.trust_remote_code:
        return
    from transformers import CONFIG_MAPPING

    is_known = any(name in ModelRegistry.models for name in architecture_names)
    if not is_known and config.get("model_type") not in CONFIG_MAPPING:
        raise architectures.build_remote_code_error(architecture_names[0], "vllm")
