"""Decodes uploads in threads, and bounds the memory of the audio that requests hold."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor

from llm_core.errors import TooManyRequestsError
from llm_runtime.transcription.audio import Samples, decode_audio

_MAX_AUDIO_MIB = 512  # an hour of decoded audio takes 110 MiB, however small its file is


class UploadDecoder:
    def __init__(self, capacity_bytes: int = _MAX_AUDIO_MIB << 20) -> None:
        self._capacity_bytes = capacity_bytes
        self._reserved_bytes = 0
        self._executor = ThreadPoolExecutor(2)

    @contextlib.asynccontextmanager
    async def decode(self, upload: memoryview) -> AsyncIterator[Samples]:
        """Yield the samples of `upload`. Both count as in use until the block ends."""
        with self._reserve(upload.nbytes):
            samples = await asyncio.wrap_future(self._executor.submit(decode_audio, upload))
            with self._reserve(samples.nbytes):
                yield samples

    @contextlib.contextmanager
    def _reserve(self, size_bytes: int) -> Iterator[None]:
        if self._reserved_bytes + size_bytes > self._capacity_bytes:
            raise TooManyRequestsError(
                f"too much audio is being transcribed (limit {self._capacity_bytes >> 20} MiB "
                "in total); try again shortly"
            )
        self._reserved_bytes += size_bytes
        try:
            yield
        finally:
            self._reserved_bytes -= size_bytes
