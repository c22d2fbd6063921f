"""vLLM's default model loader, with parallel reads in place of page faults."""

import dataclasses
from collections.abc import Generator
from pathlib import Path
from typing import Any

import torch
from vllm import EngineArgs
from vllm.config import LoadConfig, ModelConfig, VllmConfig
from vllm.model_executor.model_loader import (
    _LOAD_FORMAT_TO_MODEL_LOADER,
    DefaultModelLoader,
    register_model_loader,
)

from llm_core.model_files import model_directory
from llm_runtime.engines.vllm.swapping.inventory import TensorInventory
from llm_runtime.smoothquant_tensors import SCALES_TENSOR, SMOOTHING_TENSOR
from llm_runtime.weight_loading.tensor_reader import read_tensors

LOAD_FORMAT = "llmservice"
INVENTORY_OPTION = "records_tensors"  # a key of vLLM's `additional_config`
_SMOOTHQUANT_SHAPES = {SCALES_TENSOR: (-1, 1), SMOOTHING_TENSOR: (-1,)}

type WeightIterator = Generator[tuple[str, torch.Tensor], None, None]


class ParallelReadModelLoader(DefaultModelLoader):  # type: ignore[misc]
    """Loads a directory's SmoothQuant file or its original weights, never both."""

    def __init__(self, load_config: LoadConfig) -> None:
        super().__init__(dataclasses.replace(load_config, load_format="auto"))
        self._is_smoothquant = False

    def load_model(
        self, vllm_config: VllmConfig, model_config: ModelConfig, prefix: str = ""
    ) -> torch.nn.Module:
        model: torch.nn.Module = super().load_model(vllm_config, model_config, prefix)
        options = vllm_config.additional_config
        if isinstance(options, dict) and options.get(INVENTORY_OPTION):
            TensorInventory(model).attach()  # before vLLM adds the KV cache and LoRA's buffers
        return model

    def get_all_weights(self, model_config: ModelConfig, model: torch.nn.Module) -> WeightIterator:
        self._is_smoothquant = model_config.quantization == "smoothquant"
        for name, tensor in super().get_all_weights(model_config, model):
            shape = self._is_smoothquant and _SMOOTHQUANT_SHAPES.get(name.rpartition(".")[2])
            yield name, tensor.reshape(shape) if shape else tensor

    def _get_weights_iterator(self, source: DefaultModelLoader.Source) -> WeightIterator:
        _, paths, are_safetensors, _ = self._prepare_weights(
            source.model_or_path,
            source.subfolder,
            source.revision,
            source.fall_back_to_pt,
            source.allow_patterns_overrides,
        )
        # With expert parallelism vLLM's own iterator skips the experts of other ranks.
        if not are_safetensors or self.local_expert_ids is not None:
            yield from super()._get_weights_iterator(source)
            return
        for name, tensor in read_tensors(sorted(map(Path, paths))):
            yield source.prefix + name, tensor

    def _prepare_weights(self, directory: str, *args: Any) -> Any:
        smoothquant_path = Path(directory, model_directory.SMOOTHQUANT_FILE)
        if not smoothquant_path.exists():
            return super()._prepare_weights(directory, *args)
        paths = model_directory.list_weight_files(Path(directory))
        paths = [smoothquant_path] if self._is_smoothquant else paths
        are_safetensors = paths[0].suffix == ".safetensors"
        return directory, list(map(str, paths)), are_safetensors, "model.safetensors.index.json"


def register_loader() -> None:
    if LOAD_FORMAT not in _LOAD_FORMAT_TO_MODEL_LOADER:
        register_model_loader(LOAD_FORMAT)(ParallelReadModelLoader)


def has_default_loading(args: EngineArgs) -> bool:
    """Return whether the user's vLLM flags leave weight loading at its defaults."""
    has_options = args.safetensors_load_strategy or args.model_loader_extra_config
    return args.load_format == "auto" and not has_options
