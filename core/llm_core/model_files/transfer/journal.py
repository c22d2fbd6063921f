"""The record of a file's downloaded ranges, which makes a download resumable.

It has a fixed-size slot for each range, with the range's checksum. A range is reused only if its
bytes still match, so neither file needs an fsync, and a crash can lose work but not corrupt it.
"""

import fcntl
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from llm_core.units import MIB

_SLOT = struct.Struct("<?I")  # is_complete, CRC-32
# Enough ranges for every connection, but few requests for a large model: stores limit their rate.
_TARGET_RANGE_COUNT = 32
_MIN_RANGE_BYTES, _MAX_RANGE_BYTES = 4 * MIB, 256 * MIB


def split_into_ranges(size: int) -> list[range]:
    """Return the byte ranges of a file of `size` bytes, in the order of the journal's slots."""
    step = min(max(-(-size // _TARGET_RANGE_COUNT), _MIN_RANGE_BYTES), _MAX_RANGE_BYTES)
    return [range(start, min(start + step, size)) for start in range(0, size, step)]


@dataclass(frozen=True)
class RangeJournal:
    path: Path

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Wait until no other process writes the file. The kernel unlocks if the holder dies."""
        with self.path.open("ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def read_checksums(self) -> dict[int, int]:
        """Return the checksum of each complete range, by index."""
        try:
            content = self.path.read_bytes()
        except FileNotFoundError:
            return {}
        slots = _SLOT.iter_unpack(content[: len(content) - len(content) % _SLOT.size])
        return {index: checksum for index, (is_set, checksum) in enumerate(slots) if is_set}

    def record_range(self, index: int, checksum: int) -> None:
        with self.path.open("r+b") as file:
            os.pwrite(file.fileno(), _SLOT.pack(True, checksum), index * _SLOT.size)

    def clear(self) -> None:
        os.truncate(self.path, 0)
