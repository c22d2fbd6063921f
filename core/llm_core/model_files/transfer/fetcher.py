"""Fills blobs from a store in parallel ranges, reusing each range that is already correct."""

import logging
import os
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Executor, ThreadPoolExecutor, as_completed
from contextlib import suppress
from functools import partial

from llm_core.errors import ModelError, ModelUnavailableError
from llm_core.model_files.stores.interface import ModelStore, RangesUnsupportedError, RemoteFile
from llm_core.model_files.transfer.blob import Blob

logger = logging.getLogger(__name__)

CONNECTION_COUNT = 16
RETRY_DELAYS_SECONDS = (0.5, 2, 5, 15, 30)
"""The delays between consecutive attempts that receive no data."""


def validate_read_access(store: ModelStore, files: Iterable[RemoteFile]) -> None:
    """Read one byte of each file. Credentials that can list a store may be unable to read it."""
    reader = _RetryingReader(store)

    def read_first_byte(file: RemoteFile) -> None:
        with suppress(RangesUnsupportedError):  # the server was sending the file
            list(reader.read_range(file, range(1)))

    with ThreadPoolExecutor(CONNECTION_COUNT) as pool:
        reader.run_tasks(pool, [partial(read_first_byte, file) for file in files if file.size])


def fetch_blobs(store: ModelStore, blobs: Sequence[Blob]) -> None:
    """Make every blob equal to its remote file, or raise."""
    try:
        _fetch_all_blobs(_RetryingReader(store), blobs)
    except RangesUnsupportedError as error:
        logger.warning("%s; reading each file as one stream", error)
        _fetch_all_blobs(_RetryingReader(store, uses_ranges=False), blobs)


class _RetryingReader:
    """Reads from a store for a group of tasks, which all stop once one of them fails."""

    def __init__(self, store: ModelStore, *, uses_ranges: bool = True) -> None:
        self._store, self.uses_ranges = store, uses_ranges
        self._cancelled = threading.Event()

    def run_tasks(self, pool: Executor, tasks: Iterable[Callable[[], object]]) -> None:
        """Run `tasks`, and raise the first error once none of them can write any more."""
        errors = []
        try:
            for future in as_completed([pool.submit(self._run_task, task) for task in tasks]):
                if error := future.exception():
                    errors.append(error)
        except BaseException:  # such as KeyboardInterrupt
            self._cancelled.set()
            raise
        if errors:
            raise min(errors, key=lambda error: isinstance(error, CancelledError))

    def read_range(self, file: RemoteFile, span: range) -> Iterator[bytes]:
        """Yield the bytes of `span`. After a transient error, continue at the next byte."""
        offset, delays = span.start, iter(RETRY_DELAYS_SECONDS)
        while offset < span.stop:
            try:
                for chunk in self._read_from_offset(file, offset, span.stop):
                    self._raise_if_cancelled()
                    yield chunk
                    offset, delays = offset + len(chunk), iter(RETRY_DELAYS_SECONDS)
            except ModelUnavailableError as error:
                if (delay := next(delays, None)) is None:
                    raise
                logger.warning("retrying %s in %s s: %s", file.path, delay, error)
                self._raise_if_cancelled(wait_seconds=delay)

    def _read_from_offset(self, file: RemoteFile, offset: int, stop: int) -> Iterator[bytes]:
        """Without ranges, `stop` is the file's size, and the bytes before `offset` are skipped."""
        position = offset if self.uses_ranges else 0
        for chunk in self._store.read_range(file, position, stop):
            if position + len(chunk) > offset:
                yield chunk[max(offset - position, 0) :]
            position += len(chunk)

    def _run_task(self, task: Callable[[], object]) -> None:
        self._raise_if_cancelled()
        try:
            task()
        except Exception:
            self._cancelled.set()
            raise

    def _raise_if_cancelled(self, wait_seconds: float = 0) -> None:
        if self._cancelled.wait(wait_seconds):
            raise CancelledError


def _fetch_all_blobs(reader: _RetryingReader, blobs: Sequence[Blob]) -> None:
    # A file's thread locks it, waits for its ranges and hashes it, while other files download.
    with (
        ThreadPoolExecutor(CONNECTION_COUNT) as range_pool,
        ThreadPoolExecutor(CONNECTION_COUNT) as file_pool,
    ):
        reader.run_tasks(
            file_pool, [partial(_fetch_blob, reader, range_pool, blob) for blob in blobs]
        )


def _fetch_blob(reader: _RetryingReader, range_pool: Executor, blob: Blob) -> None:
    with blob.journal.lock():
        blob.path.touch()
        if blob.path.stat().st_size != blob.file.size:
            os.truncate(blob.path, blob.file.size)
        is_complete = blob.count_downloaded_bytes() == blob.file.size
        if is_complete and blob.has_digest and blob.matches_digest():
            return
        # If the store once sent wrong bytes, the journal describes them, so retry without it.
        recorded_checksums = blob.journal.read_checksums()
        for checksums in [recorded_checksums, {}] if recorded_checksums else [{}]:
            if reader.uses_ranges:
                tasks = (
                    partial(_fetch_range, reader, blob, index, checksums.get(index))
                    for index in range(len(blob.ranges))
                )
                reader.run_tasks(range_pool, tasks)
            else:
                _fetch_whole_file(reader, blob, checksums)
            if not blob.has_digest or blob.matches_digest():
                return
            blob.journal.clear()
    raise ModelError(
        f"the downloaded {blob.file.path} does not match its digest, {blob.file.content_id}"
    )


def _fetch_whole_file(
    reader: _RetryingReader, blob: Blob, recorded_checksums: dict[int, int]
) -> None:
    if len(recorded_checksums) == len(blob.ranges) and all(
        blob.compute_checksum(span) == recorded_checksums.get(index)
        for index, span in enumerate(blob.ranges)
    ):
        return
    with blob.path.open("r+b") as file:
        file.writelines(reader.read_range(blob.file, range(blob.file.size)))
    for index, span in enumerate(blob.ranges):
        blob.journal.record_range(index, blob.compute_checksum(span))


def _fetch_range(
    reader: _RetryingReader, blob: Blob, index: int, recorded_checksum: int | None
) -> None:
    span = blob.ranges[index]
    if recorded_checksum is not None:
        if blob.compute_checksum(span) == recorded_checksum:
            return
        logger.warning("%s is corrupt at offset %d; downloading it", blob.file.path, span.start)
    checksum = 0
    with blob.path.open("r+b") as file:
        file.seek(span.start)
        for chunk in reader.read_range(blob.file, span):
            file.write(chunk)
            checksum = zlib.crc32(chunk, checksum)
    blob.journal.record_range(index, checksum)
