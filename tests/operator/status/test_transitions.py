"""Normal Events are posted once for each transition."""

from dataclasses import replace
from datetime import timedelta
from itertools import pairwise

from llm_operator.api.status import CanaryStatus, LLMServiceStatus
from llm_operator.kube.accessors import get_name
from llm_operator.status.events import build_status_events
from llm_operator.status.transitions import iter_transitions
from tests.operator.cluster_state_builders import (
    NOW,
    compute_status,
    make_ready_pod,
    make_rollout,
    make_service,
    make_workload_state,
)


def scale(previous, replicas, now):
    """Return the status, and the names of the scaling Events, of an autoscaler's decision."""
    service = make_service()
    service = service.model_copy(update={"status": previous or service.status})
    workload = replace(make_workload_state(make_ready_pod(), replicas=replicas), now=now)
    status = compute_status(service, workload)
    events = build_status_events(service, status, now)
    return status, [get_name(event) for event in events if event["reason"].startswith("Scaled")]


def test_repeated_scaling_gets_new_events_and_a_retry_gets_the_same():
    status, first_names = scale(None, 2, NOW)
    assert first_names == []
    names = []
    for minutes, replicas in enumerate([3, 2, 3, 2, 3], start=1):
        now = NOW + timedelta(minutes=minutes)
        _, retried_names = scale(status, replicas, now - timedelta(seconds=5))
        status, new_names = scale(status, replicas, now)
        assert new_names == retried_names
        names += new_names
    assert len(set(names)) == 5
    assert scale(status, 3, NOW + timedelta(minutes=10)) == (status, [])


def test_each_canary_step_pause_and_promotion_is_reported_once():
    def build_status(step, phase):
        canary = CanaryStatus(id="a", step=step, step_count=2, target_weight=10, phase=phase)
        return LLMServiceStatus(rollout=make_rollout(canary=canary))

    states = [(1, "Starting"), (1, "Running"), (2, "Starting")]
    states += [(2, "Paused"), (2, "Paused"), (2, "Promoting"), (2, "Promoting")]
    stable = LLMServiceStatus(rollout=make_rollout(version="old"))
    statuses = [stable, *(build_status(*state) for state in states)]
    assert [reason for pair in pairwise(statuses) for reason, _ in iter_transitions(*pair)] == [
        "RolloutStarted",
        "CanaryStepStarted",
        "CanaryStepStarted",
        "CanaryPaused",
        "CanaryPromoted",
    ]
