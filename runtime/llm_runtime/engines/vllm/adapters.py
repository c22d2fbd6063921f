"""Loads LoRA adapters between steps. One that failed to load during a step would end the engine."""

import itertools
from functools import partial
from pathlib import Path
from typing import Any

from vllm.config import VllmConfig
from vllm.lora.request import LoRARequest
from vllm.v1.engine.core import EngineCore

from llm_core.errors import ModelError
from llm_core.model_files import lora, model_directory
from llm_runtime.engines.adapter_cache import describe_adapter_error
from llm_runtime.engines.interface import AdapterRef
from llm_runtime.weight_loading.mapped_tensors import copy_mapped_tensors


class VllmAdapterStore:
    def __init__(self, core: EngineCore, config: VllmConfig) -> None:
        self._core = core
        self._lora_config = config.lora_config
        self._model_config = model_directory.read_config(Path(config.model_config.model))
        self._lora_ids: dict[str, int] = {}
        self._next_lora_ids = itertools.count(1)

    def build_request(self, adapter: AdapterRef) -> LoRARequest:
        """Return vLLM's reference to `adapter`. Its name is part of each KV block's hash."""
        if self._lora_config is None:
            raise ModelError("the engine started without LoRA; restart it with MAX_LORA_RANK")
        lora_id = self._lora_ids.setdefault(adapter.key, next(self._next_lora_ids))
        return LoRARequest(adapter.key, lora_id, adapter.path)

    def load(self, adapter: AdapterRef) -> None:
        request = self.build_request(adapter)
        self._validate_limits(Path(adapter.path))
        errors: list[str | None] = self._core.collective_rpc(
            partial(_load_on_rank, adapter=adapter, request=request)
        )
        if error := next(filter(None, errors), None):
            raise ModelError(error)

    def unload(self, adapter: AdapterRef) -> None:
        if lora_id := self._lora_ids.get(adapter.key):
            self._core.remove_lora(lora_id)

    def _validate_limits(self, directory: Path) -> None:
        lora_config: Any = self._lora_config
        adapter_config = model_directory.check_adapter(directory)
        if (rank := lora.get_rank(adapter_config)) > lora_config.max_lora_rank:
            raise ModelError(
                f"its rank is {rank}, and the engine started with {lora_config.max_lora_rank}; "
                f"restart it with MAX_LORA_RANK={lora.round_up_vllm_rank(rank)}"
            )
        # vLLM would skip their tensors. Its CPU build has no such switch.
        has_embedding_modules = getattr(lora_config, "enable_embedding_modules", True)
        if lora.targets_embeddings(adapter_config) and not has_embedding_modules:
            raise ModelError(
                "it adapts embed_tokens or lm_head, and the engine started with no such adapter; "
                "restart it"
            )
        lora.validate_hidden_size(directory, self._model_config)


def _load_on_rank(worker: Any, *, adapter: AdapterRef, request: LoRARequest) -> str | None:
    """Return an error, since vLLM leaves the other ranks' responses unread if one rank raises."""
    try:
        worker.add_lora(request)
        copy_mapped_tensors()  # vLLM reads them again whenever it swaps the adapter in
        adapter.verify_files()
    except Exception as error:
        return describe_adapter_error(error)
    return None
