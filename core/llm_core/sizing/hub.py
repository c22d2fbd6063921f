"""Describes a model or an adapter on the Hugging Face hub, without fetching its weights."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import HfApi, errors, hf_hub_url

from llm_core.errors import ModelError, ModelUnavailableError, summarize_exception
from llm_core.model_files import model_directory
from llm_core.model_files.architectures import is_mapped_family
from llm_core.model_files.file_io import read_json, validate_json_encoding
from llm_core.sizing.context_length import MODULES_FILE, read_encoder_limits
from llm_core.sizing.model_info import (
    AdapterInfo,
    ModelMetadata,
    WeightTotals,
)
from llm_core.sizing.precision import get_checkpoint_dtype
from llm_core.sizing.quantization import CheckpointInfo

_TIMEOUT_SECONDS = 15
_PARALLEL_REQUESTS = 8


class HubSource:
    def __init__(self, name: str, revision: str | None, subdirectory: str) -> None:
        self._name, self._revision, self._hub = name, revision, HfApi()
        self._subdirectory = PurePosixPath(subdirectory.strip("/"))
        self._display_name = str(name / self._subdirectory)
        with self._translate_hub_errors():
            info = self._hub.model_info(name, revision=revision, timeout=_TIMEOUT_SECONDS)
        self.commit: str | None = info.sha
        paths = (PurePosixPath(file.rfilename) for file in info.siblings or ())
        self._files = {path.name: str(path) for path in paths if path.parent == self._subdirectory}

    def is_adapter(self) -> bool:
        return model_directory.ADAPTER_CONFIG_FILE in self._files

    def read_adapter(self) -> AdapterInfo:
        config = read_json(self._download_file(model_directory.ADAPTER_CONFIG_FILE))
        model_directory.require_lora(self._display_name, config)
        return AdapterInfo(config, self._read_weight_totals(config))

    def read_model(self) -> ModelMetadata:
        model_directory.validate_format(self._display_name, self._files)
        config = read_json(config_path := self._download_file(model_directory.CONFIG_FILE))
        if not is_mapped_family(config):
            validate_json_encoding(
                config_path, f"{self._display_name}/{model_directory.CONFIG_FILE}"
            )
        if not model_directory.filter_tokenizer_files(self._files):
            raise ModelError(
                f"{self._display_name} has no tokenizer; choose a repository that has one"
            )
        return ModelMetadata(
            CheckpointInfo(self._display_name, config),
            self._read_weight_totals(config),
            encoder_limits=read_encoder_limits(config, self._files, self._download_file),
            is_sentence_transformer=MODULES_FILE in self._files,
        )

    def _read_weight_totals(self, config: dict[str, Any]) -> WeightTotals:
        index, names = model_directory.detect_weight_format(self._files)
        if not names:
            raise ModelError(
                f"{self._display_name} has no weights; it needs .safetensors or .bin files"
            )
        names = model_directory.read_shard_names(self._download_file(index)) if index else names
        paths = [self._get_repository_path(name) for name in names]
        with self._translate_hub_errors(), ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
            shards = pool.map(lambda path: self._fetch_tensor_sizes(path, config), paths)
            return WeightTotals.from_tensors(tensor for shard in shards for tensor in shard)

    def _fetch_tensor_sizes(self, path: str, config: dict[str, Any]) -> list[tuple[str, int]]:
        if path.endswith(".safetensors"):
            header = self._hub.parse_safetensors_file_metadata(
                self._name, path, revision=self._revision
            )
            tensors = header.tensors.values()
            return [
                (tensor.dtype, tensor.data_offsets[1] - tensor.data_offsets[0])
                for tensor in tensors
            ]
        # The hub reports only a .bin file's size, so take its dtype from the configuration.
        url = hf_hub_url(self._name, path, revision=self._revision)
        size = self._hub.get_hf_file_metadata(url=url, timeout=_TIMEOUT_SECONDS).size or 0
        is_float32 = get_checkpoint_dtype(config) == "float32"
        return [("F32" if is_float32 else "F16", size)]

    def _download_file(self, name: str) -> Path:
        path = self._get_repository_path(name)
        with self._translate_hub_errors():
            return Path(self._hub.hf_hub_download(self._name, path, revision=self._revision))

    def _get_repository_path(self, name: str) -> str:
        if name not in self._files:
            raise ModelError(
                f"{self._display_name} has no {name}; choose another repository or revision"
            )
        return self._files[name]

    @contextmanager
    def _translate_hub_errors(self) -> Iterator[None]:
        name = self._name
        try:
            yield
        except errors.GatedRepoError:
            raise ModelError(
                f"{name} is gated; accept its terms on the hub, and give a token (HF_TOKEN)"
            ) from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise ModelError(
                f"{name} is neither a local directory nor a model on the hub; check the name, "
                "and give a token (HF_TOKEN) if it is private"
            ) from None
        except errors.RevisionNotFoundError:
            raise ModelError(f"{name} has no branch, tag or commit {self._revision}") from None
        except errors.SafetensorsParsingError:
            raise ModelError(f"{name} has a broken safetensors header") from None
        except Exception as error:  # the hub's client raises its HTTP library's errors too
            raise ModelUnavailableError(
                f"{name} is not a local directory, and the hub request failed: "
                f"{summarize_exception(error)}"
            ) from None
