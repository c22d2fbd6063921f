"""Tiny random models with each family's original files, config keys and tensor names."""

import base64
import io
import json
import re
from functools import cache

import numpy as np
import sentencepiece
import torch
from safetensors.torch import save_file

VOCABULARY_SIZE = 512
HIDDEN_SIZE = 192
INTERMEDIATE_SIZE = 256
LAYER_COUNT = 2
HEAD_COUNT = 6  # not a power of two, like Baichuan 13B's 40
KV_HEAD_COUNT = 2
HEAD_SIZE = 32
TRAINED_LENGTH, CONTEXT_LENGTH = 16, 64
TOKEN_IDS = np.random.RandomState(0).randint(3, VOCABULARY_SIZE, 48).tolist()
PROMPT_LENGTHS = (12, 24, 40)  # within Qwen's trained length, within twice it, and beyond

_LLAMA = {
    "vocab_size": VOCABULARY_SIZE,
    "hidden_size": HIDDEN_SIZE,
    "intermediate_size": INTERMEDIATE_SIZE,
    "num_hidden_layers": LAYER_COUNT,
    "num_attention_heads": HEAD_COUNT,
    "rms_norm_eps": 1e-3,
    "max_position_embeddings": CONTEXT_LENGTH,
}
_BAICHUAN_7B = _LLAMA | {"model_type": "baichuan", "architectures": ["BaichuanForCausalLM"]}
_BAICHUAN_13B = {
    key.replace("max_position_embeddings", "model_max_length"): value
    for key, value in _BAICHUAN_7B.items()
}
_QWEN = {
    "model_type": "qwen",
    "architectures": ["QWenLMHeadModel"],
    "vocab_size": VOCABULARY_SIZE,
    "kv_channels": HEAD_SIZE,
    "layer_norm_epsilon": 1e-3,
    "rotary_emb_base": 500,
    "seq_length": TRAINED_LENGTH,
    "use_dynamic_ntk": True,
    "use_logn_attn": True,
}
_QWEN_SIZES = {
    "hidden_size": HIDDEN_SIZE,
    "intermediate_size": 2 * INTERMEDIATE_SIZE,
    "num_hidden_layers": LAYER_COUNT,
    "num_attention_heads": HEAD_COUNT,
    "max_position_embeddings": CONTEXT_LENGTH,
}
_FIRST_QWEN_SIZES = {
    "n_embd": HIDDEN_SIZE,
    "ffn_hidden_size": 2 * INTERMEDIATE_SIZE,
    "n_layer": LAYER_COUNT,
    "n_head": HEAD_COUNT,
}
_CHATGLM = {
    "model_type": "chatglm",
    "architectures": ["ChatGLMModel"],
    "add_qkv_bias": True,
    "ffn_hidden_size": INTERMEDIATE_SIZE,
    "hidden_size": HIDDEN_SIZE,
    "kv_channels": HEAD_SIZE,
    "layernorm_epsilon": 1e-3,
    "multi_query_attention": True,
    "multi_query_group_num": KV_HEAD_COUNT,
    "num_attention_heads": HEAD_COUNT,
    "num_layers": LAYER_COUNT,
    "original_rope": True,
    "padded_vocab_size": VOCABULARY_SIZE,
    "seq_length": CONTEXT_LENGTH,
}
_AQUILA = {"model_type": "aquila", "architectures": ["AquilaForCausalLM"], "rope_theta": 500.0}
CONFIGS = {
    "baichuan-7b": _BAICHUAN_7B,
    "baichuan-13b": _BAICHUAN_13B,
    "baichuan2-7b": _BAICHUAN_7B,
    "baichuan2-13b": _BAICHUAN_13B,
    "qwen": _QWEN | _QWEN_SIZES,
    "qwen-first-release": _QWEN | _FIRST_QWEN_SIZES,
    "chatglm2": _CHATGLM,
    "chatglm2-32k": _CHATGLM | {"rope_ratio": 16},
    "chatglm3": _CHATGLM,
    "chatglm3-32k": _CHATGLM | {"rope_ratio": 50},
    "internlm": _LLAMA | {"model_type": "internlm", "architectures": ["InternLMForCausalLM"]},
    "aquila": _LLAMA | _AQUILA | {"num_key_value_heads": KV_HEAD_COUNT},
}


def get_weight_shapes(name):
    """Return each module's weight shape. A bias has the size of the first dimension."""
    square, norm = (HIDDEN_SIZE, HIDDEN_SIZE), (HIDDEN_SIZE,)
    embedding = (VOCABULARY_SIZE, HIDDEN_SIZE)
    up, down = (INTERMEDIATE_SIZE, HIDDEN_SIZE), (HIDDEN_SIZE, INTERMEDIATE_SIZE)
    norms = {"input_layernorm": norm, "post_attention_layernorm": norm}
    if name.startswith("qwen"):
        layer_prefix = "transformer.h"
        outer_shapes = {
            "transformer.wte": embedding,
            "transformer.ln_f": norm,
            "lm_head": embedding,
        }
        layer_shapes = {
            "ln_1": norm,
            "ln_2": norm,
            "attn.c_attn": (3 * HIDDEN_SIZE, HIDDEN_SIZE),
            "attn.c_proj": square,
        }
        layer_shapes |= {"mlp.w1": up, "mlp.w2": up, "mlp.c_proj": down}
    elif name.startswith("chatglm"):
        layer_prefix = "transformer.encoder.layers"
        outer_shapes = {
            "transformer.embedding.word_embeddings": embedding,
            "transformer.encoder.final_layernorm": norm,
            "transformer.output_layer": embedding,
        }
        layer_shapes = norms | {
            "self_attention.query_key_value": (
                HIDDEN_SIZE + 2 * KV_HEAD_COUNT * HEAD_SIZE,
                HIDDEN_SIZE,
            ),
            "self_attention.dense": square,
            "mlp.dense_h_to_4h": (2 * INTERMEDIATE_SIZE, HIDDEN_SIZE),
            "mlp.dense_4h_to_h": down,
        }
    else:
        layer_prefix = "model.layers"
        outer_shapes = {"model.embed_tokens": embedding, "model.norm": norm, "lm_head": embedding}
        layer_shapes = norms | {"self_attn.o_proj": square}
        layer_shapes |= {"mlp.gate_proj": up, "mlp.up_proj": up, "mlp.down_proj": down}
        if name.startswith("baichuan"):
            layer_shapes["self_attn.W_pack"] = (3 * HIDDEN_SIZE, HIDDEN_SIZE)
        else:
            kv_shape = (KV_HEAD_COUNT * HEAD_SIZE, HIDDEN_SIZE) if name == "aquila" else square
            layer_shapes |= {
                "self_attn.q_proj": square,
                "self_attn.k_proj": kv_shape,
                "self_attn.v_proj": kv_shape,
            }
    return outer_shapes | {
        f"{layer_prefix}.{n}.{part}": shape
        for n in range(LAYER_COUNT)
        for part, shape in layer_shapes.items()
    }


def generate_tensors(name):
    """Generate weights with NumPy's version-stable RandomState, so recorded outputs stay valid."""
    random, tensors_by_name = np.random.RandomState(1), {}
    for module, shape in get_weight_shapes(name).items():
        tensors_by_name[f"{module}.weight"] = random.normal(len(shape) == 1, 0.12, shape)
        fused_with_bias = module.endswith(("c_attn", "query_key_value"))
        if fused_with_bias or (name == "internlm" and "self_attn" in module):
            tensors_by_name[f"{module}.bias"] = random.normal(0, 0.3, shape[0])
    return {key: torch.tensor(value).half() for key, value in tensors_by_name.items()}


def write_checkpoint(name, directory):
    """Write the model: .bin shards for Baichuan and ChatGLM, and safetensors for the others."""
    directory.mkdir()
    model_type = CONFIGS[name]["model_type"]
    auto_map = {
        "AutoConfig": f"modeling_{model_type}.Config",
        "AutoModelForCausalLM": f"modeling_{model_type}.Model",
    }
    write_json(
        directory / "config.json", CONFIGS[name] | {"auto_map": auto_map, "torch_dtype": "float16"}
    )
    variant_code = "\nclass Model: lm_head = NormHead()" if name.startswith("baichuan2") else ""
    variant_code += "\ndef gen_alibi_mask(): ..." if name == "baichuan2-13b" else ""
    (directory / f"modeling_{model_type}.py").write_text(
        f"raise SystemExit('this must never run'){variant_code}"
    )
    weights = generate_tensors(name)
    if model_type == "chatglm":
        weights["transformer.rotary_pos_emb.inv_freq"] = torch.ones(HEAD_SIZE // 4).half()
    if model_type in ("baichuan", "chatglm"):
        _save_shards(weights, directory)
    else:
        save_file(weights, directory / "model.safetensors", {"format": "pt"})
    write_tokenizer(model_type, directory)
    return directory


def write_adapter(name, directory):
    """Write a LoRA adapter for every linear layer, and return the merged weights."""
    torch.manual_seed(0)
    merged, lora_tensors = {key: value.float() for key, value in generate_tensors(name).items()}, {}
    adapted_pattern = r"\.\d\." if name.startswith("baichuan2") else r"\.\d\.|lm_head|output_layer"
    modules = {
        m: shape
        for m, shape in get_weight_shapes(name).items()
        if len(shape) == 2 and re.search(adapted_pattern, m)
    }
    first_module = next(module for module in modules if ".0." in module)
    for module, (output_size, input_size) in modules.items():
        rank, alpha = (2, 6) if module == first_module else (4, 8)
        down, up = 0.1 * torch.randn(rank, input_size), 0.1 * torch.randn(output_size, rank)
        lora_tensors[f"base_model.model.{module}.lora_A.weight"] = down
        lora_tensors[f"base_model.model.{module}.lora_B.weight"] = up
        merged[f"{module}.weight"] += alpha / rank * up @ down
    directory.mkdir()
    torch.save(lora_tensors, directory / "adapter_model.bin")
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 4, "lora_alpha": 8}
    config["target_modules"] = sorted({module.rpartition(".")[2] for module in modules})
    config |= {
        "rank_pattern": {first_module: 2},
        "alpha_pattern": {first_module.partition(".")[2]: 6},
    }
    write_json(directory / "adapter_config.json", config)
    return merged


def write_tokenizer(model_type, directory):
    single_bytes = [bytes([byte]) for byte in range(256)]
    if model_type == "qwen":
        tokens = [*single_bytes, b"he", b"ll", b"hell", b"hello"]
        lines = (b"%s %d\n" % (base64.b64encode(token), n) for n, token in enumerate(tokens))
        (directory / "qwen.tiktoken").write_bytes(b"".join(lines))
    elif model_type == "aquila":
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        tokens = ["<|endoftext|>", *bytes_to_unicode().values(), "he"]
        write_json(directory / "vocab.json", {token: n for n, token in enumerate(tokens)})
        (directory / "merges.txt").write_text("#version: 0.2\nh e\n")
        write_json(directory / "tokenizer_config.json", {"tokenizer_class": "GPT2Tokenizer"})
        return
    else:
        (directory / "tokenizer.model").write_bytes(train_sentencepiece_model(model_type))
    class_prefix = {
        "baichuan": "Baichuan",
        "chatglm": "ChatGLM",
        "internlm": "InternLM",
        "qwen": "QWen",
    }[model_type]
    settings = {
        "tokenizer_class": f"{class_prefix}Tokenizer",
        "add_bos_token": model_type == "internlm",
    }
    settings["auto_map"] = {"AutoTokenizer": [f"modeling_{model_type}.Tokenizer", None]}
    write_json(directory / "tokenizer_config.json", settings)
    if model_type == "baichuan":
        write_json(
            directory / "generation_config.json", {"user_token_id": 3, "assistant_token_id": 4}
        )


@cache
def train_sentencepiece_model(model_type):
    """Train a model with the family's SentencePiece options (for Baichuan, those of version 1)."""
    symbols = {
        "baichuan": ["<reserved_102>", "<reserved_103>", "\n", "，", "1", "<p>", "---"],
        "internlm": ["<eoh>", "<eoa>", "<TOKENS_UNUSED_2>"],
    }
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["hello world, the people ask of philosophy  你好 世界"] * 3),
        model_writer=model,
        model_type="bpe",
        vocab_size=320,
        byte_fallback=True,
        user_defined_symbols=symbols.get(model_type, []),
        normalization_rule_name="nmt_nfkc" if model_type == "baichuan" else "identity",
        add_dummy_prefix=model_type != "internlm",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    return model.getvalue()


def write_json(path, content):
    path.write_text(json.dumps(content))


def _save_shards(weights, directory):
    shard_by_tensor = {
        name: f"pytorch_model-0000{n % 2 + 1}-of-00002.bin" for n, name in enumerate(weights)
    }
    for shard in set(shard_by_tensor.values()):
        torch.save(
            {name: weights[name] for name in weights if shard_by_tensor[name] == shard},
            directory / shard,
        )
    write_json(
        directory / "pytorch_model.bin.index.json", {"metadata": {}, "weight_map": shard_by_tensor}
    )
