"""The cache keeps the newest version of each object, whatever the order of updates."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm_operator.controller.cache import ObjectCache
from llm_operator.kube.kinds import (
    DEPLOYMENT,
    PERSISTENT_VOLUME,
    POD,
    POD_DISRUPTION_BUDGET,
    ObjectKey,
)
from llm_operator.manifests.metadata import SERVICE_LABEL

SERVICE_KEY = ObjectKey("team", "demo")


def make_pod(version, name="a", namespace="team", service="demo"):
    metadata = {"name": name, "namespace": namespace, "resourceVersion": str(version)}
    return {"metadata": {**metadata, "labels": {SERVICE_LABEL: service}}, "spec": {"n": version}}


def list_pod_versions(cache, service=SERVICE_KEY):
    return [pod["spec"]["n"] for pod in cache.get_service_objects(service).get(POD, [])]


@given(st.lists(st.booleans(), min_size=1, max_size=12), st.data())
def test_cache_keeps_highest_resource_version(history, data):
    cache = ObjectCache(lambda *_: None)
    for version, exists in data.draw(st.permutations(list(enumerate(history, start=1)))):
        (cache.put if exists else cache.remove)(POD, make_pod(version))
    assert list_pod_versions(cache) == ([len(history)] if history[-1] else [])
    assert cache.list_service_keys() == ([SERVICE_KEY] if history[-1] else [])


def test_duplicate_put_does_not_notify():
    notified_keys = []
    cache = ObjectCache(lambda key, _: notified_keys.append(key))
    cache.put(POD, make_pod(5))
    cache.put(POD, make_pod(5))
    assert notified_keys == [SERVICE_KEY]


def build_managed_fields(manager, fields):
    return {"managedFields": [{"manager": manager, "operation": "Update", "fieldsV1": fields}]}


REPLICA_FAILURE = {"type": "ReplicaFailure", "status": "True", "message": "exceeded quota"}


@pytest.mark.parametrize(
    ("kind", "metadata", "status", "should_notify"),
    [
        (POD_DISRUPTION_BUDGET, {}, {"currentHealthy": 1}, False),
        (DEPLOYMENT, build_managed_fields("controller", {"f:status": {}}), {"replicas": 1}, False),
        (DEPLOYMENT, {}, {"observedGeneration": 1, "conditions": [REPLICA_FAILURE]}, True),
        (DEPLOYMENT, build_managed_fields("kubectl", {"f:spec": {"f:paused": {}}}), {}, True),
        (DEPLOYMENT, {"annotations": {"deployment.kubernetes.io/revision": "1"}}, {}, False),
        (DEPLOYMENT, {"annotations": {"a": "b"}}, {}, True),
        (POD, {}, {"phase": "Running"}, True),
    ],
)
def test_cache_notifies_only_for_fields_that_reconcile_reads(kind, metadata, status, should_notify):
    notified_keys = []
    cache = ObjectCache(lambda key, _: notified_keys.append(key))
    first = make_pod(1)["metadata"] | {"generation": 1, "annotations": {}}
    cache.put(kind, {"metadata": first})
    cache.put(kind, {"metadata": first | metadata | {"resourceVersion": "2"}, "status": status})
    assert len(notified_keys) == 1 + should_notify


def test_remove_unlisted_keeps_newer_objects_and_other_namespaces():
    notified_keys = []
    cache = ObjectCache(lambda key, _: notified_keys.append(key))
    for pod in (
        make_pod(1, "gone"),
        make_pod(2, "listed"),
        make_pod(9, "newer"),
        make_pod(3, namespace="other"),
    ):
        cache.put(POD, pod)
    notified_keys.clear()
    cache.remove_unlisted(POD, "team", {ObjectKey("team", "listed")}, resource_version=5)
    assert list_pod_versions(cache) == [2, 9]
    assert list_pod_versions(cache, ObjectKey("other", "demo")) == [3]
    assert notified_keys == [SERVICE_KEY]


def test_relabelled_object_notifies_both_services():
    notified_keys = []
    cache = ObjectCache(lambda key, _: notified_keys.append(key))
    cache.put(POD, make_pod(1))
    cache.put(POD, make_pod(2, service="other"))
    assert notified_keys == [SERVICE_KEY, SERVICE_KEY, ObjectKey("team", "other")]
    assert list_pod_versions(cache) == []


def test_volume_is_indexed_by_namespace_of_its_claim():
    cache = ObjectCache(lambda *_: None)
    metadata = {"name": "v", "resourceVersion": "1", "labels": {SERVICE_LABEL: "demo"}}
    cache.put(
        PERSISTENT_VOLUME, {"metadata": metadata, "spec": {"claimRef": {"namespace": "team"}}}
    )
    assert cache.list_service_keys() == [SERVICE_KEY]
