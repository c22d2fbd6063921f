"""NF4 weights: each is a 4-bit index into 16 quantiles of a normal distribution."""

from functools import cache
from typing import Any

import torch

from llm_runtime.quantization.int8 import Matmul, Tensor, split_row_chunks

# Half of bitsandbytes' default. With 16-bit scales, it uses the same memory and has a lower error.
BLOCK_SIZE = 32
# From the QLoRA paper, by Dettmers and others.
CODEBOOK = (
    -1.0, -0.69619280, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0.0,
    0.07958030, 0.16093020, 0.24611230, 0.33791524, 0.44070983, 0.56261700, 0.72295684, 1.0,
)  # fmt: skip
_DEQUANTIZE_CHUNK_ELEMENTS = 2**20


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return a row of packed codes (high nibble first) and a scale for each block of `weight`."""
    flat = weight.flatten()
    if padding := -len(flat) % BLOCK_SIZE:
        flat = torch.nn.functional.pad(flat, (0, padding))
    blocks = flat.view(-1, BLOCK_SIZE)
    codes = blocks.new_empty((len(blocks), BLOCK_SIZE // 2), dtype=torch.uint8)
    scales = blocks.new_empty((len(blocks), 1), dtype=torch.bfloat16)
    start = 0
    for chunk in split_row_chunks(blocks):
        block_slice = slice(start, start := start + len(chunk))
        scales[block_slice] = chunk.abs().amax(1, keepdim=True)
        normalized = (chunk.float() / scales[block_slice]).half()
        bits = normalized.view(torch.int16).int().bitwise_and_(0xFFFF)
        code_indices = (
            _build_quantization_table(weight.device).index_select(0, bits.flatten()).view_as(chunk)
        )
        codes[block_slice] = code_indices[:, 0::2] * 16 + code_indices[:, 1::2]
    return codes, scales


def dequantize(codes: Tensor, scales: Tensor) -> Tensor:
    """Decode blocks to float32 on the CPU."""
    pairs = _build_dequantization_table().index_select(0, codes.flatten().int())
    return pairs.view(torch.float32).view(-1, BLOCK_SIZE).mul_(scales.float())


def create_matmul(weight: Tensor) -> Matmul:
    """Create a matmul that dequantizes in chunks on each call: torch has no NF4 CPU kernel."""
    output_size, input_size = weight.shape
    # A multiple of BLOCK_SIZE, so that each chunk ends on a block boundary.
    rows_per_chunk = BLOCK_SIZE * max(1, _DEQUANTIZE_CHUNK_ELEMENTS // (BLOCK_SIZE * input_size))
    codes, scales = (
        part.split(rows_per_chunk * input_size // BLOCK_SIZE) for part in quantize(weight)
    )
    sizes = [
        min(rows_per_chunk, output_size - start) * input_size
        for start in range(0, output_size, rows_per_chunk)
    ]

    def multiply(x: Tensor) -> Tensor:
        parts = [
            torch.nn.functional.linear(x, dequantize(*chunk).flatten()[:size].view(-1, input_size))
            for *chunk, size in zip(codes, scales, sizes, strict=True)
        ]
        return torch.cat(parts, -1) if len(parts) > 1 else parts[0]

    return multiply


@cache
def _build_quantization_table(device: Any) -> Tensor:
    """Map every float16 bit pattern to its code. A lookup is 20 times faster than a search."""
    codebook = torch.tensor(CODEBOOK, dtype=torch.float32, device=device)
    float16_values = torch.arange(2**16, device=device).to(torch.int16).view(torch.float16).float()
    return torch.bucketize(float16_values, (codebook[1:] + codebook[:-1]) / 2).to(torch.uint8)


@cache
def _build_dequantization_table() -> Tensor:
    """Map every byte to its two float32 values, packed in an int64 so one lookup fetches both."""
    codebook = torch.tensor(CODEBOOK, dtype=torch.float32, device="cpu")
    return torch.cartesian_prod(codebook, codebook).view(torch.int64).flatten()
