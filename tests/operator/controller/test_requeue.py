"""A service is requeued sooner in states whose changes no watch reports."""

import pytest

from llm_operator.controller.requeue import get_requeue_delay
from tests.operator.cluster_state_builders import (
    INSUFFICIENT_GPU_MESSAGE,
    compute_status,
    format_time_ago,
    make_pod,
    make_service,
    make_unschedulable_pod,
    make_waiting_pod,
    make_workload_state,
)


def compute_requeue_delay(workload, failure_time=None):
    status = compute_status(make_service(), workload)
    if failure_time:
        failure = status.last_failure.model_copy(update={"time": failure_time})
        status = status.model_copy(update={"last_failure": failure})
    return get_requeue_delay(status, workload)


@pytest.mark.parametrize(
    ("pods", "seconds"),
    [
        ([], 60),
        ([make_pod(node=None)], 60),
        ([make_unschedulable_pod("0/1 nodes are available: 1 Insufficient cpu.")], 60),
        ([make_waiting_pod("ContainerCreating")], 10),
        ([make_unschedulable_pod("pod has unbound immediate PersistentVolumeClaims.", age=1)], 10),
        ([make_unschedulable_pod(INSUFFICIENT_GPU_MESSAGE)], 10),
    ],
)
def test_requeue_delay_is_long_only_while_waiting_for_scheduler(pods, seconds):
    assert compute_requeue_delay(make_workload_state(*pods)) == seconds


@pytest.mark.parametrize(("failure_age", "seconds"), [(2, 10), (25, 25), (900, 60)])
def test_requeue_delay_grows_with_failure_age(failure_age, seconds):
    assert (
        compute_requeue_delay(
            make_workload_state(make_unschedulable_pod(INSUFFICIENT_GPU_MESSAGE)),
            failure_time=format_time_ago(failure_age),
        )
        == seconds
    )
