"""A bounded cache of model files, shared by the pods of one namespace on one node.

    blobs/KEY       a file's content, complete or not
    journals/KEY    its downloaded ranges; the modification time is the blob's last use
    pod-UID/PATH    a hard link to each blob that a pod uses

A blob with one link is unused, and only those are evicted. Every change to the set of files is made
under the lock of the cache's directory.
"""

import errno
import fcntl
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from llm_core.model_files.stores.interface import RemoteFile
from llm_core.model_files.transfer.blob import Blob, compute_blob_key
from llm_core.model_files.transfer.journal import RangeJournal
from llm_core.model_files.transfer.pod_directory import (
    lock_directory,
    remove_stale_pod_directories,
)
from llm_core.units import format_gib


@dataclass(frozen=True)
class NodeCache:
    pod_directory: Path
    """This pod's directory within the cache. The caller holds it with `hold_pod_directory`."""
    max_bytes: int
    min_available_percent: int
    """The share of the disk to leave available, since the kubelet cannot reclaim the cache."""

    @property
    def _directory(self) -> Path:
        return self.pod_directory.parent

    def reserve_blobs(self, origin: str, files: Sequence[RemoteFile]) -> list[Blob]:
        """Allocate and pin a blob for each of `files`. Raise OSError if they do not fit."""
        blobs = [self._get_blob(compute_blob_key(origin, file), file) for file in files]
        with lock_directory(self._directory, fcntl.LOCK_EX):
            for name in ("blobs", "journals"):
                (self._directory / name).mkdir(exist_ok=True)
            remove_stale_pod_directories(self._directory)
            self.release_blobs()  # those of this pod's previous attempt
            self._evict_blobs(blobs)
            for blob in blobs:
                blob.journal.path.touch()
                _allocate_blob(blob)
                link = self.pod_directory / blob.file.path
                link.parent.mkdir(parents=True, exist_ok=True)
                link.hardlink_to(blob.path)
        return blobs

    def release_blobs(self) -> None:
        """Unpin this pod's blobs. Its directory stays, since containers mount it."""
        for path in self.pod_directory.iterdir():
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()

    def _get_blob(self, key: str, file: RemoteFile) -> Blob:
        return Blob(file, self._directory / "blobs" / key, self._get_journal(key))

    def _get_journal(self, key: str) -> RangeJournal:
        return RangeJournal(self._directory / "journals" / key)

    def _evict_blobs(self, required_blobs: Sequence[Blob]) -> None:
        """Evict the least recently used blobs until `required_blobs` fit, or else evict none."""
        stats = {path: path.stat() for path in (self._directory / "blobs").iterdir()}
        added_bytes = sum(blob.file.size for blob in required_blobs if blob.path not in stats)
        disk = shutil.disk_usage(self._directory)
        excess_bytes = added_bytes + max(
            sum(stat.st_size for stat in stats.values()) - self.max_bytes,
            (disk.used + disk.free) * self.min_available_percent // 100 - disk.free,
        )
        required_paths = {blob.path for blob in required_blobs}
        unused_paths = [
            path
            for path, stat in stats.items()
            if stat.st_nlink == 1 and path not in required_paths
        ]
        missing_bytes = excess_bytes - sum(stats[path].st_size for path in unused_paths)
        if added_bytes and missing_bytes > 0:
            raise OSError(
                errno.ENOSPC,
                f"{format_gib(added_bytes)} more would exceed its limit of "
                f"{format_gib(self.max_bytes)}, or leave less than "
                f"{self.min_available_percent}% of the disk available",
            )
        for path in sorted(unused_paths, key=self._get_last_use_time):
            if excess_bytes <= 0:
                break
            self._get_journal(path.name).path.unlink(missing_ok=True)
            path.unlink()
            excess_bytes -= stats[path].st_size

    def _get_last_use_time(self, blob_path: Path) -> int:
        journal_path = self._get_journal(blob_path.name).path
        return journal_path.stat().st_mtime_ns if journal_path.exists() else 0


def _allocate_blob(blob: Blob) -> None:
    """Allocate a new blob's disk space, so that the next reservation sees it as used."""
    with blob.path.open("ab") as file:
        if file.tell() < blob.file.size:
            os.posix_fallocate(file.fileno(), 0, blob.file.size)
