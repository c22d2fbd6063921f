"""A seekable file object over a store, for the parsers of archives and weight headers."""

import io
import os
from collections.abc import Buffer, Callable, Iterator

from llm_core.errors import ModelError
from llm_core.model_files.stores.interface import RemoteFile

type ReadRange = Callable[[RemoteFile, int, int], Iterator[bytes]]

_BUFFER_BYTES = 64 * 2**10
_MAX_HEADER_BYTES = 128 * 2**20  # above the limits of safetensors headers and .bin pickles


def open_headers(read_range: ReadRange, file: RemoteFile) -> io.BufferedReader:
    """Open `file`. Reading more of it than any header needs raises ModelError."""
    return io.BufferedReader(_RangeReader(read_range, file), _BUFFER_BYTES)


class _RangeReader(io.RawIOBase):
    def __init__(self, read_range: ReadRange, file: RemoteFile) -> None:
        self._read_range, self._file = read_range, file
        self._position = self._fetched_bytes = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._file.size}
        self._position = max(origins[whence] + offset, 0)
        return self._position

    def readinto(self, buffer: Buffer) -> int:
        view, start = memoryview(buffer), self._position
        stop = min(start + len(view), self._file.size)
        if stop <= start:
            return 0
        self._fetched_bytes += stop - start
        if self._fetched_bytes > _MAX_HEADER_BYTES:
            raise ModelError(f"{self._file.path} has over {_MAX_HEADER_BYTES >> 20} MiB of headers")
        for chunk in self._read_range(self._file, start, stop):
            view[self._position - start :][: len(chunk)] = chunk
            self._position += len(chunk)
        return stop - start
