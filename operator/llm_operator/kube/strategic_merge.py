"""Applies `spec.podTemplate` to the generated pod: a subset of strategic merge patch."""

from typing import Any

from llm_operator.errors import SpecError
from llm_operator.kube.kinds import KubeObject

# The merge key of each list. A list that is in none of these tables is replaced.
_LIST_MERGE_KEYS = {
    **dict.fromkeys(("containers", "initContainers", "volumes", "env", "imagePullSecrets"), "name"),
    "volumeMounts": "mountPath",
    "ports": "containerPort",
}
_DEEP_MERGED_LISTS = {"containers", "initContainers"}  # other items are replaced, not merged
_APPENDED_LISTS = {"tolerations", "envFrom"}
# Mutually exclusive in a probe or a lifecycle hook.
_PROBE_HANDLER_FIELDS = {"exec", "grpc", "httpGet", "sleep", "tcpSocket"}


def apply_strategic_merge(base: KubeObject, patch: KubeObject, path: str) -> KubeObject:
    """Return `base` merged with `patch`, where null removes a field. Errors start with `path`."""
    if _PROBE_HANDLER_FIELDS & patch.keys():
        base = {
            name: value
            for name, value in base.items()
            if name not in _PROBE_HANDLER_FIELDS - patch.keys()
        }
    merged = dict(base)
    for name, value in patch.items():
        if value is None:
            merged.pop(name, None)
        else:
            merged[name] = _merge_field(name, base.get(name), value, f"{path}.{name}")
    return merged


def _merge_field(name: str, base: Any, patch: Any, path: str) -> Any:
    if isinstance(base, dict):
        return apply_strategic_merge(base, _require_object(patch, path), path)
    if not isinstance(base, list):
        return patch
    if name in _LIST_MERGE_KEYS:
        return _merge_items(name, base, _require_object_list(patch, path), path)
    if name in _APPENDED_LISTS:
        return base + [item for item in _require_object_list(patch, path) if item not in base]
    if name == "nodeSelectorTerms":
        # Terms are ORed, but a node must match both the GPU term and the user's term.
        return [
            _intersect_selector_terms(base_term, patch_term, path)
            for base_term in base
            for patch_term in _require_object_list(patch, path)
        ]
    return patch


def _merge_items(
    name: str, base: list[KubeObject], patch: list[KubeObject], path: str
) -> list[KubeObject]:
    key = _LIST_MERGE_KEYS[name]
    items = {item[key]: item for item in base}
    for index, item in enumerate(patch):
        if not isinstance(item.get(key), str | int):
            raise SpecError(f"{path}[{index}] needs a {key}")
        base_item = items.get(item[key], {}) if name in _DEEP_MERGED_LISTS else {}
        items[item[key]] = apply_strategic_merge(base_item, item, f"{path}[{index}]")
    return list(items.values())


def _intersect_selector_terms(
    base_term: KubeObject, patch_term: KubeObject, path: str
) -> KubeObject:
    patch_expressions = _require_object_list(
        patch_term.get("matchExpressions", []), f"{path}.matchExpressions"
    )
    return {**patch_term, "matchExpressions": base_term["matchExpressions"] + patch_expressions}


def _require_object(value: object, path: str) -> KubeObject:
    if not isinstance(value, dict):
        raise SpecError(f"{path} must be a mapping")
    return value


def _require_object_list(value: object, path: str) -> list[KubeObject]:
    if not isinstance(value, list):
        raise SpecError(f"{path} must be a list")
    return [_require_object(item, f"{path}[{index}]") for index, item in enumerate(value)]
