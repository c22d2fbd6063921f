"""Model volumes, images, and the creation and deletion of a service's child objects."""

from e2e.install import GATEWAY_NAME, OPERATOR_NAME
from llm_operator.kube.accessors import get_name
from llm_operator.manifests.metadata import OWNER_LABEL
from tests.support.llmservices import list_events, list_model_pods, wait_for_reason
from tests.support.paths import MODELS_DIRECTORY, NODE_MODELS_PATH
from tests.support.shell import wait_for

NAME = "chat"


def list_file_names(directory):
    return sorted(path.name for path in directory.iterdir())


def list_served_files(client):
    return "".join(client.connect_to_service(NAME).stream_with_sdk("Which files have you?")).split()


def test_cfs_service_gets_own_volume_and_deletion_keeps_only_model_files(
    kubectl, client, apply_fake_service, model_directory
):
    files = list_file_names(model_directory)
    cfs = {"host": "cfs.test", "path": f"/{model_directory.parent.name}"}
    apply_fake_service(NAME, model={"cfs": cfs, "path": model_directory.name}, preflight=True)
    wait_for_reason(kubectl, NAME, "Serving")
    kubectl("wait", f"llm/{NAME}", "--for=condition=ModelFits", "--timeout=0")
    assert list_served_files(client) == files

    def get_ready_version():
        return kubectl.get("llm", NAME)["status"]["rollout"]["readyVersion"]

    # A new file, since the others are hard links that every scenario shares.
    first_version = get_ready_version()
    (model_directory / "added.json").write_text("{}")
    (model_directory / "added.json").chmod(0o644)
    files = list_file_names(model_directory)
    kubectl("scale", f"llm/{NAME}", "--replicas=2")
    wait_for("an Event", lambda: list_events(kubectl, NAME, "ModelFilesChanged"))
    wait_for("a version with the new files", lambda: get_ready_version() != first_version)
    assert list_served_files(client) == files

    owner_selector = f"--selector={OWNER_LABEL}={kubectl.get('llm', NAME)['metadata']['uid']}"
    (volume,) = kubectl.list_objects("persistentvolumes", owner_selector)
    assert volume["spec"]["nfs"]["server"] == "cfs.test"

    kubectl("delete", "llm", NAME)
    kinds = "all,persistentvolumeclaims,controllerrevisions,roles,rolebindings,leases"
    wait_for(
        "its objects to be deleted",
        lambda: list(map(get_name, kubectl.list_objects(kinds))) == [client.name],
    )
    wait_for(
        "its volume to be deleted",
        lambda: not kubectl.list_objects("persistentvolumes", owner_selector),
    )
    assert list_file_names(model_directory) == files


def test_pvc_service_runs_in_restricted_namespace_and_recreates_deleted_children(
    kubectl, client, apply_fake_service, model_directory
):
    namespace = kubectl.namespace
    kubectl("label", "namespace", namespace, "pod-security.kubernetes.io/enforce=restricted")
    size = {"storage": "1Gi"}
    common_spec = {"accessModes": ["ReadOnlyMany"], "storageClassName": ""}
    volume = {"capacity": size, "hostPath": {"path": NODE_MODELS_PATH}}
    claim = {"resources": {"requests": size}, "volumeName": namespace}
    for kind, spec in (("PersistentVolume", volume), ("PersistentVolumeClaim", claim)):
        metadata = {"name": namespace}
        kubectl.apply(
            {"apiVersion": "v1", "kind": kind, "metadata": metadata, "spec": common_spec | spec}
        )
    try:
        model = {
            "pvc": {"claimName": namespace},
            "path": str(model_directory.relative_to(MODELS_DIRECTORY)),
        }
        apply_fake_service(NAME, model=model, preflight=True)
        wait_for_reason(kubectl, NAME, "Serving")
        kubectl("wait", f"llm/{NAME}", "--for=condition=ModelFits", "--timeout=0")

        (pod,) = list_model_pods(kubectl, NAME)
        kubectl("delete", "deployment,service", NAME)
        kubectl("wait", f"pod/{get_name(pod)}", "--for=delete", "--timeout=2m")
        wait_for_reason(kubectl, NAME, "Serving")
        assert list_served_files(client) == list_file_names(model_directory)
    finally:
        kubectl("delete", "persistentvolume", namespace, "--wait=false")


def test_all_pods_use_private_registry_images_without_pulling(
    kubectl, system_kubectl, apply_fake_service, get_image
):
    """`make images push` preloaded these images, and the registry's host does not resolve."""
    apply_fake_service(NAME, preflight=True)
    wait_for_reason(kubectl, NAME, "Serving")

    def get_started_images():
        events = kubectl.list_objects("events", "--field-selector=reason=Pulled")
        return len(events) > 3 and {event["message"].split('"')[1] for event in events}

    started_images = wait_for(
        "the Events of the preflight pod, two routers and the model", get_started_images
    )
    assert started_images == {get_image("operator"), get_image("angel-vllm-cpu")}
    assert kubectl.list_objects("events", "--field-selector=reason=Pulling") == []
    for name in (OPERATOR_NAME, GATEWAY_NAME):
        (container,) = system_kubectl.get("deployment", name)["spec"]["template"]["spec"][
            "containers"
        ]
        assert container["image"] == get_image("operator")
