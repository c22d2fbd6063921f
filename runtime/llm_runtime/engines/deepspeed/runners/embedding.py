"""Runs an embedding model, and pools hidden states per its sentence-transformers config."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch

from llm_core.errors import ModelError
from llm_core.model_files.file_io import read_json
from llm_core.sizing.context_length import MODULES_FILE
from llm_runtime.engines.adapter_cache import AdapterStore
from llm_runtime.engines.deepspeed.model.sharded_model import ShardedModel
from llm_runtime.engines.deepspeed.runners.interface import RunnerCapabilities, ScheduledChunk
from llm_runtime.engines.deepspeed.runners.micro_batches import (
    BatchShape,
    pad_rows,
    split_into_micro_batches,
)
from llm_runtime.quantization.int8 import Tensor
from llm_runtime.speculative import get_step_cost_in_tokens

_POOLING_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "cls": lambda hidden_states: hidden_states[0],
    "mean": lambda hidden_states: hidden_states.float().mean(0),
    "max": lambda hidden_states: hidden_states.amax(0),
    "lasttoken": lambda hidden_states: hidden_states[-1],
}


class PoolerConfig(NamedTuple):
    mode: str
    should_normalize: bool

    @classmethod
    def from_directory(cls, directory: Path, *, is_causal: bool) -> "PoolerConfig":
        if not (directory / MODULES_FILE).exists():
            return cls("lasttoken" if is_causal else "cls", should_normalize=True)
        paths = _read_module_paths(directory / MODULES_FILE)
        if paths.keys() - {"Normalize"} != {"Transformer", "Pooling"}:
            raise ModelError(
                f"{directory / MODULES_FILE} lists {', '.join(paths)}; the DeepSpeed engine runs "
                "Transformer, Pooling and Normalize, so use the angel-vllm image"
            )
        file = directory / paths["Pooling"] / "config.json"
        modes = _parse_pooling_modes(read_json(file))
        if len(modes) != 1 or modes[0] not in _POOLING_FUNCTIONS:
            raise ModelError(
                f"{file} must set exactly one pooling mode of {', '.join(_POOLING_FUNCTIONS)}, "
                f"but sets {modes}"
            )
        return cls(modes[0], "Normalize" in paths)


class PoolingRunner(ABC):
    """Runs whole sequences, padded to one length, with no KV cache."""

    def __init__(self, model: ShardedModel, capabilities: RunnerCapabilities) -> None:
        self.capabilities = capabilities
        self.adapters: AdapterStore = model.adapters
        self._model = model

    def split_batch(self, chunks: list[ScheduledChunk]) -> list[list[ScheduledChunk]]:
        step_cost = get_step_cost_in_tokens(self.capabilities.device)
        return split_into_micro_batches(
            chunks, context_length=self.capabilities.context_length, forward_pass_cost=step_cost
        )

    @abstractmethod
    def run(self, chunks: list[ScheduledChunk]) -> list[Tensor]: ...

    def free_sequence(self, sequence_id: int) -> None:  # noqa: B027  # there is no state to free
        pass

    def _build_inputs(self, chunks: list[ScheduledChunk]) -> dict[str, Any]:
        model, (batch_size, _, query_length) = self._model, BatchShape.from_chunks(chunks)
        token_ids = model.create_tensor(
            pad_rows([chunk.token_ids for chunk in chunks], (batch_size, query_length))
        )
        sequence_lengths = model.create_tensor([[chunk.end] for chunk in chunks])
        mask = (
            torch.arange(query_length, device=sequence_lengths.device) < sequence_lengths
        ).long()
        return {"input_ids": token_ids, "attention_mask": mask, "use_cache": False}


class EmbeddingRunner(PoolingRunner):
    def __init__(
        self, model: ShardedModel, capabilities: RunnerCapabilities, pooler_config: PoolerConfig
    ) -> None:
        super().__init__(model, capabilities)
        self._pooling_function = _POOLING_FUNCTIONS[pooler_config.mode]

    def run(self, chunks: list[ScheduledChunk]) -> list[Tensor]:
        output = self._model(chunks[0].adapter, **self._build_inputs(chunks))
        return [
            self._pooling_function(output.last_hidden_state[row, : chunk.end])
            for row, chunk in enumerate(chunks)
        ]


class _SentenceTransformerModule(msgspec.Struct):
    type: str
    path: str


def _read_module_paths(file: Path) -> dict[str, str]:
    try:
        modules = msgspec.json.decode(
            file.read_text("utf-8-sig"), type=list[_SentenceTransformerModule]
        )
    except (msgspec.DecodeError, UnicodeError) as error:
        raise ModelError(f"{file} is not a list of modules: {error}") from None
    return {module.type.rpartition(".")[2]: module.path for module in modules}


def _parse_pooling_modes(config: dict[str, Any]) -> list[str]:
    """Return the modes from `pooling_mode`, or from older flags like `pooling_mode_cls_token`."""
    if configured_mode := config.get("pooling_mode"):
        return [configured_mode] if isinstance(configured_mode, str) else list(configured_mode)
    return [
        key.removeprefix("pooling_mode_").removesuffix("_tokens").removesuffix("_token")
        for key, is_enabled in config.items()
        if key.startswith("pooling_mode_") and is_enabled
    ]
