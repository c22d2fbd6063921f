"""Outages of the operator and the API server, which must not affect model pods."""

from e2e.install import OPERATOR_NAME, get_operator_leader, upgrade_chart
from llm_operator.manifests.metadata import OWNER_LABEL, SERVICE_LABEL
from tests.support.llmservices import get_container_ids, list_model_pods, wait_for_reason
from tests.support.shell import run_command, wait_for

NAME = "chat"


def get_model_container_ids(kubectl):
    return get_container_ids(list_model_pods(kubectl, NAME, include_terminating=True))


def scale_service(kubectl, replicas):
    kubectl("scale", f"llm/{NAME}", f"--replicas={replicas}")
    wait_for_reason(kubectl, NAME, "Serving")


def test_model_pods_survive_leader_failover_api_outage_and_chart_upgrade(
    cluster, kubectl, system_kubectl, apply_fake_service, get_image
):
    apply_fake_service(NAME)
    wait_for_reason(kubectl, NAME, "Serving")
    initial_ids = get_model_container_ids(kubectl)

    old_leader = wait_for("a leader", lambda: get_operator_leader(system_kubectl))
    system_kubectl("delete", "pod", old_leader, "--force", "--grace-period=0")
    wait_for("another leader", lambda: get_operator_leader(system_kubectl) not in ("", old_leader))
    scale_service(kubectl, 2)
    ids_after_failover = get_model_container_ids(kubectl)
    assert initial_ids < ids_after_failover

    cluster.restart_api_server()
    scale_service(kubectl, 3)
    ids_after_outage = get_model_container_ids(kubectl)
    assert ids_after_failover < ids_after_outage

    def get_status():
        return kubectl.get("llm", NAME)["status"]

    newer_image = get_image("angel-deepspeed-cpu")
    upgrade_chart(cluster, "--reuse-values", "--set=images.angel-vllm.cpu=angel-deepspeed-cpu")
    try:
        wait_for(
            "the newer image to be reported", lambda: get_status().get("newerImage") == newer_image
        )
        scale_service(kubectl, 4)
        assert ids_after_outage < get_model_container_ids(kubectl)
        assert get_status()["image"] == get_image("angel-vllm-cpu")

        namespace = f"--namespace={kubectl.namespace}"
        run_command(*cluster.build_command("llmservice"), "restart", NAME, "--upgrade", namespace)
        wait_for("the newer image to be in use", lambda: get_status()["image"] == newer_image)
    finally:
        upgrade_chart(cluster, "--reuse-values", "--set=images.angel-vllm.cpu=angel-vllm-cpu")


def test_service_and_namespace_deletion_complete_while_operator_is_down(
    kubectl, system_kubectl, apply_fake_service, model_directory
):
    apply_fake_service(NAME)
    cfs_model = {"cfs": {"host": "cfs.test"}, "path": f"{kubectl.namespace}/{model_directory.name}"}
    # The namespace controller requeues a terminating namespace after half its pods' grace period.
    apply_fake_service(
        "other", model=cfs_model, rollout={"drainSeconds": 1}, router={"waitSeconds": 0}
    )
    for name in (NAME, "other"):
        wait_for_reason(kubectl, name, "Serving")
    object_selector = f"--selector={SERVICE_LABEL}={NAME}"
    volume_selector = f"--selector={OWNER_LABEL}={kubectl.get('llm', 'other')['metadata']['uid']}"
    assert kubectl.list_objects("all", object_selector)

    system_kubectl("scale", f"deployment/{OPERATOR_NAME}", "--replicas=0")
    try:
        wait_for("the operator to stop", lambda: OPERATOR_NAME not in system_kubectl("get", "pods"))
        kubectl("delete", "llm", NAME, "--timeout=2m")
        wait_for(
            "its objects to be deleted", lambda: not kubectl.list_objects("all", object_selector)
        )
        kubectl("delete", "namespace", kubectl.namespace, "--timeout=3m")
        assert kubectl.list_objects("persistentvolumes", volume_selector)
    finally:
        system_kubectl("scale", f"deployment/{OPERATOR_NAME}", "--replicas=2")
    wait_for(
        "the volume to be deleted",
        lambda: not kubectl.list_objects("persistentvolumes", volume_selector),
    )
