"""Validates the response to a range request, for the stores that are read over HTTP."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from llm_core.errors import ModelError, ModelUnavailableError
from llm_core.model_files.stores.interface import CHUNK_BYTES, RangesUnsupportedError, RemoteFile

if TYPE_CHECKING:
    import requests

CONNECT_TIMEOUT_SECONDS, READ_TIMEOUT_SECONDS = 5, 30


def is_transient_status(status: int) -> bool:
    return status in (408, 429) or status >= 500


def build_range_headers(start: int, stop: int) -> dict[str, str]:
    return {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}


def validate_range(
    chunks: Iterable[bytes], content_range: str | None, file: RemoteFile, start: int, stop: int
) -> Iterator[bytes]:
    """Yield the response body `chunks`, and raise unless they are the bytes `[start, stop)`."""
    is_whole_file = content_range is None and (start, stop) == (0, file.size)
    if not is_whole_file and not (content_range or "").startswith(f"bytes {start}-{stop - 1}/"):
        error_class = ModelError if content_range else RangesUnsupportedError
        raise error_class(f"the server of {file.path} does not support range requests")
    remaining_bytes = stop - start
    for chunk in chunks:
        remaining_bytes -= len(chunk)
        if remaining_bytes < 0:
            raise ModelError(f"the server sent more of {file.path} than was requested")
        yield chunk
    if remaining_bytes:
        raise ModelUnavailableError(f"the response for {file.path} ended early")


def read_response_range(
    response: "requests.Response", file: RemoteFile, start: int, stop: int
) -> Iterator[bytes]:
    with response:
        chunks = response.iter_content(CHUNK_BYTES)
        yield from validate_range(chunks, response.headers.get("Content-Range"), file, start, stop)
