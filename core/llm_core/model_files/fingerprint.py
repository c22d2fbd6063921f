"""A digest of a model's directories, which preflight records and each pod verifies.

It depends only on file names and contents, so it is equal on every node and mount path.
"""

import hashlib
import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path

from llm_core.errors import ModelError
from llm_core.model_files.download import METADATA_PATTERNS
from llm_core.model_files.model_directory import (
    SMOOTHQUANT_FILE,
    WEIGHT_FORMATS,
    read_safetensors_header,
)
from llm_core.model_files.transfer.pod_directory import POD_FILES_PATH

# Not settings, so that an older runtime ignores them.
FINGERPRINT_VARIABLE = "LLMSERVICE_FILES_FINGERPRINT"
DIRECTORIES_VARIABLE = "LLMSERVICE_FILES_DIRECTORIES"
_COMMITS_VARIABLE = "LLMSERVICE_FILES_COMMITS"

# Operators and runtimes of different releases compare fingerprints. A change to what is hashed
# needs a new FINGERPRINT_VARIABLE.
_FILE_PATTERNS = (*METADATA_PATTERNS, "*.py", *WEIGHT_FORMATS.values())
MODULE_DIRECTORY_PATTERN = "[0-9]_*"  # sentence-transformers' 1_Pooling and 2_Dense
_MAX_UNSAMPLED_BYTES = 32 * 2**20  # configurations and tokenizers are smaller than this
_SAMPLE_COUNT, _SAMPLE_BYTES = 64, 4096
_MAX_SAMPLED_TENSORS = 512  # for each file
_THREAD_COUNT = 16

# Marks a fingerprint that excludes SMOOTHQUANT_FILE, so that a verifier needs no settings.
_ORIGINAL_SUFFIX = "-original"
_MISMATCH_PATTERN = re.compile(r"model files changed: their fingerprint is ([0-9a-z-]+)")


@dataclass(frozen=True)
class PinnedFiles:
    """The inputs of a fingerprint."""

    directories: Sequence[Path]
    commits: Mapping[str, str] = field(default_factory=dict)  # by Hub repository
    includes_smoothquant: bool = True

    @classmethod
    def from_environ(cls, environ: Mapping[str, str]) -> "PinnedFiles":
        directories = filter(None, environ.get(DIRECTORIES_VARIABLE, "").split(os.pathsep))
        return cls(
            list(map(Path, directories)),
            json.loads(environ.get(_COMMITS_VARIABLE, "{}")),
            includes_smoothquant(environ.get(FINGERPRINT_VARIABLE, "")),
        )

    def to_environ(self, fingerprint: str) -> dict[str, str]:
        return {
            FINGERPRINT_VARIABLE: fingerprint,
            DIRECTORIES_VARIABLE: os.pathsep.join(map(str, self.directories)),
            _COMMITS_VARIABLE: json.dumps(self.commits),
        }

    def list_files(self, directory: Path) -> list[Path]:
        return [
            path
            for path in list_model_files(directory)
            if self.includes_smoothquant or path.name != SMOOTHQUANT_FILE
        ]

    def compute_fingerprint(self) -> str:
        files = [
            (index, directory, path)
            for index, directory in enumerate(self.directories)
            for path in self.list_files(directory)
        ]
        with ThreadPoolExecutor(_THREAD_COUNT) as pool:
            digests = pool.map(_hash_file, (path for *_, path in files))
        names = [(index, str(path.relative_to(directory))) for index, directory, path in files]
        hash_input = ascii([names, list(digests), *sorted(self.commits.items())])
        suffix = "" if self.includes_smoothquant else _ORIGINAL_SUFFIX
        return hashlib.sha256(hash_input.encode()).hexdigest()[:16] + suffix


def compute_fingerprint(directories: Sequence[Path]) -> str:
    return PinnedFiles(directories).compute_fingerprint()


def includes_smoothquant(fingerprint: str) -> bool:
    return not fingerprint.endswith(_ORIGINAL_SUFFIX)


def verify_fingerprint(environ: Mapping[str, str]) -> None:
    """Raise ModelError if `environ` names a fingerprint and the files have another."""
    if expected := environ.get(FINGERPRINT_VARIABLE):
        validate_fingerprint(PinnedFiles.from_environ(environ).compute_fingerprint(), expected)


def validate_fingerprint(actual: str, expected: str) -> None:
    if actual != expected:
        raise ModelError(
            f"the model files changed: their fingerprint is {actual}, "
            f"and this version was checked with {expected}"
        )


def parse_mismatch(message: str) -> str | None:
    """Return the actual fingerprint, if `message` holds the error of `verify_fingerprint`."""
    match = _MISMATCH_PATTERN.search(message)
    return match[1] if match else None


def list_model_files(directory: Path) -> list[Path]:
    """List the files that can affect a completion. A README or a checkpoint-N/ cannot."""
    return [
        path for path in list_named_model_files(directory) if not _is_external_link(path, directory)
    ]


def list_named_model_files(directory: Path) -> list[Path]:
    """List the model files, including those that are links out of `directory`."""
    candidates = [*directory.glob("*"), *directory.glob(f"{MODULE_DIRECTORY_PATTERN}/*")]
    return sorted(
        path
        for path in candidates
        if not path.name.startswith(".")
        and any(fnmatch(path.name, pattern) for pattern in _FILE_PATTERNS)
        and os.path.isfile(path)  # noqa: PTH113 (before Python 3.14, Path.is_file raises on EACCES)
    )


def _hash_file(path: Path) -> str:
    """Hash a file. Large files are sampled: reading the weights twice would double startup time."""
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            if size <= _MAX_UNSAMPLED_BYTES:
                return hashlib.file_digest(file, "sha256").hexdigest()
            digest = hashlib.sha256(b"%d" % size)
            offsets = (size * index // _SAMPLE_COUNT for index in range(_SAMPLE_COUNT))
            for offset in (*offsets, *_get_tensor_offsets(path)):
                digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, offset))
            return digest.hexdigest()
    except OSError:
        return "unreadable"  # the engine cannot load from it either


def _get_tensor_offsets(path: Path) -> list[int]:
    """Return an offset within each tensor. Evenly spaced samples could miss a small fine-tune."""
    if path.suffix == ".safetensors":
        with suppress(ModelError):
            header = read_safetensors_header(path)
            spans = sorted(tensor["data_offsets"][:2] for tensor in header.tensors.values())
            step = math.ceil(len(spans) / _MAX_SAMPLED_TENSORS) or 1
            return [
                header.size + max(span[0], (span[0] + span[-1] - _SAMPLE_BYTES) // 2)
                for span in spans[::step]
            ]
    return []


def _is_external_link(path: Path, directory: Path) -> bool:
    """Return whether `path` links out of `directory`. Preflight can follow it, but a pod cannot."""
    if not path.is_symlink() or path.readlink().is_relative_to(POD_FILES_PATH):
        return False
    target = Path(os.path.normpath(path.parent.relative_to(directory) / path.readlink()))
    is_inside = path.resolve().is_relative_to(directory.resolve())
    return target.is_absolute() or ".." in target.parts or not is_inside
