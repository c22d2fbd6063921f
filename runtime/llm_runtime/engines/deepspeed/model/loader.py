"""Loads a model directory with the matching transformers auto class and dtype."""

from pathlib import Path
from typing import Any

import torch
import transformers

from llm_core.errors import SettingError
from llm_core.model_files.architectures import is_cross_encoder
from llm_core.settings import Settings
from llm_core.sizing.context_length import MODULES_FILE
from llm_core.sizing.precision import get_default_gpu_dtype, get_requested_dtype
from llm_runtime.engines.cpu_precision import get_default_cpu_dtype
from llm_runtime.engines.deepspeed.model.sharded_model import ShardedModel
from llm_runtime.engines.interface import AdapterRef, EngineConfig
from llm_runtime.families import find_family_mapping
from llm_runtime.families.loading import load_config, load_model

_EMBEDDING_CLASS_SUFFIXES = ("Model", "ForMaskedLM")


def _read_config(engine_config: EngineConfig, settings: Settings) -> Any:
    config = load_config(
        Path(engine_config.model_directory),
        trust_remote_code=settings.trust_remote_code,
        max_model_len=settings.max_model_len,
    )
    text_config = config.get_text_config()
    kv_head_count = getattr(text_config, "num_key_value_heads", None) or getattr(
        text_config, "num_attention_heads", 1
    )
    if engine_config.tensor_parallel_size > kv_head_count:
        raise SettingError(
            f"TP={engine_config.tensor_parallel_size} exceeds the model's key-value head count of "
            f"{kv_head_count}; lower it, and use WORKER_NUM for the other GPUs"
        )
    return config


def load_sharded_model(
    engine_config: EngineConfig, settings: Settings, device: str
) -> ShardedModel:
    directory, config = Path(engine_config.model_directory), _read_config(engine_config, settings)
    dtype, int8 = _choose_dtype(config, settings, device), settings.ds_dtype == "int8"
    module = load_model(
        directory,
        _choose_auto_class(directory, config),
        trust_remote_code=settings.trust_remote_code,
        max_model_len=settings.max_model_len,
        # For int8, each layer is upcast only while it is quantized.
        dtype="auto" if int8 and dtype is torch.float32 else dtype,
    )
    if config.model_type == "rwkv":
        module.config.rescale_every = 0  # it would rescale weights in place, after they are packed
    model = ShardedModel(
        module,
        device=device,
        dtype=dtype,
        int8=int8,
        mapping=find_family_mapping(directory),
        rank_count=engine_config.tensor_parallel_size,
    )
    # Now, so that the KV cache is sized from the memory that they leave.
    for name, path in engine_config.adapters.items() if engine_config.preloads_adapters else ():
        model.adapters.load(AdapterRef.from_directory(name, Path(path)))
    return model


def _choose_dtype(config: Any, settings: Settings, device: str) -> torch.dtype:
    name = get_requested_dtype(settings)
    if name == "auto":
        return config.dtype or torch.float32
    if name is None and device == "cpu":
        name = get_default_cpu_dtype(is_quantized=settings.ds_dtype == "int8")
    elif name is None:
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
        name = get_default_gpu_dtype(config.to_dict(), has_bfloat16=has_bfloat16)
    return getattr(torch, name)


def _choose_auto_class(directory: Path, config: Any) -> Any:
    if is_cross_encoder(config.to_dict()):
        return transformers.AutoModelForSequenceClassification
    if (directory / MODULES_FILE).exists():
        return transformers.AutoModel
    if auto_map := getattr(config, "auto_map", None):
        for name in ("AutoModelForCausalLM", "AutoModelForSeq2SeqLM"):
            if name in auto_map:
                return getattr(transformers, name)
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    name = (config.architectures or [""])[0]
    has_lm_head = name.endswith("LMHeadModel")
    is_embedding_model = name.endswith(_EMBEDDING_CLASS_SUFFIXES) and not has_lm_head
    return transformers.AutoModel if is_embedding_model else transformers.AutoModelForCausalLM
