"""ALiBi and dynamic NTK scaling, which Llama and Qwen2 lack. Both engines use these formulas."""

import math
from dataclasses import dataclass
from typing import Any, Self

import torch

Tensor = Any


def compute_alibi_slopes(head_count: int, device: Any = None) -> Tensor:
    """Compute each head's ALiBi slope: its attention penalty per token of distance."""
    closest_power_of_two = 2 ** int(math.log2(head_count))
    # Heads beyond the largest power of two get slopes interleaved with those of the others.
    head_indices = torch.arange(head_count, dtype=torch.float32, device=device)
    steps = torch.where(
        head_indices < closest_power_of_two,
        head_indices + 1,
        head_indices - closest_power_of_two + 0.5,
    )
    return 2 ** (-8 * steps / closest_power_of_two)


@dataclass(frozen=True)
class DynamicNTKScaling:
    """Qwen 1's extension of the context beyond its trained length.

    Dynamic NTK (`ntk`) raises the rotary base by one step for each doubling of `trained_length`
    that the prompt requires, and generated tokens use their prompt's step. LogN attention (`logn`)
    scales up the queries at positions beyond `trained_length`.
    """

    trained_length: int
    ntk: bool
    logn: bool
    base: float
    head_size: int

    @classmethod
    def from_config(cls, config: Any) -> Self | None:
        if not hasattr(config, "dynamic_ntk"):
            return None
        head_size = config.hidden_size // config.num_attention_heads
        return cls(
            **config.dynamic_ntk, base=config.rope_parameters["rope_theta"], head_size=head_size
        )

    def compute_ntk_steps(self, prompt_lengths: Tensor) -> Tensor:
        ntk_steps = (prompt_lengths.double() / self.trained_length).log2().ceil().clamp(min=0)
        return ntk_steps.long() * self.ntk

    def compute_angles(self, positions: Tensor, ntk_steps: Tensor) -> Tensor:
        """Compute the rotary angle of each pair of head dimensions at each position."""
        # Cast to float32: torch would default to the model's dtype, which is too imprecise.
        alpha = 2 ** (ntk_steps[..., None].float() + 1) - 1
        base = self.base * alpha ** (self.head_size / (self.head_size - 2))
        exponents = torch.arange(0, self.head_size, 2, device=positions.device).float()
        return positions[..., None].float() / base ** (exponents / self.head_size)

    def compute_query_scales(self, positions: Tensor) -> Tensor:
        scales = (positions[..., None].float() + 1).log() / math.log(self.trained_length)
        return scales.clamp(min=1) if self.logn else torch.ones_like(scales)
