"""Diagnoses a scheduled pod that is not ready. The most specific checks run first."""

import re

from llm_core.model_files.fingerprint import parse_mismatch
from llm_operator.diagnosis.node_cache import check_pending_cache_mount
from llm_operator.diagnosis.result import Diagnosis, build_failed_diagnosis, format_excerpt
from llm_operator.kube.accessors import (
    CONTAINER_CREATING_REASONS,
    get_container_statuses,
    get_name,
    get_node_name,
)
from llm_operator.kube.objects import ContainerStatus, Explanation, Pod, Termination
from llm_operator.state.node_resources import get_requested_gpus
from llm_operator.state.workload import WorkloadState

CRASH_LOOP_THRESHOLD = 3
"""The number of container exits that counts as a crash loop."""

_MAX_LOG_LENGTH = 2048
_PULL_FAILURE_REASONS = (
    "ErrImagePull",
    "ImagePullBackOff",
    "ErrImageNeverPull",
    "InvalidImageName",
)
_MOUNT_FAILURE_REASONS = ("FailedMount", "FailedAttachVolume")
_MISSING_SECRET_PATTERN = re.compile(
    r'secrets? "[^"]+" not found|couldn\'t find key \S+ in Secret \S+'
)
# Error messages of NVIDIA's container hook, CUDA and torch.
_OLD_DRIVER_PATTERN = re.compile(
    r"unsatisfied condition: cuda>=|driver version is insufficient|driver on your system is too old"
    r"|unsupported display driver|forward compatibility was attempted|unsupported toolchain"
)
_GPU_OOM_PATTERN = re.compile(r"out of memory|KV cache is needed|No available memory for the cache")


def check_image_pull(pod: Pod, _: WorkloadState) -> Diagnosis | None:
    if not (image := find_unpulled_image(pod)):
        return None
    return build_failed_diagnosis(
        "ImageNotPulled",
        f"Pod {get_name(pod)} cannot pull {image}. Check spec.image and the pull secrets. After a "
        "change to the chart's images or imagePullSecrets, run `llmservice restart --upgrade`.",
    )


def check_missing_secret(pod: Pod, workload: WorkloadState) -> Diagnosis | None:
    secret_match = _MISSING_SECRET_PATTERN.search(
        _get_mount_error(pod, workload) or _get_creation_error(pod)
    )
    if not secret_match:
        return None
    return build_failed_diagnosis(
        "SecretMissing",
        f"Pod {get_name(pod)} cannot start: {secret_match[0]}. Create it in the service's "
        "namespace, or correct the name in the spec.",
    )


def check_volume_mount(pod: Pod, workload: WorkloadState) -> Diagnosis | None:
    cause = _get_mount_error(pod, workload)
    if not cause and "subPath" in (creation_error := _get_creation_error(pod)):
        cause = creation_error
    if not cause:
        return None
    if pending := check_pending_cache_mount(pod, cause, workload.now):
        return pending
    fix = (
        "It attaches to one node at a time: set spec.rollout.strategy to InPlace."
        if "Multi-Attach" in cause
        else "Check spec.model, and that the node can reach the storage and has its driver."
    )
    message = f"Pod {get_name(pod)} cannot mount a volume: {format_excerpt(cause)} {fix}"
    return build_failed_diagnosis("VolumeNotMounted", message)


def check_driver_version(pod: Pod, _: WorkloadState) -> Diagnosis | None:
    error_output = f"{_get_creation_error(pod)}\n{_get_last_termination(pod).get('message', '')}"
    cause = next(filter(_OLD_DRIVER_PATTERN.search, error_output.splitlines()), None)
    if not cause:
        return None
    return build_failed_diagnosis(
        "DriverTooOld",
        f"The NVIDIA driver of node {get_node_name(pod)} is too old for the image: "
        f"{format_excerpt(cause)} "
        "Upgrade the driver, or set spec.image to a build for an older CUDA.",
    )


def check_container_creation(pod: Pod, _: WorkloadState) -> Diagnosis | None:
    if not (cause := _get_creation_error(pod)):
        return None
    return build_failed_diagnosis(
        "ContainerNotCreated",
        f"Pod {get_name(pod)} cannot start: {format_excerpt(cause)} Create what is missing, "
        "or correct the spec.",
    )


def check_oom_kill(pod: Pod, _: WorkloadState) -> Diagnosis | None:
    if _get_last_termination(pod).get("reason") != "OOMKilled":
        return None
    return build_failed_diagnosis(
        "OutOfMemory",
        f"Pod {get_name(pod)} ran out of memory and was killed (OOMKilled). Raise "
        "spec.resources.limits.memory.",
    )


def check_gpu_oom(pod: Pod, workload: WorkloadState) -> Diagnosis | None:
    message_lines = _get_last_termination(pod).get("message", "").splitlines()
    cause = next(filter(_GPU_OOM_PATTERN.search, reversed(message_lines)), None)
    if not cause or not get_requested_gpus(pod, workload.gpu_config):
        return None
    return build_failed_diagnosis(
        "GpuOutOfMemory",
        f"Pod {get_name(pod)} ran out of GPU memory: {format_excerpt(cause)} "
        "Raise spec.gpu.count, set QUANTIZATION or ENFORCE_EAGER=1, or lower MAX_MODEL_LEN. "
        "DeepSpeed needs TP to use more GPUs, and quantizes with DS_DTYPE=int8.",
    )


def diagnose_changed_files(pod: Pod, _: WorkloadState) -> Diagnosis | None:
    if not (fingerprint := get_mismatched_fingerprint(pod)):
        return None
    return build_failed_diagnosis(
        "ModelFilesChanged",
        f"Pod {get_name(pod)} exited, because the model files (fingerprint {fingerprint}) are not "
        "those of its version. New files are rolled out once they pass preflight; to keep this "
        "version, restore its files.",
    )


def check_crash(pod: Pod, workload: WorkloadState) -> Diagnosis | None:
    if not (cause := describe_last_exit(pod)):
        return None
    logs_command = format_logs_command(pod)
    if workload.has_been_ready and count_crashes(pod) >= CRASH_LOOP_THRESHOLD:
        return build_failed_diagnosis(
            "CrashLoop",
            f"This version was ready before, but pod {get_name(pod)} keeps exiting, with {cause} "
            f"Check the model's files and node {get_node_name(pod)}. See {logs_command}.",
        )
    return build_failed_diagnosis(
        "Crashed", f"Pod {get_name(pod)} exited with {cause} See {logs_command}."
    )


CONTAINER_CHECKS = (
    check_image_pull,
    check_missing_secret,
    check_volume_mount,
    check_driver_version,
    check_container_creation,
    check_oom_kill,
    check_gpu_oom,
    diagnose_changed_files,
    check_crash,
)


def find_unpulled_image(pod: Pod) -> str:
    for container in get_container_statuses(pod):
        if _get_waiting_state(container).get("reason") in _PULL_FAILURE_REASONS:
            return str(container["image"])
    return ""


def describe_last_exit(pod: Pod) -> str:
    if not (termination := _get_last_termination(pod)):
        return ""
    # The runtime writes one line. For other servers this is the log tail, with the cause last.
    message_lines = termination.get("message", "").strip().splitlines()
    return f"code {termination['exitCode']}" + (
        f": {format_excerpt(message_lines[-1])}" if message_lines else "."
    )


def get_log_tail(pod: Pod) -> str | None:
    return _get_last_termination(pod).get("message", "").strip()[-_MAX_LOG_LENGTH:] or None


def format_logs_command(pod: Pod) -> str:
    container = _find_failing_container(pod)
    is_default = container in pod["status"].get("containerStatuses", []) and (
        len(pod["spec"]["containers"]) == 1
    )
    option = "" if is_default else f" -c {container['name']}"
    return f"`kubectl logs --previous {get_name(pod)}{option}`"


def get_mismatched_fingerprint(pod: Pod) -> str | None:
    """Return the fingerprint that `pod` found, if it exited because it expected another."""
    return parse_mismatch(_get_last_termination(pod).get("message", ""))


def get_last_exit_time(pod: Pod) -> str:
    return str(_get_last_termination(pod).get("finishedAt") or "")


def count_crashes(pod: Pod) -> int:
    """Count the failing container's exits. `restartCount` lags until the next start."""
    if not (container := _find_failing_container(pod)):
        return 0
    return int(container.get("restartCount", 0)) + ("running" not in container.get("state", {}))


def is_being_created(pod: Pod) -> bool:
    """Return whether `pod` is scheduled and the kubelet has not started any container yet."""
    reasons = (
        _get_waiting_state(container).get("reason") for container in get_container_statuses(pod)
    )
    return get_node_name(pod) is not None and all(
        reason in CONTAINER_CREATING_REASONS for reason in reasons
    )


def _get_mount_error(pod: Pod, workload: WorkloadState) -> str:
    """Return the mount error from the pod's latest Event. The pod status omits mount errors."""
    event = workload.observed.cluster.events.get(pod["metadata"]["uid"], {})
    is_mount_failing = event.get("reason") in _MOUNT_FAILURE_REASONS and is_being_created(pod)
    return str(event.get("message", event["reason"])) if is_mount_failing else ""


def _get_creation_error(pod: Pod) -> str:
    for container in get_container_statuses(pod):
        waiting = _get_waiting_state(container)
        if waiting.get("reason") not in (None, "CrashLoopBackOff", *CONTAINER_CREATING_REASONS):
            return str(waiting.get("message", waiting["reason"]))
    return ""


def _find_failing_container(pod: Pod) -> ContainerStatus:
    """Return the first unready container that has exited. Completed init containers are ready."""
    unready = (container for container in get_container_statuses(pod) if not container.get("ready"))
    return next(filter(_get_termination, unready), ContainerStatus())


def _get_last_termination(pod: Pod) -> Termination:
    return _get_termination(_find_failing_container(pod))


def _get_termination(container: ContainerStatus) -> Termination:
    """Return the current or last termination, so that the status is stable in a crash loop."""
    state, last_state = container.get("state", {}), container.get("lastState", {})
    return state.get("terminated") or last_state.get("terminated", {})


def _get_waiting_state(container: ContainerStatus) -> Explanation:
    return container.get("state", {}).get("waiting", {})
