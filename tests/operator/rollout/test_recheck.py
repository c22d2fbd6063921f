"""A preflight whose Job could not be scheduled is repeated once a model pod has a node."""

import pytest

from llm_core.model_files.fingerprint import FINGERPRINT_VARIABLE
from llm_core.sizing.report import InspectionReport
from llm_operator.api.status import LLMServiceStatus
from llm_operator.kube.accessors import format_timestamp, get_name
from llm_operator.kube.kinds import JOB
from tests.operator.cluster_state_builders import (
    INSUFFICIENT_GPU_MESSAGE,
    make_exited_pod,
    make_pod,
    make_ready_pod,
    make_unschedulable_pod,
)
from tests.operator.manifest_builders import get_container, get_env_values, get_pod_spec
from tests.operator.rollout.test_trial import SimulatedService

UNSCHEDULABLE = {"conditions": [{"type": "PodScheduled", "status": "False", "message": "no nodes"}]}
FINGERPRINT, COMMIT = "0a", "a" * 40


def build_report_status(**fields):
    report = InspectionReport(fits=True, reason="Fits", message="It fits.", **fields)
    state = {"terminated": {"message": report.to_termination_message().decode()}}
    return {"containerStatuses": [{"name": "model", "state": state}]}


def run_preflight(llm, job_pod_status, *model_pods):
    """Create the planned Job, give its pod `job_pod_status`, and return the Job."""
    (job,) = (write.manifest for write in llm.plan.writes if write.kind is JOB)
    name = get_name(job)
    job["metadata"] |= {"uid": name, "creationTimestamp": format_timestamp(llm.now)}
    pod = make_pod(job["spec"]["template"], status=job_pod_status, ownerReferences=[{"uid": name}])
    llm.children[name] = job
    llm.reconcile(pod, *model_pods, seconds=60)
    del llm.children[name]
    return job


def start_unchecked_service(job_pod_status=UNSCHEDULABLE, **spec):
    llm = SimulatedService(preflight=True, autoscaling=None, **spec)
    run_preflight(llm, job_pod_status)
    assert llm.status.preflight.reason == "CannotCheck"
    return llm


def assert_no_recheck(llm, *pods):
    preflight, file_change, template = llm.status.preflight, llm.status.file_change, llm.template
    llm.reconcile(*pods, seconds=60)
    assert (llm.status.preflight, llm.status.file_change) == (preflight, file_change)
    assert llm.template == template
    assert not any(write.kind is JOB for write in llm.plan.writes)


def test_recheck_pins_fingerprint_once_pod_is_scheduled():
    llm = start_unchecked_service()
    assert_no_recheck(llm, make_unschedulable_pod(INSUFFICIENT_GPU_MESSAGE, llm.template))
    pod = make_pod(llm.template)
    llm.reconcile(pod)
    assert llm.status.preflight.reason == "Checking"

    job = run_preflight(llm, build_report_status(fingerprint=FINGERPRINT), pod)
    assert not any(arg.startswith("--previous-check") for arg in get_container(job)["args"])
    assert get_env_values({"spec": llm.deployment})[FINGERPRINT_VARIABLE] == FINGERPRINT
    assert_no_recheck(llm, make_pod(llm.template))


def test_recheck_pins_hub_commit():
    llm = start_unchecked_service(model={"huggingface": {"id": "team/chat"}})
    pod = make_pod(llm.template)
    llm.reconcile(pod)
    run_preflight(llm, build_report_status(commit=COMMIT), pod)
    (download,) = get_pod_spec({"spec": llm.deployment})["initContainers"]
    assert f"--revision={COMMIT}" in download["args"]


def test_unschedulable_recheck_is_not_repeated():
    llm = start_unchecked_service()
    pod = make_pod(llm.template)
    llm.reconcile(pod)
    run_preflight(llm, UNSCHEDULABLE, pod)
    assert llm.status.preflight.reason == "CannotCheck"
    assert_no_recheck(llm, make_pod(llm.template))


@pytest.mark.parametrize("replicas", [1, 2])
def test_version_that_has_been_ready_is_not_rechecked(replicas):
    llm = start_unchecked_service(replicas=replicas)
    assert_no_recheck(llm, make_ready_pod(llm.template), make_pod(llm.template))
    assert_no_recheck(llm, make_pod(llm.template))


def test_rolled_back_version_is_not_rechecked():
    llm = start_unchecked_service()
    old_template = llm.template
    llm.reconcile(make_ready_pod(old_template))
    llm.reconcile(make_ready_pod(old_template), args=["--model-id=new"])
    run_preflight(llm, UNSCHEDULABLE, make_ready_pod(old_template))
    llm.reconcile(make_exited_pod(crash_count=3, template=llm.template))
    assert (llm.state[1], llm.status.file_change) == ("RolledBack", None)
    assert_no_recheck(llm, make_pod(old_template))


def test_job_that_failed_for_another_reason_is_not_rechecked():
    llm = start_unchecked_service({"phase": "Failed"})
    assert_no_recheck(llm, make_pod(llm.template))


def test_result_stored_by_previous_operator_is_not_rechecked():
    llm = start_unchecked_service()
    stored = llm.status.to_manifest()
    del stored["preflight"]["recheckWhenScheduled"]
    llm.status = LLMServiceStatus.model_validate(stored)
    assert_no_recheck(llm, make_pod(llm.template))


def test_disabled_preflight_is_not_rechecked():
    llm = start_unchecked_service()
    llm.spec["preflight"] = False
    assert_no_recheck(llm, make_pod(llm.template))
