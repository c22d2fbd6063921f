"""Copies remote directories as sparse files that hold only configuration and weight headers.

Each copy has its original's size, so the checks of a local directory apply to it unchanged.
"""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory, mkdtemp
from typing import BinaryIO

from llm_core.errors import LLMServiceError, ModelError
from llm_core.model_files import model_directory
from llm_core.model_files.file_io import MAX_JSON_BYTES
from llm_core.model_files.pytorch_bin import list_storages
from llm_core.model_files.stores.interface import Listing, ModelStore, RemoteFile
from llm_core.model_files.stores.range_reader import open_headers
from llm_core.model_files.stores.urls import StoreLocation, open_store

_PREFIX_BYTES = 64  # enough to detect an encoding or a Git LFS pointer
_PARALLEL_REQUESTS = 8
_MAX_SUGGESTIONS = 5


class HeaderCopies:
    def __init__(self) -> None:
        self._root: TemporaryDirectory[str] | None = None  # a local model needs no writable disk
        self._urls_by_path: dict[str, str] = {}
        self._open_store = cache(open_store)

    def copy_directory(self, url: str) -> Path:
        """Return the path of a new copy of the directory at `url`."""
        location = StoreLocation.from_url(url)
        store = self._open_store(location.store_url)
        listing = store.list_files([location.directory])
        # Every direct child is copied, since the names identify an unsupported format.
        files = {
            name: file
            for name, file in listing.filter_directory(location.directory).items()
            if "/" not in name or (name.count("/") == 1 and name.endswith("_Pooling/config.json"))
        }
        if not files:
            raise ModelError(f"{location.url} has no files; {_suggest_directories(listing)}")
        weight_names = {
            *model_directory.detect_weight_format(files)[1],
            model_directory.SMOOTHQUANT_FILE,
        }
        try:
            self._root = self._root or TemporaryDirectory(prefix="llmservice-headers-")
            directory = Path(mkdtemp(dir=self._root.name), "model")
            self._urls_by_path[str(directory)] = location.url

            def copy_file(name: str) -> None:
                _copy_headers(store, files[name], directory / name, name in weight_names)

            with ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
                list(pool.map(copy_file, files))
        except OSError as error:
            raise ModelError(f"cannot save the headers of {url}: {error.strerror}") from None
        return directory

    def restore_urls(self, text: str) -> str:
        """Replace the path of each copy in `text` with its URL."""
        for path, url in self._urls_by_path.items():
            text = text.replace(path, url)
        return text

    def remove_copies(self) -> None:
        if self._root:
            self._root.cleanup()


@contextmanager
def create_header_copies() -> Iterator[HeaderCopies]:
    """Remove the copies on exit, and make an error name their URLs."""
    copies = HeaderCopies()
    try:
        yield copies
    except LLMServiceError as error:
        error.args = (copies.restore_urls(str(error)),)
        raise
    finally:
        copies.remove_copies()


def _copy_headers(store: ModelStore, file: RemoteFile, path: Path, is_weight_file: bool) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as copy:
        copy.truncate(file.size)

        def copy_range(file: RemoteFile, start: int, stop: int) -> Iterator[bytes]:
            for chunk in store.read_range(file, start, stop):
                os.pwrite(copy.fileno(), chunk, start)
                start += len(chunk)
                yield chunk

        if is_weight_file:
            _read_weight_header(open_headers(copy_range, file), path.suffix)
        elif length := min(_get_header_length(path.name, file.size), file.size):
            for _ in copy_range(file, 0, length):
                pass


def _get_header_length(name: str, size: int) -> int:
    """Return how many leading bytes the checks read, of a file that holds no weights."""
    if model_directory.filter_tokenizer_files([name]):
        return _PREFIX_BYTES
    return size if name.endswith(".json") and size <= MAX_JSON_BYTES else 0


def _read_weight_header(file: BinaryIO, suffix: str) -> None:
    """Read what the local check will. That check reports a broken header."""
    if suffix == ".safetensors":
        model_directory.read_safetensors_json(file)
        return
    try:
        list_storages(file, {})
    except (LLMServiceError, OSError):
        raise
    except Exception:  # a broken pickle can raise anything
        return


def _suggest_directories(listing: Listing) -> str:
    paths = (PurePosixPath(file.path) for file in listing.files)
    models = sorted(str(path.parent) for path in paths if path.name == model_directory.CONFIG_FILE)
    if not models:
        return f"give the directory that holds {model_directory.CONFIG_FILE}"
    return f"its store has models in: {', '.join(models[:_MAX_SUGGESTIONS])}"
