"""The node cache in a pod template, the fallback from it, and the progress in the status."""

import threading
from types import SimpleNamespace

import pytest

from llm_cli.cluster.services import ServiceSummary
from llm_core.units import GIB
from llm_operator.api.status import PodDownload, PreflightStatus
from llm_operator.config import NodeCacheConfig, OperatorConfig, StorageConfig
from llm_operator.controller.download_progress import DownloadProgressReader
from llm_operator.download import ProgressServer
from llm_operator.kube.kinds import ObjectKey
from llm_operator.manifests.context import BuildContext
from llm_operator.manifests.node_cache import is_node_cache_allowed, uses_node_cache
from llm_operator.manifests.pod import build_pod_template
from llm_operator.manifests.spec_hash import get_desired_version
from tests.operator.cluster_state_builders import (
    CONFIG,
    NOW,
    compute_status,
    make_pod,
    make_service,
    make_workload_state,
)
from tests.operator.fake_kubelet import HUB_MODEL
from tests.operator.manifest_builders import PVC_SOURCE

CLUSTER = BuildContext(namespace_uid="uid")
SKIPPED_PREFLIGHT = PreflightStatus(
    subject="x", fits="Unknown", reason="Skipped", message="", since=NOW.isoformat()
)
SHARED_VOLUME = {"name": "shared", "persistentVolumeClaim": {"claimName": "shared"}}


def build_template(**spec):
    service = make_service(**{"model": HUB_MODEL} | spec)
    return build_pod_template(service, CONFIG, preflight=SKIPPED_PREFLIGHT, allows_node_cache=True)


def test_containers_that_read_model_mount_only_their_own_cached_files():
    pod = build_template()["spec"]
    sidecar, download, verifier = pod["initContainers"]
    assert (sidecar["restartPolicy"], download["name"]) == ("Always", "download")
    for container in (verifier, *pod["containers"]):
        (mount,) = (item for item in container["volumeMounts"] if item["name"] == "node-cache")
        assert (mount["subPathExpr"], mount["readOnly"]) == ("pod-$(LLMSERVICE_POD_UID)", True)
        assert "LLMSERVICE_POD_UID" in [variable["name"] for variable in container["env"]]


@pytest.mark.parametrize(
    ("resources", "expected_resources"),
    [
        ({"requests": {"cpu": "1"}}, {"requests": {"cpu": "0", "memory": "0"}}),
        (
            {"limits": {"cpu": "1", "memory": "1Gi"}},
            {section: {"cpu": "100m", "memory": "64Mi"} for section in ("requests", "limits")},
        ),
    ],
)
def test_sidecar_requests_only_resources_that_model_limits(resources, expected_resources):
    sidecar, *_ = build_template(resources=resources)["spec"]["initContainers"]
    assert sidecar["resources"] == expected_resources


@pytest.mark.parametrize(
    ("spec", "expected_fs_group"),
    [
        ({}, 2000),
        ({"model": PVC_SOURCE}, None),
        ({"image": "registry.example/angel-vllm:old"}, None),
        ({"podTemplate": {"spec": {"volumes": [SHARED_VOLUME | {"name": "model"}]}}}, None),
        ({"podTemplate": {"spec": {"volumes": [SHARED_VOLUME]}}}, None),
        (
            {
                "podTemplate": {
                    "spec": {"volumes": [SHARED_VOLUME], "securityContext": {"fsGroup": 7}}
                }
            },
            7,
        ),
    ],
)
def test_cache_is_added_only_where_it_is_safe(spec, expected_fs_group):
    template = build_template(**spec)
    assert template["spec"]["securityContext"].get("fsGroup") == expected_fs_group
    assert uses_node_cache(template) == (expected_fs_group is not None)


def test_cache_needs_chart_value_and_cluster_scope():
    service = make_service(model=HUB_MODEL)
    disabled = OperatorConfig(storage=StorageConfig(node_cache=NodeCacheConfig(enabled=False)))
    assert is_node_cache_allowed(service, CONFIG, CLUSTER)
    assert not is_node_cache_allowed(service, disabled, CLUSTER)
    assert not is_node_cache_allowed(service, CONFIG, BuildContext())


@pytest.mark.parametrize(
    ("volume", "pod_age", "expected_reason"),
    [
        ("llmservice-node-cache-owner-1", 5, "Starting"),
        ("llmservice-node-cache-1", 61, "Updating"),
        ("other", 61, "VolumeNotMounted"),
    ],
)
def test_lasting_cache_mount_error_starts_version_without_cache(volume, pod_age, expected_reason):
    service, template = make_service(model=HUB_MODEL), build_template()
    creating = {"containerStatuses": [{"state": {"waiting": {"reason": "PodInitializing"}}}]}
    event = {"reason": "FailedMount", "message": f'MountVolume.SetUp failed for volume "{volume}"'}
    pod = make_pod(template, age=pod_age, status=creating)
    workload = make_workload_state(pod, new=template, events={"pod-uid": event})
    status = compute_status(service, workload)
    assert status.get_condition("Ready").reason == expected_reason

    updated = service.model_copy(update={"status": status})
    keeps_cache = expected_reason != "Updating"
    assert is_node_cache_allowed(updated, CONFIG, CLUSTER) == keeps_cache
    assert (get_desired_version(updated) == get_desired_version(service)) == keeps_cache


async def test_progress_of_download_container_reaches_status_command():
    running = [{"name": "download", "state": {"running": {}}}]
    pod = make_pod(status={"initContainerStatuses": running, "podIPs": [{"ip": "127.0.0.1"}]})
    download = SimpleNamespace(count_downloaded_bytes=lambda: GIB, total_bytes=4 * GIB)
    with ProgressServer(download, 0) as server:
        port = server.server_address[1]
        threading.Thread(target=server.handle_request, daemon=True).start()
        reader = DownloadProgressReader(port)
        downloads = await reader.fetch_downloads([pod, make_pod(name="not-downloading")])
    assert await reader.fetch_downloads([pod]) == downloads, "it is not polled again at once"
    assert await DownloadProgressReader(port).fetch_downloads([pod]) == [PodDownload(pod="demo-1")]

    status = compute_status(make_service(), make_workload_state(pod, downloads=downloads))
    assert status.to_manifest()["downloads"] == [
        {"pod": "demo-1", "downloadedBytes": GIB, "totalBytes": 4 * GIB}
    ]
    summary = ServiceSummary(ObjectKey("team", "demo"), status, 1, is_current=True)
    assert summary.details["Download"] == "demo-1 25% of 4.0 GiB"
    assert summary.explanation == "Downloading: demo-1 25% of 4.0 GiB"
