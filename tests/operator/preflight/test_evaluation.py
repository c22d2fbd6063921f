"""The preflight decision and Job. The Job's command runs on real model directories."""

import os
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from benchmarks.model_shapes import CONFIGS, write_model
from llm_core.contracts.container import TERMINATION_LOG
from llm_core.model_files.fingerprint import PinnedFiles
from llm_core.sizing.report import InspectionReport
from llm_operator.api.llmservice import LLMService
from llm_operator.api.status import LLMServiceStatus
from llm_operator.config import OperatorConfig
from llm_operator.kube.accessors import format_timestamp, get_name
from llm_operator.manifests.metadata import RESTARTED_AT_ANNOTATION
from llm_operator.manifests.pod import build_pod_template
from llm_operator.manifests.runtime_settings import resolve_service
from llm_operator.preflight.evaluation import evaluate_preflight
from llm_operator.preflight.job import SOURCE_MOUNT_PATH, build_preflight_job
from llm_operator.state.observed import ClusterContext, ObservedState
from llm_operator.state.stored_status import has_failed_permanently
from tests.operator.manifest_builders import build_llm_service

START = datetime(2030, 1, 1, tzinfo=UTC)
CONFIG = OperatorConfig()
A10 = {"type": "A10"}
FITS = InspectionReport(
    fits=True, reason="Fits", message="Yes.", gpu_count=2, suggested_settings={"ENFORCE_EAGER": "1"}
)
MISSING_FILES_REPORT = InspectionReport(
    fits=False, reason="BadModelFiles", message=f"{SOURCE_MOUNT_PATH}/chat is missing."
)


def make_service(**spec):
    return resolve_service(LLMService.model_validate(build_llm_service(**spec)))


def build_job_template(observed=None, **spec):
    return build_preflight_job(make_service(**spec), CONFIG, observed or ObservedState())["spec"][
        "template"
    ]


class PreflightLoop:
    """Simulates the controller: stores each result, and creates or deletes the Job."""

    def __init__(self, **spec):
        self.service, self.config, self.now = make_service(**spec), CONFIG, START
        self.job, self.pods, self.created_job_count = None, [], 0
        self.step()

    def step(self, seconds=0):
        self.now += timedelta(seconds=seconds)
        observed = ObservedState([self.job] if self.job else [], self.pods)
        self.decision = decision = evaluate_preflight(self.service, self.config, observed, self.now)
        stored = LLMServiceStatus.model_validate(
            LLMServiceStatus(preflight=decision.result).to_manifest()
        )
        self.service = self.service.model_copy(update={"status": stored})
        if not decision.job:
            self.job = None
        elif not self.job or get_name(self.job) != get_name(decision.job):
            self.created_job_count += 1
            self.job = {
                "kind": "Job",
                "metadata": decision.job["metadata"]
                | self.build_creation_metadata()
                | {"uid": self.created_job_count},
            }
        return decision

    def build_creation_metadata(self):
        return {"creationTimestamp": format_timestamp(self.now)}

    def set_pod_status(self, **status):
        metadata = {
            "ownerReferences": [{"uid": self.job["metadata"]["uid"]}],
            **self.build_creation_metadata(),
        }
        self.pods = [{"metadata": metadata, "spec": {}, "status": status}]
        return self.step()

    def finish(self, report):
        message = report if isinstance(report, str) else report.to_termination_message().decode()
        termination = {
            "message": message,
            "finishedAt": format_timestamp(self.now),
            "reason": "OOMKilled",
        }
        return self.set_pod_status(**build_container_status(terminated=termination))

    def change(self, **spec):
        self.service = make_service(**spec).model_copy(update={"status": self.service.status})
        return self.step()


def build_container_status(**state):
    return {"containerStatuses": [{"name": "model", "state": state}]}


def test_preflight_blocks_pods_until_report_provides_sizing():
    loop = PreflightLoop(gpu=A10)
    assert (loop.decision.can_create_pods, loop.decision.result.reason) == (False, "Checking")
    decision = loop.finish(FITS)
    assert (decision.can_create_pods, decision.result.fits, decision.job) == (True, "True", None)
    assert (decision.sizing.gpu_count, decision.sizing.env) == (2, {"ENFORCE_EAGER": "1"})


def test_result_is_unchanged_by_upgrade_scaling_or_time():
    loop = PreflightLoop(gpu=A10)
    passed = loop.finish(FITS)
    loop.config = OperatorConfig(operator_image="registry.example/operator:2")
    assert loop.step(10**7) == passed
    assert loop.change(gpu=A10, replicas=0) == passed
    assert loop.change(gpu=A10, preflight=False) == passed
    assert loop.created_job_count == 1


def test_new_version_or_restart_is_checked_again():
    loop = PreflightLoop(gpu=A10)
    first_job_name = get_name(loop.job)
    loop.finish(FITS)
    changed = loop.change(gpu=A10, env=[{"name": "QUANTIZATION", "value": "ifq"}])
    assert not changed.can_create_pods
    assert get_name(changed.job) != first_job_name
    assert loop.finish(FITS).can_create_pods
    loop.service.metadata.annotations[RESTARTED_AT_ANNOTATION] = "2030-01-02T00:00:00Z"
    assert not loop.step().can_create_pods


@pytest.mark.parametrize(
    ("change", "count"),
    [
        ({"args": ["--model-id=b"]}, 2),
        ({"args": ["--model-id=b"], "preflight": False}, 2),
        ({"env": [{"name": "TP", "value": "4"}]}, None),
        ({"gpu": {"type": "H100"}}, None),
        ({"model": {"pvc": {"claimName": "others"}}}, None),
    ],
)
def test_unchecked_version_inherits_sizing_for_same_model_and_hardware(change, count):
    loop = PreflightLoop(gpu=A10)
    loop.finish(FITS)
    loop.change(**{"gpu": A10} | change)
    decision = loop.step(20)
    assert (decision.can_create_pods, decision.sizing.gpu_count) == (True, count)


def test_unreachable_hub_keeps_previous_sizing():
    loop = PreflightLoop(gpu=A10)
    loop.finish(FITS)
    loop.change(gpu=A10, args=["--model-id=b"])
    sizing = loop.finish(InspectionReport(fits=None, reason="CannotCheck", message="No.")).sizing
    assert (sizing.gpu_count, sizing.env) == (2, {"ENFORCE_EAGER": "1"})


@pytest.mark.parametrize(("limit", "reason"), [("2Gi", "Fits"), ("2G", "MayNotFit")])
def test_memory_limit_below_estimate_reports_may_not_fit(limit, reason):
    cpu_report = InspectionReport(fits=True, reason="Fits", message="Yes.", memory_mib=2048)
    decision = PreflightLoop(resources={"limits": {"memory": limit}}).finish(cpu_report)
    assert (decision.can_create_pods, decision.result.reason) == (True, reason)


def test_bad_files_are_retried_with_backoff_and_stable_status():
    loop = PreflightLoop()
    rejected = loop.finish(MISSING_FILES_REPORT)
    assert (rejected.can_create_pods, rejected.result.message) == (False, "/chat is missing.")
    retry_delays = []
    for _ in range(25):
        retry_delays.append(loop.decision.retry_after)
        assert loop.step(retry_delays[-1]).job is None
        assert loop.step().job  # the previous pod's report is not attributed to the new Job
        assert loop.finish(MISSING_FILES_REPORT).result == rejected.result
    assert retry_delays == sorted(retry_delays)
    assert (retry_delays[0], retry_delays[-1]) == (10, 300)
    loop.step(300), loop.step()
    assert loop.finish(FITS).can_create_pods


def test_retry_that_cannot_run_keeps_previous_failure():
    loop = PreflightLoop()
    rejected = loop.finish(MISSING_FILES_REPORT).result
    for _ in range(6):
        assert loop.step(400).result == rejected
    assert loop.created_job_count > 2


def test_oversized_model_is_not_retried_until_spec_changes():
    loop = PreflightLoop(gpu=A10)
    too_large = InspectionReport(
        fits=False, reason="DoesNotFit", message="No.", remedies=["8 × A10", "TP=2"]
    )
    decision = loop.finish(too_large)
    assert decision.result.message == "No. It would fit with: 8 × A10; TP=2."
    assert (decision.can_create_pods, decision.job, decision.retry_after) == (False, None, None)
    assert loop.change(gpu=A10, preflight=False).can_create_pods
    assert loop.change(gpu=A10).job


def build_unschedulable_status(message):
    return {"conditions": [{"type": "PodScheduled", "status": "False", "message": message}]}


@pytest.mark.parametrize(
    ("status", "timeout", "cause"),
    [
        (None, 20, "its pod was not admitted"),
        (
            build_unschedulable_status("0/2 nodes are available."),
            20,
            "no node (0/2 nodes are available)",
        ),
        (build_unschedulable_status("pod has unbound immediate claims"), 60, "unbound"),
        (build_container_status(waiting={"reason": "ImagePullBackOff"}), 20, "(ImagePullBackOff)"),
        (
            build_container_status(waiting={"reason": "ContainerCreating"}),
            60,
            "volumes were not mounted",
        ),
        ({"phase": "Running"}, 300, "did not finish"),
    ],
)
def test_blocked_job_admits_pods_after_timeout(status, timeout, cause):
    loop = PreflightLoop(gpu=A10)
    if status:
        loop.set_pod_status(**status)
    assert loop.decision.retry_after == timeout
    assert not loop.step(timeout - 1).can_create_pods
    decision = loop.step(1)
    assert (decision.can_create_pods, decision.result.fits, decision.job) == (True, "Unknown", None)
    assert cause in decision.result.message


@pytest.mark.parametrize(("output", "cause"), [("", "OOMKilled"), ("Traceback\nBoom\n", "Boom")])
def test_crashed_job_admits_pods(output, cause):
    decision = PreflightLoop().finish(output)
    assert decision.can_create_pods
    assert f"it gave no report ({cause})" in decision.result.message


def test_rejected_job_times_out():
    loop = PreflightLoop()
    loop.job = None
    assert "its Job was not admitted" in loop.step(20).result.message


def test_job_inherits_placement_and_user_but_requests_no_gpu():
    extras = {
        "nodeSelector": {"pool": "llm"},
        "securityContext": {"runAsUser": 1234},
        "runtimeClassName": "nvidia",
        "containers": [{"name": "sidecar", "image": "sidecar"}],
    }
    spec = {"gpu": A10, "apiKeys": {"secretName": "keys"}, "podTemplate": {"spec": extras}}
    template, model = (
        build_job_template(**spec),
        build_pod_template(make_service(**spec), CONFIG)["spec"],
    )
    pod = template["spec"]
    for field in ("affinity", "tolerations", "nodeSelector", "securityContext"):
        assert pod[field] == model[field]
    (container,) = pod["containers"]
    assert container["image"] == CONFIG.operator_image
    assert "runtimeClassName" not in pod
    assert "annotations" not in template["metadata"]  # one of them requests a serverless GPU
    for forbidden in ("nvidia.com/gpu", "subPath", "Probe"):
        assert forbidden not in str(container)
    assert "secretName" not in str(pod["volumes"])


@pytest.mark.parametrize(("mode", "is_pinned"), [("ReadWriteOnce", True), ("ReadWriteMany", False)])
def test_job_is_pinned_to_node_with_read_write_once_claim(mode, is_pinned):
    claim = {"metadata": {"name": "models"}, "spec": {"accessModes": [mode]}}
    claim_user = {
        "spec": build_pod_template(make_service(), CONFIG)["spec"] | {"nodeName": "node-2"}
    }
    pod = build_job_template(
        ObservedState(cluster=ClusterContext(claim=claim, pods_using_claim=[claim_user])), gpu=A10
    )["spec"]
    assert ("'values': ['node-2']" in str(pod["affinity"])) == is_pinned


def test_job_does_not_download_hub_model():
    pod = build_job_template(model={"huggingface": {"id": "org/llama", "revision": "v1"}})["spec"]
    assert "initContainers" not in pod
    assert "--mount=/data/model=org/llama@v1:" in pod["containers"][0]["args"]


@pytest.fixture(scope="module")
def volume(tmp_path_factory):
    root = tmp_path_factory.mktemp("volume")
    write_model(root / "chat/7b", CONFIGS["Llama-2-13B"])
    return root


def run_job(volume, **spec):
    """Run the Job's command locally, with the volume and termination log paths replaced."""
    (container,) = build_job_template(ObservedState(cluster=ClusterContext(nodes=NODES)), **spec)[
        "spec"
    ]["containers"]
    log = volume / "termination-log"
    args = [
        arg.replace(SOURCE_MOUNT_PATH, str(volume)).replace(TERMINATION_LOG, str(log))
        for arg in container["args"]
    ]
    environ = {variable["name"]: variable["value"] for variable in container["env"]}
    environ["PATH"] = os.fspath(Path(sys.executable).parent)
    subprocess.run([*container["command"], *args], env=environ, check=True)
    return (
        PreflightLoop(**spec).finish(log.read_text().replace(str(volume), SOURCE_MOUNT_PATH)).result
    )


NEW_GPU_LABELS = {"nvidia.com/gpu.product": "New-Card", "nvidia.com/gpu.memory": "16000"}
OTHER_GPU_LABELS = {"nvidia.com/gpu.product": "Other", "nvidia.com/gpu.memory": "99000"}
NODES = [{"metadata": {"labels": labels}} for labels in (NEW_GPU_LABELS, OTHER_GPU_LABELS)]


@pytest.mark.parametrize(
    ("spec", "reason", "sizing"),
    [
        ({"gpu": A10}, "Fits", {"gpuCount": 2, "env": {}}),
        ({"gpu": A10, "nodes": 2, "args": ["--enforce-eager"]}, "Fits", {"gpuCount": 1, "env": {}}),
        ({"gpu": A10, "image": "angel-deepspeed"}, "Fits", {"gpuCount": 2, "env": {"TP": "2"}}),
        ({"gpu": {"type": "New-Card", "count": 1}}, "DoesNotFit", {"gpuCount": 1, "env": {}}),
        ({"gpu": A10, "command": ["vllm", "serve"], "args": ["--x"]}, "NotSized", {"env": {}}),
    ],
)
def test_job_command_determines_reason_and_sizing(volume, spec, reason, sizing):
    result = run_job(volume, **spec)
    assert (result.reason, result.sizing.to_manifest()) == (reason, sizing)
    assert (result.architecture, result.parameters) == ("LlamaForCausalLM", "13.0B")


def test_job_records_fingerprint_of_mounted_directory(volume):
    files = PinnedFiles([volume / "chat/7b"], includes_smoothquant=False)
    assert run_job(volume).fingerprint == files.compute_fingerprint()


def test_missing_path_is_reported_relative_to_source(volume):
    result = run_job(volume, model={"pvc": {"claimName": "models"}, "path": "/chta/7b"})
    assert result.message == "/chta/7b does not exist; model directories nearby: /chat/7b."


def test_job_escapes_variable_references_in_path():
    pod = build_job_template(model={"pvc": {"claimName": "models"}, "path": "$(HOME)"})["spec"]
    assert f"--mount=/data/model={SOURCE_MOUNT_PATH}/$$(HOME)" in pod["containers"][0]["args"]


def test_has_failed_permanently_only_for_non_retryable_failure_of_current_spec():
    too_large, missing_files = PreflightLoop(gpu=A10), PreflightLoop()
    too_large.finish(InspectionReport(fits=False, reason="DoesNotFit", message="No."))
    missing_files.finish(MISSING_FILES_REPORT)
    assert (
        has_failed_permanently(too_large.service),
        has_failed_permanently(missing_files.service),
    ) == (
        True,
        False,
    )
    too_large.change(gpu={"type": "H100"})
    assert not has_failed_permanently(too_large.service)
