"""Rollouts and rollbacks, with the real Deployment controller and scheduler."""

from llm_operator.kube.accessors import get_name
from llm_operator.manifests.metadata import RESTARTED_AT_ANNOTATION, UPGRADED_AT_ANNOTATION
from tests.operator.fake_kubelet import (
    GPU_RESOURCE,
    add_node,
    build_minimal_service,
    deploy_service,
    finish_draining,
    list_pod_names,
    report_crash,
    report_pod_status,
    start_pod,
    wait_for_new_group,
    wait_for_new_pod,
)
from tests.operator.manifest_builders import SERVICE_NAME, get_container
from tests.operator.status_helpers import (
    backdate_status,
    get_conditions,
    get_status,
    list_event_reasons,
    wait_for_reconcile,
)
from tests.support.llmservices import wait_for_reason
from tests.support.shell import wait_for

A10 = {"type": "A10", "count": 1}


def build_version(name, **spec):
    return build_minimal_service(args=[f"--model-id={name}"], **spec)


def get_pod_container(kubectl, pod):
    return kubectl.get("pod", pod)["spec"]["containers"][0]


def test_crash_loop_is_rolled_back_and_retried_only_for_new_spec(installation, kubectl):
    old = deploy_service(kubectl)
    (restored,) = map(get_name, kubectl.list_objects("controllerrevisions"))
    kubectl.apply(build_version("bad"))
    bad = wait_for_new_pod(kubectl)
    report_crash(kubectl, bad, "the tokenizer is damaged\n")
    assert "code 1: the tokenizer is damaged" in wait_for_reason(kubectl, SERVICE_NAME, "Crashed")

    report_crash(kubectl, bad, "the tokenizer is damaged\n", crash_count=3)
    assert "the tokenizer is damaged" in wait_for_reason(kubectl, SERVICE_NAME, "RolledBack")
    wait_for("only the old pod", lambda: list_pod_names(kubectl) == [old])
    assert get_conditions(kubectl).items() >= {"Ready": "False", "Available": "True"}.items()

    installation.stop_operator()
    kubectl("delete", "controllerrevision", restored)
    installation.start_operator()
    kubectl("scale", f"llm/{SERVICE_NAME}", "--replicas=2")
    assert "args" not in get_pod_container(kubectl, start_pod(kubectl))
    wait_for_reason(kubectl, SERVICE_NAME, "RolledBack")
    assert old in list_pod_names(kubectl)
    assert kubectl.get("controllerrevision", restored)

    kubectl.apply(build_version("good", replicas=1))
    wait_for(
        "the change", lambda: get_container(kubectl.get("deployment", SERVICE_NAME)).get("args")
    )
    start_pod(kubectl)
    wait_for_reason(kubectl, SERVICE_NAME, "Serving")
    wait_for("one revision", lambda: len(kubectl.list_objects("controllerrevisions")) == 1)
    reasons = list_event_reasons(kubectl)
    assert reasons.count("Crashed") == reasons.count("RolledBack") == 1


def test_rejected_write_blocks_neither_scaling_nor_rollback(kubectl):
    kubectl.create_quota("private", "services.nodeports=0")
    old = deploy_service(kubectl, allowAnonymous=True)
    kubectl.apply(build_version("bad", allowAnonymous=True))
    bad = wait_for_new_pod(kubectl)
    kubectl.patch("llm", SERVICE_NAME, {"spec": {"service": {"type": "NodePort"}}})
    wait_for_reason(kubectl, SERVICE_NAME, "Refused", message_contains="services.nodeports")
    report_crash(kubectl, bad, "the tokenizer is damaged", crash_count=3)
    wait_for("only the old pod", lambda: list_pod_names(kubectl) == [old])

    kubectl.patch("llm", SERVICE_NAME, {"spec": {"args": ["--model-id=next"], "replicas": 2}})
    assert "args" not in get_pod_container(kubectl, wait_for_new_pod(kubectl))


def test_rollout_and_rollback_replace_in_place_when_no_gpu_is_free(kubectl):
    add_node(kubectl, gpus=1, product="NVIDIA-A10")
    first = deploy_service(kubectl, gpu=A10, scheduled=True)
    kubectl.apply(build_version("second", gpu=A10))
    finish_draining(kubectl, first)
    second = start_pod(kubectl, scheduled=True)
    wait_for_reason(kubectl, SERVICE_NAME, "Serving")
    assert list_event_reasons(kubectl).count("ReplacingInPlace") == 1

    kubectl.apply(build_version("bad", gpu=A10))
    finish_draining(kubectl, second)
    bad = wait_for_new_pod(kubectl, scheduled=True)
    report_crash(kubectl, bad, "CUDA out of memory", crash_count=3)
    finish_draining(kubectl, bad)
    assert get_pod_container(kubectl, start_pod(kubectl, scheduled=True))["args"] == [
        "--model-id=second"
    ]
    wait_for("the Available condition", lambda: get_conditions(kubectl)["Available"] == "True")
    wait_for_reason(kubectl, SERVICE_NAME, "RolledBack")
    assert get_status(kubectl)["lastFailure"]["reason"] == "GpuOutOfMemory"


def test_rollout_keeps_only_pod_when_deleting_it_frees_too_few_gpus(kubectl):
    add_node(kubectl, gpus=2, product="NVIDIA-A10")
    kubectl.apply(build_minimal_service("neighbour", gpu=A10))
    start_pod(kubectl, scheduled=True)
    deploy_service(kubectl, gpu=A10, scheduled=True)
    kubectl.apply(build_version("larger", gpu=A10 | {"count": 2}))
    wait_for_reason(kubectl, SERVICE_NAME, "GpusTaken")
    wait_for_reconcile(kubectl)
    assert not get_status(kubectl)["rollout"]["inPlace"]

    backdate_status(
        kubectl, "rollout/since", until=lambda status: "rolledBack" in status["rollout"]
    )
    wait_for_reason(kubectl, SERVICE_NAME, "RolledBack", message_contains="GpusTaken")
    assert get_conditions(kubectl)["Available"] == "True"


def test_rollout_replaces_in_place_when_quota_is_exhausted(kubectl):
    kubectl.create_quota("gpus", f"requests.{GPU_RESOURCE}=1")
    old = deploy_service(kubectl, gpu=A10)
    kubectl("scale", f"llm/{SERVICE_NAME}", "--replicas=2")
    wait_for_reason(
        kubectl,
        SERVICE_NAME,
        "QuotaExceeded",
        message_contains=f"limited: requests.{GPU_RESOURCE}=1",
    )

    kubectl.apply(build_version("second", gpu=A10, replicas=1))
    new = start_pod(kubectl)
    wait_for_reason(kubectl, SERVICE_NAME, "Serving")
    assert list_pod_names(kubectl) == [new] != [old]
    assert "ReplacingInPlace" in list_event_reasons(kubectl)


def test_new_chart_defaults_reach_pods_only_on_request(kubectl, upgrade):
    pod = deploy_service(kubectl)
    image, template = (
        get_status(kubectl)["image"],
        kubectl.get("deployment", SERVICE_NAME)["spec"]["template"],
    )
    upgrade("tag=next", "imagePullSecrets={new}")
    newer = wait_for("the newer image", lambda: get_status(kubectl).get("newerImage"))
    assert newer.endswith(":next")
    assert (get_status(kubectl)["image"], list_pod_names(kubectl)) == (image, [pod])

    kubectl("delete", "deployment", SERVICE_NAME, "--wait=false")
    start_pod(kubectl)
    assert kubectl.get("deployment", SERVICE_NAME)["spec"]["template"] == template

    for annotation, expected in ((RESTARTED_AT_ANNOTATION, image), (UPGRADED_AT_ANNOTATION, newer)):
        kubectl("annotate", "llm", SERVICE_NAME, f"{annotation}=2026-01-01T00:00:00Z")
        pod = start_pod(kubectl)
        assert get_pod_container(kubectl, pod)["image"] == expected
        wait_for("only the new pod", lambda pod=pod: list_pod_names(kubectl) == [pod])
        wait_for_reconcile(kubectl)
    assert "newerImage" not in get_status(kubectl)


def test_deployment_serves_until_replacement_groups_are_ready(kubectl):
    def list_workload_kinds():
        return sorted(
            workload["kind"] for workload in kubectl.list_objects("deployments,statefulsets")
        )

    deploy_service(kubectl)
    kubectl.apply(build_minimal_service(nodes=2))
    first_rank, last_rank = wait_for_new_group(kubectl, 2)
    report_pod_status(kubectl, first_rank, ready=True)
    wait_for_reconcile(kubectl)
    assert list_workload_kinds() == ["Deployment", "StatefulSet"]

    report_pod_status(kubectl, last_rank, ready=True)
    wait_for_reason(kubectl, SERVICE_NAME, "Serving")
    wait_for("the Deployment's removal", lambda: list_workload_kinds() == ["StatefulSet"])
    assert get_status(kubectl)["readyReplicas"] == 1

    kubectl.apply(build_version("second", nodes=2))
    ranks = wait_for_new_group(kubectl, 2)
    for rank in ranks:
        report_pod_status(kubectl, rank, ready=True)
    wait_for_reason(kubectl, SERVICE_NAME, "Serving")
    assert [get_pod_container(kubectl, rank)["args"] for rank in ranks] == 2 * [
        ["--model-id=second"]
    ]
    assert list_event_reasons(kubectl).count("GroupReplaced") == 1


def test_single_node_pods_are_replaced_by_groups_one_at_a_time(kubectl):
    def list_deployment_replicas():
        return [workload["spec"]["replicas"] for workload in kubectl.list_objects("deployments")]

    in_place = {"replicas": 3, "rollout": {"strategy": "InPlace"}}
    kubectl.apply(build_minimal_service(**in_place))
    for pod in wait_for_new_group(kubectl, 3):
        report_pod_status(kubectl, pod, ready=True)
    wait_for_reason(kubectl, SERVICE_NAME, "Serving")

    kubectl.apply(build_minimal_service(nodes=2, **in_place))
    ranks = sorted(wait_for_new_group(kubectl, 6))
    for index, expected_replicas in enumerate(([2], [1], [])):
        wait_for(
            "the Deployment's scale-down",
            lambda expected_replicas=expected_replicas: (
                list_deployment_replicas() == expected_replicas
            ),
        )
        wait_for_reconcile(kubectl)
        assert list_deployment_replicas() == expected_replicas
        for rank in ranks[2 * index : 2 * index + 2]:
            report_pod_status(kubectl, rank, ready=True)
    wait_for_reason(kubectl, SERVICE_NAME, "Serving")


def test_node_count_change_keeps_one_group_serving(kubectl):
    def list_group_sizes():
        return [group["spec"]["replicas"] for group in kubectl.list_objects("statefulsets")]

    def start_groups(pod_count):
        for rank in wait_for_new_group(kubectl, pod_count):
            report_pod_status(kubectl, rank, ready=True)

    kubectl.apply(build_minimal_service(nodes=2, replicas=2))
    start_groups(4)
    wait_for_reason(kubectl, SERVICE_NAME, "Serving")

    kubectl.apply(build_minimal_service(nodes=3, replicas=2))
    wait_for_new_group(kubectl, 3)
    wait_for_reconcile(kubectl)
    assert (list_group_sizes(), get_status(kubectl)["readyReplicas"]) == ([3, 2], 1)
    start_groups(3)
    wait_for("the second group", lambda: list_group_sizes() == [3, 3])
    wait_for_new_group(kubectl, 3)
    wait_for_reconcile(kubectl)  # the group's restart may have yet to delete the added rank
    start_groups(3)
    wait_for_reason(kubectl, SERVICE_NAME, "Serving")
