"""The local copy of a remote file, and its verification."""

import hashlib
import json
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from llm_core.model_files.stores.interface import CHUNK_BYTES, RemoteFile
from llm_core.model_files.transfer.journal import RangeJournal, split_into_ranges

# Part of every key, so that a release with other ranges or slots never reads this one's files.
_FORMAT_VERSION = 1
_HASH_NAMES = {"sha256": "sha256", "sha512": "sha512", "git-sha1": "sha1"}


def compute_blob_key(origin: str, file: RemoteFile) -> str:
    """Return a file name that is equal for the revisions of a store in which `file` is unchanged.

    It includes `origin`, so that listing a digest in one store gives no access to another's.
    """
    identity = [_FORMAT_VERSION, origin, file.path, file.size, file.content_id]
    return hashlib.sha256(json.dumps(identity).encode()).hexdigest()


@dataclass(frozen=True)
class Blob:
    file: RemoteFile
    path: Path
    journal: RangeJournal

    @cached_property
    def ranges(self) -> list[range]:
        return split_into_ranges(self.file.size)

    @property
    def has_digest(self) -> bool:
        return self.file.content_id.partition(":")[0] in _HASH_NAMES

    def count_downloaded_bytes(self) -> int:
        """Count the bytes in the journal, whichever process downloaded them."""
        checksums = self.journal.read_checksums()
        return sum(len(span) for index, span in enumerate(self.ranges) if index in checksums)

    def matches_digest(self) -> bool:
        """Compare the content with the store's digest. Requires `has_digest`."""
        algorithm, _, expected = self.file.content_id.partition(":")
        digest = hashlib.new(_HASH_NAMES[algorithm])
        if algorithm == "git-sha1":
            digest.update(b"blob %d\0" % self.file.size)
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, lambda: digest).hexdigest() == expected.lower()

    def compute_checksum(self, span: range) -> int:
        checksum = 0
        for chunk in self._read_chunks(span):
            checksum = zlib.crc32(chunk, checksum)
        return checksum

    def _read_chunks(self, span: range) -> Iterator[bytes]:
        with self.path.open("rb") as file:
            file.seek(span.start)
            for offset in span[::CHUNK_BYTES]:
                yield file.read(min(CHUNK_BYTES, span.stop - offset))
