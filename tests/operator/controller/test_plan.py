"""The version that a plan applies, and the objects that it deletes."""

from copy import deepcopy

import pytest

from llm_operator.api.status import FailureRecord, LLMServiceStatus
from llm_operator.controller import plan as planning
from llm_operator.controller.diff import find_orphaned_volumes
from llm_operator.kube.accessors import get_name
from llm_operator.kube.kinds import (
    CONTROLLER_REVISION,
    DEPLOYMENT,
    PERSISTENT_VOLUME,
    SERVICE,
    STATEFUL_SET,
    WORKLOAD_KINDS,
    get_kind,
)
from llm_operator.manifests.metadata import (
    COMPONENT_LABEL,
    OWNER_LABEL,
    add_manifest_hash,
    is_router_object,
)
from llm_operator.manifests.network import selects_router_pods
from llm_operator.state.observed import ObservedState
from tests.operator.cluster_state_builders import (
    CONFIG,
    NOW,
    ROUTER_TEMPLATE,
    format_time_ago,
    make_pod,
    make_ready_pod,
    make_routing_objects,
    make_service,
)
from tests.operator.manifest_builders import API_KEYS, SERVICE_NAME

FIRST_SPEC = {"model": {"cfs": {"host": "first.example"}}}
SECOND_SPEC = {"model": {"cfs": {"host": "second.example"}}}


def make_ready_state(**spec):
    """Return the children and status of a service that has been ready."""
    plan = planning.build_reconcile_plan(
        make_service(preflight=False, **spec), ObservedState(), CONFIG, NOW
    )
    rollout = plan.workload.revisions.rollout
    status = LLMServiceStatus(rollout=rollout.model_copy(update={"ready_version": rollout.version}))
    children = deepcopy(list_manifests(plan))
    for child in filter_by_kind(STATEFUL_SET, children):
        child["metadata"]["generation"], child["status"] = 1, {"observedGeneration": 1}
    return children, status


def build_plan(children, status, pods=(), **spec):
    changed = make_service(**{"preflight": False, **spec}).model_copy(update={"status": status})
    return planning.build_reconcile_plan(changed, ObservedState(children, pods), CONFIG, NOW)


def list_kinds(objects):
    return [child["kind"] for child in objects]


def filter_by_kind(kind, objects):
    return [child for child in objects if child["kind"] == kind.name]


def list_manifests(plan):
    return [write.manifest for write in plan.writes]


def list_written_kinds(plan):
    return list_kinds(list_manifests(plan))


def make_group_pods(*groups):
    specs = (group["spec"] for group in groups)
    return [make_ready_pod(spec["template"]) for spec in specs for _ in range(spec["replicas"])]


def get_deployment_template(objects):
    return next(child for child in objects if child["kind"] == DEPLOYMENT.name)["spec"]["template"]


def test_builder_change_affects_only_new_versions(monkeypatch):
    children, status = make_ready_state()
    build = planning.build_pod_template

    def build_modified_template(*arguments, **options):
        template = build(*arguments, **options)
        return add_manifest_hash(
            {**template, "spec": {**template["spec"], "hostname": "otherwise"}}
        )

    monkeypatch.setattr(planning, "build_pod_template", build_modified_template)
    assert list_written_kinds(build_plan(children, status)) == []
    assert build_plan(
        children, status, replicas=5
    ).workload.revisions.desired_template == get_deployment_template(children)
    assert (
        "hostname"
        in build_plan(children, status, args=["--model-id=b"]).workload.revisions.desired_template[
            "spec"
        ]
    )


@pytest.mark.parametrize(
    ("change", "reason"),
    [({"image": "angel-vlm"}, "InvalidSpec"), ({"preflight": True, "port": 80}, "Checking")],
)
def test_plan_recreates_last_version_while_new_version_is_blocked(change, reason):
    children, status = make_ready_state()
    others = [child for child in children if child["kind"] != DEPLOYMENT.name]
    plan = build_plan(others, status, **change)
    assert plan.blocking_diagnosis.reason == reason
    assert get_deployment_template(
        write.manifest for write in plan.writes
    ) == get_deployment_template(children)
    assert plan.deletions == []


def test_plan_recreates_deleted_revision_without_replacing_pods():
    children, status = make_ready_state()
    others = [child for child in children if child["kind"] != CONTROLLER_REVISION.name]
    assert list_written_kinds(build_plan(others, status)) == [CONTROLLER_REVISION.name]


@pytest.mark.parametrize("nodes", [1, 2])
def test_rollback_survives_deletion_of_restored_revision(nodes):
    children, status = make_ready_state(nodes=nodes)
    failed = {"nodes": nodes, "args": ["--model-id=bad"]}
    attempt = build_plan(children, status, **failed)
    cause = FailureRecord(reason="Crashed", message="It crashed.", time=format_time_ago(60))
    rollout = attempt.workload.revisions.rollout.model_copy(update={"rolled_back": cause})
    (restored,) = filter_by_kind(CONTROLLER_REVISION, children)
    remaining = [child for child in children if child is not restored]
    remaining += filter_by_kind(CONTROLLER_REVISION, list_manifests(attempt))

    assert list_manifests(build_plan(remaining, LLMServiceStatus(rollout=rollout), **failed)) == [
        restored
    ]


def test_plan_does_not_prune_children_with_edited_labels():
    plan = planning.build_reconcile_plan(
        make_service(preflight=False, router={}), ObservedState(), CONFIG, NOW
    )
    children = [write.manifest for write in (*plan.writes, *plan.router_writes)]
    for child in children:
        child["metadata"]["labels"][COMPONENT_LABEL] = (
            "other" if is_router_object(child) else "router"
        )
    assert build_plan(children, LLMServiceStatus(), router={}).deletions == []


def test_plan_requeues_when_terminating_router_record_expires():
    terminating_router = make_pod(ROUTER_TEMPLATE, deletionTimestamp=format_time_ago(-60))
    assert (
        build_plan(
            make_routing_objects(),
            LLMServiceStatus(),
            [terminating_router],
            router={},
            autoscaling={"maxReplicas": 3},
        ).requeue_after
        == 60
    )


def test_recreated_client_service_selects_routers_despite_invalid_spec():
    children = [child for child in make_routing_objects() if get_name(child) != SERVICE_NAME]
    plan = build_plan(
        children,
        LLMServiceStatus(),
        [make_ready_pod(ROUTER_TEMPLATE)],
        router={},
        image="angel-vlm",
    )
    (client_service,) = filter_by_kind(SERVICE, list_manifests(plan))
    assert selects_router_pods(client_service)


def test_groups_are_resized_one_at_a_time():
    small, status = make_ready_state(nodes=2, replicas=3)
    large, _ = make_ready_state(nodes=3, replicas=3)
    before, after = filter_by_kind(STATEFUL_SET, small), filter_by_kind(STATEFUL_SET, large)

    def build_resize_plan(groups, pods):
        return build_plan(
            [*filter_by_kind(CONTROLLER_REVISION, small), *groups],
            status,
            pods,
            nodes=3,
            replicas=3,
        )

    def list_resized_indexes(groups, pods):
        plan, names = build_resize_plan(groups, pods), list(map(get_name, after))
        return [
            names.index(get_name(child))
            for child in filter_by_kind(STATEFUL_SET, list_manifests(plan))
        ]

    assert list_resized_indexes(before, make_group_pods(*before)) == [0]
    (first,) = filter_by_kind(
        STATEFUL_SET, list_manifests(build_resize_plan(before, make_group_pods(*before)))
    )
    first["metadata"]["generation"], first["status"] = 1, {"observedGeneration": 1}
    partly_resized = [first, *before[1:]]
    assert list_resized_indexes(partly_resized, make_group_pods(*before)) == []
    assert list_resized_indexes(partly_resized, make_group_pods(*partly_resized)[1:]) == []
    assert list_resized_indexes(partly_resized, make_group_pods(*partly_resized)) == [1]
    assert list_resized_indexes(before, make_group_pods(*before[:2])) == [
        2
    ]  # an unready group need not wait


def test_groups_are_replaced_by_single_node_pods_one_at_a_time():
    children, status = make_ready_state(nodes=2, replicas=3)
    groups, single_node_spec = (
        filter_by_kind(STATEFUL_SET, children),
        {"rollout": {"strategy": "InPlace"}},
    )
    (deployment,) = filter_by_kind(DEPLOYMENT, make_ready_state(replicas=3, **single_node_spec)[0])
    for new_pods in range(3):
        pods = [
            *make_group_pods(*groups),
            *new_pods * [make_ready_pod(get_deployment_template([deployment]))],
        ]
        plan = build_plan([*children, deployment], status, pods, replicas=3, **single_node_spec)
        assert filter_by_kind(STATEFUL_SET, plan.deletions) == groups[2 - new_pods :]


def test_plan_deletes_nothing_without_replacement_template():
    children, _ = make_ready_state()
    others = [child for child in children if child["kind"] != CONTROLLER_REVISION.name]
    assert build_plan(others, LLMServiceStatus(), image="angel-vlm").deletions == []


def test_ingress_is_deferred_while_rollback_could_restore_pods_without_keys():
    children, status = make_ready_state()
    exposed = {"apiKeys": API_KEYS, "ingress": {"host": "llm.example"}}
    in_place = build_plan(children, status, **exposed)  # the only old pod is gone
    assert list_written_kinds(in_place) == [CONTROLLER_REVISION.name, DEPLOYMENT.name]

    new_pod = make_ready_pod(in_place.workload.revisions.desired_template)
    assert "Ingress" in list_written_kinds(build_plan(children, status, [new_pod], **exposed))


def test_deployment_is_deleted_only_after_stateful_sets_are_created():
    children, status = make_ready_state()
    groups = {"nodes": 2, "rollout": {"strategy": "InPlace"}}
    first = build_plan(children, status, **groups)
    assert first.deletions == []

    created = [write.manifest for write in first.writes if write.kind is STATEFUL_SET]
    created[0]["metadata"]["generation"] = 1
    assert list_kinds(build_plan([*children, *created], status, **groups).deletions) == [
        DEPLOYMENT.name
    ]
    assert list_kinds(build_plan(children, status, replicas=0, **groups).deletions) == [
        DEPLOYMENT.name
    ]


def test_claim_is_retained_while_pod_or_rollback_uses_it():
    (first, before), (second, after) = (
        make_ready_state(**FIRST_SPEC),
        make_ready_state(**SECOND_SPEC),
    )
    assert build_plan(first, before, **SECOND_SPEC).deletions == []

    storage = [child for child in first if child["kind"].startswith("PersistentVolume")]
    old_pod = make_pod(get_deployment_template(first))
    assert build_plan([*storage, *second], after, [old_pod], **SECOND_SPEC).deletions == []
    assert build_plan([*storage, *second], after, **SECOND_SPEC).deletions == storage


@pytest.mark.parametrize(
    ("owner", "phase", "policy", "is_orphaned"),
    [
        ("gone", "Released", "Retain", True),
        ("gone", "Available", "Retain", True),
        ("gone", "Bound", "Retain", False),
        ("gone", "Released", "Delete", False),
        ("present", "Available", "Retain", False),
        (None, "Released", "Retain", False),
    ],
)
def test_find_orphaned_volumes_returns_only_unused_retained_volumes_of_deleted_service(
    owner, phase, policy, is_orphaned
):
    volume = {
        **PERSISTENT_VOLUME.type_meta,
        "metadata": {"labels": {OWNER_LABEL: owner} if owner else {}},
        "spec": {"persistentVolumeReclaimPolicy": policy},
        "status": {"phase": phase},
    }
    assert bool(find_orphaned_volumes([volume], "present")) == is_orphaned


@pytest.mark.parametrize("nodes", [1, 2])
def test_rollback_annotation_restores_revisions_deleted_during_rollout(nodes):
    children, status = make_ready_state(nodes=nodes)
    changed = {"nodes": nodes, "args": ["--model-id=new"]}
    attempt = build_plan(children, status, **changed)
    controllers = [child for child in list_manifests(attempt) if get_kind(child) in WORKLOAD_KINDS]
    for controller in controllers:
        controller["metadata"]["generation"], controller["status"] = 2, {"observedGeneration": 2}

    after = build_plan(
        controllers, LLMServiceStatus(rollout=attempt.workload.revisions.rollout), **changed
    )
    assert (
        after.workload.revisions.last_ready_template
        == filter_by_kind(CONTROLLER_REVISION, children)[0]["data"]
    )
    assert list_written_kinds(after).count(CONTROLLER_REVISION.name) == 2
