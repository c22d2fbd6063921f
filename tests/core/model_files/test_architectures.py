import pytest

from llm_core.errors import ModelError
from llm_core.model_files.architectures import (
    check_engine_support,
    is_mapped_family,
    reject_raw_rwkv_checkpoint,
)

CHATGLM_1 = {"model_type": "chatglm", "inner_hidden_size": 16384, "quantization_bit": 4}


@pytest.mark.parametrize(
    ("config", "is_mapped"),
    [
        ({"model_type": "baichuan"}, True),
        ({"model_type": "chatglm", "quantization_bit": 0, "pre_seq_len": None}, True),
        ({"model_type": "qwen", "quantization_config": {"quant_method": "gptq"}}, True),
        ({"model_type": "llama", "architectures": ["AquilaForCausalLM"]}, True),
        ({"model_type": "chatglm", "padded_vocab_size": 151552}, False),
        ({"model_type": "internlm2", "auto_map": {}}, False),
        ({"model_type": ["qwen"], "architectures": 5}, False),
        ({}, False),
    ],
)
def test_engine_check_accepts_mapped_and_unlisted_families_on_both_engines(config, is_mapped):
    for engine in ("vllm", "deepspeed"):
        check_engine_support(config, engine, trust_remote_code=False)
    assert is_mapped_family(config) == is_mapped


@pytest.mark.parametrize("name", ["T5", "MPT", "RWKV"])
def test_engine_check_recommends_deepspeed_image_for_transformers_only_family(name):
    config = {"model_type": name.lower()}
    check_engine_support(config, "deepspeed", trust_remote_code=False)
    with pytest.raises(ModelError, match=f"{name} models; use the angel-deepspeed image"):
        check_engine_support(config, "vllm", trust_remote_code=True)


@pytest.mark.parametrize(
    ("config", "name"),
    [
        (CHATGLM_1, "ChatGLM 1"),
        ({"model_type": "yuan"}, "Yuan 2"),
        ({"model_type": "qwen", "visual": {"layers": 48}}, "Qwen-VL"),
        ({"model_type": "chatglm", "pre_seq_len": 128}, "P-tuning"),
        ({"model_type": "chatglm", "quantization_bit": 4}, "int4"),
    ],
)
def test_remote_code_family_requires_deepspeed_and_trust_remote_code(config, name):
    check_engine_support(config, "deepspeed", trust_remote_code=True)
    with pytest.raises(ModelError, match=f"{name}.*directory; set TRUST_REMOTE_CODE=1"):
        check_engine_support(config, "deepspeed", trust_remote_code=False)
    with pytest.raises(ModelError, match=f"{name}.*angel-deepspeed.*TRUST_REMOTE_CODE=1"):
        check_engine_support(config, "vllm", trust_remote_code=True)


def test_engine_check_rejects_mapped_family_in_unsplittable_quantized_format():
    config = {"model_type": "baichuan", "quantization_config": {"load_in_4bit": True}}
    with pytest.raises(ModelError, match="16-bit one with QUANTIZATION=ifq"):
        check_engine_support(config, "vllm", trust_remote_code=False)


def test_raw_checkpoint_error_includes_conversion_command(tmp_path):
    # tmp_path contains the test name, and any path with "rwkv" in it would match.
    (tmp_path / "consolidated.00.pth").touch()
    reject_raw_rwkv_checkpoint(tmp_path)
    (raw := tmp_path / "RWKV-4 Raven.pth").touch()
    for path in (raw, tmp_path):
        with pytest.raises(ModelError, match=f"llm_runtime.families.rwkv '{raw}' OUTPUT_DIRECTORY"):
            reject_raw_rwkv_checkpoint(path)
    (tmp_path / "config.json").touch()
    reject_raw_rwkv_checkpoint(tmp_path)
