"""Locates and validates the model, base model and adapters that the settings name."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Protocol

from llm_core.errors import ModelError, ModelUnavailableError
from llm_core.model_files import model_directory
from llm_core.model_files.architectures import reject_raw_rwkv_checkpoint
from llm_core.model_files.file_io import validate_json_encoding
from llm_core.model_files.lora import validate_hidden_size
from llm_core.model_files.stores.header_copy import HeaderCopies, create_header_copies
from llm_core.model_files.stores.urls import is_store_url
from llm_core.settings import Settings, apply_model_settings_file
from llm_core.settings.sources import resolve_served_name
from llm_core.sizing.context_length import ENCODER_CONFIG_FILES, MODULES_FILE, read_encoder_limits
from llm_core.sizing.model_info import (
    AdapterInfo,
    ModelMetadata,
    WeightTotals,
)
from llm_core.sizing.quantization import CheckpointInfo


class DirectorySource:
    """A model or an adapter in a local directory."""

    def __init__(self, path: Path) -> None:
        reject_raw_rwkv_checkpoint(path)
        self.path = path

    def check_mount_visibility(self, mount_root: Path) -> None:
        """Check the files as seen by a pod, which mounts only `mount_root`.

        The pod cannot follow links out of it, and needs no permission on its parents.
        """
        for parent in reversed(mount_root.parents):
            if os.path.isdir(parent) and not os.access(parent, os.X_OK):  # noqa: PTH112
                raise ModelUnavailableError(
                    f"this user cannot enter {parent}, so {mount_root} was not read"
                )
        for path in model_directory.list_required_files(self.path):
            is_relative = path.is_symlink() and not path.readlink().is_absolute()
            if is_relative and not Path(os.path.realpath(path)).is_relative_to(
                mount_root.resolve()
            ):
                raise ModelError(
                    f"{path} is a link out of the model directory ({path.readlink()}), which is "
                    "all that a pod mounts; copy the files in, as `cp -L` does"
                )

    def is_adapter(self) -> bool:
        return model_directory.is_adapter(self.path)

    def read_adapter(self) -> AdapterInfo:
        return AdapterInfo(model_directory.check_adapter(self.path), self._read_weight_totals())

    def read_model(self) -> ModelMetadata:
        model_directory.check_config_and_tokenizer(self.path)
        return self.read_model_unchecked()

    def read_model_unchecked(self) -> ModelMetadata:
        """Read a directory that has already been validated."""
        checkpoint = CheckpointInfo.from_directory(self.path)
        names = model_directory.list_file_names(self.path)
        return ModelMetadata(
            checkpoint,
            self._read_weight_totals(),
            encoder_limits=read_encoder_limits(checkpoint.config, names, self.path.joinpath),
            is_sentence_transformer=MODULES_FILE in names,
        )

    def validate_vllm_encodings(self) -> None:
        """Validate the JSON files that vLLM parses itself. With DeepSpeed, any encoding works."""
        names = (
            model_directory.CONFIG_FILE,
            model_directory.ADAPTER_CONFIG_FILE,
            MODULES_FILE,
            *ENCODER_CONFIG_FILES,
        )
        for path in (*map(self.path.joinpath, names), *self.path.glob("*_Pooling/config.json")):
            if os.path.isfile(path):  # noqa: PTH113  # `Path.is_file` may raise PermissionError
                validate_json_encoding(path)

    def _read_weight_totals(self) -> WeightTotals:
        return WeightTotals.from_tensors(model_directory.check_weights(self.path))


Mounts = Mapping[str, str]
"""Maps each directory in a model's pod to its local path, hub source or store URL."""

HUB_SOURCE = re.compile(
    r"(?P<name>[^@:]*)(@(?P<revision>[^:]+))?(:(?P<subdirectory>.*))?", re.DOTALL
)
_BASE_MODEL_HINT = "set BASE_MODEL_PATH (model.basePath in an LLMService) to where it is"


class ModelSource(Protocol):
    def is_adapter(self) -> bool: ...
    def read_adapter(self) -> AdapterInfo: ...
    def read_model(self) -> ModelMetadata: ...


def read_model_info(settings: Settings, mounts: Mounts) -> ModelMetadata:
    with create_header_copies() as copies:
        model = _read_sources(settings, partial(_open_source, settings, mounts, copies))
    checkpoint = model.checkpoint._replace(source=copies.restore_urls(model.checkpoint.source))
    return replace(model, checkpoint=checkpoint)


def _read_sources(settings: Settings, open_source: Callable[[str], ModelSource]) -> ModelMetadata:
    served_source = open_source(settings.model_path)
    adapters = [served_source.read_adapter()] if served_source.is_adapter() else []
    base_sources = [_get_base_source(adapter, settings) for adapter in adapters]
    model = (
        _read_base_model(base_sources[0], open_source) if adapters else served_source.read_model()
    )
    if isinstance(served_source, DirectorySource):
        settings = apply_model_settings_file(settings, served_source.path)
    resolve_served_name(settings)
    for location in settings.adapter.values():
        adapter_source = open_source(location)
        adapters.append(adapter_source.read_adapter())
        if isinstance(adapter_source, DirectorySource):
            validate_hidden_size(adapter_source.path, model.checkpoint.config)
    sources = (settings.model_path, *base_sources, *settings.adapter.values())
    return replace(model, adapters=tuple(adapters), sources=sources)


def _get_base_source(adapter: AdapterInfo, settings: Settings) -> str:
    source = str(settings.base_model_path or adapter.config.get("base_model_name_or_path") or "")
    if not source or not source.isprintable():
        raise ModelError(f"the adapter does not name its base model; {_BASE_MODEL_HINT}")
    return source


def _read_base_model(source: str, open_source: Callable[[str], ModelSource]) -> ModelMetadata:
    try:
        return open_source(source).read_model()
    except (ModelError, ModelUnavailableError) as error:
        raise type(error)(
            f"the adapter's base model cannot be used: {error}; {_BASE_MODEL_HINT}"
        ) from None


def _open_source(
    settings: Settings, mounts: Mounts, copies: HeaderCopies, source: str
) -> ModelSource:
    mount = next(
        (mount_path for mount_path in mounts if PurePosixPath(source).is_relative_to(mount_path)),
        None,
    )
    if mount:
        source = "/".join([mounts[mount], *PurePosixPath(source).relative_to(mount).parts])
    if is_store_url(source):
        source, mount = str(copies.copy_directory(source)), None
    hub_match = HUB_SOURCE.fullmatch(source)
    if not hub_match or not model_directory.is_hub_id(hub_match["name"]) or os.path.lexists(source):
        directory_source = DirectorySource(Path(source))
        if mount:
            directory_source.check_mount_visibility(Path(mounts[mount]))
        if settings.engine == "vllm":
            directory_source.validate_vllm_encodings()
        return directory_source
    from llm_core.sizing.hub import HubSource  # huggingface_hub is slow to import

    return HubSource(hub_match["name"], hub_match["revision"], hub_match["subdirectory"] or "")
