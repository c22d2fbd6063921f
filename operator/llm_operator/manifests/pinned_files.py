"""Pins a pod template to its files, by Hub commit, OCI digest or fingerprint.

If preflight did not identify all of them, each pod reports the fingerprint that it finds instead.
"""

import os
from copy import deepcopy
from pathlib import PurePosixPath
from typing import cast

from llm_core.model_files.file_record import RECORD_VARIABLE
from llm_core.model_files.fingerprint import DIRECTORIES_VARIABLE, FINGERPRINT_VARIABLE
from llm_operator.api.status import FileChange, PreflightStatus
from llm_operator.config import OperatorConfig
from llm_operator.kube.kinds import KubeObject
from llm_operator.kube.objects import PodTemplate, Volume, VolumeMount
from llm_operator.manifests.containers import (
    API_KEYS_VOLUME_NAME,
    DOWNLOAD_COMMAND,
    RESTRICTED_CONTAINER_FIELDS,
    get_init_resources,
)
from llm_operator.manifests.images import is_current_image
from llm_operator.manifests.metadata import drop_empty_fields
from llm_operator.manifests.runtime_settings import ResolvedService, ResolvedSpec, to_env_variables
from llm_operator.manifests.store_env import get_store_endpoints
from llm_operator.manifests.volumes import (
    ADAPTER_SOURCE_PATH,
    MODEL_VOLUME_NAME,
    build_model_mounts,
    get_subpaths_by_mount,
)

VERIFIER_NAME = "verify-files"
_RECORD_ENV = {"name": RECORD_VARIABLE, "value": "/tmp/llmservice-files.json"}


def pin_commit(service: ResolvedService, commit: str | None) -> ResolvedService:
    """Return `service` with `commit` as its hub revision."""
    spec, hub = service.spec, service.spec.model.huggingface
    if not (hub and commit):
        return service
    hub = hub.model_copy(update={"revision": commit})
    model = spec.model.model_copy(update={"huggingface": hub})
    return service.model_copy(update={"spec": spec.model_copy(update={"model": model})})


def pin_files(
    pod: KubeObject,
    spec: ResolvedSpec,
    config: OperatorConfig,
    preflight: PreflightStatus,
    change: FileChange | None,
) -> KubeObject:
    """Return the pod spec `pod`, changed so that it cannot load other files unnoticed."""
    model = pod["containers"][0]
    mounts = build_model_mounts(spec.model)
    # If podTemplate mounts something over the model, the pod's files are not those of preflight.
    has_checked_files = not preflight.has_unpinned_files and (
        _get_mounts_within(model, spec) == _sort_mounts(mounts)
    )
    if spec.model.store and preflight.commit:
        pod = _pin_download(pod, preflight.commit, [])
    if has_checked_files and preflight.commit:
        return pod
    if not (has_checked_files and preflight.fingerprint):
        return _add_recorder(pod, spec, config, change)
    if spec.model.store:
        # Through the variable, which is what `replace_fingerprint` changes.
        env = [_build_fingerprint_env(preflight.fingerprint)]
        return _pin_download(pod, f"$({FINGERPRINT_VARIABLE})", env)
    env = [_build_fingerprint_env(preflight.fingerprint), _build_directories_env(spec)]
    pod = _add_model_env(pod, env)
    if spec.uses_runtime and is_current_image(model["image"], config):
        return pod  # `run` verifies the files, and an init container would slow every start
    return _add_verifier(pod, config, {"env": env, "volumeMounts": mounts})


def _pin_download(pod: KubeObject, revision: str, env: list[KubeObject]) -> KubeObject:
    containers = [
        item | {"args": [*item["args"], f"--revision={revision}"], "env": [*item["env"], *env]}
        if _is_download(item)
        else item
        for item in pod.get("initContainers", [])
    ]
    return pod | {"initContainers": containers}


def _is_download(container: KubeObject) -> bool:
    return container.get("command") == DOWNLOAD_COMMAND


def _add_recorder(
    pod: KubeObject, spec: ResolvedSpec, config: OperatorConfig, change: FileChange | None
) -> KubeObject:
    """Add an init container that finds the files as the model's container will."""
    model, env = pod["containers"][0], [_RECORD_ENV]
    if change and change.fingerprint:  # the previous version's pods disagreed
        env.append(_build_fingerprint_env(change.fingerprint))
    fields: KubeObject = {
        "env": [*env, _build_directories_env(spec)],
        "volumeMounts": [
            mount for mount in model["volumeMounts"] if mount["name"] != API_KEYS_VOLUME_NAME
        ],
    }
    if settings := spec.runtime_settings:
        # The model's image sets the engine.
        ((name, engine),) = to_env_variables({"engine": settings.engine}).items()
        if all(variable["name"] != name for variable in model["env"]):
            env.append({"name": name, "value": engine})
        fields |= {
            "args": [*model.get("command", [])[1:], *model.get("args", [])],
            "env": [*model["env"], *env],
            "envFrom": model.get("envFrom"),
        }
        pod = _add_model_env(pod, [_RECORD_ENV])
    return _add_verifier(pod, config, fields)


def _add_verifier(pod: KubeObject, config: OperatorConfig, fields: KubeObject) -> KubeObject:
    model = pod["containers"][0]
    verifier = {
        "name": VERIFIER_NAME,
        "image": config.operator_image,
        "command": ["python", "-m", "llm_operator.verify_files"],
        **fields,
        "resources": get_init_resources(model.get("resources", {})),
        **RESTRICTED_CONTAINER_FIELDS,
        "securityContext": model.get("securityContext"),
    }
    return pod | {"initContainers": [*pod.get("initContainers", []), drop_empty_fields(verifier)]}


def _add_model_env(pod: KubeObject, env: list[KubeObject]) -> KubeObject:
    model, *sidecars = pod["containers"]
    return pod | {"containers": [model | {"env": [*model["env"], *env]}, *sidecars]}


def _build_fingerprint_env(fingerprint: str) -> KubeObject:
    return {"name": FINGERPRINT_VARIABLE, "value": fingerprint}


def _build_directories_env(spec: ResolvedSpec) -> KubeObject:
    directories = os.pathsep.join(get_subpaths_by_mount(spec.model))
    return {"name": DIRECTORIES_VARIABLE, "value": directories}


def get_fingerprint(template: PodTemplate) -> str | None:
    """Return the fingerprint that the pods of `template` require."""
    values = (
        _get_env(container).get(FINGERPRINT_VARIABLE)
        for container in _list_pinned_containers(template)
    )
    return next(filter(None, values), None)


def get_checked_directories(template: PodTemplate) -> list[str]:
    """Return the mount paths that preflight fingerprinted. Empty if the pods report their own."""
    directories = _get_env(_list_pinned_containers(template)[0]).get(DIRECTORIES_VARIABLE)
    return directories.split(os.pathsep) if directories else []


def replace_fingerprint(template: PodTemplate, fingerprint: str) -> KubeObject:
    """Return the pod spec of `template`, changed to require `fingerprint`."""
    pod = cast("KubeObject", deepcopy(template["spec"]))
    for container in _list_pinned_containers(cast("PodTemplate", {"spec": pod})):
        env = {variable["name"]: variable for variable in container.get("env", [])}
        if FINGERPRINT_VARIABLE in env:
            env[FINGERPRINT_VARIABLE]["value"] = fingerprint
        elif container["name"] == VERIFIER_NAME:
            container["env"].append(_build_fingerprint_env(fingerprint))
    return pod


def are_files_overwritten(old_template: PodTemplate, new_template: PodTemplate) -> bool:
    """Return whether the templates mount the same directories with different fingerprints."""
    old, new = get_fingerprint(old_template), get_fingerprint(new_template)
    return bool(old and new and old != new) and (
        _get_file_locations(old_template) == _get_file_locations(new_template)
    )


def _list_pinned_containers(template: PodTemplate) -> list[KubeObject]:
    """List the model's container, and then each init container that can verify its files."""
    pod = cast("KubeObject", template["spec"])
    verifiers = (
        item
        for item in pod.get("initContainers", [])
        if item["name"] == VERIFIER_NAME or _is_download(item)
    )
    return [pod["containers"][0], *verifiers]


def _get_env(container: KubeObject) -> dict[str, str | None]:
    return {variable["name"]: variable.get("value") for variable in container.get("env", [])}


def _get_file_locations(template: PodTemplate) -> list[object]:
    pod = template["spec"]
    mounts = (
        mount
        for mount in pod["containers"][0]["volumeMounts"]
        if mount["mountPath"] != ADAPTER_SOURCE_PATH
    )
    entries: list[Volume | VolumeMount] = [*pod["volumes"], *mounts]
    downloads = filter(_is_download, _list_pinned_containers(template))
    return [
        *(entry for entry in entries if entry["name"] == MODEL_VOLUME_NAME),
        *((item["args"][0], get_store_endpoints(item["env"])) for item in downloads),
    ]


def _get_mounts_within(container: KubeObject, spec: ResolvedSpec) -> list[KubeObject]:
    directories = get_subpaths_by_mount(spec.model)
    return _sort_mounts(
        [
            mount
            for mount in container["volumeMounts"]
            if any(map(PurePosixPath(mount["mountPath"]).is_relative_to, directories))
        ]
    )


def _sort_mounts(mounts: list[KubeObject]) -> list[KubeObject]:
    return sorted(mounts, key=lambda mount: mount["mountPath"])
