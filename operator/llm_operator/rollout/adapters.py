"""Applies a change of `spec.model.adapters` to an existing version, if its pods can load them.

The change is checked by preflight like any other. Only then does the version's `AdapterSet` follow.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import cast

from llm_operator.api.llmservice import LLMService, ObjectMeta
from llm_operator.api.status import AdapterSet, PreflightStatus
from llm_operator.kube.accessors import get_name
from llm_operator.kube.kinds import CONFIG_MAP, KubeObject
from llm_operator.kube.objects import AnyPod, ConfigMap, Pod, PodTemplate
from llm_operator.manifests.live_adapters import (
    ADAPTER_LIST_ANNOTATION,
    RESTART_GROUP_ANNOTATION,
    compute_required_capacity,
    format_adapter_list,
    get_adapter_capacity,
    get_adapter_config_map_name,
    get_base_fingerprint,
    mounts_adapter_config_map,
)
from llm_operator.manifests.metadata import build_config_map, get_annotation
from llm_operator.manifests.node_cache import has_node_cache_failed, uses_node_cache
from llm_operator.manifests.pinned_files import get_checked_directories, get_fingerprint
from llm_operator.manifests.runtime_settings import ResolvedService
from llm_operator.manifests.spec_hash import get_desired_version, get_file_change
from llm_operator.state.observed import ObservedState
from llm_operator.state.revisions import Revisions

_RESTART_GROUP_COUNT = 2


def select_version(service: ResolvedService, stored: Revisions, preflight: PreflightStatus) -> str:
    """Return the version that serves a spec that has passed `preflight`. It may not exist yet."""
    desired_version = get_desired_version(service)
    if desired_version in stored.templates or stored.rollout is None:
        return desired_version
    if get_file_change(service) and not service.spec.model.adapters:
        return desired_version  # a change of the files, and not of the adapters
    sets = service.status.adapter_sets or []
    for version, template in stored.retained_templates.items():
        has_failed = stored.rollout.rolled_back and version == stored.rollout.version
        if has_failed and not has_spec_adapters(service, template, sets):
            continue  # other adapters are a new attempt
        if _can_serve(template, service, preflight):
            return version
    return desired_version


def _can_serve(template: PodTemplate, service: ResolvedService, preflight: PreflightStatus) -> bool:
    if not (capacity := get_adapter_capacity(template)):
        return False
    if has_node_cache_failed(service) and uses_node_cache(template):
        return False
    required = compute_required_capacity(service, preflight, has_fixed_buffers=bool(capacity.rank))
    change = get_file_change(service)
    fingerprint = change.fingerprint if change else None
    if get_checked_directories(template):
        fingerprint = get_base_fingerprint(preflight) or fingerprint
    return (
        capacity.spec_hash == required.spec_hash
        and fingerprint in (None, get_fingerprint(template))
        and capacity.download_fingerprint == required.download_fingerprint
        and (capacity.rank or 0) >= (required.rank or 0)
        and capacity.gpu_count >= required.gpu_count
        # Not "at least": a pod that starts later enables only what its adapters then need.
        and capacity.has_embeddings == required.has_embeddings
    )


def update_adapter_sets(
    service: LLMService,
    revisions: Revisions,
    pods: Sequence[Pod],
    checked: PodTemplate | None,
    commit: str | None,
) -> list[AdapterSet]:
    """Return the sets in use. That of the `checked` template gets the spec's adapters."""
    sets = {adapter_set.key: adapter_set for adapter_set in service.status.adapter_sets or ()}
    if capacity := checked and get_adapter_capacity(checked):
        paths = _get_spec_paths(service)
        sets[capacity.key] = AdapterSet(
            key=capacity.key, paths=paths, commit=commit if paths else None
        )
    capacities = map(get_adapter_capacity, (*revisions.retained_templates.values(), *pods))
    keys = {capacity.key for capacity in capacities if capacity}
    return [sets[key] for key in sorted(keys & sets.keys())]


def find_adapter_set(template: AnyPod, sets: Sequence[AdapterSet]) -> AdapterSet | None:
    capacity = get_adapter_capacity(template)
    return next((item for item in sets if capacity and item.key == capacity.key), None)


def build_adapter_list_objects(
    service: ObjectMeta, pods: Iterable[AnyPod], sets: Sequence[AdapterSet], observed: ObservedState
) -> list[KubeObject]:
    """Build the ConfigMap with each version's list, if one of `pods` mounts it.

    Unlike an annotation, it reaches a pod that is created while no operator runs.
    """
    name = get_adapter_config_map_name(service)
    live = cast("ConfigMap | None", observed.find_child(CONFIG_MAP, name))
    stored_lists, lists = live.get("data", {}) if live else {}, {}
    for pod in filter(mounts_adapter_config_map, pods):
        if not (capacity := get_adapter_capacity(pod)):
            continue
        if adapter_set := find_adapter_set(pod, sets):
            lists[capacity.key] = format_adapter_list(adapter_set, capacity)
        else:  # the status was lost. A new pod waits while its file is empty.
            lists[capacity.key] = stored_lists.get(capacity.key, "")
    return [build_config_map(service, name, lists)] if lists else []


def list_annotation_changes(
    pods: Sequence[Pod], sets: Sequence[AdapterSet]
) -> Iterator[tuple[Pod, dict[str, str]]]:
    """Yield each pod whose list of adapters or restart group is outdated, with the new values."""
    for adapter_set in sets:
        members = [pod for pod in pods if find_adapter_set(pod, [adapter_set])]
        # By age, so that scaling up moves no pod to another group.
        members.sort(key=lambda pod: (pod["metadata"].get("creationTimestamp", ""), get_name(pod)))
        for index, pod in enumerate(members):
            capacity = get_adapter_capacity(pod)
            assert capacity
            text = format_adapter_list(adapter_set, capacity)
            group = str(index % _RESTART_GROUP_COUNT)
            current_text = get_annotation(pod, ADAPTER_LIST_ANNOTATION)
            if not (current_text or adapter_set.paths) and mounts_adapter_config_map(pod):
                continue  # the pods of a service with no adapters need no update
            if text != current_text or (
                adapter_set.paths and group != get_annotation(pod, RESTART_GROUP_ANNOTATION)
            ):
                yield pod, {ADAPTER_LIST_ANNOTATION: text, RESTART_GROUP_ANNOTATION: group}


def has_spec_adapters(
    service: LLMService, template: PodTemplate, sets: Sequence[AdapterSet]
) -> bool:
    """Return whether `template`, which matches the rest of the spec, has its adapters too."""
    adapter_set = find_adapter_set(template, sets)
    return adapter_set is None or adapter_set.paths == _get_spec_paths(service)


def _get_spec_paths(service: LLMService) -> dict[str, str]:
    return {adapter.name: adapter.path for adapter in service.spec.model.adapters}
