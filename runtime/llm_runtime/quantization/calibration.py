"""Runs a transformers model on calibration text, and smooths each linear layer for its inputs."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from llm_runtime.quantization.int8 import Tensor
from llm_runtime.quantization.smoothing import SmoothQuantWeights, search_alpha

type _Observer = Callable[[str, Tensor], None]


class Calibrator:
    """Runs the model in float32, on a GPU if available, which holds one linear layer at a time."""

    def __init__(self, model: Any) -> None:
        self._model = model.eval().requires_grad_(False)
        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        self._layers = {
            name: module
            for name, module in model.base_model.named_modules()
            if isinstance(module, torch.nn.Linear | Conv1D)
        }
        self._observer: _Observer | None = None
        # Keyed by module name within the base model.
        self.quantized_layers: dict[str, SmoothQuantWeights] = {}
        self.alphas: list[float] = []

        linear_weight_ids = {id(layer.weight) for layer in self._layers.values()}
        for tensor in (*model.parameters(), *model.buffers()):
            if id(tensor) not in linear_weight_ids:
                dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
                tensor.data = tensor.data.to(self._device, dtype)
        for name, layer in self._layers.items():
            layer.forward = partial(self._forward, name)

    def compute_losses(self, windows: Tensor) -> Iterator[float]:
        """Yield each window's loss: of the quantized model once `smooth_layers` has run."""
        for window in windows.to(self._device):
            logits = self._model(window[None], use_cache=False).logits[0]
            yield float(torch.nn.functional.cross_entropy(logits[:-1], window[1:]))

    def smooth_layers(self, windows: Tensor, report_progress: Callable[[int, int], None]) -> None:
        """Quantize every linear layer, and store the results in `quantized_layers`."""
        groups = self._group_layers_by_input(windows[:1, :2])
        quantized_layers: dict[str, SmoothQuantWeights] = {}

        def smooth_group(name: str, inputs: Tensor) -> None:
            if name in groups:
                alpha, results = search_alpha(
                    [self._get_weight(layer_name) for layer_name in groups[name]], inputs
                )
                for layer_name, result in zip(groups[name], results, strict=True):
                    quantized_layers[layer_name] = SmoothQuantWeights(
                        *(part.cpu() for part in result)
                    )
                self.alphas.append(alpha)
                report_progress(len(self.alphas), len(groups))

        # One batch, so that each layer runs once and no activations have to be stored.
        self._run_with_observer(windows, smooth_group)
        self.quantized_layers = quantized_layers

    def _group_layers_by_input(self, tokens: Tensor) -> dict[str, list[str]]:
        """Group the layers that receive the same input tensor, keyed by the first one's name."""
        calls: list[tuple[str, Tensor]] = []
        self._run_with_observer(tokens, lambda name, inputs: calls.append((name, inputs)))
        layers_by_input: dict[int, list[str]] = {}
        for name, inputs in calls:
            layers_by_input.setdefault(id(inputs), []).append(name)
        return {names[0]: names for names in layers_by_input.values()}

    def _run_with_observer(self, tokens: Tensor, observer: _Observer) -> None:
        self._observer = observer
        self._model.base_model(tokens.to(self._device), use_cache=False)
        self._observer = None

    def _forward(self, name: str, x: Tensor) -> Tensor:
        if self._observer:
            self._observer(name, x)
        bias = self._layers[name].bias
        if name not in self.quantized_layers:
            return torch.nn.functional.linear(x, self._get_weight(name), bias)
        product = self.quantized_layers[name].simulate_matmul(x)
        return product if bias is None else product + bias

    def _get_weight(self, name: str) -> Tensor:
        layer = self._layers[name]
        weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
        return weight.to(self._device, torch.float32)


def compute_perplexity(losses: list[float]) -> float:
    return math.exp(sum(losses) / len(losses))
