"""Pods report their files where preflight pins none, and a restored version follows its files."""

import os
from pathlib import Path

import pytest
from typer.testing import CliRunner

from benchmarks.model_shapes import CONFIGS, write_model
from llm_cli.main import app
from llm_core.errors import ModelError
from llm_core.model_files.file_record import (
    RECORD_VARIABLE,
    format_fingerprint_report,
    load_file_record,
    parse_fingerprint_report,
)
from llm_core.model_files.fingerprint import FINGERPRINT_VARIABLE, verify_fingerprint
from llm_core.sizing import hub, pinning
from llm_core.sizing.model_source import DirectorySource
from llm_core.sizing.report import InspectionReport
from llm_operator.kube.kinds import JOB
from llm_operator.manifests.pinned_files import VERIFIER_NAME, get_fingerprint
from llm_operator.preflight.job import SOURCE_MOUNT_PATH
from llm_operator.status.events import build_status_events
from llm_operator.verify_files import record_files
from llm_runtime.model import model_files
from tests.operator.cluster_state_builders import NOW, make_exited_pod, make_ready_pod, make_service
from tests.operator.manifest_builders import get_container
from tests.operator.rollout.test_recheck import build_report_status, run_preflight
from tests.operator.rollout.test_trial import SimulatedService

VOLUME_MODEL = {"pvc": {"claimName": "models"}, "path": "chat"}
OVERLAY_MOUNT = {"name": "tmp", "mountPath": "/data/model/chat_template.jinja"}
OVERLAY = {"spec": {"containers": [{"name": "model", "volumeMounts": [OVERLAY_MOUNT]}]}}
JOB_FAILED = {"phase": "Failed"}


def make_reporting_pod(template, fingerprint, second):
    pod = make_ready_pod(template, name=f"demo-{second}")
    termination = {
        "exitCode": 0,
        "message": format_fingerprint_report(fingerprint),
        "finishedAt": f"2026-01-01T00:00:0{second}Z",
    }
    container = {"name": VERIFIER_NAME, "state": {"terminated": termination}}
    pod["status"]["initContainerStatuses"] = [container]
    return pod


def make_mismatched_pod(template, fingerprint):
    message = f"the model files changed: their fingerprint is {fingerprint}"
    return make_exited_pod(message, template=template)


def list_jobs(llm):
    return [write.manifest for write in llm.plan.writes if write.kind is JOB]


@pytest.mark.parametrize(
    ("spec", "job_status"),
    [
        ({"preflight": False}, None),
        ({"preflight": False, "command": ["serve"]}, None),
        ({}, JOB_FAILED),
        ({"podTemplate": OVERLAY}, build_report_status(fingerprint="0f")),
        ({}, build_report_status(fingerprint="0f", has_unpinned_files=True)),
    ],
)
def test_differing_reports_start_a_version_that_requires_the_later_files(spec, job_status):
    llm = SimulatedService(
        **{"preflight": True, "autoscaling": None, "replicas": 2, "model": VOLUME_MODEL, **spec}
    )
    if job_status:
        run_preflight(llm, job_status)
    template = llm.template
    (recorder,) = template["spec"]["initContainers"]
    assert (OVERLAY_MOUNT in recorder["volumeMounts"]) == ("podTemplate" in spec)
    llm.reconcile(*(make_reporting_pod(template, "0a", second) for second in (1, 2)))
    assert (llm.template, get_fingerprint(template)) == (template, None)

    pods = [make_reporting_pod(template, "0b", 3), make_reporting_pod(template, "0a", 1)]
    service = make_service(**llm.spec).model_copy(update={"status": llm.status})
    llm.reconcile(*pods)
    events = build_status_events(service, llm.status, NOW)
    assert [event["reason"] for event in events if event["type"] == "Warning"] == [
        "ModelFilesChanged"
    ]
    if job_status:
        run_preflight(llm, job_status, *pods)
    assert get_fingerprint(llm.template) == "0b"


def record(tmp_path, *args, **environ):
    """Run the init container, and return its report and the server's environment."""
    environ[RECORD_VARIABLE] = str(tmp_path / "record.json")
    record_files(args, environ, tmp_path / "report")
    load_file_record(environ)
    return parse_fingerprint_report((tmp_path / "report").read_text()), environ


def test_recorder_follows_model_path_and_server_rejects_later_change(tmp_path):
    directory = write_model(tmp_path / "model/checkpoint-5", CONFIGS["Llama-2-7B"])
    fingerprint, environ = record(tmp_path, MODEL_PATH=str(directory))
    verify_fingerprint(environ)
    (directory / "generation_config.json").write_text("{}")
    with pytest.raises(ModelError, match="model files changed"):
        verify_fingerprint(environ)
    with pytest.raises(ModelError, match="model files changed"):
        record(tmp_path, f"--model-path={directory}", **{FINGERPRINT_VARIABLE: fingerprint})


def test_server_downloads_the_recorded_commit_of_a_hub_base(tmp_path, monkeypatch):
    base = write_model(tmp_path / "base", CONFIGS["Llama-2-7B"])
    adapter = write_model(tmp_path / "adapter", CONFIGS["Llama-2-7B"])
    (adapter / "adapter_config.json").write_text('{"base_model_name_or_path": "team/base"}')
    source = DirectorySource(base)
    monkeypatch.setattr(hub, "HubSource", lambda *_: source)
    fingerprints = set()
    for source.commit in ("a" * 40, "b" * 40):
        fingerprint, environ = record(tmp_path, MODEL_PATH=str(adapter))
        fingerprints.add(fingerprint)
    assert len(fingerprints) == 2

    revisions = []
    monkeypatch.setattr(os, "environ", environ)
    monkeypatch.setattr(
        model_files.hub,
        "download_model",
        lambda *_, revision, **__: revisions.append(revision) or base,
    )
    model_files.find_model_files(pinning.read_settings([], environ), download=True)
    assert revisions == ["b" * 40]


def test_recorder_leaves_missing_files_to_the_server(tmp_path):
    environ = {RECORD_VARIABLE: str(tmp_path / "record.json"), "MODEL_PATH": str(tmp_path / "x")}
    record_files([], environ, tmp_path / "report")
    assert list(tmp_path.iterdir()) == []


def roll_back(fingerprint, **changes):
    """Return a service whose second version failed, and the pod of its first."""
    llm = SimulatedService(preflight=True, autoscaling=None, model=VOLUME_MODEL)
    run_preflight(llm, build_report_status(fingerprint=fingerprint))
    pod = make_ready_pod(llm.template)
    llm.reconcile(pod)
    llm.reconcile(pod, *([] if changes else [make_mismatched_pod(llm.template, "0b")]), **changes)
    run_preflight(llm, build_report_status(fingerprint="0b"), pod)
    llm.reconcile(pod, make_exited_pod(crash_count=3, template=llm.template))
    assert (llm.state[1], get_fingerprint(llm.template)) == ("RolledBack", fingerprint)
    return llm, pod


def run_job_command(job, volume):
    args = [arg.replace(SOURCE_MOUNT_PATH, str(volume)) for arg in get_container(job)["args"]]
    result = CliRunner().invoke(app, ["inspect", "--json", *args[1:]])
    return InspectionReport.model_validate_json(result.stdout)


@pytest.mark.parametrize("suffix", ["", "-original"])
def test_restored_version_is_checked_and_pinned_to_its_new_files(suffix, tmp_path, monkeypatch):
    monkeypatch.setattr(pinning, "SETTLE_SECONDS", 0)
    llm, _ = roll_back(f"0a{suffix}", model=VOLUME_MODEL | {"path": "broken"})
    restored, pod = llm.template, make_mismatched_pod(llm.template, "0c")
    llm.reconcile(pod)
    (job,) = list_jobs(llm)
    rejection = run_job_command(job, tmp_path)
    assert "chat does not exist" in rejection.message
    state = {"terminated": {"message": rejection.to_termination_message().decode()}}
    run_preflight(llm, {"containerStatuses": [{"name": "model", "state": state}]}, pod)
    assert llm.template == restored

    write_model(Path(tmp_path, "chat"), CONFIGS["Llama-2-7B"])
    fingerprint = run_job_command(job, tmp_path).fingerprint
    assert fingerprint[16:] == suffix
    llm.reconcile(pod)
    run_preflight(llm, build_report_status(fingerprint=fingerprint), pod)
    assert get_fingerprint(llm.template) == fingerprint
    assert llm.template["spec"]["volumes"] == restored["spec"]["volumes"]
    llm.reconcile(make_mismatched_pod(llm.template, "0c"))
    assert not list_jobs(llm)
    llm.reconcile(make_ready_pod(llm.template))
    assert llm.state == (1, "RolledBack", "Available ModelFits")
    assert (llm.status.model, llm.status.file_change) == ("chat", None)
    assert llm.status.rollout.repinned_fingerprints is None


def test_files_that_failed_are_not_retried_but_later_files_are():
    llm, pod = roll_back("0a")
    llm.reconcile(pod, make_mismatched_pod(llm.template, "0b"))
    assert (llm.state[1], list_jobs(llm)) == ("RolledBack", [])
    llm.reconcile(pod, make_mismatched_pod(llm.template, "0c"))
    assert (llm.state[1], llm.status.file_change.fingerprint) == ("Checking", "0c")
