"""The result type of the checks."""

import re
from dataclasses import dataclass

from llm_operator.api.status import ConditionStatus, FailureRecord, Phase

_MAX_EXCERPT_LENGTH = 900
_POD_ADVICE_PATTERN = re.compile(
    r" See `kubectl logs --previous [^`]+`\.| `kubectl describe pod [^`]+` shows progress\."
)

STARTING_REASON = "Starting"
"""The reason while pods start normally."""

type ConditionFields = tuple[ConditionStatus, str, str]
"""The status, reason and message of a condition."""


@dataclass(frozen=True)
class Diagnosis:
    phase: Phase
    reason: str
    message: str
    log: str | None = None

    @property
    def is_ready(self) -> bool:
        return self.phase in (Phase.READY, Phase.IDLE)

    @property
    def is_failure(self) -> bool:
        return self.phase in (Phase.FAILED, Phase.PENDING)

    def to_failure(self, time: str) -> FailureRecord:
        """Convert to a record for `status.lastFailure`."""
        return remove_pod_advice(
            FailureRecord(reason=self.reason, message=self.message, time=time, log=self.log)
        )


def remove_pod_advice(record: FailureRecord) -> FailureRecord:
    """Remove the commands that need the pod, since the record outlives it."""
    return record.model_copy(update={"message": _POD_ADVICE_PATTERN.sub("", record.message)})


def build_failed_diagnosis(reason: str, message: str) -> Diagnosis:
    return Diagnosis(Phase.FAILED, reason, message)


def build_pending_diagnosis(reason: str, message: str) -> Diagnosis:
    return Diagnosis(Phase.PENDING, reason, message)


def build_starting_diagnosis(reason: str, message: str) -> Diagnosis:
    return Diagnosis(Phase.STARTING, reason, message)


def format_excerpt(text: str) -> str:
    """Format another program's output as one sentence of bounded length."""
    line = " ".join(text.split())
    return (
        f"{line[:_MAX_EXCERPT_LENGTH]}…"
        if len(line) > _MAX_EXCERPT_LENGTH
        else f"{line.rstrip('.')}."
    )
