"""Locates a repository's models, by directory name or by a router's descriptor."""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Self

from pydantic import ValidationError

from llm_core.contracts.model_pool import ModelDescriptor
from llm_core.errors import ModelError, SettingError
from llm_core.model_files import model_directory
from llm_core.model_files.architectures import is_whisper
from llm_core.model_files.file_io import read_optional_json
from llm_core.model_files.fingerprint import list_named_model_files
from llm_core.settings import Settings
from llm_core.settings.reference import describe_allowed_values
from llm_core.settings.table import SETTING_INFO
from llm_core.sizing.context_length import MODULES_FILE
from llm_runtime.engines.interface import AdapterRef
from llm_runtime.model.model_files import ModelFiles, find_local_model_files
from llm_runtime.prompts.registry import list_template_names

SETTLE_SECONDS = 2.0  # a copy counts as complete once no file has been written for this long
_ENCODER_SUFFIXES = ("BertModel", "RobertaModel", "ForMaskedLM", "ForSequenceClassification")
_NAMED_TEMPLATE_PATTERN = "additional_chat_templates/*.jinja"
_MARKER_FILES = (model_directory.CONFIG_FILE, model_directory.ADAPTER_CONFIG_FILE)


class FileStamps(NamedTuple):
    """The sizes and times of some directories' model files, which show a change without a read."""

    directories: tuple[Path, ...]
    stats: tuple[tuple[str, int, int, int], ...]  # path, size, mtime_ns and ctime_ns

    @classmethod
    def read(cls, directories: Iterable[Path]) -> Self:
        unique_directories, stats = tuple(dict.fromkeys(directories)), []
        for directory in unique_directories:
            with suppress(OSError):
                for path in list_named_model_files(directory):
                    stat = path.stat()
                    stats.append((str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
        return cls(unique_directories, tuple(stats))

    def read_again(self) -> Self:
        return self.read(self.directories)

    def get_settle_delay(self) -> float:
        """Return the seconds until the last write is `SETTLE_SECONDS` old."""
        age = time.time() - max((ctime_ns for *_, ctime_ns in self.stats), default=0) / 1e9
        return max(0, SETTLE_SECONDS - abs(age))  # the file server's clock may be ahead


class ModelCatalog:
    """Every method blocks on the file system."""

    def __init__(self, settings: Settings) -> None:
        assert settings.model_repository
        self._settings = settings
        self.root = Path(settings.model_repository).expanduser().absolute()

    def list_names(self) -> list[str]:
        return sorted(filter(self.has_model, model_directory.list_file_names(self.root)))

    def has_model(self, name: str) -> bool:
        is_child = name.isprintable() and "/" not in name and name[:1] not in ("", ".")
        return is_child and any(os.path.lexists(self.root / name / file) for file in _MARKER_FILES)

    def read_stamps(self, source: str | ModelDescriptor) -> FileStamps:
        """Return the stamps of a model's directories, even if they hold an incomplete copy."""
        if isinstance(source, str):
            base_directory = None
            with suppress(ModelError):
                base_directory = self._find_base_directory(source)
            paths = [source, base_directory]
        else:
            paths = [source.directory, source.base_directory, *source.adapters.values()]
        return FileStamps.read(self.root / path for path in paths if path is not None)

    def find_named_model(self, name: str) -> ModelFiles:
        """Return the files of a directory, under its name even if its settings file has another."""
        directory = self.root / name
        values = {"model_path": str(directory)}
        if base_directory := self._find_base_directory(name):
            values["base_model_path"] = str(base_directory)
        files = self._find_files(self._settings.model_copy(update=values))
        adapters = {name: AdapterRef.from_directory(name, directory)} if files.adapters else {}
        return replace(files, name=name, adapters=adapters)

    def find_described_model(self, descriptor: ModelDescriptor) -> ModelFiles:
        directory = self.resolve_path(descriptor.directory)
        values = dict(self._settings) | descriptor.settings
        values |= {
            "model_path": str(directory),
            "model_id": descriptor.name,
            "adapter": {
                name: str(self.resolve_path(path)) for name, path in descriptor.adapters.items()
            },
        }
        if descriptor.base_directory is not None:
            values["base_model_path"] = str(self.resolve_path(descriptor.base_directory))
        elif model_directory.is_adapter(directory):
            raise ModelError(f"{directory} is an adapter; set the path of its base model")
        if template := descriptor.settings.get("conv_template"):
            values["conv_template"] = self._resolve_template(directory, template)
        try:
            settings = Settings.model_validate(values)
        except ValidationError as error:
            name = str(error.errors()[0]["loc"][0])
            raise SettingError(
                f"{SETTING_INFO[name].env_var}={values[name]!r} is not allowed; "
                f"use {describe_allowed_values(name)}"
            ) from None
        files = self._find_files(settings)
        for path in _list_readable_files(files):
            self.resolve_path(path)  # a link must not expose the pod's own files, such as its token
        return replace(files, aliases=descriptor.aliases)

    def resolve_path(self, relative_path: str | Path) -> Path:
        path = self.root / relative_path
        if not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(self.root)):
            raise ModelError(f"{path} leads out of the model repository {self.root}")
        return path

    def _find_base_directory(self, name: str) -> Path | None:
        adapter_config = read_optional_json(self.root / name / model_directory.ADAPTER_CONFIG_FILE)
        base_name = Path(str(adapter_config.get("base_model_name_or_path") or "")).name
        return self.root / base_name if self.has_model(base_name) else None

    def _find_files(self, settings: Settings) -> ModelFiles:
        files = _find_local_files(settings)
        if settings.conv_template or not (template := files.settings.conv_template):
            return files
        # The model's settings file has named it.
        values = {"conv_template": self._resolve_template(Path(settings.model_path), template)}
        return replace(files, settings=files.settings.model_copy(update=values))

    def _resolve_template(self, directory: Path, template: str) -> str:
        """Return a registered name unchanged, or else the path that is relative to `directory`."""
        is_registered = template in list_template_names()
        return template if is_registered else str(self.resolve_path(directory / template))


def _list_readable_files(files: ModelFiles) -> Iterator[Path]:
    for directory in files.directories:
        yield from list_named_model_files(directory)
        yield from directory.glob(_NAMED_TEMPLATE_PATTERN)


def _find_local_files(settings: Settings) -> ModelFiles:
    if not (files := find_local_model_files(settings)):
        raise ModelError(
            f"the base model of {settings.model_path} is not in the repository; copy it there, or "
            "set BASE_MODEL_PATH to a local directory"
        )
    if files.adapters or _generates_text(files.base_directory):
        return files
    # These apply to the whole repository, and vLLM rejects them for an encoder.
    decoder_settings = {"max_lora_rank": None, "use_lookahead": False}
    return replace(files, settings=files.settings.model_copy(update=decoder_settings))


def _generates_text(directory: Path) -> bool:
    config = model_directory.read_config(directory)
    is_encoder = any(
        str(name).endswith(_ENCODER_SUFFIXES) for name in config.get("architectures") or ()
    )
    return not (is_encoder or is_whisper(config) or (directory / MODULES_FILE).exists())
