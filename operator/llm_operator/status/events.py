"""Builds the Events for a status change.

An Event's name contains a hash of its deduplication key, so the API server stores one Event even if
the status flaps or the operator restarts.
"""

from collections.abc import Iterator
from datetime import datetime

from llm_operator.api.llmservice import LLMService, ObjectMeta, PartialLLMService
from llm_operator.api.spec import RolloutStrategy
from llm_operator.api.status import (
    KEY_LIMITS_IGNORED_CONDITION,
    ROUTE_ACCEPTED_CONDITION,
    Condition,
    LLMServiceStatus,
    Phase,
    RolloutStatus,
)
from llm_operator.kube.accessors import FIELD_MANAGER, format_timestamp
from llm_operator.kube.kinds import EVENT, KubeObject
from llm_operator.manifests.metadata import build_owner_reference, compute_hash
from llm_operator.manifests.spec_hash import get_desired_version
from llm_operator.rollout.groups import GroupRestart
from llm_operator.status.transitions import iter_transitions
from llm_operator.validation.checks import find_misspelled_settings

_WARNING_CONDITION_STATUSES = {
    ROUTE_ACCEPTED_CONDITION: "False",
    KEY_LIMITS_IGNORED_CONDITION: "True",
}
_IN_PLACE_MESSAGE = (
    "Replicas are replaced in place, one at a time: there is no GPU or quota for one more. "
    "While the only replica is replaced, requests wait in the routers, or fail if there are none."
)


def build_status_events(
    service: PartialLLMService, current: LLMServiceStatus, now: datetime
) -> Iterator[KubeObject]:
    previous, metadata = service.status, service.metadata
    is_new_spec = _get_observed_request(current) != _get_observed_request(previous)

    def build_event(event_type: str, reason: str, message: str, detail: str = "") -> KubeObject:
        # Not the generation, which scaling also increments.
        spec_version = (
            get_desired_version(service) if isinstance(service, LLMService) else metadata.generation
        )
        return _build_event(metadata, event_type, reason, message, [spec_version, detail], now)

    if is_new_spec and isinstance(service, LLMService):
        for message in find_misspelled_settings(service.spec):
            yield build_event("Warning", "UnknownVariable", message, detail=message)

    change = current.file_change
    if change and change.fingerprint and change != previous.file_change:
        message = (
            f"A pod found other model files (fingerprint {change.fingerprint}) than those of its "
            "version. They are rolled out as a new version."
        )
        yield build_event("Warning", "ModelFilesChanged", message)

    if change and change.node_cache_error and change != previous.file_change:
        message = f"Each pod will download the model itself. {change.node_cache_error}"
        yield build_event("Warning", "NodeCacheUnavailable", message)

    if _has_switched_to_in_place(previous.rollout, current.rollout):
        yield build_event("Normal", "ReplacingInPlace", _IN_PLACE_MESSAGE)

    for condition in _iter_changed_warning_conditions(previous, current):
        yield build_event("Warning", condition.reason, condition.message, condition.message)

    previous_ready, ready = previous.get_condition("Ready"), current.get_condition("Ready")
    has_changed = ready and (
        is_new_spec or not previous_ready or previous_ready.reason != ready.reason
    )
    if ready and has_changed and current.phase in (Phase.FAILED, Phase.PENDING):
        yield build_event("Warning", ready.reason, ready.message)

    # These stored times change between two occurrences of a transition, but not when the same one
    # is reported again after a failed status update.
    times = [previous.last_scale_time, *(item.last_transition_time for item in previous.conditions)]
    for reason, message in iter_transitions(previous, current):
        deduplication_key = [metadata.generation, times, message]
        yield _build_event(metadata, "Normal", reason, message, deduplication_key, now)


def build_group_restart_event(
    service: ObjectMeta, restart: GroupRestart, now: datetime
) -> KubeObject:
    event_type = "Normal" if restart.reason == "GroupReplaced" else "Warning"
    # Keyed by the last pod to delete, which is the same when an interrupted restart is retried.
    deduplication_key = restart.pods[-1]["metadata"]["uid"]
    return _build_event(
        service, event_type, restart.reason, restart.message, deduplication_key, now
    )


def _iter_changed_warning_conditions(
    previous: LLMServiceStatus, current: LLMServiceStatus
) -> Iterator[Condition]:
    for condition in current.conditions:
        is_warning = _WARNING_CONDITION_STATUSES.get(condition.type) == condition.status
        if is_warning and condition != previous.get_condition(condition.type):
            yield condition


def _get_observed_request(status: LLMServiceStatus) -> tuple[int | None, str | None]:
    return status.observed_generation, status.restarted_at


def _has_switched_to_in_place(
    previous: RolloutStatus | None, current: RolloutStatus | None
) -> bool:
    if not (current and current.in_place and current.strategy == RolloutStrategy.AUTO):
        return False
    return not (previous and previous.in_place and previous.version == current.version)


def _build_event(
    service: ObjectMeta,
    event_type: str,
    reason: str,
    message: str,
    deduplication_key: object,
    now: datetime,
) -> KubeObject:
    name = f"{service.name}.{compute_hash([service.uid, reason, deduplication_key])}"
    involved_object = build_owner_reference(service) | {"namespace": service.namespace}
    return {
        **EVENT.type_meta,
        "metadata": {"name": name, "namespace": service.namespace},
        "involvedObject": involved_object,
        "type": event_type,
        "reason": reason,
        "message": message,
        "source": {"component": FIELD_MANAGER},
        "firstTimestamp": format_timestamp(now),
        "lastTimestamp": format_timestamp(now),
        "count": 1,
    }
