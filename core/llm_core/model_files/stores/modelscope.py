"""A model repository on ModelScope.

Its API lists each file's SHA-256, but does not reliably resolve a branch to a commit, so a version
is pinned by its listing.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import requests
from modelscope_hub import HubApi, HubConfig, errors

from llm_core.errors import ModelError, ModelUnavailableError
from llm_core.model_files.stores.content_pin import pin_listing
from llm_core.model_files.stores.http_ranges import (
    build_range_headers,
    is_transient_status,
    read_response_range,
)
from llm_core.model_files.stores.interface import Listing, RemoteFile

_NAME_PATTERN = re.compile(r"(?P<id>\w[\w.-]*/\w[\w.-]*)(@(?P<reference>.+))?")
_SHA256_PATTERN = re.compile("[0-9a-f]{64}")


class ModelScopeStore:
    def __init__(self, name: str) -> None:
        """`name` is `OWNER/MODEL[@BRANCH_OR_TAG]`."""
        if not (match := _NAME_PATTERN.fullmatch(name)):
            raise ModelError(f"{name!r} is not a ModelScope id; write OWNER/MODEL[@REVISION]")
        self._id, self._reference = match["id"], match["reference"] or "master"
        config = HubConfig()
        self.origin = f"{config.endpoint}/{self._id}"
        # A Secret that was created from a file often ends in a newline.
        self._client = HubApi(endpoint=config.endpoint, token=(config.token or "").strip()).legacy

    def list_files(self, directories: Sequence[str], revision: str | None = None) -> Listing:
        with self._translate_errors():
            entries = self._client.list_repo_files(self._id, "model", self._reference)
            files = [self._parse_entry(entry) for entry in entries if entry.get("Type") != "tree"]
        return pin_listing(files, directories, revision)

    def read_range(self, file: RemoteFile, start: int, stop: int) -> Iterator[bytes]:
        with self._translate_errors():
            response = self._client.download_stream(
                self._id, "model", file.path, self._reference, build_range_headers(start, stop)
            )
            yield from read_response_range(response, file, start, stop)

    def _parse_entry(self, entry: dict[str, Any]) -> RemoteFile:
        match entry:
            case {"Path": str(path), "Size": int(size), "Sha256": str(digest)} if (
                _SHA256_PATTERN.fullmatch(digest)
            ):
                return RemoteFile(path, size, f"sha256:{digest}")
            case {"Path": str(path), "Size": int(size), "Revision": str(commit)} if commit:
                return RemoteFile(path, size, f"commit:{commit}")  # the last to change the file
        raise ModelError(f"ModelScope lists a file of {self._id} with no path, size or checksum")

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Report only status codes and types: the client's messages may quote a signed URL."""
        name = f"{self._id}@{self._reference}"
        try:
            yield
        except errors.APIError as error:
            cause = f"ModelScope responded to a request for {name} with {error.status_code}"
            if error.retryable or is_transient_status(error.status_code or 0):
                raise ModelUnavailableError(cause) from None
            raise ModelError(
                f"{cause}; check the id and the revision, and give a token "
                "(MODELSCOPE_API_TOKEN) if it is private"
            ) from None
        except (errors.HubError, requests.RequestException, AttributeError, ValueError) as error:
            raise ModelUnavailableError(
                f"the ModelScope request for {name} failed ({type(error).__name__})"
            ) from None
