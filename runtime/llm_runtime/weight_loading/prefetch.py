"""Reads files into the page cache."""

import contextlib
import os
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path

import psutil

from llm_runtime import hardware

CHUNK_BYTES = 16 * 2**20
THREAD_COUNT = 16
# More would evict the chunks that were read first, which are also the first to be loaded.
_MAX_MEMORY_FRACTION = 0.75


def start_prefetch(paths: Iterable[Path]) -> list[threading.Thread]:
    """Start reading `paths` in order, up to what the page cache can hold. Return the threads."""
    available_bytes = psutil.virtual_memory().available
    memory_bytes = min(available_bytes, hardware.get_memory_limit() or available_bytes)
    chunks = iter(list(split_into_chunks(paths, int(memory_bytes * _MAX_MEMORY_FRACTION))))
    # Daemon threads, so that a signal or a failed start does not wait for a slow volume.
    threads = [
        threading.Thread(target=_read_chunks, args=(chunks,), daemon=True)
        for _ in range(THREAD_COUNT)
    ]
    for thread in threads:
        thread.start()
    return threads


def prefetch_files(paths: Iterable[Path]) -> None:
    for thread in start_prefetch(paths):
        thread.join()


def split_into_chunks(paths: Iterable[Path], max_bytes: int) -> Iterator[tuple[Path, int]]:
    """Yield the path and the offset of each chunk that starts within the first `max_bytes`."""
    for path in paths:
        size = path.stat().st_size
        yield from ((path, offset) for offset in range(0, min(size, max_bytes), CHUNK_BYTES))
        max_bytes -= size


def _read_chunks(chunks: Iterator[tuple[Path, int]]) -> None:
    # A chunk is read in parts, to keep the threads' buffers small.
    buffer = bytearray(CHUNK_BYTES // 8)
    # The engine raises the same OSError when it loads the file, and reports it.
    with contextlib.suppress(OSError), contextlib.ExitStack() as open_files:
        current_path = None
        for path, chunk_offset in chunks:
            if path != current_path:
                open_files.close()
                current_path, file = path, open_files.enter_context(path.open("rb", buffering=0))
            for offset in range(chunk_offset, chunk_offset + CHUNK_BYTES, len(buffer)):
                os.preadv(file.fileno(), [buffer], offset)
