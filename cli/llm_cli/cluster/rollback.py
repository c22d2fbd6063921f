"""Restores a recorded revision by changing the spec, which the operator then rolls out."""

import json
from dataclasses import dataclass

from llm_cli.cluster.connection import KubeOptions, connect_to_cluster
from llm_cli.cluster.history import (
    History,
    RevisionError,
    has_other_files,
    list_changed_fields,
    parse_spec,
    read_history,
)
from llm_operator.api.status import RevisionRecord
from llm_operator.kube.kinds import KubeObject, ObjectKey, get_key
from llm_operator.rollout.history import (
    FIELDS_WITH_API_KEYS,
    RESTART_ANNOTATIONS,
    find_api_key_items,
    select_versioned_fields,
)

# Flux removes the fields that a manager with the prefix kubectl added, and keeps those of others.
_FIELD_MANAGER = "kubectl-llm"
_LAST_APPLIED_ANNOTATION = "kubectl.kubernetes.io/last-applied-configuration"
_MANAGERS_BY_METADATA_KEY = {
    "argocd.argoproj.io/tracking-id": "Argo CD",
    "argocd.argoproj.io/instance": "Argo CD",
    "kustomize.toolkit.fluxcd.io/name": "Flux",
    "helm.toolkit.fluxcd.io/name": "Flux",
}


@dataclass(frozen=True)
class Rollback:
    key: ObjectKey
    revision: int
    spec: KubeObject
    annotations: dict[str, str]
    changed_fields: list[str]
    gitops_tool: str | None
    """The tool that manages the resource, and would undo the rollback."""


async def roll_back(options: KubeOptions, argument: str, revision: int | None) -> Rollback:
    """Restore `revision`, or by default the last one before the current spec."""
    async with connect_to_cluster(options) as cluster:
        history = await read_history(cluster, argument)
        rollback, metadata = plan_rollback(history, revision), history.resource["metadata"]
        operations: list[KubeObject] = [
            # Not the resourceVersion, which each status update changes.
            {"op": "test", "path": "/metadata/generation", "value": metadata["generation"]},
            {"op": "add", "path": "/metadata/annotations", "value": rollback.annotations},
            {"op": "replace", "path": "/spec", "value": rollback.spec},
        ]
        await cluster.client.apply_json_patch(
            history.kind, rollback.key, operations, field_manager=_FIELD_MANAGER
        )
    return rollback


def plan_rollback(history: History, revision: int | None) -> Rollback:
    resource, key = history.resource, get_key(history.resource)
    target = _find_previous_record(history) if revision is None else history.get_record(revision)
    current_spec, current_annotations = (
        resource["spec"],
        resource["metadata"].get("annotations", {}),
    )
    spec = _merge_unversioned_fields(_build_versioned_fields(history, target), current_spec)
    annotations = dict(current_annotations)
    if ready := history.ready_record:
        # Cancel a pending restart or upgrade, so that the ready version's pods or image are kept.
        spec = _update_fields(spec, {"restartedAt": ready.restarted_at})
        restarts = dict.fromkeys(RESTART_ANNOTATIONS) | (ready.restart_annotations or {})
        annotations = _update_fields(annotations, restarts)
    changed_fields = list_changed_fields(current_spec, spec)
    if not changed_fields and annotations == current_annotations:
        raise RevisionError(f"{key} already has the spec of revision {target.revision}")
    annotations |= _update_last_applied(annotations, current_spec, spec)
    return Rollback(
        key, target.revision, spec, annotations, changed_fields, _find_gitops_tool(resource)
    )


def _find_previous_record(history: History) -> RevisionRecord:
    earlier_records = history.records[:-1] if history.is_spec_recorded else history.records
    if not earlier_records:
        raise RevisionError(f"{get_key(history.resource)} has no earlier revision that was ready")
    return earlier_records[-1]


def _build_versioned_fields(history: History, target: RevisionRecord) -> KubeObject:
    """Return the recorded fields, pinned where they could now select another image or commit."""
    fields, ready = parse_spec(target), history.ready_record
    if target is ready:
        return fields  # the operator still has its pod template
    if target.image and not (ready and _inherits_image(target, ready)):
        fields["image"] = target.image
    if "model" in fields:  # a pool has none
        fields["model"] = _pin_model(fields["model"], target, history.records)
    return fields


def _inherits_image(target: RevisionRecord, ready: RevisionRecord) -> bool:
    """A new version keeps the ready one's image, unless `image` or the use of GPUs changes."""
    if ready.spec is None or target.image != ready.image:
        return False
    target_spec, ready_spec = parse_spec(target), parse_spec(ready)
    uses_same_hardware = ("gpu" in target_spec) == ("gpu" in ready_spec)
    return uses_same_hardware and target_spec["image"] == ready_spec["image"]


def _pin_model(
    model: KubeObject, target: RevisionRecord, records: list[RevisionRecord]
) -> KubeObject:
    if target.commit and (hub := model.get("huggingface")):
        return model | {"huggingface": hub | {"revision": target.commit}}
    if target.commit and (oci := model.get("oci")):
        reference = f"{oci['reference'].partition('@')[0]}@{target.commit}"
        return model | {"oci": oci | {"reference": reference}}
    same_location_records = (
        record for record in records if record.spec and parse_spec(record)["model"] == model
    )
    *_, latest = same_location_records
    if has_other_files(target, latest):
        raise RevisionError(
            f"the model files of revision {target.revision} were overwritten by those of revision "
            f"{latest.revision}; copy them to a new directory, and set spec.model.path to it"
        )
    return model


def _merge_unversioned_fields(versioned_fields: KubeObject, current_spec: KubeObject) -> KubeObject:
    current_fields = select_versioned_fields(current_spec)
    replaced_fields = dict.fromkeys(current_fields) | versioned_fields
    for name in FIELDS_WITH_API_KEYS:
        items, current_items = versioned_fields.get(name, []), current_spec.get(name, [])
        # The order affects the spec hash, so an unchanged list must keep it.
        is_unchanged = items == current_fields.get(name, [])
        merged = (
            current_items if is_unchanged else [*items, *find_api_key_items(current_items).values()]
        )
        replaced_fields[name] = merged or None
    return _update_fields(current_spec, replaced_fields)


def _update_last_applied(
    annotations: dict[str, str], current_spec: KubeObject, spec: KubeObject
) -> dict[str, str]:
    """Record the restored fields as applied, so that the next `kubectl apply` replaces them all.

    It would otherwise keep those that its manifest omits, and run a mix of two revisions.
    """
    try:
        applied = json.loads(annotations[_LAST_APPLIED_ANNOTATION])
        changes = {name: value for name, value in spec.items() if value != current_spec.get(name)}
        applied["spec"] |= changes
    except (KeyError, TypeError, ValueError):  # the annotation is missing or malformed
        return {}
    return {_LAST_APPLIED_ANNOTATION: json.dumps(applied, separators=(",", ":"))}


def _update_fields(fields: KubeObject, updates: KubeObject) -> KubeObject:
    """Return `fields` with `updates`, where None removes a field."""
    return {name: value for name, value in (fields | updates).items() if value is not None}


def _find_gitops_tool(resource: KubeObject) -> str | None:
    metadata = resource["metadata"]
    keys = (*metadata.get("annotations", {}), *metadata.get("labels", {}))
    return next(filter(None, map(_MANAGERS_BY_METADATA_KEY.get, keys)), None)
