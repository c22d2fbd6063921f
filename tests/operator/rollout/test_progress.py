"""When a rollout completes, switches to in-place replacement, or rolls back."""

from dataclasses import replace

import pytest

from llm_operator.manifests.workload import build_workload_objects
from llm_operator.preflight.evaluation import evaluate_preflight
from llm_operator.rollout.progress import PROGRESS_DEADLINE, STUCK_POD_TIMEOUT, evaluate_rollout
from llm_operator.state.observed import ObservedState
from llm_operator.state.revisions import Revisions
from tests.operator.cluster_state_builders import (
    CONFIG,
    GPU_RESOURCE,
    INSUFFICIENT_GPU_MESSAGE,
    NOW,
    OLD_TEMPLATE,
    compute_status,
    format_quota_error,
    format_time_ago,
    make_draining_pod,
    make_exited_pod,
    make_node,
    make_pod,
    make_ready_pod,
    make_rollout,
    make_service,
    make_template,
    make_unschedulable_pod,
    make_waiting_pod,
    make_workload_state,
)

PAST_STUCK_TIMEOUT = format_time_ago(STUCK_POD_TIMEOUT.total_seconds() + 1)
PAST_DEADLINE = format_time_ago(PROGRESS_DEADLINE.total_seconds() + 1)
PULL_ERROR_POD = make_waiting_pod("ErrImagePull")
UNSCHEDULABLE_POD = make_unschedulable_pod(INSUFFICIENT_GPU_MESSAGE)
CAPACITY_RELEASED_ROLLOUT = make_rollout(
    in_place=True, scheduled_replicas=1, last_progress_time=PAST_STUCK_TIMEOUT
)


def advance_rollout(workload):
    return evaluate_rollout(workload, None)[0]


def make_gpu_shortage(gpu, **overrides):
    new = make_template(gpu=gpu)
    return make_workload_state(
        make_ready_pod(OLD_TEMPLATE),
        make_unschedulable_pod(INSUFFICIENT_GPU_MESSAGE, new),
        new=new,
        **overrides,
    )


def make_quota_shortage(name, **quantities):
    return make_workload_state(
        make_ready_pod(OLD_TEMPLATE), creation_error=format_quota_error(name, **quantities)
    )


def make_placement_change(*, can_read_nodes=True, resources=None, **placement):
    """The old pod is on a node of 64 GiB in the pool a."""
    new, old_node = (
        make_template(resources=resources, podTemplate={"spec": placement}),
        make_node("NVIDIA-A10"),
    )
    old_node["metadata"]["labels"]["pool"] = "a"
    old_node["status"]["allocatable"]["memory"] = "64Gi"
    return make_workload_state(
        make_ready_pod(OLD_TEMPLATE),
        make_unschedulable_pod(INSUFFICIENT_GPU_MESSAGE, new),
        new=new,
        nodes=[old_node] if can_read_nodes else None,
    )


def make_affinity_change(operator, *values):
    term = {"matchExpressions": [{"key": "pool", "operator": operator, "values": list(values)}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
    return make_placement_change(affinity={"nodeAffinity": required})


def make_group_migration(old_pod_count):
    new = make_template(nodes=2)
    group = build_workload_objects(make_service(), new, replicas=1)[-1]
    ranks = 2 * [make_unschedulable_pod(INSUFFICIENT_GPU_MESSAGE, group["spec"]["template"])]
    return make_workload_state(
        *old_pod_count * [make_ready_pod(OLD_TEMPLATE)], *ranks, new=new, children=[group]
    )


CAPACITY_CASES = {
    "its own pool": (make_placement_change(nodeSelector={"pool": "a"}), True),
    "another pool": (make_placement_change(nodeSelector={"pool": "b"}), False),
    "another pool, nodes not readable": (
        make_placement_change(nodeSelector={"pool": "b"}, can_read_nodes=False),
        False,
    ),
    "affinity that it meets": (make_affinity_change("Exists"), True),
    "affinity that it fails": (make_affinity_change("NotIn", "a"), False),
    "more memory than its node": (
        make_placement_change(resources={"requests": {"memory": "65Gi"}}),
        False,
    ),
    "half a group": (make_group_migration(old_pod_count=1), False),
    "a whole group": (make_group_migration(old_pod_count=2), True),
    "same GPU type": (make_gpu_shortage({"type": "A10"}), True),
    "any GPU type": (make_gpu_shortage({"count": 1}), True),
    "another GPU type": (
        make_gpu_shortage(
            {"type": "H100"},
            nodes=[make_node("NVIDIA-A10"), make_node("NVIDIA-H100-PCIe", name="b")],
        ),
        False,
    ),
    "more GPUs than it frees": (make_gpu_shortage({"type": "A10", "count": 2}), False),
    "more GPUs, one free": (
        make_gpu_shortage({"type": "A10", "count": 2}, free_gpus={"gpu-1": 1}),
        True,
    ),
    "Surge": (make_gpu_shortage({"type": "A10"}, state=make_rollout(strategy="Surge")), False),
    "scaling": (
        make_workload_state(
            make_ready_pod(), make_unschedulable_pod(INSUFFICIENT_GPU_MESSAGE), replicas=2
        ),
        False,
    ),
    "a pod drains": (
        make_workload_state(
            make_ready_pod(OLD_TEMPLATE),
            make_draining_pod(),
            make_unschedulable_pod(INSUFFICIENT_GPU_MESSAGE),
        ),
        False,
    ),
    "GPU quota": (
        make_quota_shortage(f"requests.{GPU_RESOURCE}", requested=1, used=4, limited=4),
        True,
    ),
    "small quota": (
        make_quota_shortage(f"requests.{GPU_RESOURCE}", requested=2, used=4, limited=4),
        False,
    ),
    "memory quota": (
        make_quota_shortage("requests.memory", requested="1Gi", used="1Ti", limited="1Ti"),
        True,
    ),
    "pod quota": (make_quota_shortage("pods", requested=1, used=3, limited=3), True),
}


@pytest.mark.parametrize(("workload", "in_place"), CAPACITY_CASES.values(), ids=CAPACITY_CASES)
def test_rollout_switches_to_in_place_only_if_that_frees_capacity(workload, in_place):
    assert advance_rollout(workload).in_place == in_place


ROLLBACK_CASES = {
    "two crashes": (
        make_workload_state(make_ready_pod(OLD_TEMPLATE), make_exited_pod(crash_count=2)),
        None,
    ),
    "three crashes": (
        make_workload_state(make_ready_pod(OLD_TEMPLATE), make_exited_pod(crash_count=3)),
        "Crashed",
    ),
    "three OOM kills": (
        make_workload_state(
            make_ready_pod(OLD_TEMPLATE), make_exited_pod(crash_count=3, reason="OOMKilled")
        ),
        "OutOfMemory",
    ),
    "nothing to restore": (
        make_workload_state(make_exited_pod(crash_count=9), state=make_rollout(ready_version=None)),
        None,
    ),
    "it was ready": (
        make_workload_state(
            make_exited_pod(crash_count=9), state=make_rollout(ready_version="new")
        ),
        None,
    ),
    "an old pod crashes": (
        make_workload_state(make_exited_pod(crash_count=9, template=OLD_TEMPLATE), make_pod()),
        None,
    ),
    "slow": (
        make_workload_state(
            make_ready_pod(OLD_TEMPLATE),
            make_pod(),
            state=make_rollout(last_progress_time=PAST_STUCK_TIMEOUT),
        ),
        None,
    ),
    "too slow": (
        make_workload_state(
            make_ready_pod(OLD_TEMPLATE),
            make_pod(),
            state=make_rollout(last_progress_time=PAST_DEADLINE),
        ),
        "DeadlineExceeded",
    ),
    "slow, with progress": (
        make_workload_state(
            make_ready_pod(OLD_TEMPLATE),
            make_ready_pod(),
            make_pod(),
            replicas=2,
            state=make_rollout(last_progress_time=PAST_DEADLINE),
        ),
        None,
    ),
    "scaled to zero": (
        make_workload_state(replicas=0, state=make_rollout(last_progress_time=PAST_DEADLINE)),
        None,
    ),
    "stuck while an old pod serves": (
        make_workload_state(
            make_ready_pod(OLD_TEMPLATE),
            PULL_ERROR_POD,
            state=make_rollout(last_progress_time=PAST_STUCK_TIMEOUT),
        ),
        None,
    ),
    "stuck in place": (
        make_workload_state(
            PULL_ERROR_POD, state=make_rollout(in_place=True, last_progress_time=PAST_STUCK_TIMEOUT)
        ),
        "ImageNotPulled",
    ),
    "loading in place": (
        make_workload_state(
            make_pod(), state=make_rollout(in_place=True, last_progress_time=PAST_STUCK_TIMEOUT)
        ),
        None,
    ),
    "stuck on scale from zero": (
        make_workload_state(
            PULL_ERROR_POD, state=make_rollout(last_progress_time=PAST_STUCK_TIMEOUT)
        ),
        "ImageNotPulled",
    ),
    "scale from zero on a new node": (
        make_workload_state(
            make_pod(age=10, status=PULL_ERROR_POD["status"]),
            state=make_rollout(last_progress_time=PAST_STUCK_TIMEOUT),
        ),
        None,
    ),
    "no GPU on scale from zero": (
        make_workload_state(
            UNSCHEDULABLE_POD,
            state=make_rollout(in_place=True, last_progress_time=PAST_STUCK_TIMEOUT),
        ),
        None,
    ),
    "its GPU was taken": (
        make_workload_state(UNSCHEDULABLE_POD, state=CAPACITY_RELEASED_ROLLOUT),
        "GpusTaken",
    ),
    "no GPU for a second": (
        make_workload_state(
            make_pod(), UNSCHEDULABLE_POD, replicas=2, state=CAPACITY_RELEASED_ROLLOUT
        ),
        None,
    ),
    "just switched": (
        make_gpu_shortage(
            {"type": "A10"}, state=make_rollout(last_progress_time=PAST_STUCK_TIMEOUT)
        ),
        None,
    ),
    "a long drain": (
        make_workload_state(
            make_draining_pod(),
            PULL_ERROR_POD,
            state=make_rollout(in_place=True, last_progress_time=PAST_STUCK_TIMEOUT),
        ),
        None,
    ),
}


@pytest.mark.parametrize(("workload", "cause"), ROLLBACK_CASES.values(), ids=ROLLBACK_CASES)
def test_rollout_rolls_back_with_expected_cause(workload, cause):
    rolled_back = advance_rollout(workload).rolled_back
    assert (rolled_back and rolled_back.reason) == cause


@pytest.mark.parametrize(
    ("workload", "ready_version"),
    [
        (make_workload_state(make_ready_pod(), make_draining_pod()), "new"),
        (
            make_workload_state(
                make_ready_pod(), make_unschedulable_pod(INSUFFICIENT_GPU_MESSAGE), replicas=2
            ),
            "new",
        ),
        (make_workload_state(make_ready_pod(), make_ready_pod(OLD_TEMPLATE), replicas=2), "old"),
        (make_workload_state(replicas=0), "old"),
    ],
)
def test_version_is_ready_once_no_outdated_pod_is_active(workload, ready_version):
    assert advance_rollout(workload).ready_version == ready_version


@pytest.mark.parametrize(("seconds", "reason"), [(5, "Updating"), (60, "GpusTaken")])
def test_gpu_shortage_is_reported_only_after_capacity_release_timeout(seconds, reason):
    state = make_rollout(in_place=True, last_progress_time=format_time_ago(seconds))
    assert (
        evaluate_rollout(
            make_workload_state(make_unschedulable_pod(INSUFFICIENT_GPU_MESSAGE), state=state), None
        )[1].reason
        == reason
    )


@pytest.mark.parametrize(
    ("workload", "replica_limit"),
    [
        (
            make_workload_state(
                make_ready_pod(OLD_TEMPLATE),
                make_ready_pod(OLD_TEMPLATE),
                UNSCHEDULABLE_POD,
                replicas=5,
            ),
            2,
        ),
        (
            make_workload_state(
                make_pod(), UNSCHEDULABLE_POD, replicas=2, state=CAPACITY_RELEASED_ROLLOUT
            ),
            1,
        ),
        # Between two replacements, fewer pods are scheduled than the capacity allows.
        (
            make_workload_state(
                make_ready_pod(OLD_TEMPLATE),
                UNSCHEDULABLE_POD,
                replicas=3,
                state=make_rollout(in_place=True, scheduled_replicas=2),
            ),
            2,
        ),
        (make_workload_state(make_ready_pod(OLD_TEMPLATE), UNSCHEDULABLE_POD), None),
        (
            make_workload_state(
                make_ready_pod(OLD_TEMPLATE),
                UNSCHEDULABLE_POD,
                replicas=5,
                state=make_rollout(strategy="Surge"),
            ),
            None,
        ),
        (
            make_workload_state(
                make_ready_pod(),
                state=make_rollout(in_place=True, scheduled_replicas=1, is_capacity_limited=True),
            ),
            None,
        ),
    ],
)
def test_in_place_rollout_limits_replicas_to_scheduled_count(workload, replica_limit):
    after = advance_rollout(workload)
    assert (after.scheduled_replicas if after.is_capacity_limited else None) == replica_limit


def test_first_version_fails_after_progress_deadline():
    overdue_workload = make_workload_state(
        make_pod(), state=make_rollout(ready_version=None, last_progress_time=PAST_DEADLINE)
    )
    status = compute_status(make_service(), overdue_workload)
    assert (status.phase, status.get_condition("Ready").reason) == ("Failed", "DeadlineExceeded")


def test_last_failure_is_kept_after_recovery():
    failed = compute_status(make_service(), make_workload_state(make_exited_pod("no tokenizer")))
    after = compute_status(
        make_service().model_copy(update={"status": failed}), make_workload_state(make_ready_pod())
    )
    assert "no tokenizer" in after.last_failure.message
    assert "no tokenizer" not in after.get_condition("Ready").message


def test_status_reports_gpu_count_from_settings():
    unsized = make_service(gpu={"type": "A10"}, preflight=False, env=[{"name": "TP", "value": "2"}])
    skipped = evaluate_preflight(unsized, CONFIG, ObservedState(), NOW).result
    no_version = replace(make_workload_state(), revisions=Revisions({}, None))
    assert compute_status(unsized, no_version, preflight=skipped).gpus == "2 x A10"
