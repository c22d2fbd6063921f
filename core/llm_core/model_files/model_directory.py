"""Checks that a directory holds a complete model in a supported format. It reads only headers."""

import json
import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from fnmatch import filter as filter_names
from fnmatch import fnmatch
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from llm_core.errors import ModelError
from llm_core.model_files.architectures import is_mapped_family
from llm_core.model_files.file_io import (
    build_read_error,
    check_readable,
    open_model_file,
    read_json,
    read_optional_json,
    validate_json_encoding,
)
from llm_core.model_files.pytorch_bin import TensorSizes, WeightFileSizes, read_storage_sizes

# Each format, and the file names that together identify it.
_UNSUPPORTED_FORMATS = (
    ("GGUF", ["*.gguf"]),
    ("CTranslate2", ["model.bin", "*vocabulary.*"]),
    ("Diffusers", ["model_index.json"]),
    ("TensorRT-LLM", ["*.engine"]),
    ("OpenVINO", ["openvino_model.xml"]),
    ("ONNX", ["*.onnx"]),
    ("NeMo", ["*.nemo"]),
    ("TensorFlow", ["tf_model*.h5"]),
    ("Flax", ["flax_model*.msgpack"]),
    ("Meta's or Mistral's native", ["params.json", "consolidated*"]),
)


def describe_unsupported_format(names: Collection[str]) -> str | None:
    """Describe the format of the file `names`, which include no transformers checkpoint."""
    for format_name, patterns in _UNSUPPORTED_FORMATS:
        if all(filter_names(names, pattern) for pattern in patterns):
            return (
                f"is in {format_name} format, which neither engine loads; use the model's "
                "transformers release, with config.json and .safetensors files"
            )
    return None


CONFIG_FILE = "config.json"
ADAPTER_CONFIG_FILE = "adapter_config.json"
SMOOTHQUANT_FILE = "smoothq_model-8bit-auto.safetensors"

# In the order that the engines prefer them: the index of a sharded checkpoint, and its files.
WEIGHT_FORMATS = {
    "model.safetensors.index.json": "*.safetensors",
    "pytorch_model.bin.index.json": "*model*.bin",
}
_OTHER_RUNTIME_WEIGHT_FILES = {"model.bin", "openvino_model.bin"}  # the pattern above matches them
_TRANSFORMERS_JSON_FILES = {
    *(CONFIG_FILE, "tokenizer.json", "tokenizer_config.json", "preprocessor_config.json"),
    *WEIGHT_FORMATS,
}
_TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "vocab.txt", "tekken.json")
_TOKENIZER_SUFFIXES = (".model", ".tiktoken")
_HUB_ID_PATTERN = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_SHARD_COUNT_PATTERN = re.compile(r"-\d+-of-(\d+)\.")
_MAX_SCANNED_ENTRIES = 400  # a volume's root may hold millions


class SafetensorsHeader(NamedTuple):
    size: int  # in bytes, including the length prefix
    tensors: dict[str, dict[str, Any]]
    metadata: dict[str, str]
    file_size: int  # expected, from the tensors' offsets


def is_hub_id(source: str) -> bool:
    return bool(_HUB_ID_PATTERN.fullmatch(source)) and not os.path.lexists(source)


def read_config(directory: Path) -> dict[str, Any]:
    return read_json(directory / CONFIG_FILE)


def get_text_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return `config`, overlaid with a multimodal model's nested language model configuration."""
    nested = (config.get(name) for name in ("text_config", "llm_config", "language_config"))
    return config | next((section for section in nested if isinstance(section, dict)), {})


def is_adapter(directory: Path) -> bool:
    return ADAPTER_CONFIG_FILE in list_file_names(directory)


def has_tokenizer(directory: Path) -> bool:
    return bool(filter_tokenizer_files(list_file_names(directory)))


def filter_tokenizer_files(names: Collection[str]) -> list[str]:
    return sorted(
        name for name in names if name in _TOKENIZER_FILES or name.endswith(_TOKENIZER_SUFFIXES)
    )


def check_model(directory: Path) -> dict[str, Any]:
    """Validate the configuration, tokenizer and weights, and return the configuration."""
    config = check_config_and_tokenizer(directory)
    check_weights(directory)
    return config


def check_config_and_tokenizer(directory: Path) -> dict[str, Any]:
    names = list_file_names(directory)
    validate_format(str(directory), names)
    if CONFIG_FILE not in names:
        hint = _describe_nearby_models(directory) or _describe_nearby_models(directory.parent)
        raise ModelError(f"{directory} is not a model directory: it has no {CONFIG_FILE}{hint}")
    config = read_config(directory)
    if not (tokenizers := filter_tokenizer_files(names)):
        raise ModelError(
            f"{directory} has no tokenizer; copy tokenizer.json from the model's source"
        )
    # With tokenizer.json, the other tokenizer files are unused, and are often Git LFS pointers.
    for name in names & {"tokenizer.json"} or tokenizers:
        check_readable(directory / name)
    if not is_mapped_family(config):  # the project parses a mapped family's files itself
        for name in sorted(names & _TRANSFORMERS_JSON_FILES):
            validate_json_encoding(directory / name)
    read_optional_json(directory / "tokenizer_config.json")  # raises on a syntax error
    return config


def validate_format(source: str, names: Collection[str]) -> None:
    """Raise if the file `names` are another runtime's checkpoint, with none for transformers."""
    weight_names = set(detect_weight_format(names)[1]) - _OTHER_RUNTIME_WEIGHT_FILES
    has_checkpoint = CONFIG_FILE in names and (weight_names or SMOOTHQUANT_FILE in names)
    if not has_checkpoint and (description := describe_unsupported_format(names)):
        raise ModelError(f"{source} {description}")


def check_adapter(directory: Path) -> dict[str, Any]:
    """Validate a PEFT adapter's directory, and return its configuration."""
    if not is_adapter(directory):
        raise ModelError(f"{directory} is not an adapter: it has no {ADAPTER_CONFIG_FILE}")
    config = read_json(directory / ADAPTER_CONFIG_FILE)
    require_lora(str(directory), config)
    check_weights(directory)
    return config


def require_lora(source: str, adapter_config: dict[str, Any]) -> None:
    if (peft_type := adapter_config.get("peft_type", "LORA")) != "LORA":
        raise ModelError(f"{source} is a {peft_type} adapter; only LoRA loads, so merge it first")


def detect_weight_format(names: Collection[str]) -> tuple[str | None, list[str]]:
    """Return the index file, if present, and the original weight files among `names`."""
    for index, pattern in WEIGHT_FORMATS.items():
        if files := sorted(
            name
            for name in names
            # A copy made on a Mac has a "._" file of attributes beside each real one.
            if fnmatch(name, pattern) and name != SMOOTHQUANT_FILE and not name.startswith(".")
        ):
            return (index if index in names else None), files
    return None, []


def list_weight_files(directory: Path) -> list[Path]:
    """List the original weight files, excluding any SmoothQuant file derived from them."""
    index, names = detect_weight_format(list_file_names(directory) if directory.is_dir() else ())
    return [directory / name for name in (read_shard_names(directory / index) if index else names)]


def list_required_files(directory: Path) -> list[Path]:
    names = list_file_names(directory)
    metadata_files = [
        *sorted(names & {CONFIG_FILE, ADAPTER_CONFIG_FILE}),
        *filter_tokenizer_files(names),
    ]
    return [*(directory / name for name in metadata_files), *list_weight_files(directory)]


def read_shard_names(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise ModelError(f"{index} has no weight_map; copy it again")
    names = sorted(set(map(str, weight_map.values())))
    if not all(name.isprintable() for name in names):
        raise ModelError(f"{index} lists an invalid file name; copy it again")
    return names


def read_safetensors_json(file: BinaryIO) -> bytes:
    """Read the header's JSON text. It is empty if the length prefix is invalid."""
    max_header_bytes = 100_000_000  # the format's own limit
    length = int.from_bytes(file.read(8), "little")
    return file.read(length if length <= max_header_bytes else 0)


def read_safetensors_header(path: Path) -> SafetensorsHeader:
    try:
        with open_model_file(path) as file:
            tensors = json.loads(read_safetensors_json(file))
            header_bytes = file.tell()
        metadata = tensors.pop("__metadata__", None) or {}
        spans = (range(*tensor["data_offsets"]) for tensor in tensors.values())
        data_bytes = max((span.stop for span in spans), default=0)
        return SafetensorsHeader(header_bytes, tensors, metadata, header_bytes + data_bytes)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise ModelError(f"{path} has a broken safetensors header; copy it again") from None


def _read_sizes(path: Path) -> WeightFileSizes:
    """Read the tensor sizes of a safetensors or `.bin` file."""
    if path.suffix != ".safetensors":
        return read_storage_sizes(path)
    header = read_safetensors_header(path)
    spans = [
        (str(tensor.get("dtype")), tensor["data_offsets"]) for tensor in header.tensors.values()
    ]
    return WeightFileSizes([(dtype, span[-1] - span[0]) for dtype, span in spans], header.file_size)


def check_weight_file(path: Path) -> TensorSizes:
    tensors, expected = _read_sizes(path)
    if (size := path.stat().st_size) < expected:
        raise ModelError(f"{path} is cut short: {size:,} of {expected:,} bytes; copy it again")
    return tensors


def check_weights(directory: Path) -> TensorSizes:
    """Return every tensor's dtype and size. Raise if a weight file is missing or truncated."""
    files = list_weight_files(directory)
    if not files and (directory / SMOOTHQUANT_FILE).exists():
        # It holds the complete model, so users often delete the original weights.
        files = [directory / SMOOTHQUANT_FILE]
    if not files:
        raise ModelError(f"{directory} has no weights; it needs .safetensors or .bin files")
    tensors = [tensor for path in files for tensor in check_weight_file(path)]
    # Until the index has been copied, only the shards' names give the shard count.
    index, _ = detect_weight_format(list_file_names(directory))
    match = _SHARD_COUNT_PATTERN.search(files[0].name)
    if not index and match and len(files) < int(match[1]):
        raise ModelError(f"{directory} has {len(files)} of {int(match[1])} shards; copy the rest")
    return tensors


def list_file_names(directory: Path) -> set[str]:
    try:
        return {path.name for path in directory.iterdir()}
    except NotADirectoryError:
        raise ModelError(
            f"{directory} is a file; give the directory that holds {CONFIG_FILE}"
        ) from None
    except OSError as error:
        if not isinstance(error, FileNotFoundError) or directory.is_symlink():
            raise build_read_error(directory, error) from None
        nearest = next(filter(os.path.exists, directory.absolute().parents))
        raise ModelError(f"{directory} does not exist{_describe_nearby_models(nearest)}") from None


def _describe_nearby_models(root: Path) -> str:
    entries = islice(_walk_breadth_first(root), _MAX_SCANNED_ENTRIES)
    models = sorted(str(entry) for entry in entries if os.path.lexists(entry / CONFIG_FILE))
    return f"; model directories nearby: {', '.join(models[:5])}" if models else ""


def _walk_breadth_first(root: Path) -> Iterator[Path]:
    """Yield the entries under `root`, without descending into model directories."""
    directories = [root] if root != Path("/") else []  # never scan the whole file system
    for directory in directories:
        with suppress(OSError), os.scandir(directory) as entries:
            for entry in entries:
                yield (path := Path(entry.path))
                if entry.is_dir() and not os.path.lexists(path / CONFIG_FILE):
                    directories.append(path)
