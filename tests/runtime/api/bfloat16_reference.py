"""transformers' Llama with the bfloat16 rounding of an engine's CPU kernels.

torch's kernels round to nearest. vLLM's (csrc/cpu/cpu_types_x86.hpp) do so only with AVX512-BF16.
On other x86-64 processors they truncate, which biases each activation towards zero.
"""

import platform

import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from tests.support import tiny_models


def round_to_nearest(tensor):
    return tensor.bfloat16().float()


def truncate(tensor):
    return (tensor.view(torch.int32) & ~0xFFFF).view(torch.float32)


def get_kernel_rounding(engine):
    is_older_x86 = platform.machine() == "x86_64" and not torch.cpu._is_avx512_bf16_supported()
    return truncate if engine == "vllm" and is_older_x86 else round_to_nearest


def load_with_kernel_rounding(model_directory, kernel_rounding):
    """Load in float32, and round each activation that an engine stores in bfloat16.

    Linear layers round to nearest. Norms, residuals and attention use `kernel_rounding`.
    """

    def attend(module, query, key, *args, **kwargs):
        query, key = kernel_rounding(query), kernel_rounding(key)
        output, weights = sdpa_attention_forward(module, query, key, *args, **kwargs)
        return kernel_rounding(output), weights

    def round_residual(_module, inputs):
        inputs[0].copy_(kernel_rounding(inputs[0]))  # in place: the layer adds to it afterwards

    transformers.AttentionInterface.register("rounded", attend)
    model = tiny_models.load_reference_model(model_directory)
    model.set_attn_implementation("rounded")
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_hook(lambda _, __, output: round_to_nearest(output))
        elif isinstance(module, LlamaRMSNorm):
            module.register_forward_pre_hook(round_residual)
            module.register_forward_hook(lambda _, __, output: kernel_rounding(output))
    return model
