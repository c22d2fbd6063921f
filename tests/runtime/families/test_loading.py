"""Family mappings, loaded through transformers."""

import json

import pytest
import torch
import transformers

from llm_core.errors import ModelError
from llm_runtime.families import find_family_mapping, rwkv
from llm_runtime.families.cache_parameter import find_cache_parameter
from llm_runtime.families.loading import load_model
from llm_runtime.families.positions import compute_alibi_slopes
from llm_runtime.families.weights import map_weights
from tests.runtime.families import reference, source_checkpoints
from tests.runtime.families.source_checkpoints import CONTEXT_LENGTH, HIDDEN_SIZE, TOKEN_IDS
from tests.support.servers import create_symlink_copy
from tests.support.tiny_models import compute_reference_logprobs


def load_float32_model(directory, **options):
    return load_model(directory, trust_remote_code=True, dtype=torch.float32, **options)


def copy_with_overrides(source, directory, file="config.json", **overrides):
    content = json.loads((source / file).read_text()) | overrides
    (create_symlink_copy(source, directory) / file).unlink()
    (directory / file).write_text(json.dumps(content), "utf-8-sig")
    return directory


@pytest.mark.parametrize("name", source_checkpoints.CONFIGS)
def test_variant_logprobs_match_reference(get_checkpoint_directory, name):
    token_ids = (
        TOKEN_IDS[: source_checkpoints.TRAINED_LENGTH] if name.startswith("qwen") else TOKEN_IDS
    )
    logprobs = compute_reference_logprobs(
        load_float32_model(get_checkpoint_directory(name)), token_ids
    )
    assert logprobs == pytest.approx(reference.compute_logprobs(name, token_ids), abs=1e-3)


@torch.no_grad()
def test_alibi_distances_exclude_padding(get_checkpoint_directory):
    model = load_float32_model(get_checkpoint_directory("baichuan-13b"))
    mask = torch.tensor([[0, 0, 1, 1, 0, 0, 0, 1, 1, 1]])
    padded = model(torch.tensor([TOKEN_IDS[:10]]), attention_mask=mask).logits[mask.bool()]
    unpadded = model(torch.tensor([TOKEN_IDS[:10]])[mask.bool()][None]).logits[0]
    assert torch.allclose(padded, unpadded, atol=1e-4)


@pytest.mark.latest_transformers
@torch.no_grad()
def test_alibi_distances_include_cached_tokens(get_checkpoint_directory):
    model = load_float32_model(get_checkpoint_directory("baichuan-13b"))
    token_ids, cache_parameter = torch.tensor([TOKEN_IDS[:10]]), find_cache_parameter(model)
    cache = model(token_ids[:, :7], use_cache=True)[cache_parameter]
    logits = model(token_ids[:, 7:], **{cache_parameter: cache}).logits
    assert torch.allclose(logits, model(token_ids).logits[:, 7:], atol=1e-4)


@pytest.mark.latest_transformers
def test_model_loads_without_hub_kernels(get_checkpoint_directory):
    assert not load_float32_model(get_checkpoint_directory("baichuan-13b")).use_kernels


@pytest.mark.parametrize("head_count", [6, 32, 40])
def test_alibi_slopes_match_bloom(head_count):
    bloom = transformers.models.bloom.modeling_bloom
    biases = bloom.build_alibi_tensor(torch.ones(1, 2), head_count, torch.float32)
    assert torch.allclose(compute_alibi_slopes(head_count), biases[:, 0, 1])


def test_qwen_without_ntk_and_logn_uses_configured_length_unscaled(
    get_checkpoint_directory, tmp_path
):
    directory = copy_with_overrides(
        get_checkpoint_directory("qwen"), tmp_path, use_dynamic_ntk=False, use_logn_attn=False
    )
    config = find_family_mapping(directory).config
    assert config["max_position_embeddings"] == CONTEXT_LENGTH
    assert "dynamic_ntk" not in find_family_mapping(directory, CONTEXT_LENGTH).config


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("qwen", {"rotary_pct": 0.5}, "sets rotary_pct to 0.5"),
        ("qwen", {"rotary_emb_base": "1e4"}, "needs rotary_emb_base"),
        ("chatglm3", {"rmsnorm": False}, "sets rmsnorm to False"),
        ("chatglm3", {"rope_ratio": None, "num_layers": 3}, r"it has no model\.layers\.2"),
        ("chatglm3", {"multi_query_group_num": 3}, "query_key_value.*belong together"),
        ("baichuan-7b", {"hidden_size": "wide"}, "needs hidden_size to be a positive integer"),
        ("internlm", {"bias": False}, r"has model\.layers\.0.*bias.*does not define"),
    ],
)
def test_load_model_rejects_incompatible_config(
    get_checkpoint_directory, tmp_path, name, overrides, message
):
    with pytest.raises(ModelError, match=message):
        load_float32_model(
            copy_with_overrides(get_checkpoint_directory(name), tmp_path, **overrides)
        )


def test_map_weights_splits_packed_layers_by_column(get_checkpoint_directory):
    outputs, layer = torch.arange(3 * HIDDEN_SIZE, dtype=torch.int32), "transformer.h.0.attn.c_attn"
    gptq = {"qweight": outputs, "qzeros": outputs[::8], "scales": outputs.half()}
    weights = [(f"{layer}.{part}", columns.expand(4, -1)) for part, columns in gptq.items()]
    weights.append((f"{layer}.g_idx", outputs[:HIDDEN_SIZE]))
    split_tensors = dict(
        map_weights(weights, find_family_mapping(get_checkpoint_directory("qwen")))
    )
    k_proj = {
        part: split_tensors[f"model.layers.0.self_attn.k_proj.{part}"] for part in (*gptq, "g_idx")
    }
    expected_columns = list(range(HIDDEN_SIZE, 2 * HIDDEN_SIZE))
    assert k_proj["qweight"].tolist() == k_proj["scales"].tolist() == [expected_columns] * 4
    assert k_proj["qzeros"].tolist() == [expected_columns[::8]] * 4
    assert k_proj["g_idx"].equal(outputs[:HIDDEN_SIZE])


def test_convert_checkpoint_converts_rwkv4_and_rejects_later_versions(
    get_checkpoint_directory, tmp_path
):
    torch.manual_seed(0)
    config = transformers.RwkvConfig(vocab_size=258, hidden_size=32, num_hidden_layers=2)
    model = transformers.RwkvForCausalLM(config).eval()
    renames = {"rwkv.": "", "embeddings": "emb", "pre_ln": "ln0", "attention": "att"}
    renames |= {"feed_forward": "ffn", "_key": "_k", "_value": "_v", "_receptance": "_r"}
    raw_weights = model.state_dict()
    for transformers_name, raw_name in renames.items():
        raw_weights = {
            name.replace(transformers_name, raw_name): tensor
            for name, tensor in raw_weights.items()
        }
    torch.save(raw_weights, tmp_path / "rwkv.pth")
    source_checkpoints.write_tokenizer("aquila", tmp_path)
    rwkv.convert_checkpoint(tmp_path / "rwkv.pth", tmp_path / "new", str(tmp_path), 1024)
    converted = load_float32_model(tmp_path / "new")
    assert compute_reference_logprobs(converted, [5, 9, 200]) == compute_reference_logprobs(
        model, [5, 9, 200]
    )

    torch.save(raw_weights | {"blocks.0.att.ln_x.weight": torch.ones(32)}, tmp_path / "rwkv.pth")
    with pytest.raises(ModelError, match="not RWKV-4"):
        rwkv.convert_checkpoint(tmp_path / "rwkv.pth", tmp_path / "newer", str(tmp_path), 1024)
