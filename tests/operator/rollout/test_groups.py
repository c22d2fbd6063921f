"""Restart decisions for multi-node groups, tested on the objects that the operator builds."""

from datetime import UTC, datetime, timedelta

import pytest

from llm_core.settings import read_settings
from llm_operator.api.llmservice import ObjectMeta
from llm_operator.manifests.metadata import add_manifest_hash, build_model_labels
from llm_operator.manifests.workload import build_group_objects
from llm_operator.rollout.groups import GROUP_SCHEDULING_TIMEOUT_SECONDS, plan_group_restarts
from llm_operator.state.groups import build_pod_groups

SERVICE = ObjectMeta(name="big", uid="1")
START = datetime(2030, 1, 1, tzinfo=UTC)


def format_time(seconds):
    return (START + timedelta(seconds=seconds)).isoformat()


def build_objects(image="new", *, service=SERVICE, replicas=2):
    container = {"name": "model", "image": image, "ports": [{"containerPort": 8501}]}
    metadata = {"labels": build_model_labels(service)}
    template = add_manifest_hash({"metadata": metadata, "spec": {"containers": [container]}})
    return build_group_objects(service, template, node_count=2, replicas=replicas)


def make_stateful_sets(image="new", *, observed_generation=1):
    manifests = [manifest for manifest in build_objects(image) if manifest["kind"] == "StatefulSet"]
    for manifest in manifests:
        manifest["metadata"]["generation"] = 1
        manifest["status"] = {"observedGeneration": observed_generation}
    return manifests


def make_pod(
    group,
    rank,
    image="new",
    *,
    created_at=0,
    ready_at=60,
    exited_at=None,
    is_scheduled=True,
    is_terminating=False,
):
    """Times are in seconds from START. A terminating pod was deleted at 90."""
    owner = make_stateful_sets(image)[group]
    name = f"{owner['metadata']['name']}-{rank}"
    metadata = owner["spec"]["template"]["metadata"] | {
        "name": name,
        "creationTimestamp": format_time(created_at),
    }
    readiness = {
        "type": "Ready",
        "status": str(bool(ready_at)),
        "lastTransitionTime": format_time(ready_at or 0),
    }
    last_state = {"terminated": {"finishedAt": format_time(exited_at)}} if exited_at else {}
    if is_terminating:
        metadata |= {"deletionTimestamp": format_time(90 + 125), "deletionGracePeriodSeconds": 125}
    return {
        "metadata": metadata,
        "spec": {"nodeName": "node"} if is_scheduled else {},
        "status": {"conditions": [readiness], "containerStatuses": [{"lastState": last_state}]},
    }


def make_group_pods(group, image="new", **state):
    return [make_pod(group, rank, image, **state) for rank in range(2)]


def summarize_restarts(*pods, now=100, observed_generation=1):
    """Return the group index, reason and deleted ranks of each planned restart."""
    groups = build_pod_groups(
        make_stateful_sets(observed_generation=observed_generation), list(pods)
    )
    indexes = {group.name: index for index, group in enumerate(groups)}
    return [
        (
            indexes[restart.group_name],
            restart.reason,
            [int(pod["metadata"]["name"][-1]) for pod in restart.pods],
        )
        for restart in plan_group_restarts(groups, START + timedelta(seconds=now))
    ]


def test_group_pod_env_sets_rank_and_leader_host():
    headless, _, first, second = build_objects()
    assert headless["spec"]["publishNotReadyAddresses"]
    assert first["spec"]["selector"] != second["spec"]["selector"]
    template = second["spec"]["template"]
    env = {
        variable["name"]: variable.get("value", "1")
        for variable in template["spec"]["containers"][0]["env"]
    }
    settings = read_settings([], env)
    leader = f"{second['metadata']['name']}-0.{headless['metadata']['name']}"
    assert (settings.num_nodes, settings.node_rank, settings.leader_host) == (2, 1, leader)


def test_network_policy_allows_only_declared_ports_from_outside():
    policy = build_objects()[1]["spec"]
    assert policy["ingress"] == [
        {"from": [{"podSelector": policy["podSelector"]}]},
        {"ports": [{"port": 8501, "protocol": "TCP"}]},
    ]


def test_longest_service_name_gives_unique_valid_stateful_set_names():
    manifests = build_objects(service=ObjectMeta(name="a" * 63, uid="1"), replicas=12)
    names = {
        manifest["metadata"]["name"] for manifest in manifests if manifest["kind"] == "StatefulSet"
    }
    assert len(names) == 12
    assert max(map(len, names)) <= 52


@pytest.mark.parametrize(
    "peer", [[], [make_pod(0, 1, ready_at=None)], [make_pod(0, 1, is_terminating=True)]]
)
def test_group_is_ready_only_with_every_rank(peer):
    groups = build_pod_groups(make_stateful_sets(), [make_pod(0, 0), *peer, *make_group_pods(1)])
    assert [group.is_ready for group in groups] == [False, True]


@pytest.mark.parametrize(
    ("peer", "ranks"),
    [
        ([make_pod(0, 1, is_terminating=True)], [0]),
        ([make_pod(0, 1, created_at=90, ready_at=None)], [0, 1]),
        ([make_pod(0, 1, exited_at=90, ready_at=None)], [0, 1]),
    ],
)
def test_group_restarts_all_pods_after_losing_rank(peer, ranks):
    assert summarize_restarts(make_pod(0, 0), *peer, *make_group_pods(1)) == [
        (0, "GroupRestarted", ranks)
    ]


@pytest.mark.parametrize(
    "pods",
    [
        pytest.param(make_group_pods(0), id="serving"),
        pytest.param(make_group_pods(0, ready_at=None), id="loading"),
        pytest.param(
            [make_pod(0, 0), make_pod(0, 1, ready_at=None, exited_at=30)], id="readiness probe lags"
        ),
        pytest.param(make_group_pods(0, ready_at=None, exited_at=90), id="crashing"),
        pytest.param(make_group_pods(0, ready_at=None, is_scheduled=False), id="holding no GPU"),
        pytest.param(
            [make_pod(0, 0, "old", is_terminating=True), make_pod(0, 1, ready_at=None)],
            id="draining",
        ),
        pytest.param(
            [make_pod(0, 0, is_terminating=True), make_pod(0, 1, created_at=95, ready_at=99)],
            id="replacement ready early",
        ),
    ],
)
def test_group_is_not_restarted_without_lost_rank(pods):
    assert summarize_restarts(*pods, *make_group_pods(1), now=10_000) == []


def test_ready_groups_are_replaced_one_at_a_time():
    assert (
        summarize_restarts(
            *make_group_pods(0, "old"), *make_group_pods(1, "old"), observed_generation=0
        )
        == []
    )
    assert summarize_restarts(*make_group_pods(0, "old"), *make_group_pods(1, "old")) == [
        (0, "GroupReplaced", [0, 1])
    ]
    assert (
        summarize_restarts(
            *make_group_pods(0, "old", is_terminating=True), *make_group_pods(1, "old")
        )
        == []
    )
    assert summarize_restarts(*make_group_pods(0, ready_at=None), *make_group_pods(1, "old")) == []
    assert summarize_restarts(*make_group_pods(0), *make_group_pods(1, "old")) == [
        (1, "GroupReplaced", [0, 1])
    ]


def test_unready_outdated_group_is_replaced_first():
    pods = [*make_group_pods(0, "old"), *make_group_pods(1, "bad", ready_at=None, exited_at=90)]
    assert summarize_restarts(*pods) == [(1, "GroupReplaced", [0, 1])]


def test_partially_scheduled_group_is_restarted_after_timeout():
    pods = [
        make_pod(0, 0, ready_at=None),
        make_pod(0, 1, ready_at=None, is_scheduled=False),
        *make_group_pods(1),
    ]
    assert summarize_restarts(*pods, now=GROUP_SCHEDULING_TIMEOUT_SECONDS - 1) == []
    assert summarize_restarts(*pods, now=GROUP_SCHEDULING_TIMEOUT_SECONDS) == [
        (0, "GroupUnschedulable", [1, 0])
    ]


def test_init_container_that_completes_after_a_peer_is_ready_restarts_no_group():
    starting = make_pod(0, 1, ready_at=None)
    completed = {"terminated": {"exitCode": 0, "finishedAt": format_time(70)}}
    starting["status"]["initContainerStatuses"] = [{"state": completed}]
    assert summarize_restarts(make_pod(0, 0, ready_at=60), starting, *make_group_pods(1)) == []
