"""Decides which LoRA buffers vLLM starts with, for the adapters in ADAPTERS_FILE.

vLLM allocates them at startup, and they slow down every request. An engine therefore starts with
them only if adapters are listed, and restarts when the list needs others.
"""

from collections.abc import Mapping
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from llm_core.errors import ModelError
from llm_core.model_files import lora, model_directory
from llm_runtime import hardware
from llm_runtime.model.model_files import ModelFiles


class LoraBuffers(NamedTuple):
    rank: int = 0  # 0 if there are none
    has_embeddings: bool = False

    def merge(self, other: "LoraBuffers") -> "LoraBuffers":
        return LoraBuffers(max(self.rank, other.rank), self.has_embeddings or other.has_embeddings)

    def includes(self, other: "LoraBuffers") -> bool:
        return self.merge(other) == self


class LoraPlan(NamedTuple):
    buffers: LoraBuffers
    adapters: dict[str, str]  # the directories of the listed adapters that fit, by name


class LoraPlanner:
    """Its methods that take directories read them, so call those in a thread."""

    def __init__(self, files: ModelFiles, *, can_restart: bool) -> None:
        settings = files.settings
        self._base_directory = files.base_directory
        self._uses_buffers = settings.engine == "vllm" and bool(settings.adapters_file)
        self._can_restart = can_restart
        self._min_rank = lora.round_up_vllm_rank(settings.max_lora_rank or lora.DEFAULT_VLLM_RANK)
        is_reserved = self._uses_buffers and (settings.max_lora_rank or not can_restart)
        self._reserved_buffers = LoraBuffers(self._min_rank if is_reserved else 0)
        self._failed_buffers: set[LoraBuffers] = set()
        self.current_buffers = self._reserved_buffers
        self.restart_error = "its files were changing" if can_restart else "NUM_NODES is above 1"

    def list_plans(self, directories: Mapping[str, str]) -> list[LoraPlan]:
        """Return the plans to try in order. Each fits fewer adapters than the previous one."""
        return self._list_plans(directories, self._read_requirements(directories))

    def needs_restart(self, directories: Mapping[str, str]) -> bool:
        if not self._can_restart:
            return False
        requirements = self._read_requirements(directories)
        current = self.current_buffers
        desired = self._list_plans(directories, requirements)[0].buffers
        if not current.includes(desired):
            return True
        # Unused buffers are not worth a pause, but embedding modules disable prompt logprobs.
        has_unused_embeddings = current.has_embeddings > desired.has_embeddings
        # The loaded version of an unreadable adapter may still need them.
        return has_unused_embeddings and len(requirements) == len(directories)

    def record_failure(self, buffers: LoraBuffers, error: Exception) -> None:
        self._failed_buffers.add(buffers)
        self.restart_error = str(error)

    def validate_adapter(self, directory: str) -> None:
        """Raise ModelError unless the current buffers can hold the adapter in `directory`."""
        required = self._read_requirement(Path(directory))
        if not self.current_buffers.includes(required):
            modules = " for embed_tokens or lm_head" if required.has_embeddings else ""
            raise ModelError(
                f"{directory} needs LoRA buffers of rank {required.rank}{modules}, and the engine "
                f"could not restart with them: {self.restart_error}"
            )

    def _list_plans(
        self, directories: Mapping[str, str], requirements: Mapping[str, LoraBuffers]
    ) -> list[LoraPlan]:
        # The adapters that fit now come first, so they are the last to be dropped.
        ordered = sorted(
            requirements.values(),
            key=lambda buffers: (not self.current_buffers.includes(buffers), buffers),
        )
        sizes = dict.fromkeys(
            accumulate(ordered, LoraBuffers.merge, initial=self._reserved_buffers)
        )
        # A failure is retried only after the adapter has left the list, since each try is a pause.
        self._failed_buffers &= sizes.keys() - {self._reserved_buffers}
        plans = []
        for buffers in reversed(sizes):
            if buffers not in self._failed_buffers:
                names = (name for name in requirements if buffers.includes(requirements[name]))
                plans.append(LoraPlan(buffers, {name: directories[name] for name in names}))
        return plans if self._can_restart else plans[:1]

    def _read_requirements(self, directories: Mapping[str, str]) -> dict[str, LoraBuffers]:
        requirements = {}
        for name, directory in directories.items():
            with suppress(ModelError, OSError, ValueError):  # such an adapter fails later, alone
                requirements[name] = self._read_requirement(Path(directory))
        return requirements

    def _read_requirement(self, directory: Path) -> LoraBuffers:
        config = model_directory.check_adapter(directory)
        if not self._uses_buffers:
            return LoraBuffers()
        lora.validate_hidden_size(directory, model_directory.read_config(self._base_directory))
        return LoraBuffers(
            lora.round_up_vllm_rank(max(lora.get_rank(config), self._min_rank)),
            # The CPU build always has these modules.
            lora.targets_embeddings(config) and not hardware.is_cpu_installation(),
        )
