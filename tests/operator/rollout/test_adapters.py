"""A change of `spec.model.adapters` is checked, and reaches the running pods."""

import json

import msgspec
import pytest

from llm_core.sizing.report import InspectionReport
from llm_operator.kube.accessors import get_name
from llm_operator.kube.kinds import CONFIG_MAP
from llm_operator.manifests.live_adapters import (
    ADAPTER_LIST_ANNOTATION,
    ADAPTER_LIST_VOLUME_NAME,
    RESTART_GROUP_ANNOTATION,
    build_capacity_annotation,
    get_adapter_capacity,
)
from llm_operator.manifests.pinned_files import get_fingerprint
from llm_operator.manifests.volumes import ADAPTER_SOURCE_PATH
from llm_operator.rollout.adapters import build_adapter_list_objects, select_version
from llm_operator.state.observed import ObservedState
from llm_operator.state.revisions import Revisions
from tests.operator import fake_kubelet
from tests.operator.cluster_state_builders import (
    make_exited_pod,
    make_ready_pod,
    make_service,
)
from tests.operator.integration.test_preflight import finish_check
from tests.operator.manifest_builders import SERVICE_NAME
from tests.operator.rollout.test_recheck import build_report_status, run_preflight
from tests.operator.rollout.test_trial import SimulatedService
from tests.support.llmservices import wait_for_reason
from tests.support.shell import wait_for

REPORT = {"fingerprint": "0f", "base_fingerprint": "0a", "lora_rank": 8}
BASE_REPORT = {"fingerprint": "0a", "base_fingerprint": None, "lora_rank": None}
HUB = {"huggingface": {"id": "team/chat"}}


def build_model(*names, **source):
    adapters = [{"name": name, "path": f"adapters/{name}"} for name in names]
    return {**(source or {"pvc": {"claimName": "models"}}), "path": "chat", "adapters": adapters}


def start_service(*names, report=REPORT, **spec):
    llm = SimulatedService(
        **{"preflight": True, "autoscaling": None, "model": build_model(*names), **spec}
    )
    run_preflight(llm, build_report_status(**report))
    llm.reconcile(pod := make_ready_pod(llm.template))
    return llm, pod


def edit_adapters(llm, pod, *names, **report):
    llm.reconcile(pod, model=llm.spec["model"] | {"adapters": build_model(*names)["adapters"]})
    assert llm.state[1] == "Checking"
    run_preflight(llm, build_report_status(**REPORT | report), pod)


def get_planned_annotations(llm, pod):
    annotations = dict(pod["metadata"]["annotations"])
    for write in llm.plan.router_writes:
        if get_name(write.manifest) == get_name(pod):
            annotations |= write.patch["metadata"]["annotations"]
    return annotations


def read_mounted_list(pod, config_maps):
    """Return the text that the kubelet would write to the list file of `pod`."""
    (volume,) = (
        item for item in pod["spec"]["volumes"] if item["name"] == ADAPTER_LIST_VOLUME_NAME
    )
    source = volume["projected"]["sources"][0]["configMap"]
    (config_map,) = (item for item in config_maps if get_name(item) == source["name"])
    return config_map["data"][source["items"][0]["key"]]


def list_planned_config_maps(llm):
    return [write.manifest for write in llm.plan.writes if write.kind is CONFIG_MAP]


def get_published_list(llm, *other_pods):
    """Return the list of a pod that the Deployment creates after the operator has stopped."""
    llm.reconcile(*other_pods)
    return json.loads(read_mounted_list(llm.template, list_planned_config_maps(llm)))


def list_published_adapters(llm, *other_pods):
    return list(get_published_list(llm, *other_pods))


@pytest.mark.parametrize(
    ("initial_names", "initial_report"), [(["sql"], REPORT), ([], BASE_REPORT)]
)
def test_adapters_are_added_removed_and_restored_with_the_same_pods(initial_names, initial_report):
    llm, pod = start_service(*initial_names, report=initial_report)
    assert list_published_adapters(llm, pod) == initial_names
    assert "MAX_LORA_RANK" not in json.dumps(pod)
    template = llm.template
    assert get_fingerprint(template) == "0a"
    for names in (["poems", "sql"], ["poems"], [], ["sql"]):
        report = {} if names else BASE_REPORT
        edit_adapters(llm, pod, *names, **report)
        assert (llm.template, llm.state[1]) == (template, "Serving")
        assert list_published_adapters(llm, pod) == (llm.status.adapters or []) == names
        # This update makes the kubelet refresh a running pod's file.
        pod["metadata"]["annotations"] = annotations = get_planned_annotations(llm, pod)
        assert list(json.loads(annotations[ADAPTER_LIST_ANNOTATION])) == names


def test_config_map_keeps_a_list_that_the_status_has_lost():
    llm, _ = start_service("sql")
    metadata, template = make_service().metadata, llm.template
    for children, expected_names in ((list_planned_config_maps(llm), ["sql"]), ([], None)):
        objects = build_adapter_list_objects(metadata, [template], [], ObservedState(children))
        text = read_mounted_list(template, objects)
        assert (list(json.loads(text)) if text else None) == expected_names


def test_list_volume_starts_no_canary_for_a_change_of_only_the_api_keys():
    rollout = {"canary": {"steps": [{"weight": 10}]}}
    llm, pod = start_service("sql", rollout=rollout, apiKeys={"secretName": "old"})
    old_version = llm.status.rollout.version
    llm.reconcile(pod, apiKeys={"secretName": "new"})
    run_preflight(llm, build_report_status(**REPORT), pod)
    assert llm.status.rollout.version != old_version
    assert llm.status.rollout.canary is None


@pytest.mark.parametrize("is_first_spec", [False, True])
def test_rejected_adapter_leaves_the_previous_ones_serving(is_first_spec):
    llm, pod = start_service("sql")
    edit_adapters(llm, pod, "poems")
    llm.reconcile(pod, model=build_model("sql" if is_first_spec else "broken"))
    report = InspectionReport(fits=False, reason="BadModelFiles", message="It is cut short.")
    state = {"terminated": {"message": report.to_termination_message().decode()}}
    run_preflight(llm, {"containerStatuses": [{"name": "model", "state": state}]}, pod)
    assert llm.state[1:] == ("BadModelFiles", "Available")
    assert list_published_adapters(llm, pod) == llm.status.adapters == ["poems"]


@pytest.mark.parametrize("report", [{"lora_rank": 17}, {"lora_embeddings": True}])
@pytest.mark.parametrize("has_fixed_buffers", [False, True])
def test_other_lora_buffers_need_a_rollout_only_if_the_engine_cannot_restart(
    report, has_fixed_buffers
):
    llm, _ = start_service("sql")
    capacity = get_adapter_capacity(template := llm.template)
    if has_fixed_buffers:  # as in a group, or in a version that an earlier operator built
        capacity = msgspec.structs.replace(capacity, rank=16)
        template["metadata"]["annotations"] |= build_capacity_annotation(capacity)
    stored = Revisions({capacity.key: template}, llm.status.rollout)
    service = make_service(**llm.spec | {"model": build_model("big")})
    version = select_version(service, stored, llm.status.preflight.model_copy(update=report))
    assert (version != capacity.key) == has_fixed_buffers


def test_replicas_are_split_into_two_restart_groups_by_age():
    llm, pod = start_service(report=BASE_REPORT)
    pods = [make_ready_pod(llm.template, name=f"pod-{age}", age=age) for age in (90, 80, 70)]
    llm.reconcile(*pods)
    assert not any(RESTART_GROUP_ANNOTATION in get_planned_annotations(llm, pod) for pod in pods)
    edit_adapters(llm, pod, "sql")
    llm.reconcile(*pods)
    groups = [get_planned_annotations(llm, pod)[RESTART_GROUP_ANNOTATION] for pod in pods]
    assert groups == ["0", "1", "0"]


@pytest.mark.parametrize(
    ("source", "commits"), [(HUB, ["c1", "c2"]), ({"s3": {"bucket": "models"}}, [None, None])]
)
def test_downloaded_adapters_change_in_place_until_the_base_model_changes(source, commits):
    pins = {"fingerprint": None, "base_fingerprint": "0a"} if commits[0] else {}
    report = BASE_REPORT | pins | {"commit": commits[0]}
    llm, pod = start_service(
        model=build_model(**source), args=["--trust-remote-code"], report=report
    )
    template = llm.template
    edit_adapters(llm, pod, "sql", commit=commits[1], **pins)
    assert (llm.template, llm.state[1], llm.status.adapters) == (template, "Serving", ["sql"])
    assert get_published_list(llm, pod) == {"commit": commits[1], "paths": {"sql": "adapters/sql"}}
    edit_adapters(llm, pod, "poems", commit=commits[1], **pins | {"base_fingerprint": "0b"})
    assert llm.template != template


def test_adapter_of_changed_base_files_is_rolled_out_and_can_be_rolled_back():
    llm, pod = start_service("sql")
    template = llm.template
    edit_adapters(llm, pod, "big", "sql", base_fingerprint="0b")
    assert llm.template != template
    assert (list_published_adapters(llm, pod), llm.status.adapters) == (["big", "sql"], ["sql"])
    llm.reconcile(pod, make_exited_pod(crash_count=3, template=llm.template))
    assert (llm.template, llm.state[1]) == (template, "RolledBack")
    assert list_published_adapters(llm, pod) == ["sql"]
    edit_adapters(llm, pod, "poems")
    assert (llm.template, llm.state[1], llm.status.adapters) == (template, "Serving", ["poems"])


@pytest.mark.parametrize(
    ("names", "spec", "report"),
    [
        ([], {"envFrom": [{"configMapRef": {"name": "settings"}}]}, BASE_REPORT),
        ([], {"args": ["--trust-remote-code"]}, BASE_REPORT),
        (["sql"], {"image": "r.example/angel-vllm:0.1"}, REPORT),
        (["sql"], {"args": ["--trust-remote-code"]}, REPORT),
        (["sql"], {"command": ["serve"]}, REPORT),
    ],
)
def test_pods_with_fixed_adapters_are_replaced(names, spec, report):
    llm, pod = start_service(*names, report=report, **spec)
    template = llm.template
    assert (llm.status.adapters or [], llm.status.adapter_sets) == (names, None)
    assert ADAPTER_SOURCE_PATH not in json.dumps(template)
    edit_adapters(llm, pod, "poems")
    assert llm.template != template


def test_operator_updates_the_adapters_of_a_running_pod(kubectl):
    def apply(*names):
        service = fake_kubelet.build_minimal_service(preflight=True, model=build_model(*names))
        kubectl.apply(service)
        report = REPORT if names else BASE_REPORT
        finish_check(kubectl, InspectionReport(fits=True, reason="Fits", message="", **report))

    def list_mounted_adapters():
        config_maps = kubectl.list_objects("configmaps")
        return json.loads(read_mounted_list(kubectl.get("pod", pod), config_maps))

    apply()
    pod = fake_kubelet.start_pod(kubectl)
    wait_for_reason(kubectl, SERVICE_NAME, "Serving")
    assert list_mounted_adapters() == {}
    wait_for("the Job's deletion", lambda: not kubectl.list_objects("jobs"))
    apply("poems")
    wait_for_reason(kubectl, SERVICE_NAME, "Serving")
    assert list_mounted_adapters() == {"poems": "/data/adapter-source/adapters/poems"}
    assert kubectl.get("llm", SERVICE_NAME)["status"]["adapters"] == ["poems"]
    assert fake_kubelet.list_pod_names(kubectl) == [pod]


def test_pod_with_the_sidecar_is_admitted_under_a_quota_and_a_limit_range(kubectl):
    limit = {"type": "Container", "min": {"cpu": "50m", "memory": "64Mi"}}
    limit_range = {"apiVersion": "v1", "kind": "LimitRange", "metadata": {"name": "minimum"}}
    kubectl.create(limit_range | {"spec": {"limits": [limit]}})
    kubectl.create_quota("compute", "requests.cpu=100,requests.memory=1Ti")
    report = {"fingerprint": None, "base_fingerprint": "0a", "commit": "c1"}
    llm, _ = start_service(model=build_model(**HUB), report=report)
    assert llm.template["spec"]["containers"][-1]["name"] == "sync-adapters"
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "model"}}
    kubectl.apply(pod | {"spec": llm.template["spec"]}, "--dry-run=server")
