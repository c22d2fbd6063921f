"""Selects the files that serving a model needs, and fetches them into the hub client's cache."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from llm_core.errors import ModelError, summarize_exception
from llm_core.model_files.model_directory import WEIGHT_FORMATS

METADATA_PATTERNS = ["*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja"]
_OTHER_RUNTIME_PATTERNS = [
    "onnx/*",
    "openvino/*",
    "coreml/*",
    "original/*",
    "runs/*",
    "consolidated*",
]


def select_model_paths(paths: Iterable[str], directory: str, *, include_code: bool) -> list[str]:
    """Return the `paths` under `directory` that serving it needs, in one weight format."""
    prefix = f"{directory}/" if directory else ""
    names = [path.removeprefix(prefix) for path in paths if path.startswith(prefix)]
    names = [name for name in names if not _matches_any(name, _OTHER_RUNTIME_PATTERNS)]
    patterns = _get_metadata_patterns(include_code=include_code)
    for weight_pattern in WEIGHT_FORMATS.values():
        patterns.append(weight_pattern)
        if any("/" not in name and fnmatchcase(name, weight_pattern) for name in names):
            break
    return [prefix + name for name in names if _matches_any(name, patterns)]


def download_model(repository: str, *, include_code: bool, revision: str | None = None) -> Path:
    """Download `repository` into the hub client's cache, and return its path."""
    from huggingface_hub import snapshot_download

    metadata_patterns = _get_metadata_patterns(include_code=include_code)
    # Many repositories hold their weights twice; one format is enough.
    for weight_pattern in WEIGHT_FORMATS.values():
        try:
            root = snapshot_download(
                repository,
                revision=revision,
                allow_patterns=[*metadata_patterns, weight_pattern],
                ignore_patterns=_OTHER_RUNTIME_PATTERNS,
            )
        except Exception as error:  # the hub's client raises its HTTP library's errors too
            raise ModelError(
                f"the hub did not provide {repository}: {summarize_exception(error)}"
            ) from None
        if any(Path(root).glob(weight_pattern)):
            break
    return Path(root)


def _get_metadata_patterns(*, include_code: bool) -> list[str]:
    return [*METADATA_PATTERNS, *(["*.py"] if include_code else [])]


def _matches_any(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
