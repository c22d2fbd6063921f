"""The status for each state of the routers and model pods, and for rejected writes."""

from dataclasses import replace
from datetime import timedelta

import pytest

from llm_operator.diagnosis.result import build_failed_diagnosis
from llm_operator.status.apply_errors import diagnose_rejected_write
from tests.operator.cluster_state_builders import (
    NOW,
    ROUTED_SERVICE,
    ROUTER_TEMPLATE,
    compute_status,
    make_exited_pod,
    make_pod,
    make_ready_pod,
    make_rollout,
    make_routing_objects,
    make_unschedulable_pod,
    make_waiting_pod,
    make_workload_state,
)

READY_ROUTER = make_ready_pod(ROUTER_TEMPLATE)
OUTDATED_ROUTER = make_ready_pod(ROUTER_TEMPLATE, annotations={})
MISSING_SECRET_MESSAGE = 'secret "provider" not found'


def make_routed_workload(*pods, replicas=1, is_routed=True, excluded_kind=None):
    children = make_routing_objects(is_routed=is_routed, excluded_kind=excluded_kind)
    workload = make_workload_state(
        *pods, replicas=replicas, children=children, state=make_rollout(ready_version="new")
    )
    return replace(workload, autoscaling=ROUTED_SERVICE.spec.autoscaling)


def update_service_status(workload, service=ROUTED_SERVICE, blocking_diagnosis=None):
    return service.model_copy(
        update={"status": compute_status(service, workload, blocking_diagnosis=blocking_diagnosis)}
    )


STATES = {
    "serving": (
        make_routed_workload(make_ready_pod(), READY_ROUTER),
        "Ready Serving",
        "Ready Available",
    ),
    "scaling up": (
        make_routed_workload(make_ready_pod(), make_pod(), READY_ROUTER, replicas=2),
        "Ready Serving",
        "Ready Available",
    ),
    "idle": (make_routed_workload(READY_ROUTER, replicas=0), "Idle WillWake", "Ready Available"),
    "scaling from zero": (
        make_routed_workload(make_pod(), READY_ROUTER),
        "Starting Starting",
        "Progressing",
    ),
    "idle, no router": (
        make_routed_workload(make_pod(ROUTER_TEMPLATE), replicas=0),
        "Starting RouterStarting",
        "Progressing",
    ),
    "idle, no Lease": (
        make_routed_workload(READY_ROUTER, replicas=0, excluded_kind="Lease"),
        "Starting Updating",
        "Progressing",
    ),
    "no router yet": (
        make_routed_workload(make_ready_pod(), make_pod(ROUTER_TEMPLATE), is_routed=False),
        "Starting RouterStarting",
        "Available Progressing",
    ),
    "an old router": (
        make_routed_workload(make_ready_pod(), READY_ROUTER, OUTDATED_ROUTER),
        "Starting RouterStarting",
        "Available Progressing",
    ),
    "image": (
        make_routed_workload(
            make_ready_pod(), make_waiting_pod("ErrImagePull", "", ROUTER_TEMPLATE)
        ),
        "Failed RouterImageNotPulled",
        "",
    ),
    "Secret": (
        make_routed_workload(
            make_pod(),
            make_waiting_pod("CreateContainerConfigError", MISSING_SECRET_MESSAGE, ROUTER_TEMPLATE),
        ),
        "Failed RouterSecretMissing",
        "",
    ),
    "one crashes": (
        make_routed_workload(
            make_ready_pod(), READY_ROUTER, make_exited_pod(template=ROUTER_TEMPLATE)
        ),
        "Failed RouterCrashed",
        "Available",
    ),
    "killed": (
        make_routed_workload(
            make_ready_pod(), make_exited_pod(template=ROUTER_TEMPLATE, reason="OOMKilled")
        ),
        "Failed RouterOutOfMemory",
        "",
    ),
    "no node": (
        make_routed_workload(make_ready_pod(), make_unschedulable_pod("taints", ROUTER_TEMPLATE)),
        "Pending RouterUnschedulable",
        "",
    ),
    "both crash": (
        make_routed_workload(make_exited_pod(), make_exited_pod(template=ROUTER_TEMPLATE)),
        "Failed Crashed",
        "",
    ),
}


@pytest.mark.parametrize(("workload", "expected", "true_conditions"), STATES.values(), ids=STATES)
def test_status_reports_phase_reason_and_conditions(workload, expected, true_conditions):
    status = update_service_status(workload).status
    assert f"{status.phase} {status.get_condition('Ready').reason}" == expected
    assert [
        condition.type for condition in status.conditions if condition.status == "True"
    ] == true_conditions.split()


def test_service_stays_ready_during_router_upgrade():
    workload = make_routed_workload(make_ready_pod(), OUTDATED_ROUTER, make_pod(ROUTER_TEMPLATE))
    before = update_service_status(make_routed_workload(make_ready_pod(), READY_ROUTER))
    assert update_service_status(workload, before).status == before.status


def test_router_crash_does_not_roll_back_model():
    workload = make_workload_state(
        make_pod(),
        make_exited_pod(template=ROUTER_TEMPLATE, crash_count=9),
        children=make_routing_objects(),
    )
    assert update_service_status(workload).status.rollout.rolled_back is None


@pytest.mark.parametrize(
    ("error_message", "seconds", "is_updated"),
    [
        ("request 7f3a denied: no owner", 3600, False),
        ("denied, says the heron", 1, False),
        ("request 1b2c denied: no cost centre", 3600, True),
    ],
)
def test_rejection_message_changes_only_for_new_cause_after_interval(
    error_message, seconds, is_updated
):
    manifest, workload = (
        make_routing_objects()[0],
        make_routed_workload(make_ready_pod(), READY_ROUTER),
    )
    first = diagnose_rejected_write(manifest, "request 1b2c denied: no owner", ROUTED_SERVICE, NOW)
    service = update_service_status(workload, blocking_diagnosis=first)
    assert (
        diagnose_rejected_write(manifest, error_message, service, NOW + timedelta(seconds=seconds))
        != first
    ) == is_updated


def test_router_rejection_does_not_hide_model_failure():
    rejection = build_failed_diagnosis("Refused", "The quota allows no more Services.")

    def get_ready_reason(workload):
        status = compute_status(ROUTED_SERVICE, workload, router_rejection=rejection)
        return status.get_condition("Ready").reason

    assert [
        get_ready_reason(make_routed_workload(make_ready_pod())),
        get_ready_reason(make_routed_workload(make_exited_pod("no tokenizer"))),
    ] == [
        "Refused",
        "Crashed",
    ]
