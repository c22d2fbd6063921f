"""Remembers each version's last load, so that a corrupt model rarely stops other engines."""

import math
import time
from collections import OrderedDict
from typing import NamedTuple

from llm_core.errors import ModelError
from llm_runtime.repository.placement import Placement

_MAX_VERSIONS = 4096
# The first failure may be transient, such as a read error. Repeated ones are not.
_RETRY_DELAYS_SECONDS = (60, 3600, 86_400)


class _Failure(NamedTuple):
    message: str
    has_crashed_swap: bool
    retry_count: int
    retry_time: float


class LoadHistory:
    """Keyed by version, so a change to a model's files clears its failure."""

    def __init__(self) -> None:
        self._failures: OrderedDict[str, _Failure | None] = OrderedDict()  # None after a success

    def record_success(self, version_key: str) -> None:
        self._set_outcome(version_key, None)

    def record_failure(self, version_key: str, error: Exception, *, has_crashed_swap: bool) -> None:
        """Ignore a version that has loaded before, since its files are not the cause."""
        if version_key not in self._failures or self._failures[version_key]:
            previous = self._failures.get(version_key)
            has_crashed_swap |= bool(previous and previous.has_crashed_swap)
            retry_count = previous.retry_count + 1 if previous else 0
            delay = _RETRY_DELAYS_SECONDS[min(retry_count, len(_RETRY_DELAYS_SECONDS) - 1)]
            failure = _Failure(str(error), has_crashed_swap, retry_count, time.monotonic() + delay)
            self._set_outcome(version_key, failure)

    def clear_failure(self, version_key: str) -> None:
        if self._failures.get(version_key):
            del self._failures[version_key]

    def find_rejection(self, version_key: str, placement: Placement) -> ModelError | None:
        """Return an error if the version failed recently, and `placement` may stop an engine."""
        if not ((failure := self._failures.get(version_key)) and placement.slots):
            return None
        if placement.memory_bytes is None and not failure.has_crashed_swap:
            return None
        if (remaining_seconds := failure.retry_time - time.monotonic()) <= 0:
            return None
        return ModelError(
            f"{failure.message} (a retry would stop another model's engine, so it waits for "
            f"{math.ceil(remaining_seconds)} s, or for a change to the files)"
        )

    def _set_outcome(self, version_key: str, failure: _Failure | None) -> None:
        self._failures[version_key] = failure
        self._failures.move_to_end(version_key)
        if len(self._failures) > _MAX_VERSIONS:
            self._failures.popitem(last=False)
