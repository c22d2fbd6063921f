"""Resolves the directories of the base model and its adapters, locally or by downloading."""

import os
from dataclasses import dataclass
from pathlib import Path

from llm_core.errors import ModelError
from llm_core.model_files import architectures, model_directory
from llm_core.model_files import download as hub
from llm_core.model_files.fingerprint import PinnedFiles
from llm_core.model_files.stores.urls import is_store_url
from llm_core.model_files.transfer.user_cache import download_to_user_cache
from llm_core.settings import Settings, apply_model_settings_file
from llm_core.settings.sources import resolve_served_name
from llm_runtime.engines.interface import AdapterRef


class _NotLocalError(Exception):
    """A source is a Hub id or a URL, and downloading is disabled."""


@dataclass(frozen=True)
class ModelFiles:
    settings: Settings  # merged with the model directory's settings file
    name: str
    base_directory: Path
    base_source: str  # the base model's path, Hub id or URL, as configured
    tokenizer_directory: Path
    adapters: dict[str, AdapterRef]  # includes `name` when the served model is itself an adapter
    aliases: tuple[str, ...] = ()  # other names that requests may use for `name`

    @property
    def directories(self) -> list[Path]:
        adapter_directories = (Path(adapter.path) for adapter in self.adapters.values())
        return [self.base_directory, self.tokenizer_directory, *adapter_directories]


def find_local_model_files(settings: Settings) -> ModelFiles | None:
    """Return the model's files, or None if any must be downloaded."""
    try:
        return find_model_files(settings, download=False)
    except _NotLocalError:
        return None


def find_model_files(settings: Settings, *, download: bool) -> ModelFiles:
    def resolve_directory(source: str) -> Path:
        if not (is_store_url(source) or model_directory.is_hub_id(source)):
            return Path(source).expanduser().absolute()
        if not download:
            raise _NotLocalError
        return _download_repository(source, include_code=settings.trust_remote_code)

    directory = base_directory = resolve_directory(settings.model_path)
    architectures.reject_raw_rwkv_checkpoint(directory)
    base_source = settings.model_path
    adapters = {}
    served_is_adapter = model_directory.is_adapter(directory)
    settings = apply_model_settings_file(settings, directory)
    name = resolve_served_name(settings)
    if served_is_adapter:
        adapters[name] = directory
        base_source = _get_base_model_source(directory, settings)
        try:
            config = model_directory.check_model(base_directory := resolve_directory(base_source))
        except ModelError as error:
            recommendation = "set BASE_MODEL_PATH to its location"
            raise ModelError(
                f"the adapter's base model cannot be used: {error}; {recommendation}"
            ) from None
    else:
        config = model_directory.check_model(base_directory)
    architectures.check_engine_support(
        config, settings.engine, trust_remote_code=settings.trust_remote_code
    )

    for adapter, source in settings.adapter.items():
        adapters[adapter] = resolve_directory(source)
        model_directory.check_adapter(adapters[adapter])
    tokenizer_directory = directory if model_directory.has_tokenizer(directory) else base_directory
    references = {key: AdapterRef.from_directory(key, path) for key, path in adapters.items()}
    return ModelFiles(settings, name, base_directory, base_source, tokenizer_directory, references)


def _get_base_model_source(adapter_directory: Path, settings: Settings) -> str:
    configured_base = model_directory.check_adapter(adapter_directory).get(
        "base_model_name_or_path"
    )
    if not (source := settings.base_model_path or configured_base):
        raise ModelError(f"{adapter_directory} does not name its base model; set BASE_MODEL_PATH")
    return str(source)


def _download_repository(repository: str, *, include_code: bool) -> Path:
    commit = PinnedFiles.from_environ(os.environ).commits.get(repository)
    if is_store_url(repository):
        return download_to_user_cache(repository, include_code=include_code, revision=commit)
    try:
        return hub.download_model(repository, include_code=include_code, revision=commit)
    except ModelError as error:
        raise ModelError(f"{repository} is not a local directory, and {error}") from None
