"""Detects drift between live and applied objects, and reclaims field ownership."""

from kubernetes.utils.quantity import parse_quantity

from llm_operator.kube.accessors import FIELD_MANAGER, MANIFEST_HASH_ANNOTATION
from llm_operator.kube.kinds import KubeObject
from llm_operator.kube.objects import AnyResource

# `kubectl rollout restart` and config reloaders annotate the pod template. Undoing that would
# roll the pods a second time.
_TEMPLATE_ANNOTATIONS_PATH = ("f:spec", "f:template", "f:metadata", "f:annotations")
_RBAC_FIELDS = ("rules", "subjects")  # a Role and its binding have these in place of a spec
_OWNED_TOP_LEVEL_FIELDS = ("f:spec", *(f"f:{name}" for name in _RBAC_FIELDS))
_QUANTITY_FIELDS = ("limits", "requests", "divisor", "sizeLimit", "overhead")
# The API server omits most false, zero or empty fields. These default to true when absent.
_DEFAULT_TRUE_FIELDS = ("automountServiceAccountToken", "allowPrivilegeEscalation", "hostUsers")


def is_up_to_date(desired: KubeObject, live: AnyResource) -> bool:
    """Return whether `live` contains all of `desired`, ignoring API server defaults.

    A field removed from `desired` is detected through the manifest hash annotation.
    """
    return _contains(live, desired, is_quantity=False)


def has_foreign_fields(live: AnyResource) -> bool:
    """Return whether `build_ownership_patch` has any field to reclaim."""
    other_entries = (entry for entry in _get_managed_fields(live) if not _is_operator_entry(entry))
    return any(_split_fields(entry.get("fieldsV1", {}))[0] for entry in other_entries)


def build_ownership_patch(desired: KubeObject, live: AnyResource) -> KubeObject | None:
    """Return a merge patch that transfers other managers' spec fields to the operator.

    Server-side apply removes only its own manager's fields, so a sidecar or a node selector added
    by `kubectl edit` would persist. After this patch, the next apply removes it.
    """
    operator_fields: KubeObject = {}
    reclaimed_fields: KubeObject = {}
    other_entries = []
    for entry in _get_managed_fields(live):
        fields = entry.get("fieldsV1", {})
        if _is_operator_entry(entry):
            operator_fields = fields
            continue
        foreign_fields, retained_fields = _split_fields(fields)
        reclaimed_fields = _merge_field_sets(reclaimed_fields, foreign_fields)
        if retained_fields:
            other_entries.append({**entry, "fieldsV1": retained_fields})
    if not reclaimed_fields:
        return None

    entry = {
        "manager": FIELD_MANAGER,
        "operation": "Apply",
        "apiVersion": live["apiVersion"],
        "fieldsType": "FieldsV1",
        "fieldsV1": _merge_field_sets(operator_fields, reclaimed_fields),
    }
    return {
        # RBAC escalation prevention rejects a patch that leaves more permissions than ours.
        **{name: desired[name] for name in _RBAC_FIELDS if name in desired},
        "metadata": {
            "resourceVersion": live["metadata"]["resourceVersion"],
            "managedFields": [entry, *other_entries],
            # If the operator stops after this patch, the missing hash still triggers the apply.
            "annotations": {MANIFEST_HASH_ANNOTATION: None},
        },
    }


def _get_managed_fields(live: AnyResource) -> list[KubeObject]:
    entries: list[KubeObject] = live["metadata"].get("managedFields", [])
    return entries


def _is_operator_entry(entry: KubeObject) -> bool:
    return (entry["manager"], entry["operation"]) == (FIELD_MANAGER, "Apply")


def _contains(live: object, desired: object, *, is_quantity: bool) -> bool:
    if live == desired:
        return True
    if live is None:
        return not desired
    if isinstance(desired, dict):
        return isinstance(live, dict) and all(
            _contains(live.get(name), value, is_quantity=is_quantity or name in _QUANTITY_FIELDS)
            and (name in live or name not in _DEFAULT_TRUE_FIELDS)
            for name, value in desired.items()
        )
    if isinstance(desired, list):
        return isinstance(live, list) and all(
            any(_contains(item, desired_item, is_quantity=is_quantity) for item in live)
            for desired_item in desired
        )
    # The API server canonicalizes 2048Mi to 2Gi.
    return is_quantity and bool(parse_quantity(live) == parse_quantity(desired))


def _split_fields(fields: KubeObject, path: tuple[str, ...] = ()) -> tuple[KubeObject, KubeObject]:
    """Split another manager's fields into those to reclaim and those that it retains."""
    to_reclaim: KubeObject = {}
    to_retain: KubeObject = {}
    for name, nested in fields.items():
        field_path = (*path, name)
        if field_path == _TEMPLATE_ANNOTATIONS_PATH or field_path[0] not in _OWNED_TOP_LEVEL_FIELDS:
            to_retain[name] = nested
        elif field_path != _TEMPLATE_ANNOTATIONS_PATH[: len(field_path)]:
            to_reclaim[name] = nested
        else:
            for field_set, subfields in zip(
                (to_reclaim, to_retain), _split_fields(nested, field_path), strict=True
            ):
                if subfields:
                    field_set[name] = subfields
    return to_reclaim, to_retain


def _merge_field_sets(first: KubeObject, second: KubeObject) -> KubeObject:
    return first | {
        name: _merge_field_sets(first.get(name, {}), nested) for name, nested in second.items()
    }
