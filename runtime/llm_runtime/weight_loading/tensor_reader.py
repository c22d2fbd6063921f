"""Reads the tensors of safetensors files, ahead of their consumer.

safetensors' own `pread` backend holds the GIL, so it cannot read in parallel.
"""

import os
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import safe_open

from llm_core.errors import ModelError
from llm_core.model_files import model_directory
from llm_core.model_files.file_io import open_model_file
from llm_runtime.weight_loading.prefetch import CHUNK_BYTES, THREAD_COUNT

_READ_AHEAD_BYTES = 2 * THREAD_COUNT * CHUNK_BYTES
# Beyond this, a tensor is read into the page cache and stays mapped. That bounds each rank's
# memory when a tensor is huge, such as a layer's fused experts, or the consumer keeps them all.
_MAX_COPIED_BYTES = 4 * 2**30


class _PendingTensor(NamedTuple):
    name: str
    tensor: torch.Tensor
    reads: list[Future[None]]

    def wait_for_data(self) -> tuple[str, torch.Tensor]:
        for read in self.reads:
            read.result()
        return self.name, self.tensor


class _BufferAllocator:
    """Allocates buffers while the ones that are still referenced stay within the limit."""

    def __init__(self) -> None:
        self._live_bytes = 0
        self._freed_sizes: deque[int] = deque()  # any thread may drop the last reference

    def allocate(self, size: int) -> NDArray[np.uint8] | None:
        while self._freed_sizes:
            self._live_bytes -= self._freed_sizes.pop()
        if not 0 < size <= _MAX_COPIED_BYTES - self._live_bytes:
            return None
        buffer = np.empty(size, np.uint8)
        self._live_bytes += size
        weakref.finalize(buffer, self._freed_sizes.append, size)
        return buffer


def read_tensors(paths: Sequence[Path]) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the name and the data of each tensor in `paths`, in the files' own order."""
    pending: deque[_PendingTensor] = deque()
    pending_bytes, allocator = 0, _BufferAllocator()
    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        for path in paths:
            for entry in _submit_reads(pool, allocator, path):
                pending.append(entry)
                pending_bytes += entry.tensor.nbytes
                while pending_bytes > _READ_AHEAD_BYTES:
                    pending_bytes -= pending[0].tensor.nbytes
                    yield pending.popleft().wait_for_data()
        while pending:
            yield pending.popleft().wait_for_data()


def _submit_reads(
    pool: ThreadPoolExecutor, allocator: _BufferAllocator, path: Path
) -> Iterator[_PendingTensor]:
    header = model_directory.read_safetensors_header(path)
    scratch = np.empty(CHUNK_BYTES, np.uint8)
    with safe_open(path, framework="pt") as file:
        for name in file.offset_keys():
            tensor = file.get_tensor(name)  # mapped: only its shape and dtype are used so far
            start = header.size + header.tensors[name]["data_offsets"][0]
            data, size = allocator.allocate(tensor.nbytes), tensor.nbytes
            if data is not None:
                tensor = torch.from_numpy(data).view(tensor.dtype).view(tensor.shape)
            reads = []
            for offset in range(0, size, CHUNK_BYTES):
                chunk = scratch[: size - offset] if data is None else data[offset:][:CHUNK_BYTES]
                reads.append(pool.submit(_read_into, chunk.data, path, start + offset))
            yield _PendingTensor(name, tensor, reads)


def _read_into(buffer: memoryview, path: Path, offset: int) -> None:
    with open_model_file(path) as file:
        while buffer:
            if not (byte_count := os.preadv(file.fileno(), [buffer], offset)):
                raise ModelError(f"{path} ends at byte {offset:,}, within a tensor; copy it again")
            buffer, offset = buffer[byte_count:], offset + byte_count
