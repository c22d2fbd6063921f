"""Diagnoses failed writes of a service's child objects."""

import re
from datetime import datetime, timedelta

from llm_operator.api.llmservice import ObjectMeta, PartialLLMService
from llm_operator.diagnosis.result import (
    Diagnosis,
    build_failed_diagnosis,
    build_starting_diagnosis,
    format_excerpt,
)
from llm_operator.kube.accessors import get_name, is_terminating
from llm_operator.kube.kinds import KubeObject
from llm_operator.kube.objects import Resource

NAME_TAKEN_REASON = "NameTaken"

_REFUSED_REASON = "Refused"
_MIN_MESSAGE_UPDATE_INTERVAL = timedelta(minutes=1)
_VOLATILE_TOKEN_PATTERN = re.compile(r"[^\s\d]*\d\S*")


def diagnose_rejected_write(
    manifest: KubeObject, error_message: str, service: PartialLLMService, now: datetime
) -> Diagnosis:
    """Diagnose a write that the API server rejected.

    Keeps the previous message if it is recent or differs only in volatile tokens. A webhook may
    vary its message, and each status update would trigger another attempt.
    """
    prefix = f"The API server refused the {manifest['kind']} {get_name(manifest)}:"
    message = f"{prefix} {format_excerpt(error_message)} Change the spec, or the policy."
    status = service.status
    ready, last_failure = status.get_condition("Ready"), status.last_failure
    is_same_spec = status.observed_generation == service.metadata.generation
    if is_same_spec and ready and last_failure and ready.message.startswith(prefix):
        is_recent = now - datetime.fromisoformat(last_failure.time) < _MIN_MESSAGE_UPDATE_INTERVAL
        if is_recent or _strip_volatile_tokens(ready.message) == _strip_volatile_tokens(message):
            message = ready.message
    return build_failed_diagnosis(_REFUSED_REASON, message)


def diagnose_name_conflict(live: Resource, service: ObjectMeta) -> Diagnosis:
    description = f"{live['kind']} named {get_name(live)}"
    owners = [
        (owner["kind"], owner["name"]) for owner in live["metadata"].get("ownerReferences", [])
    ]
    owner_kind, owner_name = service.owner
    if is_terminating(live) or (owner_kind.name, owner_name) in owners:
        return build_starting_diagnosis("Updating", f"An earlier {description} is being deleted.")
    return build_failed_diagnosis(
        NAME_TAKEN_REASON,
        f"A {description} exists and is not this service's. "
        "Delete it, or give the service another name.",
    )


def _strip_volatile_tokens(message: str) -> str:
    """Remove tokens that contain digits, such as timestamps, ports and IDs."""
    return _VOLATILE_TOKEN_PATTERN.sub("", message)
