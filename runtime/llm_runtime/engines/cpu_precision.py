"""The default compute dtype on a CPU, and a float32 matmul over weights stored in 16 bits.

Decoding reads every weight once per token, so memory bandwidth limits its speed. Checkpoints hold
16-bit weights, and upcasting them to float32 doubles the traffic with no gain. FBGEMM upcasts them
in registers instead, which gives the same result.
"""

import torch

from llm_runtime.quantization.int8 import Matmul, Tensor


def get_default_cpu_dtype(*, is_quantized: bool = False) -> str:
    """Return the compute dtype to use when DTYPE is unset.

    Without native instructions, bfloat16 is several times slower than float32. The quantized
    kernels take float32, so with them bfloat16 would only lose precision.
    """
    capabilities = torch.cpu.get_capabilities()
    has_native_bfloat16 = any(
        capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16")
    )
    return "bfloat16" if has_native_bfloat16 and not is_quantized else "float32"


# A bfloat16 weight is exact in float16 unless it is tiny. Its error is then at most this, which is
# less than the float32 rounding error of the dot product.
_MAX_ROUNDING_ERROR = 2.0**-25
_ROWS_PER_CHECK = 256  # keeps the check's temporaries in the processor's cache


def can_pack_as_float16(weight: Tensor) -> bool:
    """Return whether FBGEMM is available and float16 represents `weight` almost exactly."""
    return (
        "fbgemm" in torch.backends.quantized.supported_engines
        and weight.dtype is torch.float32
        and weight.ndim == 2
        and weight.is_cpu
        and all(
            rows.half().float().sub_(rows).abs_().amax() <= _MAX_ROUNDING_ERROR
            for rows in weight.split(_ROWS_PER_CHECK)
        )
    )


def create_float16_matmul(weight: Tensor) -> Matmul:
    """Pack `weight` as float16, and return a function that multiplies by it.

    Packing is single-threaded, and accounts for most of the load time.
    """
    packed = torch.ops.quantized.linear_prepack_fp16(weight, None)
    matmul = torch.ops.quantized.linear_dynamic_fp16.default._op
    return lambda x: matmul(x, packed)
