"""Gives a pod that downloads its model a cache on the node, with no privilege.

Each namespace has its own directory, and no volume exposes another's. A restricted pod may mount
only claims, and it takes two to make that directory writable: the kubelet creates the directory of
a `hostPath` volume, but as root, and it applies `fsGroup` to a `local` volume, which must exist.
"""

from llm_core.contracts.download import (
    CACHE_DIRECTORY_VARIABLE,
    CACHE_MIN_AVAILABLE_VARIABLE,
    CACHE_SIZE_VARIABLE,
)
from llm_core.model_files.file_record import RECORD_VARIABLE
from llm_core.model_files.transfer.pod_directory import POD_DIRECTORY_PREFIX, POD_FILES_PATH
from llm_operator.api.llmservice import LLMService, ObjectMeta
from llm_operator.config import NodeCacheConfig, OperatorConfig
from llm_operator.kube.kinds import KubeObject
from llm_operator.kube.objects import AnyPod
from llm_operator.manifests.containers import (
    DOWNLOAD_COMMAND,
    RESTRICTED_CONTAINER_FIELDS,
    build_sidecar_resources,
)
from llm_operator.manifests.context import BuildContext
from llm_operator.manifests.gpus import find_serverless_type
from llm_operator.manifests.images import is_current_image
from llm_operator.manifests.metadata import build_child_name, compute_hash, drop_empty_fields
from llm_operator.manifests.spec_hash import get_file_change
from llm_operator.manifests.volumes import MODEL_VOLUME_NAME, build_bound_volume

NODE_CACHE_NAME = "node-cache"
"""Part of the name of every object, volume and container, so that errors can be attributed."""

_OWNER_VOLUME_NAME = f"{NODE_CACHE_NAME}-owner"
_CACHE_PATH = "/data/node-cache-root"
_GROUP_ID = 2000
_POD_UID_ENV = {
    "name": "LLMSERVICE_POD_UID",
    "valueFrom": {"fieldRef": {"fieldPath": "metadata.uid"}},
}
_POD_DIRECTORY_NAME = f"{POD_DIRECTORY_PREFIX}$({_POD_UID_ENV['name']})"
_SIDECAR_REQUESTS = {"cpu": "0", "memory": "0"}  # the pod fits wherever it would without the cache
_SIDECAR_LIMITS = {"cpu": "100m", "memory": "64Mi"}
# `fsGroup` changes the files of any other volume type, which may be shared.
_FS_GROUP_SAFE_KEYS = {
    *("name", "configMap", "downwardAPI", "emptyDir", "hostPath"),
    *("image", "nfs", "projected", "secret"),
}
# A local volume must have a node affinity, although every node has this one.
_ANY_LINUX_NODE = {"key": "kubernetes.io/os", "operator": "NotIn", "values": ["windows"]}


def is_node_cache_allowed(
    service: LLMService, config: OperatorConfig, context: BuildContext
) -> bool:
    """Return whether the installation and the cluster allow a new version to use the cache."""
    spec = service.spec
    may_run_serverless = context.has_serverless_nodes and (
        spec.gpu is None or find_serverless_type(spec, config.gpu)
    )
    return bool(
        config.storage.node_cache.enabled
        and context.namespace_uid
        and not may_run_serverless
        and not has_node_cache_failed(service)
    )


def has_node_cache_failed(service: LLMService) -> bool:
    change = get_file_change(service)
    return bool(change and change.node_cache_error)


def uses_node_cache(pod: AnyPod) -> bool:
    return any(volume["name"] == _OWNER_VOLUME_NAME for volume in pod["spec"].get("volumes", []))


def add_node_cache(pod: KubeObject, service: ObjectMeta, config: OperatorConfig) -> KubeObject:
    """Return the pod spec `pod` with the cache, or unchanged if it cannot use one."""
    containers = pod.get("initContainers", [])
    download = next((item for item in containers if item.get("command") == DOWNLOAD_COMMAND), None)
    if not (download and _can_use_cache(pod, config)):
        return pod

    def add_cache_mount(container: KubeObject) -> KubeObject:
        if container is download:
            return _add_download_fields(container, config.storage.node_cache)
        if all(mount["name"] != MODEL_VOLUME_NAME for mount in container.get("volumeMounts", [])):
            return container
        # Only this pod's own files, to which the model volume's links point.
        mount = {
            "name": NODE_CACHE_NAME,
            "mountPath": str(POD_FILES_PATH),
            "subPathExpr": _POD_DIRECTORY_NAME,
            "readOnly": True,
        }
        return _extend_container(container, [_POD_UID_ENV], mount)

    claims = [
        {"name": name, "persistentVolumeClaim": {"claimName": build_child_name(service, name)}}
        for name in (NODE_CACHE_NAME, _OWNER_VOLUME_NAME)
    ]
    return pod | {
        "initContainers": [_build_lock_sidecar(download), *map(add_cache_mount, containers)],
        "containers": list(map(add_cache_mount, pod["containers"])),
        "volumes": [*pod["volumes"], *claims],
        "securityContext": {"fsGroup": _GROUP_ID} | pod.get("securityContext", {}),
    }


def build_node_cache_objects(
    service: LLMService, config: OperatorConfig, context: BuildContext, template: AnyPod | None
) -> list[KubeObject]:
    """Build the volumes and claims, if `template` mounts them. They stay while anything does."""
    if not (context.namespace_uid and template and uses_node_cache(template)):
        return []
    if has_node_cache_failed(service):  # a rejection would block the next version's preflight
        return []
    metadata = service.metadata
    # With the UID, since a later namespace of the same name may belong to another team.
    path = f"{config.storage.node_cache.path}/{metadata.namespace}_{context.namespace_uid}"
    sources: dict[str, KubeObject] = {
        NODE_CACHE_NAME: {"hostPath": {"path": path, "type": "DirectoryOrCreate"}},
        _OWNER_VOLUME_NAME: {
            "local": {"path": path},
            "nodeAffinity": {
                "required": {"nodeSelectorTerms": [{"matchExpressions": [_ANY_LINUX_NODE]}]}
            },
        },
    }
    return [
        manifest
        for name, source in sources.items()
        for manifest in build_bound_volume(
            metadata,
            source,
            volume_name=f"llmservice-{name}-{compute_hash(metadata.uid)}",
            claim_name=build_child_name(metadata, name),
            access_mode="ReadWriteMany",
        )
    ]


def _can_use_cache(pod: KubeObject, config: OperatorConfig) -> bool:
    model, volumes = pod["containers"][0], pod["volumes"]
    has_default_model_volume = {"name": MODEL_VOLUME_NAME, "emptyDir": {}} in volumes
    is_fs_group_safe = "fsGroup" in pod.get("securityContext", {}) or all(
        _FS_GROUP_SAFE_KEYS.issuperset(volume) for volume in volumes
    )
    # An older runtime leaves links out of its fingerprint, which would not match the recorded one.
    verifies_record = any(variable["name"] == RECORD_VARIABLE for variable in model["env"])
    can_verify_links = not verifies_record or is_current_image(model["image"], config)
    return has_default_model_volume and is_fs_group_safe and can_verify_links


def _add_download_fields(download: KubeObject, cache: NodeCacheConfig) -> KubeObject:
    env: list[KubeObject] = [
        _POD_UID_ENV,
        {"name": CACHE_DIRECTORY_VARIABLE, "value": f"{_CACHE_PATH}/{_POD_DIRECTORY_NAME}"},
        {"name": CACHE_SIZE_VARIABLE, "value": str(cache.size_gib)},
        {"name": CACHE_MIN_AVAILABLE_VARIABLE, "value": str(cache.min_available_percent)},
    ]
    return _extend_container(download, env, {"name": NODE_CACHE_NAME, "mountPath": _CACHE_PATH})


def _extend_container(
    container: KubeObject, env: list[KubeObject], mount: KubeObject
) -> KubeObject:
    return container | {
        "env": [*container.get("env", []), *env],
        "volumeMounts": [*container.get("volumeMounts", []), mount],
    }


def _build_lock_sidecar(download: KubeObject) -> KubeObject:
    sidecar = {
        "name": NODE_CACHE_NAME,
        "image": download["image"],
        "command": ["python", "-m", "llm_operator.cache_lock"],
        "args": [f"{_CACHE_PATH}/{_POD_DIRECTORY_NAME}"],
        "restartPolicy": "Always",
        "env": [_POD_UID_ENV],
        "resources": build_sidecar_resources(download, _SIDECAR_REQUESTS, _SIDECAR_LIMITS),
        "volumeMounts": [
            {"name": NODE_CACHE_NAME, "mountPath": _CACHE_PATH},
            # The kubelet sets up only mounted volumes. With the subPath, SELinux relabels no file
            # that another pod uses.
            {"name": _OWNER_VOLUME_NAME, "mountPath": "/data/node-cache-owner", "subPath": "owner"},
        ],
        **RESTRICTED_CONTAINER_FIELDS,
        "securityContext": download.get("securityContext"),
    }
    return drop_empty_fields(sidecar)
