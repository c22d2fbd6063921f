"""A pod's directory in the node cache, which holds a hard link to each blob that the pod uses.

The pod keeps the directory locked while it runs. This module imports little, because the sidecar
that holds the lock runs in every model pod.
"""

import fcntl
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

POD_DIRECTORY_PREFIX = "pod-"
POD_FILES_PATH = Path("/data/node-cache")
"""Where a model's container mounts its pod's directory."""

# The kubelet may create a directory some time before its pod locks it.
_UNLOCKED_GRACE_SECONDS = 60


@contextmanager
def lock_directory(directory: Path, operation: int) -> Iterator[None]:
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, operation)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def hold_pod_directory(directory: Path) -> Iterator[None]:
    """Create `directory`, and protect it from `remove_stale_pod_directories`."""
    with lock_directory(directory.parent, fcntl.LOCK_EX):
        directory.mkdir(exist_ok=True)
        os.utime(directory)  # starts the grace period, which covers the gap between the locks
    with lock_directory(directory, fcntl.LOCK_SH):
        yield


def remove_stale_pod_directories(cache_directory: Path) -> None:
    """Remove the directories of pods that have ended. Requires the lock of `cache_directory`."""
    for directory in cache_directory.glob(f"{POD_DIRECTORY_PREFIX}*"):
        if time.time() - directory.stat().st_mtime < _UNLOCKED_GRACE_SECONDS:
            continue
        try:
            with lock_directory(directory, fcntl.LOCK_EX | fcntl.LOCK_NB):
                shutil.rmtree(directory)
        except BlockingIOError:
            continue
