"""A version is tied to its files, and changed files become a new version."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest

from llm_core.errors import ModelError
from llm_core.model_files.fingerprint import (
    DIRECTORIES_VARIABLE,
    FINGERPRINT_VARIABLE,
    compute_fingerprint,
    parse_mismatch,
    verify_fingerprint,
)
from llm_core.sizing.report import InspectionReport
from llm_operator.api.status import LLMServiceStatus, PreflightStatus
from llm_operator.manifests.pod import build_pod_template
from llm_operator.manifests.spec_hash import compute_spec_hash, get_desired_version
from llm_operator.preflight.evaluation import evaluate_preflight
from llm_operator.rollout.file_changes import detect_file_change
from llm_operator.rollout.progress import evaluate_rollout
from llm_operator.state.observed import ObservedState
from llm_operator.state.revisions import Revisions
from llm_operator.state.stored_status import has_failed_permanently
from tests.operator import cluster_state_builders, fake_kubelet
from tests.operator.integration.test_preflight import finish_check
from tests.operator.manifest_builders import SERVICE_NAME, get_container, get_pod_spec
from tests.operator.status_helpers import list_event_reasons
from tests.support.llmservices import wait_for_reason
from tests.support.shell import wait_for

OLD_FINGERPRINT, NEW_FINGERPRINT = "0a", "0b"
VOLUME_MODEL = {"pvc": {"claimName": "models"}, "path": "chat"}


def build_report(**fields):
    return InspectionReport(fits=True, reason="Fits", message="It fits.", **fields)


def build_template(fingerprint, **spec):
    return build_pod_template(
        cluster_state_builders.make_service(**spec),
        cluster_state_builders.CONFIG,
        preflight=PreflightStatus(
            spec_hash="", fits="True", reason="Fits", message="", since="", fingerprint=fingerprint
        ),
    )


def get_env(container):
    return {variable["name"]: variable.get("value") for variable in container["env"]}


def get_mismatch_message(directory):
    environ = {FINGERPRINT_VARIABLE: OLD_FINGERPRINT, DIRECTORIES_VARIABLE: str(directory)}
    with pytest.raises(ModelError) as error:
        verify_fingerprint(environ)
    return str(error.value)


def test_changed_files_are_reported_checked_and_rolled_out(kubectl, tmp_path):
    kubectl.apply(fake_kubelet.build_minimal_service(preflight=True, model=VOLUME_MODEL))
    finish_check(kubectl, build_report(fingerprint=OLD_FINGERPRINT))
    old_pod = fake_kubelet.start_pod(kubectl)
    wait_for_reason(kubectl, SERVICE_NAME, "Serving")

    fake_kubelet.report_crash(kubectl, old_pod, get_mismatch_message(tmp_path))
    wait_for_reason(kubectl, SERVICE_NAME, "Checking")
    assert "ModelFilesChanged" in list_event_reasons(kubectl)
    assert (
        kubectl.get("llm", SERVICE_NAME)["status"]["lastFailure"]["reason"] == "ModelFilesChanged"
    )
    assert fake_kubelet.list_pod_names(kubectl) == [old_pod]
    (job,) = wait_for("the preflight Job", lambda: kubectl.list_objects("jobs"))
    assert get_container(job)["args"][0].startswith("--previous-check=")

    finish_check(kubectl, build_report(fingerprint=NEW_FINGERPRINT))
    new_pod = fake_kubelet.start_pod(kubectl)
    wait_for_reason(kubectl, SERVICE_NAME, "Serving")
    assert fake_kubelet.list_pod_names(kubectl) == [new_pod]
    env = get_env(get_container(kubectl.get("deployment", SERVICE_NAME)))
    assert env[FINGERPRINT_VARIABLE] == NEW_FINGERPRINT


def test_pods_download_resolved_commit_until_restart(kubectl):
    kubectl.apply(fake_kubelet.build_minimal_service(preflight=True))
    for commit in ("a" * 40, "b" * 40):
        finish_check(kubectl, build_report(commit=commit))
        fake_kubelet.start_pod(kubectl)
        wait_for_reason(kubectl, SERVICE_NAME, "Serving")
        containers = get_pod_spec(kubectl.get("deployment", SERVICE_NAME))["initContainers"]
        (download,) = (container for container in containers if container["name"] == "download")
        assert f"--revision={commit}" in download["args"]
        kubectl(
            "annotate",
            "--overwrite",
            f"llm/{SERVICE_NAME}",
            f"llmservice.dev/restarted-at={commit}",
        )


@pytest.mark.parametrize("spec", [{"command": ["serve"]}, {"image": "r.example/angel-vllm:0.1"}])
def test_init_container_verifies_files_for_other_servers(spec, tmp_path):
    pod = build_template(OLD_FINGERPRINT, **spec)["spec"]
    (verifier,) = pod["initContainers"]
    assert verifier["volumeMounts"] == pod["containers"][0]["volumeMounts"][:1]
    command = [sys.executable, *verifier["command"][1:]]
    env = os.environ | get_env(verifier) | {DIRECTORIES_VARIABLE: str(tmp_path)}
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert (result.returncode, parse_mismatch(result.stderr)) == (
        1,
        compute_fingerprint([tmp_path]),
    )


def test_current_runtime_needs_no_init_container():
    assert "initContainers" not in build_template(OLD_FINGERPRINT)["spec"]


def test_each_set_of_files_starts_one_version(tmp_path):
    def reconcile(service):
        workload = cluster_state_builders.make_workload_state(
            cluster_state_builders.make_exited_pod(get_mismatch_message(tmp_path))
        )
        preflight = PreflightStatus(
            spec_hash=get_desired_version(service),
            fits="False",
            reason="DoesNotFit",
            message="",
            since=cluster_state_builders.format_time_ago(60),
        )
        status = LLMServiceStatus(preflight=preflight, file_change=service.status.file_change)
        change = detect_file_change(service.model_copy(update={"status": status}), workload)
        return service.model_copy(update={"status": LLMServiceStatus(file_change=change)})

    original = cluster_state_builders.make_service()
    changed = reconcile(original)
    assert get_desired_version(reconcile(changed)) == get_desired_version(changed)
    (tmp_path / "config.json").write_text("{}")
    services = [original, changed, reconcile(changed)]
    assert len(set(map(get_desired_version, services))) == 3
    assert set(map(compute_spec_hash, services)) == {get_desired_version(original)}


def report_mismatch(fingerprint, file_change=None, *, checked=OLD_FINGERPRINT, **rollout):
    """Return `status.fileChange` after a pod finds `fingerprint`, and preflight found `checked`."""
    service = cluster_state_builders.make_service()
    service = service.model_copy(update={"status": LLMServiceStatus(file_change=file_change)})
    preflight = PreflightStatus(
        spec_hash=get_desired_version(service),
        fits="True",
        reason="Fits",
        message="",
        since=cluster_state_builders.format_time_ago(60),
        fingerprint=checked,
    )
    status = LLMServiceStatus(preflight=preflight, file_change=file_change)
    pod = cluster_state_builders.make_exited_pod(
        f"the model files changed: their fingerprint is {fingerprint}"
    )
    workload = cluster_state_builders.make_workload_state(
        pod, state=cluster_state_builders.make_rollout(**rollout)
    )
    return detect_file_change(service.model_copy(update={"status": status}), workload)


def test_reverted_spec_with_stale_template_starts_a_version():
    change = report_mismatch(NEW_FINGERPRINT, checked=NEW_FINGERPRINT, ready_version="new")
    assert (change.fingerprint, change.count) == (NEW_FINGERPRINT, 1)


def test_alternating_fingerprints_start_one_version_each_until_a_rollout_completes():
    change = None
    for fingerprint in ["0b", "0c"] * 3:
        change = report_mismatch(fingerprint, change)
    assert change.count == 2
    assert report_mismatch("0b", change, ready_version="new").count == 3


@pytest.mark.parametrize("has_changed_files", [False, True])
def test_rejection_is_retried_only_if_files_can_be_restored(has_changed_files):
    change = report_mismatch(NEW_FINGERPRINT) if has_changed_files else None
    service = cluster_state_builders.make_service()
    service = service.model_copy(update={"status": LLMServiceStatus(file_change=change)})
    preflight = PreflightStatus(
        spec_hash=get_desired_version(service),
        fits="False",
        reason="DoesNotFit",
        message="",
        since=cluster_state_builders.format_time_ago(60),
    )
    status = LLMServiceStatus(preflight=preflight, file_change=change)
    service = service.model_copy(update={"status": status})
    decision = evaluate_preflight(
        service, cluster_state_builders.CONFIG, ObservedState(), cluster_state_builders.NOW
    )
    assert bool(decision.job) == has_changed_files
    assert has_failed_permanently(service) != has_changed_files


@pytest.mark.parametrize(
    ("old_path", "has_old_pod", "is_rolled_back"),
    [("chat", False, False), ("chat", True, True), ("chat-v1", False, True)],
)
def test_rollback_needs_old_files_or_old_pod(old_path, has_old_pod, is_rolled_back):
    old = build_template(OLD_FINGERPRINT, model=VOLUME_MODEL | {"path": old_path})
    new = build_template(NEW_FINGERPRINT, model=VOLUME_MODEL)
    pods = [
        cluster_state_builders.make_exited_pod(crash_count=3, template=new),
        *([cluster_state_builders.make_ready_pod(old)] * has_old_pod),
    ]
    revisions = Revisions({"old": old, "new": new}, cluster_state_builders.make_rollout())
    rollout, _ = evaluate_rollout(
        replace(cluster_state_builders.make_workload_state(*pods), revisions=revisions), None
    )
    assert bool(rollout.rolled_back) == is_rolled_back
