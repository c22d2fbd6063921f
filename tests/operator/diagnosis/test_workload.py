"""The reason and advice that each pod state is diagnosed with."""

import pytest

from llm_operator.diagnosis.workload import diagnose_workload
from tests.operator.cluster_state_builders import (
    GPU_RESOURCE,
    INSUFFICIENT_GPU_MESSAGE,
    OLD_TEMPLATE,
    format_quota_error,
    make_draining_pod,
    make_exited_pod,
    make_node,
    make_pod,
    make_ready_pod,
    make_rollout,
    make_template,
    make_unschedulable_pod,
    make_waiting_pod,
    make_workload_state,
)

AFFINITY_MISMATCH_MESSAGE = (
    "0/2 nodes are available: 2 node(s) didn't match Pod's node affinity/selector."
)
UNBOUND_CLAIM_MESSAGE = "0/2 nodes are available: pod has unbound immediate PersistentVolumeClaims."
QUOTA_ERROR = format_quota_error(f"requests.{GPU_RESOURCE}", requested=1, used=1, limited=1)
COMPLETED_ROLLOUT = make_rollout(ready_version="new")
CPU_TEMPLATE = make_template(gpu=None)
FOUR_GPU_TEMPLATE = make_template(gpu={"type": "A10", "count": 4})


def make_workload_with_event(reason, message, pod=None):
    events = {"pod-uid": {"reason": reason, "message": message}}
    return make_workload_state(pod or make_waiting_pod("ContainerCreating"), events=events)


DIAGNOSIS_CASES = {
    "no GPU nodes": (
        make_workload_state(make_unschedulable_pod(AFFINITY_MISMATCH_MESSAGE), nodes=[]),
        "NoSuchGpu",
        "device plugin",
    ),
    "other GPU type": (
        make_workload_state(
            make_unschedulable_pod(AFFINITY_MISMATCH_MESSAGE), nodes=[make_node("Tesla-T4")]
        ),
        "NoSuchGpu",
        "of type NVIDIA-A10; the cluster has Tesla-T4",
    ),
    "small nodes": (
        make_workload_state(
            make_unschedulable_pod(INSUFFICIENT_GPU_MESSAGE, FOUR_GPU_TEMPLATE),
            new=FOUR_GPU_TEMPLATE,
            nodes=[make_node("NVIDIA-A10", 2)],
        ),
        "NoSuchGpu",
        "needs 4 GPUs, and no node has more than 2",
    ),
    "nodes not readable": (
        make_workload_state(make_unschedulable_pod(AFFINITY_MISMATCH_MESSAGE)),
        "NoSuchGpu",
        "set to NVIDIA-A10",
    ),
    "no label": (
        make_workload_state(
            make_unschedulable_pod(AFFINITY_MISMATCH_MESSAGE),
            nodes=[make_node("Tesla-T4"), make_node(None, name="bare")],
        ),
        "GpusUnlabelled",
        f"`kubectl label node bare {GPU_RESOURCE}.product=NVIDIA-A10`",
    ),
    "GPUs in use": (
        make_workload_state(
            make_unschedulable_pod(INSUFFICIENT_GPU_MESSAGE), nodes=[make_node("NVIDIA-A10")]
        ),
        "GpusTaken",
        "Free some",
    ),
    "GPU of draining pod": (
        make_workload_state(make_unschedulable_pod(INSUFFICIENT_GPU_MESSAGE), make_draining_pod()),
        "Updating",
        "drains",
    ),
    "GPU of pod past grace period": (
        make_workload_state(
            make_unschedulable_pod(INSUFFICIENT_GPU_MESSAGE), make_draining_pod(seconds_left=-1)
        ),
        "GpusTaken",
        "Free",
    ),
    "no memory": (
        make_workload_state(
            make_unschedulable_pod("1 Insufficient memory."),
            make_ready_pod(OLD_TEMPLATE),
            nodes=[make_node("NVIDIA-A10")],
        ),
        "Unschedulable",
        "InPlace",
    ),
    "quota": (
        make_workload_state(creation_error=QUOTA_ERROR),
        "QuotaExceeded",
        "pod: exceeded quota: team, requested",
    ),
    "policy": (
        make_workload_state(creation_error="denied by webhook"),
        "PodsRefused",
        "denied by webhook",
    ),
    "pull": (
        make_workload_state(make_waiting_pod("ImagePullBackOff")),
        "ImageNotPulled",
        "r.example/x:1",
    ),
    "no claim": (
        make_workload_state(make_unschedulable_pod('persistentvolumeclaim "models" not found')),
        "VolumeNotMounted",
        '"models" not found. Create the claim',
    ),
    "claim being bound": (
        make_workload_state(make_unschedulable_pod(UNBOUND_CLAIM_MESSAGE, age=2)),
        "Starting",
        "to be bound",
    ),
    "claim never bound": (
        make_workload_state(make_unschedulable_pod(UNBOUND_CLAIM_MESSAGE)),
        "VolumeNotMounted",
        "describe pvc",
    ),
    "mount": (
        make_workload_with_event("FailedMount", "access denied"),
        "VolumeNotMounted",
        "access denied. Check",
    ),
    "attach": (
        make_workload_with_event("FailedAttachVolume", "Multi-Attach error"),
        "VolumeNotMounted",
        "InPlace",
    ),
    "mount recovered": (
        make_workload_with_event("FailedMount", "timed out", make_exited_pod("no model")),
        "Crashed",
        "no model",
    ),
    "pulling": (make_workload_with_event("Pulling", "Pulling image"), "Starting", "describe pod"),
    "subPath": (
        make_workload_state(
            make_waiting_pod(
                "CreateContainerConfigError", "failed to prepare subPath for volumeMount"
            )
        ),
        "VolumeNotMounted",
        "Check spec.model",
    ),
    "Secret volume": (
        make_workload_with_event("FailedMount", 'x: secret "keys" not found'),
        "SecretMissing",
        '"keys"',
    ),
    "Secret key": (
        make_workload_state(
            make_waiting_pod(
                "CreateContainerConfigError", "couldn't find key token in Secret a/hub"
            )
        ),
        "SecretMissing",
        "key token in Secret a/hub",
    ),
    "ConfigMap": (
        make_workload_state(
            make_waiting_pod("CreateContainerConfigError", 'configmap "more" not found')
        ),
        "ContainerNotCreated",
        '"more" not found',
    ),
    "driver, at the start": (
        make_workload_state(
            make_exited_pod(
                "requirement error: unsatisfied condition: cuda>=13.0", reason="StartError"
            )
        ),
        "DriverTooOld",
        "node gpu-1",
    ),
    "driver, in torch": (
        make_workload_state(
            make_exited_pod(
                "The NVIDIA driver on your system is too old (found version 12020).\nbye"
            )
        ),
        "DriverTooOld",
        "12020",
    ),
    "OOMKilled": (
        make_workload_state(make_exited_pod(reason="OOMKilled")),
        "OutOfMemory",
        "spec.resources.limits.memory",
    ),
    "GPU memory": (
        make_workload_state(make_exited_pod("CUDA out of memory")),
        "GpuOutOfMemory",
        "spec.gpu.count",
    ),
    "memory, with no GPU": (
        make_workload_state(
            make_exited_pod("out of memory", template=CPU_TEMPLATE), new=CPU_TEMPLATE
        ),
        "Crashed",
        "out of memory",
    ),
    "traceback": (
        make_workload_state(make_exited_pod("Traceback\n ...\nOSError: x\n")),
        "Crashed",
        "code 1: OSError: x.",
    ),
    "no termination message": (
        make_workload_state(make_exited_pod(exitCode=139)),
        "Crashed",
        "139. See `kubectl logs --previous demo-1`",
    ),
    "download": (
        make_workload_state(make_exited_pod("gated", field="initContainerStatuses")),
        "Crashed",
        "gated",
    ),
    "loop, never ready": (
        make_workload_state(make_exited_pod(crash_count=5)),
        "Crashed",
        "kubectl logs",
    ),
    "once, after ready": (
        make_workload_state(make_exited_pod(), state=COMPLETED_ROLLOUT),
        "Crashed",
        "kubectl logs",
    ),
    "loop, after ready": (
        make_workload_state(make_exited_pod("x", crash_count=3), state=COMPLETED_ROLLOUT),
        "CrashLoop",
        "ready before",
    ),
    "old pod only": (make_workload_state(make_ready_pod(OLD_TEMPLATE)), "Starting", "0 of 1"),
    "terminating pod only": (
        make_workload_state(make_draining_pod(make_template())),
        "Starting",
        "0 of 1",
    ),
    "old pod too": (
        make_workload_state(make_ready_pod(), make_ready_pod(OLD_TEMPLATE)),
        "Updating",
        "earlier spec",
    ),
    "old pod drains": (
        make_workload_state(make_ready_pod(), make_draining_pod()),
        "Serving",
        "Every replica",
    ),
    "evicted": (
        make_workload_state(make_ready_pod(), make_pod(OLD_TEMPLATE, status={"phase": "Failed"})),
        "Serving",
        "Every replica",
    ),
    "zero replicas": (make_workload_state(replicas=0), "ScaledToZero", "Raise it"),
}


@pytest.mark.parametrize(
    ("workload", "reason", "advice"), DIAGNOSIS_CASES.values(), ids=DIAGNOSIS_CASES
)
def test_diagnosis_reports_reason_and_advice(workload, reason, advice):
    diagnosis = diagnose_workload(workload)
    assert diagnosis.reason == reason
    assert advice in diagnosis.message


def test_diagnosis_ignores_past_exit_of_ready_pod():
    recovered_pod = make_exited_pod()
    recovered_pod["status"] |= make_ready_pod()["status"]
    assert diagnose_workload(make_workload_state(recovered_pod)).reason == "Serving"


def test_diagnosis_ignores_completed_init_container():
    loading_pod = make_exited_pod(exitCode=0, field="initContainerStatuses")
    loading_pod["status"]["initContainerStatuses"][0]["ready"] = True
    assert diagnose_workload(make_workload_state(loading_pod)).reason == "Starting"


def test_diagnosis_truncates_long_log_line():
    assert len(diagnose_workload(make_workload_state(make_exited_pod("x" * 4096))).message) < 1100
