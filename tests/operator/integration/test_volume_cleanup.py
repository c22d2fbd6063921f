"""Generated volumes, with Kubernetes' own binder and garbage collector."""

import pytest

from llm_operator.manifests.metadata import OWNER_LABEL
from tests.operator.fake_kubelet import build_minimal_service, deploy_service
from tests.operator.manifest_builders import SERVICE_NAME
from tests.support.shell import wait_for


@pytest.fixture
def kubectl(installation):
    """An unrestricted namespace. A restricted one may use only `storage.allowedHosts`."""
    return installation.kubectl.create_namespace()


def build_cfs_model(host):
    return {"cfs": {"host": host}, "path": "chat"}


def wait_for_bound_volume(kubectl, owner, host):
    """Wait until the only volume of `owner` is bound and on `host`, and return its metadata."""

    def find_bound_volume():
        volumes = kubectl.list_objects("persistentvolumes", f"--selector={OWNER_LABEL}={owner}")
        states = [
            (volume["spec"]["nfs"]["server"], volume["status"]["phase"]) for volume in volumes
        ]
        return states == [(host, "Bound")] and volumes[0]["metadata"]

    return wait_for(f"a volume on {host}", find_bound_volume)


def test_volume_is_replaced_with_its_source_and_deleted_with_its_service(installation, kubectl):
    deploy_service(kubectl, model=build_cfs_model("first.example"))
    owner = kubectl.get("llm", SERVICE_NAME)["metadata"]["uid"]
    wait_for_bound_volume(kubectl, owner, "first.example")

    deploy_service(kubectl, model=build_cfs_model("second.example"))
    volume = wait_for_bound_volume(kubectl, owner, "second.example")

    installation.stop_operator()
    kubectl("delete", "llm", SERVICE_NAME)
    released = "--for=jsonpath={.status.phase}=Released"
    kubectl("wait", f"persistentvolume/{volume['name']}", released, "--timeout=2m")
    installation.start_operator()
    wait_for("the volume's deletion", lambda: not kubectl.get("persistentvolume", volume["name"]))


def test_deleted_claim_gets_new_volume(kubectl):
    kubectl.apply(build_minimal_service(model=build_cfs_model("first.example")))
    owner = kubectl.get("llm", SERVICE_NAME)["metadata"]["uid"]
    first = wait_for_bound_volume(kubectl, owner, "first.example")
    kubectl("delete", "persistentvolumeclaims", "--all", "--wait=false")
    wait_for(
        "a new volume",
        lambda: wait_for_bound_volume(kubectl, owner, "first.example")["uid"] != first["uid"],
    )

    kubectl("delete", "llm", SERVICE_NAME)
    wait_for("the volume's deletion", lambda: not kubectl.get("persistentvolume", first["name"]))
