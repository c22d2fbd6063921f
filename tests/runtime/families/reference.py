"""A reference forward pass for each family, on the original tensors and without any mapping.

`test_upstream_parity.py` checks it against outputs recorded from the upstream implementations.
"""

import math

import torch
from torch.nn import functional

from tests.runtime.families import source_checkpoints
from tests.runtime.families.source_checkpoints import (
    HEAD_COUNT,
    HEAD_SIZE,
    HIDDEN_SIZE,
    TRAINED_LENGTH,
)


def compute_logprobs(name, token_ids, prompt_length=None, weights=None):
    """Compute the log-probability of each token except the first."""
    weights = {
        key: value.double()
        for key, value in (weights or source_checkpoints.generate_tensors(name)).items()
    }
    modules = list(source_checkpoints.get_weight_shapes(name))

    def find_modules(*suffixes):
        return [module for module in modules if module.endswith(suffixes)]

    def apply_linear(x, module):
        return functional.linear(x, weights[f"{module}.weight"], weights.get(f"{module}.bias"))

    def normalize(x, module):
        return functional.rms_norm(x, [HIDDEN_SIZE], weights[f"{module}.weight"], eps=1e-3)

    embedding, final_norm, head = modules[:3]
    x = weights[f"{embedding}.weight"][token_ids]
    for n in range(source_checkpoints.LAYER_COUNT):

        def find_layer_modules(*parts, n=n):
            return [m for part in parts for m in find_modules(f".{n}.{part}")]

        inputs = normalize(x, *find_layer_modules("input_layernorm", "ln_1"))
        layers = find_layer_modules(
            "self_attn.W_pack", "attn.c_attn", "self_attention.query_key_value"
        )
        layers += find_layer_modules("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
        projected = torch.cat([apply_linear(inputs, layer) for layer in layers], dim=1)
        attended = _attend(name, projected, prompt_length or len(token_ids))
        x = x + apply_linear(
            attended, *find_layer_modules("self_attn.o_proj", "attn.c_proj", "self_attention.dense")
        )
        inputs = normalize(x, *find_layer_modules("post_attention_layernorm", "ln_2"))
        layers = find_layer_modules(
            "mlp.gate_proj", "mlp.up_proj", "mlp.w2", "mlp.w1", "mlp.dense_h_to_4h"
        )
        gate, up = torch.cat([apply_linear(inputs, layer) for layer in layers], dim=1).chunk(
            2, dim=1
        )
        x = x + apply_linear(
            functional.silu(gate) * up,
            *find_layer_modules("mlp.down_proj", "mlp.c_proj", "mlp.dense_4h_to_h"),
        )
    if name.startswith("baichuan2"):
        weights["lm_head.weight"] /= weights["lm_head.weight"].norm(dim=1, keepdim=True)
    logits = apply_linear(normalize(x, final_norm), head)[:-1]
    return logits.log_softmax(-1)[range(len(logits)), token_ids[1:]].tolist()


def _attend(name, projected, prompt_length):
    heads = projected.unflatten(1, (-1, HEAD_SIZE)).transpose(0, 1)
    query, (key, value) = heads[:HEAD_COUNT], heads[HEAD_COUNT:].chunk(2)
    positions = torch.arange(len(projected)).double()
    distances = positions[:, None] - positions
    bias = torch.zeros_like(distances).masked_fill(distances < 0, -math.inf)
    if name.endswith("13b"):
        bias = bias - 2 ** -torch.tensor([2.0, 4, 6, 8, 1, 3])[:, None, None] * distances
    else:
        query, key = (_rotate(name, tensor, positions, prompt_length) for tensor in (query, key))
    if name.startswith("qwen"):
        query = query * ((positions + 1).log() / math.log(TRAINED_LENGTH)).clamp(min=1)[:, None]
    attended = functional.scaled_dot_product_attention(query, key, value, bias, enable_gqa=True)
    return attended.transpose(0, 1).flatten(1)


def _rotate(name, heads, positions, prompt_length):
    base = 500 if name.startswith(("qwen", "aquila")) else 10_000
    first, second = slice(0, HEAD_SIZE // 2), slice(HEAD_SIZE // 2, HEAD_SIZE)
    pair_count = HEAD_SIZE // 2
    if name.startswith("qwen"):
        alpha = (
            1
            if prompt_length <= TRAINED_LENGTH
            else 3
            if prompt_length <= 2 * TRAINED_LENGTH
            else 7
        )
        base *= alpha ** (HEAD_SIZE / (HEAD_SIZE - 2))
    if name.startswith("chatglm"):
        first, second = slice(0, HEAD_SIZE // 2, 2), slice(1, HEAD_SIZE // 2, 2)
        pair_count = HEAD_SIZE // 4
        base *= 50 if name == "chatglm3-32k" else 1
        positions = positions / (16 if name == "chatglm2-32k" else 1)
    angles = positions[:, None] / base ** (torch.arange(pair_count) / pair_count)
    rotated = torch.complex(heads[..., first], heads[..., second]) * torch.exp(1j * angles)
    heads = heads.clone()
    heads[..., first], heads[..., second] = rotated.real, rotated.imag
    return heads
