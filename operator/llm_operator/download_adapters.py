"""The sidecar that downloads a pod's LoRA adapters, and lists them in its ADAPTERS_FILE."""

import argparse
import hashlib
import logging
import math
import os
import shutil
import signal
import time
from collections.abc import Collection, Mapping
from pathlib import Path

import msgspec

from llm_core.contracts.download import AdapterDownloads
from llm_core.errors import escape_unprintable
from llm_core.logs import configure_logging
from llm_core.model_files import model_directory
from llm_core.model_files.stores.urls import (
    has_immutable_revisions,
    normalize_subpath,
    open_store,
    to_store_url,
)
from llm_core.model_files.transfer.downloader import ModelDownload

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_RETRY_SECONDS = 10
_REFRESH_SECONDS = 60  # for a store whose files can be overwritten
_FAILED_DIRECTORY_NAME = "download-failed"  # never created, so the runtime reports its path


class AdapterDownloader:
    def __init__(self, store_url: str, output_path: Path) -> None:
        """The adapters are saved beside `output_path`, each version in a directory of its own."""
        self._store_url, self._output_path = store_url, output_path
        output_path.touch()  # the runtime waits while it is empty
        self._root = output_path.parent
        self._directories: dict[str, Path] = {}  # of the complete copies, by path in the store
        self._retained_directories: Collection[Path] = ()

    def sync_adapters(self, downloads: AdapterDownloads) -> float:
        """Download and publish `downloads`. Return the seconds after which to repeat that."""
        paths = {name: normalize_subpath(path) for name, path in downloads.paths.items()}
        self._publish_new_names(paths)
        can_change = paths and not has_immutable_revisions(self._store_url)
        previous, directories, delay = (
            self._directories,
            {},
            _REFRESH_SECONDS if can_change else math.inf,
        )
        for path in set(paths.values()):
            try:
                directories[path] = self._download_adapter(path, downloads.commit)
            except Exception as error:  # an exit would make the pod unready
                logger.warning("cannot download %r: %s", path, escape_unprintable(str(error)))
                delay = _RETRY_SECONDS
                if path in previous:
                    directories[path] = previous[path]
        failed_root = self._root / _FAILED_DIRECTORY_NAME
        self._write_listing(
            {name: str(directories.get(path, failed_root / path)) for name, path in paths.items()}
        )
        if directories != previous:  # the runtime may not have read the new list yet
            self._directories, self._retained_directories = directories, previous.values()
        self._delete_unused_directories()
        return delay

    def _publish_new_names(self, names: Collection[str]) -> None:
        """List new `names` with no directory, so that the base model does not respond for them."""
        if text := self._output_path.read_bytes():  # if it is empty, the runtime is not serving
            self._write_listing(dict.fromkeys(names) | msgspec.json.decode(text))

    def _write_listing(self, listing: Mapping[str, str | None]) -> None:
        temporary_path = self._output_path.with_suffix(".tmp")
        temporary_path.write_bytes(msgspec.json.encode(listing))
        temporary_path.replace(self._output_path)

    def _download_adapter(self, path: str, commit: str | None) -> Path:
        store = open_store(self._store_url)
        download = ModelDownload(
            store, self._store_url, [path], revision=commit, include_code=False
        )
        # Not the revision, so that a commit of other files reloads nothing.
        contents = [(file.path, file.size, file.content_id) for file in download.files]
        output_directory = self._root / hashlib.sha256(ascii(contents).encode()).hexdigest()[:16]
        if output_directory / path != self._directories.get(path):
            download.save_to_directory(output_directory)
            model_directory.check_adapter(output_directory / path)
        return output_directory / path

    def _delete_unused_directories(self) -> None:
        used_directories = [*self._directories.values(), *self._retained_directories]
        for entry in self._root.iterdir():
            if entry.is_dir() and not any(path.is_relative_to(entry) for path in used_directories):
                shutil.rmtree(entry, ignore_errors=True)


def watch_adapter_list(store_url: str, input_path: Path, output_path: Path) -> None:
    downloader = AdapterDownloader(store_url, output_path)
    synced_text, refresh_time = b"", math.inf
    while True:
        text = input_path.read_bytes()
        if text and (text != synced_text or time.monotonic() > refresh_time):
            try:
                delay = downloader.sync_adapters(msgspec.json.decode(text, type=AdapterDownloads))
            except (msgspec.DecodeError, OSError) as error:
                logger.warning("keeping the current adapters: %s", error)
                delay = _RETRY_SECONDS
            synced_text, refresh_time = text, time.monotonic() + delay
        time.sleep(_POLL_SECONDS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="a repository on the Hugging Face Hub, or a store's URL")
    parser.add_argument("input_path", type=Path, help="the list that the operator gives the pod")
    parser.add_argument("output_path", type=Path, help="the runtime's ADAPTERS_FILE")
    options = parser.parse_args()
    configure_logging()
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))  # PID 1 has no default handler
    watch_adapter_list(to_store_url(options.source), options.input_path, options.output_path)


if __name__ == "__main__":
    main()
