"""Downloads the directories of a model, into an output directory or through the node cache."""

import logging
from collections.abc import Sequence
from pathlib import Path

from llm_core.errors import ModelError
from llm_core.model_files.download import select_model_paths
from llm_core.model_files.stores.interface import ModelStore, RemoteFile
from llm_core.model_files.transfer.blob import Blob, compute_blob_key
from llm_core.model_files.transfer.fetcher import fetch_blobs, validate_read_access
from llm_core.model_files.transfer.journal import RangeJournal
from llm_core.model_files.transfer.node_cache import NodeCache
from llm_core.model_files.transfer.pod_directory import POD_FILES_PATH, hold_pod_directory
from llm_core.units import format_gib

logger = logging.getLogger(__name__)

_JOURNAL_DIRECTORY_NAME = ".journals"


class ModelDownload:
    """The files that serve `directories` of the store at `store_url`. The constructor lists them.

    Each method is safe to repeat after an interruption, and to run in several processes at once.
    """

    def __init__(
        self,
        store: ModelStore,
        store_url: str,
        directories: Sequence[str],
        *,
        revision: str | None = None,
        include_code: bool = True,
    ) -> None:
        self._store, self._store_url = store, store_url
        listing = store.list_files(directories, revision)
        files_by_path = {file.path: file for file in listing.files}
        selected_paths: set[str] = set()
        for directory in directories:
            paths = select_model_paths(files_by_path, directory, include_code=include_code)
            if not paths:
                raise ModelError(f"{store_url} has no model files in {directory}/")
            selected_paths.update(paths)
        self.revision = listing.revision
        self.files: list[RemoteFile] = [files_by_path[path] for path in sorted(selected_paths)]
        self.total_bytes = sum(file.size for file in self.files)
        self._blobs: Sequence[Blob] = ()

    def count_downloaded_bytes(self) -> int:
        """Return the progress. It may be called from another thread."""
        return sum(blob.count_downloaded_bytes() for blob in self._blobs)

    def save_to_directory(self, output_directory: Path) -> None:
        """Write the files under `output_directory`. They are complete only once this returns."""
        journal_directory = output_directory / _JOURNAL_DIRECTORY_NAME
        blobs = [
            Blob(
                file,
                output_directory / file.path,
                RangeJournal(journal_directory / compute_blob_key(self._store.origin, file)),
            )
            for file in self.files
        ]
        try:
            journal_directory.mkdir(parents=True, exist_ok=True)
            for blob in blobs:
                blob.path.parent.mkdir(parents=True, exist_ok=True)
                if blob.path.is_symlink():  # left by `link_from_cache`
                    blob.path.unlink()
            self._fetch_blobs(blobs)
        except OSError as error:
            raise ModelError(
                f"cannot write {format_gib(self.total_bytes)} to {output_directory}: {error}"
            ) from None

    def link_from_cache(self, cache: NodeCache, output_directory: Path) -> None:
        """Fill `output_directory` with links into POD_FILES_PATH.

        If the cache is full or unwritable, write the files themselves instead.
        """
        # A pod with other credentials may have downloaded the files.
        validate_read_access(self._store, self.files)
        try:
            with hold_pod_directory(cache.pod_directory):
                try:
                    self._fetch_blobs(cache.reserve_blobs(self._store.origin, self.files))
                    self._create_links(output_directory)
                except OSError:
                    cache.release_blobs()
                    raise
        except OSError as error:
            logger.warning("not using the node cache: %s", error)
            self.save_to_directory(output_directory)

    def _fetch_blobs(self, blobs: Sequence[Blob]) -> None:
        self._blobs = blobs
        logger.info(
            "%s at %s has %d files, %s; %s is already on this node",
            self._store_url,
            self.revision,
            len(blobs),
            format_gib(self.total_bytes),
            format_gib(self.count_downloaded_bytes()),
        )
        fetch_blobs(self._store, blobs)

    def _create_links(self, output_directory: Path) -> None:
        for file in self.files:
            link = output_directory / file.path
            link.parent.mkdir(parents=True, exist_ok=True)
            link.unlink(missing_ok=True)
            link.symlink_to(POD_FILES_PATH / file.path)
