"""The replica count for each load history, and the aggregation of demand records."""

from dataclasses import replace
from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm_core.contracts.router_contract import DemandRecord, get_demand_annotation_key
from llm_operator.api.router import AutoscalingSpec
from llm_operator.api.status import AutoscalingStatus
from llm_operator.autoscaling.autoscaler import (
    SCALE_DOWN_STABILIZATION_WINDOW,
    compute_scaling_decision,
)
from llm_operator.autoscaling.load import ServiceLoad, find_stale_demand_annotations, read_load
from llm_operator.manifests.router_pod import build_router_template
from llm_operator.state.routers import RouterState
from tests.operator.cluster_state_builders import (
    CONFIG,
    NOW,
    OLD_TEMPLATE,
    ROUTED_SERVICE,
    ROUTER_TEMPLATE,
    format_time_ago,
    make_pod,
    make_ready_pod,
    make_rollout,
    make_routing_objects,
    make_service,
    make_workload_state,
)

POLICY = AutoscalingSpec(min_replicas=0, max_replicas=8, target_concurrency=10, idle_seconds=600)
WINDOW = SCALE_DOWN_STABILIZATION_WINDOW.total_seconds()
COMPLETED_ROLLOUT = make_rollout(ready_version="new")
SERVING, LOADING = (
    make_workload_state(make_ready_pod(), state=COMPLETED_ROLLOUT),
    make_workload_state(make_pod(), state=COMPLETED_ROLLOUT),
)
NON_REPORTING_ROUTER = build_router_template(make_service(router={}), CONFIG)
INCOMPLETE_LOAD = ServiceLoad(is_complete=False)


def get_time(seconds):
    return NOW + timedelta(seconds=seconds)


def simulate_scaling(*history, initial_replicas=1, policy=POLICY):
    """Return the replica count after each (seconds, load[, workload]) step of `history`."""
    stored, replica_counts = AutoscalingStatus(replicas=initial_replicas).to_manifest(), []
    for seconds, load, *workload in history:
        load = load if isinstance(load, ServiceLoad) else ServiceLoad(request_count=load)
        workload = replace(*workload or [SERVING], now=get_time(seconds))
        scaling, _ = compute_scaling_decision(
            policy, AutoscalingStatus.model_validate(stored), load, workload
        )
        stored = scaling.to_manifest()
        replica_counts.append(scaling.replicas)
    return replica_counts


HISTORIES = {
    "immediate scale-up": ([(0, 10), (1, 11), (2, 45), (3, 9999)], [1, 2, 5, 8]),
    "scale-down after the window": ([(0, 50), (1, 5), (WINDOW, 5), (WINDOW + 1, 5)], [5, 5, 5, 1]),
    "scale-down to the window's peak": (
        [(0, 50), (1, 5), (9, 25), (10, 5), (WINDOW + 1, 5), (2 * WINDOW + 1, 5)],
        [5, 5, 5, 5, 3, 1],
    ),
    "a burst resets the window": ([(0, 50), (1, 5), (9, 50), (10, 5), (WINDOW + 9, 5)], 5 * [5]),
    "idle": ([(0, 0), (599, 0), (600, 0), (9999, 0)], [1, 1, 0, 0]),
    "a slow start": ([(0, 0, LOADING), (900, 0), (1499, 0), (1500, 0)], [1, 1, 1, 0]),
    "a pod is lost meanwhile": ([(0, 0), (300, 0, LOADING), (400, 0), (600, 0)], [1, 1, 1, 0]),
    "a rollout": (
        [
            (0, 0),
            (600, 0, make_workload_state(make_ready_pod(OLD_TEMPLATE), make_pod())),
            (700, 0),
            (1300, 0),
        ],
        [1, 1, 1, 0],
    ),
    "a long stream": ([(0, 0), (1, 1), (5000, 1), (5001, 0), (5600, 0)], 5 * [1]),
    "a request between reports": (
        [
            (0, 0),
            (600, ServiceLoad(last_active_time=get_time(500))),
            (1100, ServiceLoad(last_active_time=get_time(500))),
        ],
        [1, 1, 0],
    ),
    "scale from zero": ([(0, 0), (600, 0), (601, 25, make_workload_state())], [1, 0, 3]),
    "scale from zero after a fallback response": (
        [
            (0, 0),
            (600, 0),
            (900, ServiceLoad(last_active_time=get_time(800)), make_workload_state()),
        ],
        [1, 0, 1],
    ),
    "unreadable": ([(0, 50), (1, 0), (9000, INCOMPLETE_LOAD), (9001, 0)], 4 * [5]),
    "unreadable at zero": ([(0, 0), (600, 0), (601, INCOMPLETE_LOAD)], [1, 0, 0]),
    "partly readable": ([(0, ServiceLoad(request_count=25, is_complete=False))], [3]),
}


@pytest.mark.parametrize(("history", "expected"), HISTORIES.values(), ids=HISTORIES)
def test_replica_count_follows_load(history, expected):
    assert simulate_scaling(*history) == expected


def test_new_bounds_apply_immediately_with_incomplete_load():
    narrow_policy = AutoscalingSpec(min_replicas=2, max_replicas=4)
    assert simulate_scaling((0, INCOMPLETE_LOAD), initial_replicas=0, policy=narrow_policy) == [2]
    assert simulate_scaling((0, INCOMPLETE_LOAD), initial_replicas=9, policy=narrow_policy) == [4]


def test_autoscaler_starts_from_current_replica_count():
    assert (
        compute_scaling_decision(
            POLICY, None, ServiceLoad(), make_workload_state(make_ready_pod(), replicas=6)
        ).status.replicas
        == 6
    )


@given(
    st.integers(0, 3),
    st.lists(st.tuples(st.integers(0, 700), st.integers(0, 100), st.booleans()), max_size=20),
)
def test_decision_covers_load_and_is_stable_until_scale_down_time(min_replicas, steps):
    policy, scaling, seconds = POLICY.model_copy(update={"min_replicas": min_replicas}), None, 0
    for interval, requests, is_complete in steps:
        seconds += interval
        load, workload = (
            ServiceLoad(requests, is_complete=is_complete),
            replace(SERVING, now=get_time(seconds)),
        )
        scaling, scale_down_time = compute_scaling_decision(policy, scaling, load, workload)
        assert min_replicas <= scaling.replicas <= policy.max_replicas
        assert scaling.replicas >= min(policy.max_replicas, requests / policy.target_concurrency)

        just_before = (scale_down_time or get_time(10**6)) - timedelta(microseconds=1)
        for timestamp in (workload.now, just_before):
            assert compute_scaling_decision(
                policy, scaling, load, replace(workload, now=timestamp)
            ) == (scaling, scale_down_time)
        if scale_down_time:
            scaled_down, _ = compute_scaling_decision(
                policy, scaling, load, replace(workload, now=scale_down_time)
            )
            assert scaled_down.replicas < scaling.replicas


def make_router_state(*pods, is_routed=True, excluded_kind=None, **records):
    """Each record is a raw annotation value or a (requests, active_at) tuple."""
    annotations = {
        get_demand_annotation_key(name): record
        if isinstance(record, str)
        else DemandRecord(*record).to_json()
        for name, record in records.items()
    }
    children = make_routing_objects(annotations, is_routed=is_routed, excluded_kind=excluded_kind)
    observed = make_workload_state(
        make_ready_pod(ROUTER_TEMPLATE, name="a"), *pods, children=children
    ).observed
    return RouterState(ROUTED_SERVICE.metadata, observed)


def make_terminating_router(seconds_left):
    return make_pod(ROUTER_TEMPLATE, name="b", deletionTimestamp=format_time_ago(-seconds_left))


LOADS = {
    "no record yet": (make_router_state(), ServiceLoad()),
    "two routers": (
        make_router_state(
            make_ready_pod(ROUTER_TEMPLATE, name="b"), a=(3, get_time(-9)), b=(4, NOW)
        ),
        ServiceLoad(7, NOW),
    ),
    "one drains": (make_router_state(make_terminating_router(60), b=(4, NOW)), ServiceLoad(4, NOW)),
    "one is on a lost node": (
        make_router_state(make_terminating_router(-1), b=(4, get_time(-9))),
        ServiceLoad(0, get_time(-9)),
    ),
    "one is deleted": (make_router_state(b=(4, get_time(-9))), ServiceLoad(0, get_time(-9))),
    "a clock far ahead": (make_router_state(a=(1, get_time(3600))), ServiceLoad(1)),
    "malformed record": (make_router_state(a="[]"), INCOMPLETE_LOAD),
    "malformed record of an unknown router": (make_router_state(b="[]"), ServiceLoad()),
    "one is from before autoscaling": (
        make_router_state(make_ready_pod(NON_REPORTING_ROUTER, name="b")),
        INCOMPLETE_LOAD,
    ),
    "no Lease": (make_router_state(excluded_kind="Lease"), INCOMPLETE_LOAD),
    "requests bypass the routers": (make_router_state(is_routed=False), INCOMPLETE_LOAD),
}


@pytest.mark.parametrize(("routers", "load"), LOADS.values(), ids=LOADS)
def test_read_load_aggregates_records_of_live_routers(routers, load):
    assert read_load(routers, NOW) == load


@pytest.mark.parametrize("timestamp", ["0001-01-01T00:00:00+23:59", "9999-12-31T23:59:59-23:59"])
def test_extreme_timestamp_does_not_prevent_scale_to_zero(timestamp):
    load = read_load(make_router_state(a=f'{{"requests": 0, "activeAt": "{timestamp}"}}'), NOW)
    assert simulate_scaling((0, load), (600, load)) == [1, 0]


def test_records_of_deleted_routers_are_stale_except_last_active():
    routers = make_router_state(
        a=(0, get_time(-30)), b=(0, get_time(-10)), c=(0, get_time(-20)), d="garbage"
    )
    assert find_stale_demand_annotations(routers, NOW) == [
        get_demand_annotation_key("c"),
        get_demand_annotation_key("d"),
    ]
