"""Reads one version of a model's files, up to the point where an engine can load it."""

import hashlib
import time
from dataclasses import dataclass
from pathlib import Path

import msgspec

from llm_core.contracts.model_pool import ModelDescriptor
from llm_core.errors import ModelError
from llm_core.model_files import fingerprint
from llm_core.sizing.quantization import CheckpointInfo
from llm_runtime.engines import import_engine_package
from llm_runtime.engines.interface import EngineConfig
from llm_runtime.model.frontend import ModelFrontend
from llm_runtime.model.model_files import ModelFiles
from llm_runtime.model.threads import run_in_daemon_thread
from llm_runtime.repository.catalog import FileStamps, ModelCatalog
from llm_runtime.repository.device_memory import DeviceMemory, MemoryDemand
from llm_runtime.repository.weight_validation import validate_weight_files

# Above the measured resident memory for each token: 500 bytes for BPE, and 1,100 for Unigram.
_BYTES_PER_TOKEN, _BYTES_PER_UNIGRAM_TOKEN = 700, 1400


class FilesChangedError(ModelError):
    """A model's files are being written, or differ from those that its version was read from."""

    def __init__(self, name: str) -> None:
        super().__init__(f"the files of {name} are being written; wait for the copy to finish")


@dataclass(frozen=True)
class ModelVersion:
    name: str
    frontend: ModelFrontend
    engine_config: EngineConfig
    engine_key: str
    demand: MemoryDemand
    stamps: FileStamps

    @property
    def key(self) -> str:
        return self.engine_config.model_key

    @property
    def weights_key(self) -> str:
        return self.engine_config.weights_key

    def estimate_tokenizer_bytes(self) -> int:
        tokenizer = self.frontend.prompt_builder.tokenizer.backend_tokenizer
        is_unigram = type(tokenizer.model).__name__ == "Unigram"
        token_count: int = tokenizer.get_vocab_size(with_added_tokens=False)
        return token_count * (_BYTES_PER_UNIGRAM_TOKEN if is_unigram else _BYTES_PER_TOKEN)

    async def verify_files(self) -> None:
        await verify_stamps(self.name, self.stamps)


async def verify_stamps(model_name: str, stamps: FileStamps) -> None:
    if await run_in_daemon_thread(stamps.read_again) != stamps:
        raise FilesChangedError(model_name)


def prepare_version(
    source: str | ModelDescriptor, catalog: ModelCatalog, memory: DeviceMemory
) -> ModelVersion:
    """Validate the model that a directory name or a descriptor selects. This blocks."""
    try:
        stamps = FileStamps.read(_find_files(source, catalog).directories)
    except ModelError:
        _verify_pins(source, catalog)  # only a mismatch makes the operator check the files again
        raise
    time.sleep(stamps.get_settle_delay())
    files = _find_files(source, catalog)  # again, so that `stamps` precede everything that is kept
    _verify_pins(source, catalog)
    for directory in set(files.directories):
        validate_weight_files(directory)
    engine = import_engine_package(files.settings.engine)
    engine.validate_model(files.settings, CheckpointInfo.from_directory(files.base_directory))
    demand = memory.estimate_demand(files)
    frontend = ModelFrontend(files)
    _ = frontend.parser_factory, frontend.resume_fingerprint

    engine_config = frontend.build_engine_config(memory.rank_count)
    engine_config.model_key = _hash_values(source, stamps.stats)
    engine_key = engine.get_engine_key(engine_config)
    base_stats = [stat for stat in stamps.stats if Path(stat[0]).parent == files.base_directory]
    engine_config.weights_key = _hash_values(engine_key, base_stats)
    return ModelVersion(files.name, frontend, engine_config, engine_key, demand, stamps)


def _find_files(source: str | ModelDescriptor, catalog: ModelCatalog) -> ModelFiles:
    if isinstance(source, str):
        return catalog.find_named_model(source)
    return catalog.find_described_model(source)


def _verify_pins(source: str | ModelDescriptor, catalog: ModelCatalog) -> None:
    for pin in () if isinstance(source, str) else source.pins:
        directories = [catalog.resolve_path(directory) for directory in pin.directories]
        files = fingerprint.PinnedFiles(
            directories, includes_smoothquant=fingerprint.includes_smoothquant(pin.fingerprint)
        )
        fingerprint.validate_fingerprint(files.compute_fingerprint(), pin.fingerprint)


def _hash_values(*values: object) -> str:
    return hashlib.sha256(msgspec.json.encode(values, order="deterministic")).hexdigest()[:32]
