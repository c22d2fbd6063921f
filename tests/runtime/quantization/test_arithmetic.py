import os
import subprocess
import sys

import pytest
import torch
from bitsandbytes import functional as bnb

from llm_runtime.quantization import int8, nf4, smoothing


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


def compute_max_row_error(product, exact):
    """Compute the largest relative error of any row."""
    return ((product - exact).norm(dim=-1) / exact.norm(dim=-1)).max()


def generate_outlier_inputs(output_size=96, input_size=256, outlier_scale=30):
    """Generate a few large activation channels with small weights, as in real models."""
    weight, x = torch.randn(output_size, input_size), torch.randn(64, input_size)
    x[:, 5::100] *= outlier_scale
    weight[:, 5::100] /= outlier_scale
    return weight, x


def create_unsmoothed_matmul(weight, *, for_avx2=True):
    rounded = int8.quantize_rows(weight, for_avx2=for_avx2)
    return int8.create_smoothquant_matmul(*rounded, torch.ones(weight.shape[1]))


KERNELS = [
    (int8.create_hadamard_matmul, 0.02),
    (create_unsmoothed_matmul, 0.02),
    (nf4.create_matmul, 0.13),
]


@pytest.mark.parametrize(("kernel", "tolerance"), KERNELS)
@pytest.mark.parametrize("shape", [(96, 576), (50, 88), (61, 35), (2100, 1000)])
def test_kernel_matches_float_matmul_for_any_shape(kernel, tolerance, shape):
    weight, x = torch.randn(shape), torch.randn(2, 3, shape[1])
    original_x = x.clone()
    matmul = kernel(weight)
    assert compute_max_row_error(matmul(x), x @ weight.T) < tolerance
    assert x.equal(original_x)
    assert matmul(x[0, :0]).shape == (0, shape[0])


@pytest.mark.parametrize("kernel", [kernel for kernel, _ in KERNELS])
def test_kernel_preserves_zeros_and_propagates_non_finite_values(kernel):
    weight, x = torch.randn(64, 64), torch.randn(3, 64)
    weight[7], x[0], x[1, 9] = 0, 0, torch.inf
    product = kernel(weight)(x)
    assert not product[0].any()
    assert not product[1].isfinite().any()
    assert product[2].isfinite().all()
    assert product[2, 7].abs() < 1e-30


@pytest.mark.parametrize("kernel", [int8.create_hadamard_matmul, create_unsmoothed_matmul])
def test_int8_row_result_is_independent_of_batch(kernel):
    matmul, x = kernel(torch.randn(96, 576)), torch.randn(40, 576)
    x[1:] *= 1000
    assert matmul(x[:1]).equal(matmul(x)[:1])


def test_int8_matmul_does_not_reuse_output_and_accepts_non_contiguous_input():
    matmul, x = int8.create_hadamard_matmul(torch.randn(64, 64)), torch.randn(64, 64)
    first = matmul(x.T)
    first_copy = first.clone()
    matmul(x)
    assert first.equal(first_copy)
    assert first.equal(matmul(x.T.contiguous()))


def test_int8_matmul_preserves_torch_thread_count():
    program = """
import torch
from llm_runtime.quantization import int8
int8.create_hadamard_matmul(torch.randn(64, 64))(torch.randn(1000, 64))
import numba
print(torch.get_num_threads(), numba.get_num_threads())
"""
    thread_variables = {"OMP_NUM_THREADS": "1", "NUMBA_NUM_THREADS": "4"}
    output = subprocess.check_output(
        [sys.executable, "-c", program], env=os.environ | thread_variables
    )
    assert output.split() == [b"1", b"1"]


@pytest.mark.parametrize("for_avx2", [True, False])
def test_int8_matmul_does_not_saturate_on_extreme_values(for_avx2):
    weight, x = torch.tensor([[1.0] * 64, [-1.0] * 64]), torch.ones(1, 64)
    assert (
        compute_max_row_error(create_unsmoothed_matmul(weight, for_avx2=for_avx2)(x), x @ weight.T)
        < 0.01
    )


def test_hadamard_rotation_reduces_error_from_outlier_channel():
    weight, x = torch.randn(96, 256), torch.randn(64, 256)
    x[:, 5] = 300
    rotated = int8.create_hadamard_matmul(weight)
    # Relative to the outlier alone, which isolates the rounding of the other channels.
    outlier_only = torch.zeros_like(x).index_fill_(1, torch.tensor(5), 300)
    errors = [
        compute_max_row_error(matmul(x) - matmul(outlier_only), (x - outlier_only) @ weight.T)
        for matmul in (rotated, create_unsmoothed_matmul(weight))
    ]
    assert errors[0] < errors[1] / 3


def test_smoothing_reduces_outlier_error_and_simulation_matches_kernel():
    weight, x = generate_outlier_inputs()
    _, (smoothed,) = smoothing.search_alpha([weight], x)
    product = int8.create_smoothquant_matmul(*smoothed)(x)
    assert (
        compute_max_row_error(product, x @ weight.T)
        < compute_max_row_error(create_unsmoothed_matmul(weight)(x), x @ weight.T) / 4
    )
    assert compute_max_row_error(smoothed.simulate_matmul(x), product) < 0.002


@pytest.mark.parametrize("alphas", [(0, 0.5, 1), (1, 0, 0.5), (0.5, 1, 0)])
def test_search_alpha_selects_lowest_error_candidate(monkeypatch, alphas):
    monkeypatch.setattr(smoothing, "ALPHA_CANDIDATES", alphas)
    weight, x = (torch.randn(96, 256) * torch.randn(256).exp() for _ in range(2))
    assert smoothing.search_alpha([weight], x)[0] == 0.5


def test_search_alpha_bounds_smoothing_of_zero_channels():
    weight, x = generate_outlier_inputs()
    x[:, 3], weight[:, 4] = 0, 0
    _, (smoothed,) = smoothing.search_alpha([weight], x)
    assert smoothed.smoothing.half().isfinite().all()
    assert smoothed.smoothing.min() == 1
    assert compute_max_row_error(smoothed.simulate_matmul(x), x @ weight.T) < 0.05


def test_nf4_matches_bitsandbytes_format_with_lower_error_at_equal_size():
    weight = torch.randn(64, 256).bfloat16().float()
    codes, scales = nf4.quantize(weight)
    bnb_codes, state = bnb.quantize_4bit(weight, blocksize=nf4.BLOCK_SIZE, quant_type="nf4")
    assert scales.flatten().float().equal(state.absmax)
    assert (codes.flatten() == bnb_codes.flatten()).float().mean() > 0.995  # except for near ties

    default_codes, state = bnb.quantize_4bit(weight, quant_type="nf4")
    assert codes.nbytes + scales.nbytes == default_codes.nbytes + state.absmax.nbytes
    dequantized = nf4.dequantize(codes, scales).view_as(weight)
    assert (dequantized - weight).norm() < (
        bnb.dequantize_4bit(default_codes, state) - weight
    ).norm()
