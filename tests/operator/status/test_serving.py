"""The status describes the pods that serve, and keeps the log of those that failed."""

from dataclasses import replace

import pytest

from llm_cli.cluster.services import summarize_service
from llm_operator.api.llmservice import PartialLLMService
from llm_operator.api.status import FailureRecord
from llm_operator.controller.plan import build_reconcile_plan
from llm_operator.diagnosis.result import build_failed_diagnosis
from llm_operator.diagnosis.workload import diagnose_workload
from llm_operator.manifests.spec_hash import get_spec_hash
from llm_operator.state.observed import ObservedState
from llm_operator.state.revisions import Revisions
from llm_operator.status.serving import describe_gpus, get_model_label
from tests.operator.cluster_state_builders import (
    CONFIG,
    NOW,
    compute_status,
    format_time_ago,
    make_exited_pod,
    make_pod,
    make_ready_pod,
    make_rollout,
    make_service,
    make_template,
    make_workload_state,
)
from tests.operator.integration.test_upgrade import CASES
from tests.operator.manifest_builders import parse_service

CLAIM = {"pvc": {"claimName": "models"}}
OLD_SPEC = {"model": CLAIM | {"path": "/team/chat-v1/"}, "image": "r.example/a:1"}
NEW_SPEC = {
    "model": {"huggingface": {"id": "team/chat-v3"}},
    "image": "r.example/a:3",
    "gpu": {"type": "H100", "count": 2},
}
OLD_TEMPLATE, NEW_TEMPLATE = make_template(**OLD_SPEC), make_template(**NEW_SPEC)
OLD_FIELDS = ("chat-v1", "1 x A10", "r.example/a:1")
NEW_FIELDS = ("team/chat-v3", "2 x H100", "r.example/a:3")
FAILURE = FailureRecord(reason="Crashed", message="Exited.", time=format_time_ago(0))


def build_workload(*pods, replicas=1, **fields):
    state = make_rollout(
        **{
            "version": get_spec_hash(NEW_TEMPLATE),
            "ready_version": get_spec_hash(OLD_TEMPLATE),
            **fields,
        }
    )
    revisions = Revisions(
        {get_spec_hash(OLD_TEMPLATE): OLD_TEMPLATE, get_spec_hash(NEW_TEMPLATE): NEW_TEMPLATE},
        state,
    )
    return replace(make_workload_state(*pods, replicas=replicas), revisions=revisions)


def build_status(workload):
    return compute_status(make_service(**NEW_SPEC), workload)


SERVING_CASES = {
    "rollout": (build_workload(make_ready_pod(OLD_TEMPLATE), make_pod(NEW_TEMPLATE)), OLD_FIELDS),
    "both versions": (
        build_workload(make_ready_pod(NEW_TEMPLATE), make_ready_pod(OLD_TEMPLATE), replicas=2),
        tuple(map(", ".join, zip(OLD_FIELDS, NEW_FIELDS, strict=True))),
    ),
    "complete": (
        build_workload(make_ready_pod(NEW_TEMPLATE), make_ready_pod(NEW_TEMPLATE), replicas=2),
        NEW_FIELDS,
    ),
    "blocked by preflight": (
        build_workload(make_ready_pod(OLD_TEMPLATE), version=get_spec_hash(OLD_TEMPLATE)),
        OLD_FIELDS,
    ),
    "rolled back": (build_workload(make_ready_pod(OLD_TEMPLATE), rolled_back=FAILURE), OLD_FIELDS),
    "rolled back at zero": (build_workload(replicas=0, rolled_back=FAILURE), OLD_FIELDS),
    "at zero": (build_workload(replicas=0), NEW_FIELDS),
}


@pytest.mark.parametrize(("workload", "expected"), SERVING_CASES.values(), ids=SERVING_CASES)
def test_status_describes_serving_version(workload, expected):
    status = build_status(workload)
    assert (status.model, status.gpus, status.image) == expected
    assert status.desired_model == (None if expected == NEW_FIELDS else "team/chat-v3")


def test_invalid_spec_keeps_serving_version_in_status():
    stored, workload = (
        PartialLLMService(metadata=make_service().metadata),
        build_workload(make_ready_pod(OLD_TEMPLATE)),
    )
    status = compute_status(
        stored, workload, blocking_diagnosis=build_failed_diagnosis("InvalidSpec", "Invalid.")
    )
    assert (status.model, status.gpus, status.image) == OLD_FIELDS


@pytest.mark.parametrize("path", ["/", "chat", "/a/b/", "a/./b/."])
def test_template_and_spec_have_same_model_label(path):
    spec = {"model": CLAIM | {"path": path}}
    assert get_model_label(make_template(**spec)) == make_service(**spec).spec.model.display_name


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ({"gpu": None}, "CPU"),
        ({"gpu": {"count": 4}}, "4 x GPU"),
        ({"gpu": {"type": "A100-80G"}}, "1 x A100-80G"),
        ({"gpu": {"type": "Custom-Card"}}, "1 x Custom-Card"),
        ({"gpu": None, "resources": {"limits": {"amd.com/gpu": 2}}}, "2 x amd.com/gpu"),
    ],
)
def test_gpus_are_read_from_template(spec, expected):
    assert describe_gpus(make_template(**spec), "H100", CONFIG.gpu) == expected


@pytest.mark.parametrize("case", CASES)
def test_released_templates_are_described_while_spec_differs(case):
    resource, *children = CASES[case]
    changed = parse_service(resource | {"spec": resource["spec"] | NEW_SPEC | {"preflight": True}})
    revisions = [child for child in children if child["kind"] == "ControllerRevision"]
    plan = build_reconcile_plan(changed, ObservedState(revisions), CONFIG, NOW)
    status = compute_status(
        changed, plan.workload, blocking_diagnosis=plan.blocking_diagnosis, preflight=plan.preflight
    ).to_manifest()
    for field in ("model", "gpus", "image"):
        assert status[field] == resource["status"][field]
    assert "kubectl logs" not in str(status.get("lastFailure"))


@pytest.mark.parametrize(
    ("checked_template", "expected"),
    [(OLD_TEMPLATE, "chat-v1 (Llama, 7B)"), (NEW_TEMPLATE, "chat-v1")],
    ids=["old", "new"],
)
def test_status_command_adds_preflight_facts_only_to_their_model(checked_template, expected):
    preflight = {
        "subject": get_spec_hash(checked_template),
        "fits": "True",
        "reason": "Fits",
        "message": "Fits.",
    }
    preflight |= {"since": format_time_ago(0), "architecture": "Llama", "parameters": "7B"}
    status = build_status(build_workload(make_ready_pod(OLD_TEMPLATE))).to_manifest() | {
        "preflight": preflight
    }
    details = summarize_service(
        {"metadata": {"name": "chat"}, "spec": {}, "status": status}
    ).details
    assert (details["Model"], details["Desired model"]) == (expected, "team/chat-v3")


def test_rollback_keeps_bounded_log_and_no_advice_about_the_pod():
    log = 300 * "loading weights\n" + "KeyError: 'lm_head'"
    status = build_status(
        build_workload(
            make_ready_pod(OLD_TEMPLATE), make_exited_pod(log, crash_count=3, template=NEW_TEMPLATE)
        )
    )
    assert status.last_failure.log == log[-2048:]
    assert "status.lastFailure.log" in status.get_condition("Ready").message
    assert "kubectl" not in str(status.to_manifest())


def test_deadline_rollback_has_no_advice_about_the_pod():
    status = build_status(
        build_workload(
            make_ready_pod(OLD_TEMPLATE),
            make_pod(NEW_TEMPLATE),
            last_progress_time=format_time_ago(86_400),
        )
    )
    assert status.last_failure.reason == "DeadlineExceeded"
    assert "kubectl" not in str(status.to_manifest())


def test_logs_command_names_failed_init_container():
    failed_pod = make_exited_pod(template=NEW_TEMPLATE, field="initContainerStatuses")
    assert "--previous demo-1 -c download`" in diagnose_workload(build_workload(failed_pod)).message
