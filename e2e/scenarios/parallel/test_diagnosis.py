"""The status names each failure's cause and fix. Failures are real where the cluster allows."""

import re
import shlex
from functools import partial

import pytest

from e2e.install import REGISTRY
from tests.support.llmservices import inject_crash, list_events, list_model_pods, wait_for_reason
from tests.support.paths import NODE_MODELS_PATH
from tests.support.shell import wait_for

NAME = "chat"
A10 = {"type": "A10", "count": 1}
# There is no real GPU, so the fake runtime exits with torch's error messages.
OLD_DRIVER_ERROR = (
    "RuntimeError: The NVIDIA driver on your system is too old (found version 12020)."
)
GPU_OOM_ERROR = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 896.00 MiB."
SINGLE_ROUTER = {"enabled": True, "replicas": 1}


@pytest.fixture
def apply_fake_service(apply_fake_service):
    """Disable routers by default, since they are slow to start and few failures involve them."""
    return partial(apply_fake_service, router={"enabled": False})


def assert_diagnosis(kubectl, reason, cause, fix, name=NAME):
    message = wait_for_reason(kubectl, name, reason, message_contains=cause)
    assert fix in message
    assert len(wait_for(f"an Event for {reason}", lambda: list_events(kubectl, name, reason))) == 1
    return message


@pytest.mark.parametrize(
    ("variables", "spec", "reason", "cause", "fix"),
    [
        ({}, {"image": f"{REGISTRY}/absent:1"}, "ImageNotPulled", "absent:1", "spec.image"),
        (
            {},
            {"apiKeys": {"secretName": "keys"}, "router": SINGLE_ROUTER},
            "SecretMissing",
            '"keys"',
            "Create it",
        ),
        ({}, {"model": {"pvc": {"claimName": "absent"}}}, "VolumeNotMounted", "absent", "claim"),
        ({}, {"model": {"cfs": {"host": "typo.test"}}}, "VolumeNotMounted", "typo", "spec.model"),
        (
            {"BALLAST_MIB": "256"},
            {"resources": {"limits": {"cpu": "100m", "memory": "64Mi"}}},
            *("OutOfMemory", "OOMKilled", "spec.resources.limits.memory"),
        ),
    ],
    ids=["image", "secret", "claim", "server", "memory"],
)
def test_status_reports_cause_and_fix_when_pod_cannot_run(
    kubectl, apply_fake_service, variables, spec, reason, cause, fix
):
    apply_fake_service(NAME, variables, **spec)
    assert_diagnosis(kubectl, reason, cause, fix)


def test_status_reports_termination_message_of_real_runtime(kubectl, apply_fake_service):
    apply_fake_service(NAME, command=["run"], model={"hostPath": {"path": NODE_MODELS_PATH}})
    assert_diagnosis(kubectl, "Crashed", "config.json", "kubectl logs")


def test_status_reports_exceeded_quota(kubectl, apply_fake_service):
    kubectl.create_quota("small", "pods=0")
    apply_fake_service(NAME, router=SINGLE_ROUTER)
    assert_diagnosis(kubectl, "QuotaExceeded", "pods=0", "Raise the ResourceQuota")


def test_status_reports_crash_loop_of_previously_ready_pod(kubectl, apply_fake_service):
    apply_fake_service(NAME)
    wait_for_reason(kubectl, NAME, "Serving")
    (pod,) = list_model_pods(kubectl, NAME)
    inject_crash(kubectl, pod, "a shard cannot be read")
    assert_diagnosis(kubectl, "CrashLoop", "a shard cannot be read", "Check the model's files")


def test_status_reports_absent_unlabelled_and_allocated_gpus(
    kubectl, apply_fake_service, advertise_gpus
):
    advertise_gpus("Tesla-T4", 1)
    apply_fake_service(NAME, gpu=A10)
    assert_diagnosis(kubectl, "NoSuchGpu", "the cluster has Tesla-T4", "spec.gpu.type")

    node = advertise_gpus(None, 1)
    message = assert_diagnosis(kubectl, "GpusUnlabelled", node, "kubectl label node")
    kubectl(*shlex.split(re.search("`kubectl (.*)`", message)[1]))
    wait_for_reason(kubectl, NAME, "Serving")

    kubectl("scale", f"llm/{NAME}", "--replicas=2")
    assert_diagnosis(kubectl, "GpusTaken", "all matching GPUs", "lower spec.replicas")


def test_status_reports_old_driver_and_gpu_out_of_memory(
    kubectl, apply_fake_service, advertise_gpus
):
    node = advertise_gpus("NVIDIA-A10", 2)
    apply_fake_service("driver", {"FAULT": OLD_DRIVER_ERROR}, gpu=A10)
    apply_fake_service("memory", {"FAULT": GPU_OOM_ERROR}, gpu=A10)
    assert_diagnosis(kubectl, "DriverTooOld", node, "Upgrade the driver", name="driver")
    assert_diagnosis(kubectl, "GpuOutOfMemory", "896.00 MiB", "QUANTIZATION", name="memory")
