"""A service's conditions and events, with the real Kubernetes controllers and scheduler."""

import pytest

from llm_operator.kube.accessors import get_condition
from llm_operator.kube.kinds import EVENT
from tests.operator.fake_kubelet import (
    add_node,
    bind_pod,
    build_minimal_service,
    create_object,
    deploy_service,
    list_pod_names,
    report_pod_status,
    start_pod,
    wait_for_new_pod,
)
from tests.operator.manifest_builders import REGISTRY, SERVICE_NAME, get_container
from tests.operator.status_helpers import get_conditions, get_status, list_event_reasons
from tests.support.llmservices import wait_for_reason
from tests.support.shell import SetupError

WAIT_FOR_READY = ("wait", f"llm/{SERVICE_NAME}", "--for=condition=Ready")


def get_true_conditions(kubectl):
    return {name for name, status in get_conditions(kubectl).items() if status == "True"}


def test_status_reports_each_gpu_shortage_once_until_pod_is_ready(kubectl):
    kubectl.apply(build_minimal_service(gpu={"type": "A10", "count": 2}))
    wait_for_reason(kubectl, SERVICE_NAME, "NoSuchGpu", message_contains="No node offers")
    assert get_true_conditions(kubectl) == set()

    add_node(kubectl, gpus=2)
    message = wait_for_reason(kubectl, SERVICE_NAME, "GpusUnlabelled")
    kubectl(*message.split("`")[1].split()[1:])
    pod = wait_for_new_pod(kubectl, scheduled=True)
    wait_for_reason(kubectl, SERVICE_NAME, "Starting")
    assert get_true_conditions(kubectl) == {"Progressing"}

    report_pod_status(kubectl, pod, ready=True)
    kubectl(*WAIT_FOR_READY, "--timeout=2m")
    assert get_true_conditions(kubectl) == {"Ready", "Available"}
    row = kubectl("get", "llm", "--no-headers")
    for cell in (
        "team/chat-7b",
        "2 x A10",
        "Ready",
        f"http://{SERVICE_NAME}.{kubectl.namespace}.svc:8501/v1",
    ):
        assert cell in row
    assert get_status(kubectl)["image"].startswith(f"{REGISTRY}/angel-vllm:")

    for replicas in (2, 3):
        kubectl("scale", f"llm/{SERVICE_NAME}", f"--replicas={replicas}")
        wait_for_reason(kubectl, SERVICE_NAME, "GpusTaken")
    assert get_true_conditions(kubectl) == {"Available"}
    reasons = list_event_reasons(kubectl)
    for reason in ("NoSuchGpu", "GpusUnlabelled", "GpusTaken"):
        assert reasons.count(reason) == 1


def test_status_reports_mount_failure_from_kubelet_event(kubectl):
    kubectl.apply(build_minimal_service())
    pod = wait_for_new_pod(kubectl)
    bind_pod(kubectl, pod)
    pod_reference = {"kind": "Pod", "name": pod, "namespace": kubectl.namespace}
    event = {
        **EVENT.type_meta,
        "metadata": {"generateName": "mount-"},
        "involvedObject": {**pod_reference, "uid": kubectl.get("pod", pod)["metadata"]["uid"]},
        "reason": "FailedMount",
        "message": "mount.nfs: Connection timed out",
    }
    create_object(kubectl, event)
    for reason in ("FailedScheduling", "Scheduled"):  # the scheduler records these asynchronously
        create_object(kubectl, event | {"reason": reason, "message": "from the scheduler"})
    wait_for_reason(
        kubectl, SERVICE_NAME, "VolumeNotMounted", message_contains="Connection timed out"
    )


def test_kubectl_wait_ignores_ready_condition_from_before_spec_change(installation, kubectl):
    deploy_service(kubectl)
    installation.stop_operator()
    kubectl.apply(build_minimal_service(args=["--model-id=b"]))
    with pytest.raises(SetupError, match="timed out"):
        kubectl(*WAIT_FOR_READY, "--timeout=1s")

    installation.start_operator()
    pod = wait_for_new_pod(kubectl)
    bind_pod(kubectl, pod)
    wait_for_reason(kubectl, SERVICE_NAME, "Starting", message_contains=pod)
    assert get_true_conditions(kubectl) == {"Available", "Progressing"}
    report_pod_status(kubectl, pod, ready=True)
    kubectl(*WAIT_FOR_READY, "--timeout=2m")


def test_scaling_keeps_existing_pods(kubectl):
    first = deploy_service(kubectl)
    available = get_condition(kubectl.get("llm", SERVICE_NAME), "Available")
    kubectl("scale", f"llm/{SERVICE_NAME}", "--replicas=2")
    second = start_pod(kubectl)
    wait_for_reason(kubectl, SERVICE_NAME, "Serving")

    service = kubectl.get("llm", SERVICE_NAME)
    selected = kubectl("get", "pods", "--selector", service["status"]["selector"], "--output=name")
    assert set(selected.split()) == {f"pod/{first}", f"pod/{second}"}
    assert get_condition(service, "Available") == available | {"observedGeneration": 2}

    kubectl("scale", f"llm/{SERVICE_NAME}", "--replicas=0")
    wait_for_reason(kubectl, SERVICE_NAME, "ScaledToZero")
    assert get_conditions(kubectl)["Ready"] == "False"


@pytest.mark.parametrize(
    ("change", "reason", "cause"),
    [
        ({"image": "angel-vlm"}, "InvalidSpec", "or a full reference"),
        (
            {"resources": {"requests": {"cpu": 2}, "limits": {"cpu": 1}}},
            "Refused",
            "must be less than or equal to cpu limit",
        ),
        ({"podTemplate": {"spec": {"nodeSelecter": {"a": "b"}}}}, "Refused", "nodeSelecter"),
    ],
)
def test_invalid_spec_leaves_pods_unchanged(kubectl, change, reason, cause):
    pod = deploy_service(kubectl)
    before = kubectl.get("deployment", SERVICE_NAME)
    kubectl.apply(build_minimal_service(**change))
    assert cause in wait_for_reason(kubectl, SERVICE_NAME, reason)
    assert get_container(kubectl.get("deployment", SERVICE_NAME)) == get_container(before)
    assert get_true_conditions(kubectl) == {"Available"}

    kubectl.apply(build_minimal_service())
    wait_for_reason(kubectl, SERVICE_NAME, "Serving")
    assert list_pod_names(kubectl) == [pod]


def test_status_reports_pods_rejected_by_pod_security(kubectl):
    kubectl.apply(build_minimal_service(model={"hostPath": {"path": "/models"}}))
    assert "hostPath" in wait_for_reason(
        kubectl, SERVICE_NAME, "PodsRefused", message_contains="PodSecurity"
    )


def test_misspelled_setting_gets_one_warning_event(kubectl):
    deploy_service(kubectl, env=[{"name": "QUANTISATION", "value": "ifq"}])
    kubectl("scale", f"llm/{SERVICE_NAME}", "--replicas=0")
    wait_for_reason(kubectl, SERVICE_NAME, "ScaledToZero")
    (event,) = kubectl.list_objects("events", "--field-selector=reason=UnknownVariable")
    assert event["type"] == "Warning"
    assert "QUANTIZATION" in event["message"]
