"""Builds the model's volume and mounts, and the static PV and PVC for `cfs` and `goosefs`."""

from urllib.parse import urlsplit

from llm_core.contracts.container import ADAPTERS_PATH, MODEL_PATH
from llm_core.model_files.stores.urls import normalize_subpath
from llm_operator.api.llmservice import LLMService, ObjectMeta
from llm_operator.api.model_source import CfsSource, GooseFsSource, ModelSpec
from llm_operator.api.spec import LLMServiceSpec
from llm_operator.config import OperatorConfig, StorageConfig
from llm_operator.kube.kinds import PERSISTENT_VOLUME, PERSISTENT_VOLUME_CLAIM, KubeObject
from llm_operator.manifests.context import BuildContext
from llm_operator.manifests.metadata import (
    MODEL_CONTAINER_NAME,
    build_child,
    build_child_name,
    compute_hash,
    drop_empty_fields,
)

CFS_DRIVER = "com.tencent.cloud.csi.cfs"
_TURBO_DRIVER = "com.tencent.cloud.csi.cfsturbo"
_COS_DRIVER = "com.tencent.cloud.csi.cosfs"
_GOOSEFS_DRIVER = "com.tencent.cloud.csi.goosefs"

# `umask` overrides each object's stored mode. cosfs buffers open files on the node's disk, and
# `ensure_diskfree` (MB) keeps it from filling that.
_COSFS_ARGUMENTS = "-oallow_other -oumask=0222 -oensure_diskfree=20480"

# A required field that no driver enforces. It is small because it counts against quotas.
_NOMINAL_CAPACITY = {"storage": "1Gi"}


def build_volume_objects(
    service: LLMService, config: OperatorConfig, context: BuildContext
) -> list[KubeObject]:
    """Build the PV and PVC of a `cfs` or `goosefs` source."""
    model, metadata = service.spec.model, service.metadata
    if model.cfs:
        source = _build_cfs_source(model.cfs, context)
    elif model.goosefs:
        source = _build_goosefs_source(model.goosefs, service, config.storage)
    else:
        return []

    name, claim = f"llmservice-{_compute_volume_hash(service)}", build_claim_name(service)
    if "csi" in source:
        source["csi"] |= {"volumeHandle": name, "readOnly": True}
    return build_bound_volume(
        metadata, source, volume_name=name, claim_name=claim, access_mode="ReadOnlyMany"
    )


def build_bound_volume(
    service: ObjectMeta, source: KubeObject, *, volume_name: str, claim_name: str, access_mode: str
) -> list[KubeObject]:
    """Build a PV and a PVC, pre-bound to each other so that no other claim can bind the volume."""
    binding_fields = {"accessModes": [access_mode], "storageClassName": ""}
    volume_spec = {
        **binding_fields,
        "capacity": _NOMINAL_CAPACITY,
        "persistentVolumeReclaimPolicy": "Retain",
        "claimRef": {"namespace": service.namespace, "name": claim_name},
        **source,
    }
    claim_spec = {
        **binding_fields,
        "resources": {"requests": _NOMINAL_CAPACITY},
        "volumeName": volume_name,
    }
    return [
        build_child(PERSISTENT_VOLUME, service, volume_spec, volume_name),
        build_child(PERSISTENT_VOLUME_CLAIM, service, claim_spec, claim_name),
    ]


def build_claim_name(service: LLMService) -> str:
    return build_child_name(service.metadata, _compute_volume_hash(service)[:8])


def get_storage_hosts(model: ModelSpec) -> list[str]:
    """Return the hosts that a node connects to when it mounts the generated volume."""
    if model.cfs:
        return [model.cfs.host]
    if model.goosefs and model.goosefs.url:
        return [urlsplit(model.goosefs.url).netloc]
    if model.goosefs and model.goosefs.masters:
        return [address.partition(":")[0] for address in model.goosefs.masters]
    return []


def _compute_volume_hash(service: LLMService) -> str:
    """Hash the source for the volume's name, since a PersistentVolume's source is immutable."""
    source = service.spec.model.model_dump(include={"cfs", "goosefs"}, exclude_defaults=True)
    if _needs_cosfs(service.spec):
        source["mounter"] = "cosfs"
    metadata = service.metadata
    return compute_hash([metadata.uid, metadata.namespace, metadata.name, source])


def _needs_cosfs(spec: LLMServiceSpec) -> bool:
    """Return whether a bucket must be mounted with cosfs.

    The COS driver cannot pass `allow_other` to GooseFS-Lite, so only 0:0 can read its mount.
    """
    return bool(spec.model.goosefs and spec.model.goosefs.bucket) and not _is_run_as_root(spec)


def _is_run_as_root(spec: LLMServiceSpec) -> bool:
    """Return whether `spec.podTemplate` gives the model's container user 0 and group 0."""
    pod = spec.pod_template.spec if spec.pod_template else {}
    containers = pod.get("containers")
    security_context: KubeObject = {}
    for pod_or_container in (pod, *(containers if isinstance(containers, list) else ())):
        match pod_or_container:
            case {"securityContext": dict(fields)} if (
                pod_or_container is pod or pod_or_container.get("name") == MODEL_CONTAINER_NAME
            ):
                security_context |= fields
    return security_context.get("runAsUser") == security_context.get("runAsGroup") == 0


def _build_cfs_source(cfs: CfsSource, context: BuildContext) -> KubeObject:
    if cfs.turbo:
        # No `ro` option: every volume of the file system on a node shares one mount.
        return _build_csi_source(
            _TURBO_DRIVER,
            host=cfs.host,
            fsid=cfs.fsid,
            rootdir="/cfs",
            path=cfs.path,
            proto="lustre",
        )
    is_v3 = cfs.version == 3 or (cfs.version is None and cfs.fsid is not None)
    version, fsid = ("3", cfs.fsid) if is_v3 else ("4.0", None)
    if context.has_cfs_driver:
        # For version 3 the driver itself adds nolock and proto=tcp, and puts the fsid in the path.
        return _build_csi_source(
            CFS_DRIVER, host=cfs.host, path=cfs.path, vers=version, fsid=fsid, options="noresvport"
        )
    path = f"/{fsid}{cfs.path}" if fsid else cfs.path
    version_options = ["nolock", "proto=tcp"] if is_v3 else []
    return {
        "nfs": {"server": cfs.host, "path": path, "readOnly": True},
        "mountOptions": [f"vers={version}", *version_options, "noresvport"],
    }


def _build_goosefs_source(
    goosefs: GooseFsSource, service: LLMService, config: StorageConfig
) -> KubeObject:
    if goosefs.masters:
        masters = f"-Dgoosefs.master.embedded.journal.addresses={','.join(goosefs.masters)}"
        source = _build_csi_source(_GOOSEFS_DRIVER, goosefsPath=goosefs.path, javaOptions=masters)
        return source | {"mountOptions": ["allow_other"]}  # or only root could read the mount
    if _needs_cosfs(service.spec):
        mounter = {"mounter": "cosfs", "additional_args": _COSFS_ARGUMENTS}
    else:
        mounter = {"mounter": config.lite_mounter}
    source = _build_csi_source(
        _COS_DRIVER, url=goosefs.url, bucket=goosefs.bucket, path=goosefs.path, **mounter
    )
    secret = {"name": goosefs.secret_name, "namespace": service.metadata.namespace}
    source["csi"]["nodePublishSecretRef"] = secret
    return source


def _build_csi_source(driver: str, **attributes: str | None) -> KubeObject:
    return {"csi": {"driver": driver, "volumeAttributes": drop_empty_fields(attributes)}}


MODEL_VOLUME_NAME = "model"
BASE_MODEL_PATH = "/data/base"
ADAPTER_SOURCE_PATH = "/data/adapter-source"


def build_model_volume(service: LLMService) -> KubeObject:
    """Build the pod volume for the root of the model source."""
    model = service.spec.model
    source: KubeObject
    if model.host_path:
        source = {"hostPath": {"path": model.host_path.path, "type": "Directory"}}
    elif model.is_downloaded:
        source = {"emptyDir": {}}
    else:
        claim = model.pvc.claim_name if model.pvc else build_claim_name(service)
        source = {"persistentVolumeClaim": {"claimName": claim, "readOnly": True}}
    return {"name": MODEL_VOLUME_NAME, **source}


def get_adapter_mount_paths(model: ModelSpec) -> dict[str, str]:
    """Return each adapter's mount path, keyed by adapter name."""
    return {adapter.name: f"{ADAPTERS_PATH}/{adapter.name}" for adapter in model.adapters}


def get_subpaths_by_mount(model: ModelSpec) -> dict[str, str]:
    """Map each mount path in the container to its subdirectory of the source."""
    adapter_mount_paths = get_adapter_mount_paths(model)
    paths = {
        MODEL_PATH: model.path,
        BASE_MODEL_PATH: model.base_path,
        **{adapter_mount_paths[adapter.name]: adapter.path for adapter in model.adapters},
    }
    return {mount: normalize_subpath(path) for mount, path in paths.items() if path is not None}


def build_model_mounts(model: ModelSpec) -> list[KubeObject]:
    return [
        drop_empty_fields(
            {"name": MODEL_VOLUME_NAME, "mountPath": mount, "subPath": path, "readOnly": True}
        )
        for mount, path in get_subpaths_by_mount(model).items()
    ]
