"""Canaries of a service with its own pods, as sequences of reconciles."""

import pytest

from llm_core.contracts.canary import LogMoments, VersionStatistics
from llm_operator.errors import SpecError
from llm_operator.kube.accessors import get_name
from llm_operator.manifests.canary import PROMOTE_ANNOTATION, format_promotion
from llm_operator.manifests.spec_hash import compute_spec_hash
from llm_operator.rollout.canary import validate_stable_version
from llm_operator.state.revisions import Revisions
from tests.operator.cluster_state_builders import (
    make_rollout,
    make_template,
    make_unresolved_service,
)
from tests.operator.simulated_cluster import SimulatedCluster

STEPS = [{"weight": 10, "pauseSeconds": 600}, {"weight": 50}]
V2, V3 = {"args": ["--seed=2"]}, {"args": ["--seed=3"]}
FAILING = VersionStatistics(100), VersionStatistics(30, errors=30)
SLOW = (
    VersionStatistics(100, latency={"ttft/0": LogMoments(100, 0, 1)}),
    VersionStatistics(100, latency={"ttft/0": LogMoments(100, 100, 101)}),
)
SLOW_DECODING = tuple(
    VersionStatistics(100, latency={"tpot/0": item.latency["ttft/0"]}) for item in SLOW
)
HANGING = VersionStatistics(100), VersionStatistics(30, unavailable=30)
DAY_SECONDS = 86_400


def start_canary(steps=STEPS, strategy="Auto", **options):
    cluster = SimulatedCluster(
        rollout={"strategy": strategy, "canary": {"steps": steps}}, **{"replicas": 2} | options
    )
    assert cluster.route is None  # a first version has nothing to be compared with
    cluster.history.clear()
    cluster.run(**V2)
    return cluster


def promote(cluster, *, full=False):
    request = format_promotion(cluster.status.rollout.canary, full=full)
    cluster.annotations = {PROMOTE_ANNOTATION: request}
    cluster.run()


def get_split(cluster):
    """Return the reason, the routers' weight, and the ready stable and canary replicas."""
    route, versions = cluster.route, cluster.ready_versions
    counts = versions.count(route.stable_version), versions.count(route.canary_version)
    assert tuple(item.ready_replicas for item in cluster.status.versions) == counts
    return cluster.reason, route.weight, *counts


def assert_no_canary(cluster, reason, version, replicas=2):
    assert (cluster.reason, cluster.ready_versions) == (reason, [version] * replicas)
    assert (cluster.route, cluster.status.versions, cluster.status.rollout.canary) == (None,) * 3
    assert len(cluster.pods_by_deployment) == 1


@pytest.mark.parametrize(
    ("strategy", "replicas", "gpu_count", "first_split", "second_split", "min_ready"),
    [
        ("Auto", 1, 2, (1, 1), (1, 1), 1),
        ("Auto", 2, 2, (1, 1), (1, 1), 1),
        ("InPlace", 4, 4, (3, 1), (2, 2), 3),
        ("Surge", 5, 6, (5, 1), (3, 3), 5),
    ],
)
def test_steps_end_by_timer_and_promotion_within_the_available_gpus(
    strategy, replicas, gpu_count, first_split, second_split, min_ready
):
    cluster = start_canary(strategy=strategy, replicas=replicas, gpu_count=gpu_count)
    cluster.run(seconds=599)
    assert get_split(cluster) == ("Canary", 10, *first_split)
    cluster.run(seconds=1)
    cluster.run(seconds=DAY_SECONDS)  # no progress deadline applies
    assert get_split(cluster) == ("CanaryPaused", 50, *second_split)

    promote(cluster)
    assert_no_canary(cluster, "Serving", cluster.status.rollout.version, replicas)
    assert min(len(versions) for _, versions in cluster.history) == min_ready
    assert all(route for route, versions in cluster.history if len(set(versions)) > 1)
    weights = [route.weight for route, _ in cluster.history if route]
    assert weights == sorted(weights)


def test_no_pod_starts_and_no_step_expires_while_a_router_does_not_report():
    cluster = SimulatedCluster(replicas=2, rollout={"canary": {"steps": STEPS}})
    cluster.is_router_reporting = False
    cluster.run(**V2)
    assert get_split(cluster) == ("Canary", 0, 2, 0)
    cluster.is_router_reporting = True
    cluster.run()
    cluster.is_router_reporting = False
    cluster.run(seconds=DAY_SECONDS)
    assert get_split(cluster) == ("Canary", 10, 2, 1)


@pytest.mark.parametrize("gpu_count", [2, 3])
def test_errors_roll_back_until_the_spec_changes(gpu_count):
    cluster = start_canary(gpu_count=gpu_count)
    stable_version = cluster.route.stable_version
    cluster.statistics = FAILING
    cluster.run()
    cluster.run(seconds=DAY_SECONDS)
    assert_no_canary(cluster, "RolledBack", stable_version)
    assert "failed 30 of 30 requests" in cluster.status.last_failure.message
    assert all(stable_version in versions for _, versions in cluster.history)

    cluster.statistics = ()
    cluster.run(**V3)
    assert get_split(cluster)[:2] == ("Canary", 10)


@pytest.mark.parametrize(("weight", "expected"), [(50, "RolledBack"), (90, "CanaryPaused")])
def test_latency_rolls_back_after_the_warm_up_unless_the_canary_has_more_load(weight, expected):
    cluster = start_canary([{"weight": weight}], gpu_count=2)
    cluster.statistics = SLOW
    cluster.run(seconds=59)
    assert cluster.status.versions[1].latency_percent == {"ttft": 272}
    cluster.run(seconds=1)
    assert cluster.reason == expected


@pytest.mark.parametrize(
    ("statistics", "expected"),
    [(HANGING, "RolledBack"), (SLOW_DECODING, "RolledBack"), (SLOW, "Serving")],
    ids=["no response", "time per output token", "first token with a cold cache"],
)
def test_step_shorter_than_the_warm_up_is_analyzed_before_it_ends(statistics, expected):
    cluster = start_canary([{"weight": 50, "pauseSeconds": 30}], gpu_count=2)
    cluster.statistics = statistics
    cluster.run(seconds=29)
    assert cluster.reason == "Canary"
    cluster.run(seconds=1)
    assert cluster.reason == expected


def test_statistics_are_reset_at_each_step_that_has_a_baseline():
    cluster = start_canary([{"weight": 10}, {"weight": 50}, {"weight": 100}])
    analysis_ids = []
    for _ in range(3):
        analysis_ids.append(cluster.route.analysis_id)
        promote(cluster)
    assert analysis_ids[0] != analysis_ids[1] == analysis_ids[2]


def test_revert_keeps_the_stable_pods_and_voids_an_earlier_promotion():
    cluster = start_canary([{"weight": 10}, {"weight": 20}])
    stable_version, stable_names = cluster.route.stable_version, [*map(get_name, cluster.pods[:2])]
    promote(cluster)
    cluster.run(args=[])
    assert_no_canary(cluster, "Serving", stable_version)
    assert [*map(get_name, cluster.pods)] == stable_names
    cluster.run(**V2)
    assert get_split(cluster) == ("CanaryPaused", 10, 2, 1)


@pytest.mark.parametrize("tick_count", [2, 6, 10])
def test_new_version_during_a_promotion_starts_a_new_canary(tick_count):
    cluster = start_canary([{"weight": 50}], replicas=3, gpu_count=3)
    request = format_promotion(cluster.status.rollout.canary, full=False)
    cluster.annotations = {PROMOTE_ANNOTATION: request}
    for _ in range(tick_count):
        cluster.tick()
    stable_version = cluster.status.rollout.ready_version
    cluster.run(**V3)
    assert get_split(cluster) == ("CanaryPaused", 50, 1, 2)
    assert cluster.route.stable_version == stable_version
    for route, versions in cluster.history:
        assert versions
        # Routers would take a pod of a third version for a stable one.
        assert not route or set(versions) <= {route.stable_version, route.canary_version}


def test_edited_steps_apply_and_their_removal_completes_the_rollout():
    cluster = start_canary()
    cluster.run(rollout={"canary": {"steps": [{"weight": 5}]}})
    assert get_split(cluster) == ("CanaryPaused", 5, 2, 1)
    cluster.run(rollout={"strategy": "InPlace", "canary": {"steps": [{"weight": 5}]}})
    assert get_split(cluster) == ("CanaryPaused", 5, 1, 1)
    cluster.run(rollout={})
    assert_no_canary(cluster, "Serving", cluster.status.rollout.version)


def test_spec_that_awaits_preflight_promotes_nothing_but_errors_still_roll_back():
    cluster = start_canary()
    cluster.run(seconds=DAY_SECONDS, preflight=True, rollout={}, **V3)
    assert get_split(cluster) == ("Checking", 10, 2, 1)
    stable_version, cluster.statistics = cluster.route.stable_version, FAILING
    cluster.run()
    assert_no_canary(cluster, "Checking", stable_version)


def test_only_replica_without_a_spare_gpu_keeps_serving_until_a_full_promotion():
    cluster = start_canary(replicas=1, gpu_count=1)
    cluster.run(seconds=600)
    assert get_split(cluster) == ("GpusTaken", 0, 1, 0)
    assert "promote --full" in cluster.status.get_condition("Ready").message
    promote(cluster, full=True)
    assert_no_canary(cluster, "Serving", cluster.status.rollout.version, replicas=1)


def test_step_restarts_after_zero_replicas():
    cluster = start_canary()
    cluster.run(replicas=0)
    cluster.run(seconds=DAY_SECONDS)
    assert get_split(cluster) == ("ScaledToZero", 0, 0, 0)
    cluster.run(replicas=2)
    assert get_split(cluster) == ("Canary", 10, 2, 1)


def test_canary_that_stops_being_ready_loses_its_requests_and_is_rolled_back():
    cluster = start_canary()
    route = cluster.route
    cluster.unready_versions = {route.canary_version}
    cluster.run(seconds=600)
    assert get_split(cluster) == ("Canary", 0, 2, 0)
    cluster.run(seconds=DAY_SECONDS)
    assert_no_canary(cluster, "RolledBack", route.stable_version)


def test_autoscaling_resizes_both_versions_and_reaches_zero_only_afterwards():
    policy = {"minReplicas": 0, "maxReplicas": 8, "targetConcurrency": 1, "idleSeconds": 60}
    cluster = SimulatedCluster(autoscaling=policy, rollout={"canary": {"steps": [{"weight": 25}]}})
    cluster.run(seconds=60)
    assert cluster.pods == []
    cluster.run(**V2)
    cluster.run(seconds=DAY_SECONDS)
    assert get_split(cluster) == ("CanaryPaused", 25, 1, 1)
    promote(cluster)
    assert (cluster.reason, cluster.pods, cluster.route) == ("WillWake", [], None)

    cluster.run(**V3)
    cluster.request_count = 7
    cluster.run()
    assert get_split(cluster) == ("CanaryPaused", 25, 6, 2)


def test_autoscaling_beyond_the_available_gpus_blocks_no_step():
    policy = {"minReplicas": 2, "maxReplicas": 8, "targetConcurrency": 1}
    cluster = start_canary([{"weight": 50}], autoscaling=policy, gpu_count=2)
    cluster.request_count = 8
    cluster.run()
    cluster.run(seconds=DAY_SECONDS)
    assert get_split(cluster) == ("CanaryPaused", 50, 1, 1)
    promote(cluster)
    assert cluster.ready_versions == [cluster.status.rollout.ready_version] * 2
    assert cluster.status.rollout.ready_version == cluster.status.rollout.version


@pytest.mark.parametrize(
    "build_keys",
    [
        lambda value: {"apiKeys": {"secretName": value}},
        lambda value: {"env": [{"name": "OPENAI_API_KEYS", "value": value}]},
    ],
    ids=["secret", "variable"],
)
def test_change_of_only_the_api_keys_has_no_canary(build_keys):
    cluster = SimulatedCluster(replicas=2, rollout={"canary": {"steps": STEPS}}, **build_keys("a"))
    old_version, cluster.statistics = cluster.status.rollout.version, FAILING
    cluster.run(**build_keys("b"))
    assert_no_canary(cluster, "Serving", cluster.status.rollout.version)
    assert old_version not in cluster.ready_versions

    cluster.statistics = ()
    cluster.run(**V2, **build_keys("c"))
    assert get_split(cluster) == ("Canary", 10, 2, 1)


def test_service_without_canary_has_none_of_its_objects():
    cluster = SimulatedCluster(replicas=2)
    cluster.run(**V2)
    assert_no_canary(cluster, "Serving", cluster.status.rollout.version)
    assert not any(route for route, _ in cluster.history)
    assert "canary" not in repr(cluster.children)


def test_failed_version_is_not_retried_without_the_canary_that_was_added_since():
    cluster = SimulatedCluster(replicas=2)
    stable_version = cluster.status.rollout.version
    cluster.unready_versions = {compute_spec_hash(make_unresolved_service(**V2))}
    cluster.run(**V2)
    cluster.run(seconds=DAY_SECONDS)
    cluster.run(rollout={"strategy": "Surge", "canary": {"steps": STEPS}})
    assert_no_canary(cluster, "InvalidSpec", stable_version)
    assert "llmservice restart" in cluster.status.get_condition("Ready").message


def test_stable_version_on_several_nodes_is_refused():
    stored = Revisions({"old": make_template(nodes=2)}, make_rollout(version="old"))
    validate_stable_version(make_unresolved_service(), stored)
    with pytest.raises(SpecError, match="the serving version has nodes above 1"):
        validate_stable_version(
            make_unresolved_service(router={}, rollout={"canary": {"steps": STEPS}}), stored
        )
