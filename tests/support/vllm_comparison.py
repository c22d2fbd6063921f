"""Compares the sizing code with the installed vLLM's own reading of a `config.json`."""

import json
from pathlib import Path
from tempfile import mkdtemp

from llm_core.sizing.context_length import get_context_length, read_encoder_limits
from llm_core.sizing.dimensions import read_dimensions
from llm_core.sizing.hf_config import TEXT_CONFIG_DEFAULTS, UNCACHED_LAYER_TYPES

# vLLM derives nothing from transformers' default configuration of these.
UNDERIVABLE_TYPES = {"nemotron", "dots3_note", "deepseek_v4", "inkling2_loop", "muse_spark"}
# `inspect` gives no cache estimate: they have only a recurrent state.
UNSIZED_TYPES = {"mamba", "mamba2", "falcon_mamba"}
# vLLM's model code allocates another cache than its generic configuration describes.
CUSTOM_CACHE_TYPES = {
    *("minicpm3", "youtu", "sarvam_mla", "dots3_note_text"),
    *("inkling2", "inkling_mm_model", "inkling_text"),
}
LLAMA = {"model_type": "llama", "max_position_embeddings": 4096, "hidden_size": 512}
LLAMA |= {"num_attention_heads": 8, "num_hidden_layers": 2}
BERT = LLAMA | {"model_type": "bert", "max_position_embeddings": 512}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
LINEAR = {"rope_type": "linear", "factor": 8.0}
LONGROPE = {"type": "longrope", "short_factor": [1.0] * 32, "long_factor": [2.0] * 32}
GEMMA3_TEXT = {"model_type": "gemma3_text", "rope_scaling": LINEAR}
# Each is a config.json, and the model's other files.
CONTEXT_VARIANTS = [
    (LLAMA | {"rope_scaling": YARN}, {}),
    (LLAMA | {"rope_scaling": LINEAR}, {}),
    (LLAMA | {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, {}),
    (LLAMA | {"model_max_length": 9000}, {}),
    (LLAMA | {"seq_length": 8192}, {}),
    (LLAMA | {"max_sequence_length": 1024}, {}),
    (
        LLAMA
        | {
            "model_type": "phi3",
            "rope_scaling": LONGROPE,
            "original_max_position_embeddings": 1024,
        },
        {},
    ),
    ({"model_type": "gemma3", "text_config": GEMMA3_TEXT}, {}),
    *(
        ({"model_type": "llava", "text_config": {"model_type": name}}, {})
        for name in TEXT_CONFIG_DEFAULTS
    ),
    (BERT, {"sentence_bert_config.json": {"max_seq_length": 256}}),
    (
        BERT | {"position_embedding_type": "absolute"},
        {"tokenizer_config.json": {"model_max_length": 128}},
    ),
    (BERT, {"tokenizer_config.json": {"model_max_length": 128}}),
]


def find_differences(config, parent_directory, other_files=None):
    """Return a description of each value that differs between the project and vLLM."""
    from vllm.config.model import _get_and_verify_max_len
    from vllm.transformers_utils import config as vllm_files
    from vllm.transformers_utils import model_arch_config_convertor as convertors

    directory = Path(mkdtemp(dir=parent_directory))
    files = {"config.json": config, **(other_files or {})}
    for name, content in files.items():
        (directory / name).write_text(json.dumps(content))
    model_type = config["model_type"]
    hf_config = vllm_files.get_config(directory, trust_remote_code=False)
    text_config = hf_config.get_text_config()
    convertor = convertors.MODEL_ARCH_CONFIG_CONVERTORS.get(
        model_type, convertors.ModelArchConfigConvertorBase
    )(hf_config, text_config)
    is_absolute = getattr(hf_config, "position_embedding_type", "") == "absolute"
    context_length = _get_and_verify_max_len(
        text_config,
        convertor.convert(),
        tokenizer_config=files.get("tokenizer_config.json") if is_absolute else None,
        max_model_len=None,
        disable_sliding_window=False,
        sliding_window=None,
        encoder_config=vllm_files.get_sentence_transformer_tokenizer_config(str(directory)),
    )
    if model_type == "embedding_gemma2":
        context_length = min(context_length, 8192)  # in EmbeddingGemma2ModelConfig

    limits = read_encoder_limits(config, files, directory.joinpath)
    dimensions = read_dimensions(config)
    pairs = {"context": (get_context_length(config, "vllm", limits).default, context_length)}
    if model_type not in CUSTOM_CACHE_TYPES:
        expected = None if model_type in UNSIZED_TYPES else _count_cached_values(convertor)
        pairs["cached values per token"] = (
            dimensions and dimensions.count_kv_cache_values(1),
            expected,
        )
    return [
        f"{model_type}: {name} is {actual}, and {expected} in vLLM"
        for name, (actual, expected) in pairs.items()
        if actual != expected
    ]


def _count_cached_values(convertor):
    text_config = convertor.hf_text_config
    if per_layer_configs := convertor.get_per_layer_hf_configs():
        layers = [type(convertor)(*configs).convert_layer() for configs in per_layer_configs]
    else:
        layers = [convertor.convert()] * convertor.get_num_hidden_layers()
    layer_types = getattr(text_config, "layer_types", None) or ["full_attention"] * len(layers)
    owned_count = len(layers) - getattr(text_config, "num_kv_shared_layers", 0)
    return sum(
        (1 if layer.is_deepseek_mla else 2 * layer.total_num_kv_heads) * layer.head_size
        for layer, layer_type in zip(layers[:owned_count], layer_types, strict=False)
        if layer_type not in UNCACHED_LAYER_TYPES
    )


def assert_all_architectures_match(directory):
    """Check transformers' default configuration of each architecture in vLLM's registry."""
    from transformers.models.auto import modeling_auto
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING
    from vllm import ModelRegistry

    supported = set(ModelRegistry.get_supported_archs())
    architectures = {
        model_type: architecture
        for mapping in (
            modeling_auto.MODEL_MAPPING_NAMES,
            modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
            modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
        )
        for model_type, architecture in mapping.items()
        if architecture in supported and model_type not in UNDERIVABLE_TYPES
    }
    assert len(architectures) > 100
    # Built first, since vLLM replaces some of transformers' classes as it reads a file.
    configs = [
        json.loads(CONFIG_MAPPING[model_type]().to_json_string()) | {"architectures": [name]}
        for model_type, name in architectures.items()
    ]
    differences = [line for config in configs for line in find_differences(config, directory)]
    assert not differences, "\n".join(differences)


def assert_context_variants_match(directory):
    differences = [
        f"variant {index}, {line}"
        for index, (config, other_files) in enumerate(CONTEXT_VARIANTS)
        for line in find_differences(config, directory, other_files)
    ]
    assert not differences, "\n".join(differences)
