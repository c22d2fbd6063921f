"""The volumes for CFS and GooseFS, and the download container."""

import pytest

from llm_operator.config import OperatorConfig, StorageConfig
from llm_operator.controller.plan import build_reconcile_plan
from llm_operator.errors import SpecError
from llm_operator.manifests.context import BuildContext
from llm_operator.manifests.metadata import is_owned_by
from llm_operator.manifests.volumes import build_volume_objects
from llm_operator.state.observed import ObservedState
from tests.operator import cluster_state_builders
from tests.operator.manifest_builders import (
    build_llm_service,
    build_model_objects,
    get_pod_spec,
    parse_service,
)

HOST = "10.0.0.8"
COS = "cos.ap-guangzhou.myqcloud.com"
CFS = {"cfs": {"host": HOST}}
BUCKET = {"goosefs": {"bucket": "models-125", "url": f"https://{COS}", "secretName": "cos"}}
ROOT = {"runAsUser": 0, "runAsGroup": 0, "runAsNonRoot": False}
AS_ROOT = {"spec": {"securityContext": ROOT}}
RELEASED_CLAIM = "demo-ee8e94db-6bef277b"  # what release 0.1.0 names the claim for BUCKET
MASTERS = {"goosefs": {"masters": [f"{HOST}:9202", "10.0.0.9:9202"], "path": "/ns"}}


@pytest.mark.parametrize(
    ("model", "driver", "attributes"),
    [
        (CFS, "cfs", {"host": HOST, "path": "/", "vers": "4.0", "options": "noresvport"}),
        (
            {"cfs": {"host": HOST, "fsid": "ab12", "path": "/m"}},
            "cfs",
            {"host": HOST, "path": "/m", "vers": "3", "fsid": "ab12", "options": "noresvport"},
        ),
        (
            {"cfs": {"host": HOST, "fsid": "ab12", "turbo": True}},
            "cfsturbo",
            {"host": HOST, "fsid": "ab12", "rootdir": "/cfs", "path": "/", "proto": "lustre"},
        ),
        (
            BUCKET,
            "cosfs",
            {
                "url": f"https://{COS}",
                "bucket": "models-125",
                "path": "/",
                "mounter": "cosfs",
                "additional_args": "-oallow_other -oumask=0222 -oensure_diskfree=20480",
            },
        ),
        (
            MASTERS,
            "goosefs",
            {
                "goosefsPath": "/ns",
                "javaOptions": "-Dgoosefs.master.embedded.journal.addresses="
                "10.0.0.8:9202,10.0.0.9:9202",
            },
        ),
    ],
)
def test_csi_volume_has_driver_attributes(model, driver, attributes):
    volume = build_model_objects(context=BuildContext(has_cfs_driver=True), model=model)[
        "PersistentVolume"
    ]
    csi = volume["spec"]["csi"]
    assert (csi["driver"], csi["volumeAttributes"]) == (
        f"com.tencent.cloud.csi.{driver}",
        attributes,
    )
    assert (csi["volumeHandle"], csi["readOnly"]) == (volume["metadata"]["name"], True)


@pytest.mark.parametrize(
    ("cfs", "path", "options"),
    [
        ({}, "/m", "vers=4.0,noresvport"),
        ({"fsid": "ab12", "version": 4}, "/m", "vers=4.0,noresvport"),
        ({"fsid": "ab12"}, "/ab12/m", "vers=3,nolock,proto=tcp,noresvport"),
        ({"version": 3}, "/m", "vers=3,nolock,proto=tcp,noresvport"),
    ],
)
def test_cfs_without_csi_driver_uses_nfs(cfs, path, options):
    spec = build_model_objects(model={"cfs": {"host": HOST, "path": "/m", **cfs}})[
        "PersistentVolume"
    ]["spec"]
    assert spec["nfs"] == {"server": HOST, "path": path, "readOnly": True}
    assert ",".join(spec["mountOptions"]) == options


def test_bucket_secret_ref_uses_service_namespace():
    service = parse_service(build_llm_service(model=BUCKET, podTemplate=AS_ROOT), namespace="team")
    config = OperatorConfig(storage=StorageConfig(lite_mounter="goosefs-lite"))
    csi = build_volume_objects(service, config, BuildContext())[0]["spec"]["csi"]
    assert csi["nodePublishSecretRef"] == {"name": "cos", "namespace": "team"}
    assert csi["volumeAttributes"]["mounter"] == "goosefs-lite"


@pytest.mark.parametrize(
    ("pod", "mounter"),
    [
        ({"securityContext": ROOT}, "lite"),
        ({"containers": [{"name": "model", "securityContext": ROOT}]}, "lite"),
        ({"securityContext": {"runAsUser": 0}}, "cosfs"),  # FUSE compares the group too
        ({"containers": [{"name": "sidecar", "image": "x", "securityContext": ROOT}]}, "cosfs"),
        (
            {
                "securityContext": ROOT,
                "containers": [{"name": "model", "securityContext": {"runAsUser": 1000}}],
            },
            "cosfs",
        ),
    ],
)
def test_only_root_pods_mount_a_bucket_with_goosefs_lite(pod, mounter):
    volume = build_model_objects(model=BUCKET, podTemplate={"spec": pod})["PersistentVolume"]
    assert volume["spec"]["csi"]["volumeAttributes"]["mounter"] == mounter


def test_upgrade_keeps_a_bound_goosefs_lite_volume_and_its_pods():
    service = cluster_state_builders.make_service(model=BUCKET, preflight=False)
    with pytest.MonkeyPatch.context() as patch:  # as release 0.1.0 did
        patch.setattr("llm_operator.manifests.volumes._needs_cosfs", lambda _: False)
        first_plan = build_reconcile_plan(
            service, ObservedState([], []), OperatorConfig(), cluster_state_builders.NOW
        )
    stored = {write.kind.name: write.manifest for write in first_plan.writes}
    assert stored["PersistentVolumeClaim"]["metadata"]["name"] == RELEASED_CLAIM
    stored["PersistentVolume"]["status"] = {"phase": "Bound"}
    stored["Deployment"]["metadata"]["generation"] = 1

    plan = build_reconcile_plan(
        service,
        ObservedState(list(stored.values()), []),
        OperatorConfig(),
        cluster_state_builders.NOW,
    )
    assert plan.deletions == []
    assert [(write.kind.name, write.live) for write in plan.writes] == [
        ("PersistentVolume", None),
        ("PersistentVolumeClaim", None),
    ]


def test_volume_is_retained_and_prebound_to_service_claim():
    objects = build_model_objects(model=CFS)
    volume, claim = objects["PersistentVolume"], objects["PersistentVolumeClaim"]
    assert volume["spec"]["persistentVolumeReclaimPolicy"] == "Retain"
    assert volume["spec"]["claimRef"] == {"namespace": "default", "name": claim["metadata"]["name"]}
    assert claim["spec"]["volumeName"] == volume["metadata"]["name"]
    assert get_pod_spec(objects["Deployment"])["volumes"][0]["persistentVolumeClaim"] == {
        "claimName": claim["metadata"]["name"],
        "readOnly": True,
    }
    assert "ownerReferences" not in volume["metadata"]
    assert is_owned_by(volume, parse_service(build_llm_service()).metadata)
    assert not is_owned_by(volume, parse_service(build_llm_service(), uid="another").metadata)


def test_volume_names_depend_only_on_source_and_service():
    def get_volume_names(model, has_cfs_driver=False, **metadata):
        service = parse_service(build_llm_service(model=model), **metadata)
        objects = build_volume_objects(
            service, OperatorConfig(), BuildContext(has_cfs_driver=has_cfs_driver)
        )
        return {manifest["metadata"]["name"] for manifest in objects}

    assert (
        get_volume_names(CFS)
        == get_volume_names({**CFS, "path": "other"})
        == get_volume_names(CFS, has_cfs_driver=True)
    )
    assert not get_volume_names(CFS) & get_volume_names({"cfs": {"host": HOST, "path": "/other"}})
    assert not get_volume_names(CFS) & get_volume_names(CFS, uid="another")


def build_allowed_hosts_config(*hosts):
    return OperatorConfig(storage=StorageConfig(allowed_hosts=list(hosts)))


@pytest.mark.parametrize(
    ("model", "config", "restricted", "expected_message"),
    [
        (
            CFS,
            build_allowed_hosts_config("10.0.0.9"),
            False,
            "10.0.0.8 is not an allowed host; use 10.0.0.9",
        ),
        (MASTERS, build_allowed_hosts_config(HOST), False, "10.0.0.9 is not an allowed host"),
        (BUCKET, build_allowed_hosts_config(HOST), False, f"{COS} is not an allowed host"),
        (CFS, OperatorConfig(), True, "enforces the restricted .* storage.allowedHosts"),
        (BUCKET, OperatorConfig(namespaces=["default"]), False, "namespace-scoped operator"),
    ],
)
def test_disallowed_storage_source_is_rejected(model, config, restricted, expected_message):
    with pytest.raises(SpecError, match=expected_message):
        build_model_objects(config, BuildContext(is_namespace_restricted=restricted), model=model)


def test_allowed_host_is_accepted_in_restricted_namespace():
    assert "PersistentVolume" in build_model_objects(
        build_allowed_hosts_config(HOST), BuildContext(is_namespace_restricted=True), model=CFS
    )


def test_download_container_uses_operator_image_and_token_without_gpu():
    hub = {"id": "team/model", "tokenSecretRef": {"name": "hub"}}
    objects = build_model_objects(
        OperatorConfig(operator_image="r.example/op:1"), model={"huggingface": hub}, gpu={}
    )
    (init,) = get_pod_spec(objects["Deployment"])["initContainers"]
    token = {"secretKeyRef": {"name": "hub", "key": "token"}}
    assert init["image"] == "r.example/op:1"
    assert {"name": "HF_TOKEN", "valueFrom": token} in init["env"]
    assert init["resources"].keys() == {"requests"}
