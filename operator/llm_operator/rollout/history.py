"""Records each version that becomes ready in `status.history`, for `llmservice rollback`.

A record holds spec fields, not a pod template, so a rollback is an ordinary change to the spec.
"""

import json
import re
from datetime import datetime
from typing import Any

from pydantic.alias_generators import to_camel

from llm_operator.api.spec import API_KEYS_VARIABLE
from llm_operator.api.status import LLMServiceStatus, RevisionRecord
from llm_operator.kube.accessors import format_timestamp
from llm_operator.kube.kinds import KubeObject
from llm_operator.manifests.metadata import RESTARTED_AT_ANNOTATION, UPGRADED_AT_ANNOTATION
from llm_operator.manifests.spec_hash import NON_POD_FIELDS

MAX_REVISIONS = 10
MAX_RECORDED_SPEC_LENGTH = 32 * 1024
RESTART_ANNOTATIONS = (RESTARTED_AT_ANNOTATION, UPGRADED_AT_ANNOTATION)

# A rollback must neither restore a revoked API key nor remove a current one.
FIELDS_WITH_API_KEYS = ("env", "command", "args")
_API_KEY_FLAG_PATTERN = re.compile("--api[-_]keys?(=|$)")  # the runtime's flag, or vLLM's
_UNVERSIONED_FIELDS = {*map(to_camel, NON_POD_FIELDS), "apiKeys", "pool", "restartedAt"}


def select_versioned_fields(spec: KubeObject) -> KubeObject:
    """Return the part of a raw service or pool spec that a rollback restores."""
    fields = {name: value for name, value in spec.items() if name not in _UNVERSIONED_FIELDS}
    for name in FIELDS_WITH_API_KEYS:
        if other_items := remove_api_key_items(fields.pop(name, [])):
            fields[name] = other_items
    return fields


def remove_api_key_items(items: list[Any]) -> list[Any]:
    key_items = find_api_key_items(items)
    return [item for index, item in enumerate(items) if index not in key_items]


def find_api_key_items(items: list[Any]) -> dict[int, Any]:
    """Return the variables or arguments in `items` that set API keys, by index."""
    key_items, is_flag_value = {}, False
    for index, item in enumerate(items):
        if isinstance(item, str):
            flag = _API_KEY_FLAG_PATTERN.match(item)
            is_flag_value = is_flag_value and not item.startswith("--")
            if flag or is_flag_value:
                key_items[index] = item
            is_flag_value = is_flag_value or bool(flag and not flag[1])  # vLLM's takes several
        elif item["name"] == API_KEYS_VARIABLE:
            key_items[index] = item
    return key_items


def update_history(
    resource: KubeObject, previous: LLMServiceStatus, current: LLMServiceStatus, now: datetime
) -> list[RevisionRecord] | None:
    """Return the next `status.history`. `current` is the new status of the raw `resource`."""
    history, rollout, ready = previous.history, current.rollout, current.get_condition("Ready")
    if not (ready and ready.status == "True" and rollout and rollout.ready_version):
        return history
    if rollout.version != rollout.ready_version:
        return history
    record = _build_record(resource, current, rollout.version, now)
    if not history:
        return [record]
    latest = history[-1]
    if record.version == latest.version:
        if record.spec == latest.spec:
            return history
        # Adapters changed in place. Only they come from the commit that preflight last resolved.
        if not current.adapters:
            record = record.model_copy(update={"commit": latest.commit})
    if _is_restart(latest, record):
        return [
            *history[:-1],
            record.model_copy(update={"revision": latest.revision, "time": latest.time}),
        ]
    return [*history, record.model_copy(update={"revision": latest.revision + 1})][-MAX_REVISIONS:]


def _build_record(
    resource: KubeObject, status: LLMServiceStatus, version: str, now: datetime
) -> RevisionRecord:
    spec, annotations = resource["spec"], resource["metadata"].get("annotations", {})
    spec_text = json.dumps(select_versioned_fields(spec), sort_keys=True, separators=(",", ":"))
    restart_annotations = {
        name: annotations[name] for name in RESTART_ANNOTATIONS if name in annotations
    }
    return RevisionRecord(
        revision=1,
        version=version,
        time=format_timestamp(now),
        model=status.model,
        spec=spec_text if len(spec_text) <= MAX_RECORDED_SPEC_LENGTH else None,
        image=None if "pool" in spec else status.image,
        commit=status.preflight.commit if status.preflight else None,
        fingerprint=status.preflight.fingerprint if status.preflight else None,
        restarted_at=spec.get("restartedAt"),
        restart_annotations=restart_annotations or None,
    )


def _is_restart(latest: RevisionRecord, record: RevisionRecord) -> bool:
    """Return whether the pods were replaced by equal ones, which must not evict older records."""
    fields = {"spec", "image", "commit", "fingerprint"}
    is_equal = latest.model_dump(include=fields) == record.model_dump(include=fields)
    return is_equal and record.spec is not None
