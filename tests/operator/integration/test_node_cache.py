"""The node cache's volumes, with Kubernetes' own admission and binder."""

from llm_operator.manifests.gpus import SERVERLESS_LABEL, SERVERLESS_LABEL_VALUE
from llm_operator.manifests.metadata import OWNER_LABEL
from llm_operator.manifests.node_cache import uses_node_cache
from tests.operator.fake_kubelet import add_node, deploy_service
from tests.operator.manifest_builders import SERVICE_NAME
from tests.support.llmservices import list_events
from tests.support.shell import wait_for


def test_restricted_pod_gets_volumes_of_only_its_namespace_directory(kubectl):
    add_node(kubectl, gpus=0)
    assert uses_node_cache(kubectl.get("pod", deploy_service(kubectl, scheduled=True)))

    selector = f"--selector={OWNER_LABEL}={kubectl.get('llm', SERVICE_NAME)['metadata']['uid']}"
    specs = [volume["spec"] for volume in kubectl.list_objects("persistentvolumes", selector)]
    uid = kubectl.get("namespace", kubectl.namespace)["metadata"]["uid"]
    expected_path = f"/var/lib/llmservice/cache/{kubectl.namespace}_{uid}"
    assert [(spec.get("hostPath") or spec["local"])["path"] for spec in specs] == [
        expected_path
    ] * 2


def test_service_starts_without_cache_if_quota_rejects_claim(kubectl):
    kubectl.create_quota("claims", "persistentvolumeclaims=1")
    assert not uses_node_cache(kubectl.get("pod", deploy_service(kubectl)))
    (event,) = list_events(kubectl, SERVICE_NAME, "NodeCacheUnavailable")
    assert "exceeded quota" in event["message"]
    wait_for(
        "the other claim's deletion", lambda: not kubectl.list_objects("persistentvolumeclaims")
    )


def test_pod_that_may_run_on_serverless_node_has_no_cache(kubectl):
    metadata = {"name": kubectl.namespace, "labels": {SERVERLESS_LABEL: SERVERLESS_LABEL_VALUE}}
    kubectl.create({"apiVersion": "v1", "kind": "Node", "metadata": metadata})
    assert not uses_node_cache(kubectl.get("pod", deploy_service(kubectl)))
    assert kubectl.list_objects("persistentvolumeclaims") == []
