"""SmoothQuant: migrates the scale differences between activation channels into the weights."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from llm_runtime.quantization import int8
from llm_runtime.quantization.int8 import Tensor

# Alpha 0 equalizes the weight columns, and alpha 1 equalizes the activation channels.
ALPHA_CANDIDATES = (0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
_SAMPLE_TOKEN_COUNT = 256
# Relative to the median channel. The ratio of the bounds fits in float16, which GPUs divide in.
_SMOOTHING_FACTOR_BOUNDS = (2**-5, 2**10)
_EPSILON = 1e-8


class SmoothQuantWeights(NamedTuple):
    """weight = values * scales / smoothing"""

    values: Tensor
    scales: Tensor
    smoothing: Tensor

    @classmethod
    def from_weight(cls, weight: Tensor, smoothing: Tensor) -> "SmoothQuantWeights":
        return cls(*int8.quantize_rows(weight * smoothing, for_avx2=True), smoothing)

    def simulate_matmul(self, x: Tensor) -> Tensor:
        """Compute the int8 kernels' result in floating point, on any device."""
        values, scales, smoothing = (part.to(x) for part in self)
        quantized, token_scales = int8.quantize_rows((x / smoothing).flatten(0, -2), for_avx2=False)
        product = torch.nn.functional.linear(quantized.to(x), values) * token_scales * scales.T
        return product.unflatten(0, x.shape[:-1])


def search_alpha(
    weights: Sequence[Tensor], inputs: Tensor
) -> tuple[float, list[SmoothQuantWeights]]:
    """Find the alpha with the lowest error, and return it with the quantized `weights`.

    All the layers read `inputs`. They share one smoothing vector, because engines fuse such layers.
    """
    weight, inputs = torch.cat(list(weights)), inputs.flatten(0, -2)
    input_absmax, weight_absmax = (
        tensor.abs().amax(0).clamp_min(_EPSILON) for tensor in (inputs, weight)
    )
    permutation = torch.randperm(len(inputs), generator=torch.Generator().manual_seed(0))
    sample = inputs[permutation[:_SAMPLE_TOKEN_COUNT]]
    reference_output = torch.nn.functional.linear(sample, weight)
    # Normalize the error per token, or a few outlier tokens would dominate it.
    squared_norms = reference_output.square().sum(1).clamp_min(_EPSILON)

    def compute_smoothing_factors(alpha: float) -> Tensor:
        factors = input_absmax**alpha / weight_absmax ** (1 - alpha)
        factors = (factors / factors.median()).clamp(*_SMOOTHING_FACTOR_BOUNDS)
        return factors / factors.min()  # so that dividing by it cannot overflow

    def compute_relative_error(alpha: float) -> float:
        product = SmoothQuantWeights.from_weight(
            weight, compute_smoothing_factors(alpha)
        ).simulate_matmul(sample)
        return float(((product - reference_output).square().sum(1) / squared_norms).mean())

    best_alpha = min(ALPHA_CANDIDATES, key=compute_relative_error)
    return best_alpha, [
        SmoothQuantWeights.from_weight(part, compute_smoothing_factors(best_alpha))
        for part in weights
    ]
