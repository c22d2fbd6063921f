"""Page-locked host memory of an exact size.

torch's allocator rounds each size up to a power of two, and keeps the memory when it is freed.
"""

import contextlib
import ctypes
import logging
import mmap
from concurrent.futures import ThreadPoolExecutor

import torch
from vllm.distributed.device_communicators.cuda_wrapper import CudaRTLibrary

log = logging.getLogger(__name__)

_CHUNK_BYTES = 64 * 2**20
_THREAD_COUNT = 8


class PinnedBuffer:
    def __init__(self, size: int) -> None:
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        # The grammar validator forks, and the kernel would copy pinned pages for the child at once.
        pages.madvise(mmap.MADV_DONTFORK)
        with contextlib.suppress(OSError):  # the kernel may have no transparent huge pages
            pages.madvise(mmap.MADV_HUGEPAGE)
        self.data = torch.frombuffer(pages, dtype=torch.uint8)
        with ThreadPoolExecutor(_THREAD_COUNT) as pool:  # the driver would fault them in serially
            list(pool.map(_fill_with_zeros, self.data.split(_CHUNK_BYTES)))
        self._runtime = CudaRTLibrary()
        status = self._runtime.cudaHostRegister(self.data.data_ptr(), size)
        self._is_pinned = status == 0
        if not self._is_pinned:
            self._runtime.cudaGetLastError()  # otherwise the next kernel launch reports it
            log.warning("cudaHostRegister failed with status %d, so swaps will be slower", status)

    def unpin(self) -> None:
        """Call this before the last reference is dropped, which unmaps the pages."""
        if self._is_pinned:
            self._is_pinned = False
            self._runtime.cudaHostUnregister(self.data.data_ptr())


def _fill_with_zeros(chunk: torch.Tensor) -> None:
    ctypes.memset(chunk.data_ptr(), 0, chunk.nbytes)
