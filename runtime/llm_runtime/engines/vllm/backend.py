"""The interface that hides the differences between vLLM's GPU and CPU builds.

`gpu/` targets the latest release and `cpu/` the newest CPU build, which is several releases older.
A process imports only one of them, so neither constrains the other.
"""

import importlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import TYPE_CHECKING, Any, Protocol, cast

from llm_core.settings import Settings
from llm_core.sizing.quantization import DeviceInfo
from llm_runtime.engines.interface import EngineConfig

if TYPE_CHECKING:
    from vllm import EngineArgs
    from vllm.config import ModelConfig, VllmConfig
    from vllm.v1.engine import EngineCoreOutputs
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.outputs import LogprobsLists

    from llm_runtime.engines.vllm.swapping.staging import WeightStore

type JsonConfig = Mapping[str, Any]


class Backend(Protocol):
    """The `backend` module of `gpu/` or `cpu/`."""

    MEMORY_RECOMMENDATIONS: Sequence[str]

    def get_device(self) -> DeviceInfo: ...

    def get_default_engine_args(
        self, settings: Settings, model_config: JsonConfig
    ) -> dict[str, Any]:
        """Return the `EngineArgs` fields that depend on the device. Users' flags override them."""

    def complete_engine_args(
        self, args: "EngineArgs", settings: Settings, engine_config: EngineConfig
    ) -> None:
        """Set the fields that depend on users' flags."""

    def get_lora_args(
        self, adapter_count: int, adapter_configs: Sequence[JsonConfig]
    ) -> dict[str, Any]:
        """Return the `EngineArgs` fields for `adapter_count` adapters in one step."""

    def get_min_lora_slots(self, adapter_count: int) -> int:
        """Return the smallest `max_loras` that is correct for `adapter_count` adapters."""

    def enable_lookahead(self, args: "EngineArgs", max_draft_length: int) -> None: ...

    def prepare_quantization(self, mode: str) -> None:
        """Set the environment variables that `mode` needs, before the ranks start."""

    def get_quant_method(self, mode: str, layer: Any) -> Any:
        """Return the method that quantizes `layer` in `mode`, or None to leave it unquantized."""

    def create_engine_core(
        self, config: "VllmConfig", on_rank_failure: Callable[[], None]
    ) -> "EngineCore": ...

    def encode_token_types(self, start: int, end: int) -> object:
        """Return the model runner's form of a prompt with token type 1 from `start` to `end`."""

    def get_logprobs(self, batch: "EngineCoreOutputs", index: int) -> "LogprobsLists | None":
        """Return the log-probabilities of the tokens in `batch.outputs[index]`."""

    def take_draft_counts(
        self, core: "EngineCore", batches: "Iterable[EngineCoreOutputs]"
    ) -> tuple[int, int]:
        """Return the drafted and accepted token counts of the step that produced `batches`."""

    def can_swap_weights(self, config: "VllmConfig") -> bool: ...

    def create_weight_store(self, worker: Any) -> "WeightStore": ...

    def free_device_memory(self, core: "EngineCore") -> AbstractContextManager[None]:
        """Make room for a second instance of the model. This may discard the active weights."""

    def get_total_memory(self) -> int: ...

    def measure_memory(self, core: "EngineCore") -> tuple[int, int]:
        """Return the first rank's KV cache bytes, and all its other bytes in use."""

    def get_bytes_per_weight(self, model_config: "ModelConfig") -> int:
        """Return the bytes that one unquantized weight takes in memory."""


@cache
def get_backend() -> Backend:
    """Import and return the backend for vLLM's current platform."""
    from vllm.platforms import current_platform

    package = "cpu" if current_platform.is_cpu() else "gpu"
    return cast(Backend, importlib.import_module(f"{__package__}.{package}.backend"))
