"""CPU kernels that rotate and scale float32 activations before and after an int8 matmul.

As torch operators this takes seven calls, or half the time of a small model's matmul; with Numba it
takes two. Importing this module compiles the kernels. Import it only after vLLM has initialized its
worker, which inspects every loaded module and fails on Numba's.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any

import numba
import numpy as np
import torch
from numba import uint64

from llm_runtime.quantization.int8 import Matmul, Tensor

_MATRIX_TYPE = "float32[:, ::1]"
_ROTATE_AND_SCALE_SIGNATURE = f"void({_MATRIX_TYPE}, int64, {_MATRIX_TYPE}, {_MATRIX_TYPE})"
_ABSOLUTE_VALUE_MASK = 0x7FFF_FFFF
_MIN_ABSMAX_BITS = np.finfo(np.float32).tiny.view(np.int32)  # for a row of zeros
_PARALLEL_THRESHOLD_ELEMENTS = 2**14  # smaller inputs are faster on one thread

# Numba shares torch's OpenMP runtime, and its initialization sets the calling thread's thread count
# to the host's core count. Initialize it in a temporary thread.
with ThreadPoolExecutor(1) as _init_executor:
    _MAX_THREAD_COUNT = _init_executor.submit(numba.get_num_threads).result()


def rotate_and_scale_rows(matrix: Tensor, hadamard_stages: int) -> tuple[Tensor, Tensor]:
    """Scale each row to an absolute maximum of 1, and return the rows and a column of divisors.

    First, each group of `2**hadamard_stages` channels is multiplied by an unnormalized Hadamard
    matrix, which scales the dot product of any two rows by `2**hadamard_stages`.
    """
    scaled_rows, row_absmax, tensor = _allocate_buffers(*matrix.shape)
    _rotate_and_scale(matrix.contiguous().numpy(), hadamard_stages, scaled_rows, row_absmax)
    return tensor, torch.from_numpy(row_absmax)


def wrap_with_per_token_scaling(matmul: Matmul, hadamard_stages: int) -> Matmul:
    """Wrap `matmul` with one scale per row, so that results do not depend on the batch."""

    def multiply(x: Tensor) -> Tensor:
        rows = np.ascontiguousarray(x.numpy())
        if rows.ndim != 2:
            return multiply(x.reshape(-1, x.shape[-1])).unflatten(0, x.shape[:-1])
        if rows.size >= _PARALLEL_THRESHOLD_ELEMENTS:
            scaled_rows, row_absmax, tensor = _allocate_buffers(*rows.shape)
            numba.set_num_threads(min(torch.get_num_threads(), _MAX_THREAD_COUNT))
            _rotate_and_scale_parallel(rows, hadamard_stages, scaled_rows, row_absmax)
            return matmul(tensor).mul_(torch.from_numpy(row_absmax))
        scaled_rows, row_absmax, tensor = _get_cached_buffers(*rows.shape)
        _rotate_and_scale(rows, hadamard_stages, scaled_rows, row_absmax)
        result = matmul(tensor)
        _multiply_rows(result.numpy(), row_absmax)
        return result

    return multiply


def _allocate_buffers(row_count: int, width: int) -> tuple[Any, Any, Tensor]:
    scaled_rows = np.empty((row_count, width), np.float32)
    return scaled_rows, np.empty((row_count, 1), np.float32), torch.from_numpy(scaled_rows)


_get_cached_buffers = lru_cache(16)(_allocate_buffers)  # an engine runs its model in one thread


@numba.njit(f"void({_MATRIX_TYPE}, {_MATRIX_TYPE})")  # type: ignore[untyped-decorator]
def _multiply_rows(rows: Any, factors: Any) -> None:
    for row_index in range(len(rows)):
        factor = factors[row_index, 0]
        for i in range(rows.shape[1]):
            rows[row_index, i] *= factor


@numba.njit(_ROTATE_AND_SCALE_SIGNATURE, nogil=True, error_model="numpy")  # type: ignore[untyped-decorator]
def _rotate_and_scale(rows: Any, hadamard_stages: int, scaled_rows: Any, row_absmax: Any) -> None:
    width = rows.shape[1]
    half = uint64(width // 2)  # signed indices do not vectorize
    scratch = np.empty(width, np.float32)
    for row_index in range(len(rows)):
        row = scaled_rows[row_index]
        for i in range(width):
            row[i] = rows[row_index, i]
        for _ in range(hadamard_stages):
            for i in range(half):
                left, right = row[i + i], row[i + i + uint64(1)]
                scratch[i], scratch[half + i] = left + right, left - right
            for i in range(width):
                row[i] = scratch[i]
        # Absolute values keep their order when viewed as integers, and NaN is the largest.
        absmax_bits, bits = _MIN_ABSMAX_BITS, row.view(np.int32)
        for i in range(width):
            absmax_bits = max(absmax_bits, np.int32(bits[i] & _ABSOLUTE_VALUE_MASK))
        row_absmax[row_index].view(np.int32)[0] = absmax_bits
        factor = np.float32(1) / row_absmax[row_index, 0]
        for i in range(width):
            row[i] *= factor


@numba.njit(_ROTATE_AND_SCALE_SIGNATURE, nogil=True, parallel=True)  # type: ignore[untyped-decorator]
def _rotate_and_scale_parallel(
    rows: Any, hadamard_stages: int, scaled_rows: Any, row_absmax: Any
) -> None:
    for row_index in numba.prange(len(rows)):
        _rotate_and_scale(
            rows[row_index : row_index + 1],
            hadamard_stages,
            scaled_rows[row_index : row_index + 1],
            row_absmax[row_index : row_index + 1],
        )
