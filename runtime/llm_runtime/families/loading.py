"""Loads a model directory through transformers, applying its family mapping if it has one."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers

from llm_core.errors import LLMServiceError, ModelError, summarize_exception
from llm_core.model_files import architectures, model_directory
from llm_runtime.families import find_family_mapping
from llm_runtime.families.mapping import FamilyMapping
from llm_runtime.families.position_hooks import add_position_hooks
from llm_runtime.families.weights import NamedTensors, map_weights, read_weights
from llm_runtime.weight_loading.prefetch import prefetch_files


def load_config(
    directory: Path, *, trust_remote_code: bool, max_model_len: int | None = None
) -> Any:
    """Load the transformers config.

    `max_model_len` is MAX_MODEL_LEN, if set. Qwen 1 extends its context to it with dynamic NTK.
    """
    if mapping := find_family_mapping(directory, max_model_len):
        return build_mapped_config(mapping)
    source_options = _build_source_options(directory, trust_remote_code)
    with _translate_load_errors(directory, trust_remote_code):
        return transformers.AutoConfig.from_pretrained(directory, **source_options)


def build_mapped_config(mapping: FamilyMapping) -> Any:
    config = transformers.AutoConfig.for_model(**mapping.config)
    config.architectures = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__]
    return config


def load_weights(directory: Path) -> NamedTensors:
    """Yield the tensors one at a time, named for the model that `load_config` describes."""
    mapping = find_family_mapping(directory)
    return map_weights(read_weights(directory), mapping) if mapping else read_weights(directory)


def load_model(
    directory: Path,
    auto_class: Any = transformers.AutoModelForCausalLM,
    *,
    trust_remote_code: bool,
    max_model_len: int | None = None,
    **options: Any,
) -> Any:
    """Load the model, and reject a checkpoint with missing tensors.

    `options` are passed to `from_pretrained`. A mapped family always loads as a causal LM.
    """
    # By default, newer releases of transformers download kernels from the hub and run them.
    options |= {"output_loading_info": True, "use_kernels": False}
    prefetch_files(model_directory.list_weight_files(directory))  # transformers uses mmap
    with _translate_load_errors(directory, trust_remote_code):
        if mapping := find_family_mapping(directory, max_model_len):
            config, weights = build_mapped_config(mapping), dict(load_weights(directory))
            model, loading_info = getattr(transformers, config.architectures[0]).from_pretrained(
                None, config=config, state_dict=weights, **options
            )
            if unexpected_keys := sorted(loading_info["unexpected_keys"]):
                raise ModelError(
                    f"{directory} has {unexpected_keys[0]}, which its config.json does not define"
                )
            add_position_hooks(model)
        else:
            options |= _build_source_options(directory, trust_remote_code)
            model, loading_info = auto_class.from_pretrained(directory, **options)
    # transformers initializes missing tensors randomly. Embedding models never use their pooler.
    missing_keys = sorted(name for name in loading_info["missing_keys"] if "pooler." not in name)
    if missing_keys:
        raise ModelError(
            f"{directory} is not a complete {type(model).__name__}: it has no {missing_keys[0]}"
        )
    return model


@contextmanager
def _translate_load_errors(directory: Path, trust_remote_code: bool) -> Iterator[None]:
    try:
        yield
    except LLMServiceError:
        raise
    except Exception as error:  # transformers has no common base exception
        if "trust_remote_code" in str(error):
            raise architectures.build_remote_code_error(str(directory)) from error
        cause = describe_load_error(error, directory, trust_remote_code=trust_remote_code)
        raise ModelError(f"transformers cannot load {directory}: {cause}") from error


def describe_load_error(error: Exception, directory: Path, *, trust_remote_code: bool) -> str:
    """Summarize an error from loading a model or from its first forward pass."""
    config = model_directory.read_config(directory)
    summary = summarize_exception(error)
    if (
        trust_remote_code
        and config.get("auto_map")
        and not architectures.is_built_in_family(config)
    ):
        return f"{summary}; its own code may not run on this version of transformers"
    return summary


def _build_source_options(directory: Path, trust_remote_code: bool) -> dict[str, bool]:
    is_built_in = architectures.is_built_in_family(model_directory.read_config(directory))
    return {"local_files_only": True, "trust_remote_code": trust_remote_code and not is_built_in}
