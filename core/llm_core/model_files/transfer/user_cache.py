"""Downloads a store's directory for `run`, into the user's cache directory."""

import hashlib
import os
from pathlib import Path

from llm_core.model_files.stores.urls import StoreLocation, open_store
from llm_core.model_files.transfer.downloader import ModelDownload


def download_to_user_cache(url: str, *, include_code: bool, revision: str | None = None) -> Path:
    """Return the local copy of `url`. Each revision has its own, since a server may be using it."""
    store_url, directory = StoreLocation.from_url(url)
    store = open_store(store_url)
    download = ModelDownload(
        store, store_url, [directory], revision=revision, include_code=include_code
    )
    key = hashlib.sha256(f"{store.origin} {download.revision}".encode()).hexdigest()[:32]
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    download.save_to_directory(output_directory := cache_home / "llmservice/models" / key)
    return output_directory.absolute() / directory
