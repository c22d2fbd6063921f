"""The two operations of a remote store, on which both header reads and downloads are built.

    store = open_store("s3://models")
    listing = store.list_files(["qwen", "adapters/sql"], revision)
    for chunk in store.read_range(listing.files[0], 0, 8):
        ...

A store raises `ModelUnavailableError` if a retry may succeed, and `ModelError` if it cannot.
Neither message contains credentials or a signed URL.
"""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Protocol

from llm_core.errors import ModelError

CHUNK_BYTES = 2**20
"""The maximum size of a chunk that `read_range` yields."""

MAX_CONNECTIONS = 32
"""The size of a store's connection pool, and so the useful number of concurrent reads."""

MAX_FILES = 10_000
"""The limit on the entries of one directory, manifest or archive."""

_MAX_PATH_BYTES, _MAX_NAME_BYTES = 1024, 255


class RangesUnsupportedError(ModelError):
    """The server responded to a range request with the whole file."""


@dataclass(frozen=True)
class RemoteFile:
    path: str
    """Relative to the store's root. It is validated, so it is safe to join to a local directory."""
    size: int
    content_id: str
    """`ALGORITHM:VALUE`, which changes whenever the content does.

    A `sha256` or `sha512` value is the hex digest of the file. Others, such as `etag`, are opaque:
    they cannot be verified locally, and are unique only for one path of one store.
    """
    locator: str = ""
    """What else the store needs to read this version of the file, such as a commit."""
    modified_at: datetime | None = field(default=None, compare=False)
    """Set by a store whose files are overwritten one at a time."""

    def __post_init__(self) -> None:
        if not is_safe_path(self.path):
            raise ModelError(f"the store lists a file with an invalid path: {self.path[:200]!a}")
        if not 0 <= self.size <= sys.maxsize:
            raise ModelError(f"the store lists {self.path} with an invalid size: {self.size}")


@dataclass(frozen=True)
class Listing:
    revision: str
    """Immutable: `list_files` returns the same files for it, or raises `ModelError`."""
    files: Sequence[RemoteFile]

    def filter_directory(self, directory: str) -> dict[str, RemoteFile]:
        """Return the files under `directory`, keyed by their path relative to it."""
        prefix = f"{directory}/" if directory else ""
        files = (file for file in self.files if file.path.startswith(prefix))
        return {file.path.removeprefix(prefix): file for file in files}


class ModelStore(Protocol):
    @property
    def origin(self) -> str:
        """The endpoint and the bucket or repository, without a revision. It scopes content IDs."""

    def list_files(self, directories: Sequence[str], revision: str | None = None) -> Listing:
        """List at least the files that a model or an adapter in each of `directories` can use.

        A directory is relative to the store's root, which is "". `revision` is a branch, a tag or
        the `Listing.revision` of an earlier call with the same `directories`; None is the default.
        """

    def read_range(self, file: RemoteFile, start: int, stop: int) -> Iterator[bytes]:
        """Yield exactly the bytes `[start, stop)` of the listed version of `file`, or raise.

        Requires `0 <= start < stop <= file.size`. It is thread-safe.
        """


def is_safe_path(path: str) -> bool:
    """Return whether `path` is normalized, and stays within any directory that it is joined to."""
    return (
        path.isprintable()
        and "\\" not in path
        and len(path.encode()) <= _MAX_PATH_BYTES
        and all(
            name not in ("", ".", "..") and len(name.encode()) <= _MAX_NAME_BYTES
            for name in path.split("/")
        )
    )
