"""What the operator and a pod's download container exchange."""

from typing import Annotated

import msgspec

# Variables, not flags, so that stored pod templates and their images stay compatible.
CACHE_DIRECTORY_VARIABLE = "LLMSERVICE_CACHE_POD_DIRECTORY"
CACHE_SIZE_VARIABLE = "LLMSERVICE_CACHE_GIB"
CACHE_MIN_AVAILABLE_VARIABLE = "LLMSERVICE_CACHE_MIN_AVAILABLE_PERCENT"
PROGRESS_PORT_VARIABLE = "LLMSERVICE_PROGRESS_PORT"

PROGRESS_PORT = 8503

_ByteCount = Annotated[int, msgspec.Meta(ge=0, le=2**53)]


class DownloadProgress(msgspec.Struct, frozen=True, rename="camel"):
    """The response to any GET request on the progress port."""

    downloaded_bytes: _ByteCount
    total_bytes: _ByteCount


class AdapterDownloads(msgspec.Struct):
    """The adapters that the operator asks a pod's sidecar for."""

    paths: dict[str, str]  # each one's directory in the store, by name
    commit: str | None = None  # None for a store without immutable revisions
