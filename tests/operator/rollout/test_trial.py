"""Trials of new versions at zero replicas, as sequences of plans and statuses."""

from datetime import timedelta

import pytest

from llm_core.contracts.router_contract import DemandRecord, get_demand_annotation_key
from llm_operator.api.status import LLMServiceStatus
from llm_operator.controller.outcome import evaluate_outcome
from llm_operator.controller.plan import build_reconcile_plan
from llm_operator.kube.accessors import get_name
from llm_operator.kube.kinds import CONTROLLER_REVISION, DEPLOYMENT, LLM_SERVICE, get_kind
from llm_operator.manifests.metadata import MODEL_COMPONENT
from llm_operator.rollout.progress import TRIAL_SCHEDULING_TIMEOUT
from llm_operator.state.observed import ObservedState
from llm_operator.status.builder import build_status
from tests.operator.cluster_state_builders import (
    CONFIG,
    INSUFFICIENT_GPU_MESSAGE,
    NOW,
    ROUTER_TEMPLATE,
    make_exited_pod,
    make_pod,
    make_ready_pod,
    make_routing_objects,
    make_service,
    make_unschedulable_pod,
)
from tests.operator.health_checks import HEALTHY, assess_health

POLICY = {"minReplicas": 0, "maxReplicas": 8, "idleSeconds": 600}
CHANGE = {"args": ["--model-id=new"]}
SCHEDULING_SECONDS = TRIAL_SCHEDULING_TIMEOUT.total_seconds()


class SimulatedService:
    """Stores the Deployment, revisions and status between reconciles."""

    def __init__(self, **spec):
        self.spec = {"preflight": False, "router": {}, "autoscaling": POLICY, **spec}
        self.status, self.children, self.records, self.now = LLMServiceStatus(), {}, {}, NOW
        self.reconcile()

    def reconcile(self, *pods, seconds=0, requests=None, **changes):
        self.now += timedelta(seconds=seconds)
        self.spec |= changes
        if requests is not None:
            self.records = {
                get_demand_annotation_key("router"): DemandRecord(requests, self.now).to_json()
            }
        pods = [make_ready_pod(ROUTER_TEMPLATE, name="router"), *pods]
        for _ in range(3):  # a decision is stored, then applied, then reported
            stored = make_service(**self.spec).model_copy(update={"status": self.status})
            observed = ObservedState(
                [*make_routing_objects(self.records), *self.children.values()], pods
            )
            self.plan = plan = build_reconcile_plan(stored, observed, CONFIG, self.now)
            for write in plan.writes:
                if write.kind in (DEPLOYMENT, CONTROLLER_REVISION):
                    write.manifest["metadata"]["generation"] = 1
                    self.children[get_name(write.manifest)] = write.manifest
            status = build_status(evaluate_outcome(plan), CONFIG)
            self.status = LLMServiceStatus.model_validate(status.to_manifest())

    @property
    def deployment(self):
        return ObservedState(list(self.children.values())).get_deployment(MODEL_COMPONENT)["spec"]

    @property
    def template(self):
        return self.deployment["template"]

    @property
    def state(self):
        true_conditions = [
            condition.type for condition in self.status.conditions if condition.status == "True"
        ]
        reason = self.status.get_condition("Ready").reason
        return self.deployment["replicas"], reason, " ".join(true_conditions)


IDLE = (0, "WillWake", "Ready Available")
DEFERRED = (0, "TrialDeferred", "Available")


@pytest.fixture
def llm():
    """A service that has served and is at zero."""
    simulated = SimulatedService()
    simulated.reconcile(make_ready_pod(simulated.template))
    simulated.reconcile(make_ready_pod(simulated.template), seconds=600)
    simulated.reconcile()
    assert simulated.state == IDLE
    return simulated


def defer_trial(llm):
    pending_pod = make_unschedulable_pod(INSUFFICIENT_GPU_MESSAGE, llm.template)
    llm.reconcile(pending_pod, seconds=SCHEDULING_SECONDS - 1)
    assert llm.state[:2] == (1, "GpusTaken")
    llm.reconcile(pending_pod, seconds=1)
    assert llm.state == DEFERRED


def test_idle_service_is_healthy_for_argo_cd_and_flux(llm):
    resource = {"metadata": {"generation": 1}, "status": llm.status.to_manifest()}
    assert assess_health(LLM_SERVICE.type_meta | resource) == HEALTHY


def test_change_at_zero_is_ready_only_after_its_trial(llm):
    llm.reconcile(**CHANGE)
    llm.reconcile(make_pod(llm.template), seconds=900)
    assert llm.state == (1, "Starting", "Available Progressing")
    llm.reconcile(make_ready_pod(llm.template))
    assert llm.state == IDLE
    assert llm.status.rollout.ready_version == llm.status.rollout.version


def test_failed_trial_is_rolled_back_at_zero(llm):
    previous = llm.template
    llm.reconcile(**CHANGE)
    llm.reconcile(make_exited_pod(crash_count=2, template=llm.template))
    assert llm.state[:2] == (1, "Crashed")
    llm.reconcile(make_exited_pod(crash_count=3, template=llm.template))
    assert (llm.state, llm.template) == ((0, "RolledBack", "Available"), previous)


def test_request_during_trial_keeps_the_replica(llm):
    llm.reconcile(**CHANGE)
    llm.reconcile(make_ready_pod(llm.template), requests=1)
    assert llm.state == (1, "Serving", "Ready Available")


def test_new_service_without_free_gpu_holds_no_pod_until_requested():
    llm = SimulatedService()
    defer_trial(llm)
    llm.reconcile(seconds=86_400)
    assert llm.state == DEFERRED
    assert "GpusTaken" in llm.status.get_condition("Ready").message

    llm.reconcile(requests=1)
    llm.reconcile(make_unschedulable_pod(INSUFFICIENT_GPU_MESSAGE, llm.template), seconds=900)
    assert llm.state[:2] == (1, "GpusTaken")
    llm.reconcile(make_ready_pod(llm.template))
    assert (llm.state[:2], llm.status.rollout.trial_deferred) == ((1, "Serving"), None)


def test_pending_pod_stays_with_min_replicas_above_zero():
    llm = SimulatedService(autoscaling=POLICY | {"minReplicas": 1})
    llm.reconcile(make_unschedulable_pod(INSUFFICIENT_GPU_MESSAGE, llm.template), seconds=900)
    assert llm.state[:2] == (1, "GpusTaken")


def test_pending_pod_is_removed_when_demand_expires(llm):
    llm.reconcile(requests=0)
    llm.reconcile(make_unschedulable_pod(INSUFFICIENT_GPU_MESSAGE, llm.template), seconds=599)
    assert llm.state[:2] == (1, "GpusTaken")
    llm.reconcile(make_unschedulable_pod(INSUFFICIENT_GPU_MESSAGE, llm.template), seconds=1)
    assert llm.state == IDLE


def test_restart_repeats_a_deferred_trial(llm):
    llm.reconcile(**CHANGE)
    defer_trial(llm)
    llm.reconcile(restartedAt="2026-01-02T00:00:00Z")
    assert llm.state[:2] == (1, "Starting")


@pytest.mark.parametrize("strategy", ["Auto", "Surge"])
def test_first_exit_restores_previous_version_for_waiting_request(llm, strategy):
    previous = llm.template
    llm.reconcile(**CHANGE, rollout={"strategy": strategy})
    defer_trial(llm)
    llm.reconcile(requests=1)
    llm.reconcile(make_exited_pod(template=llm.template))
    assert (llm.state[:2], llm.template) == ((1, "RolledBack"), previous)
    assert llm.deployment["strategy"]["rollingUpdate"]["maxUnavailable"] == 1


def test_reverting_an_untried_change_starts_no_pod(llm):
    llm.reconcile(**CHANGE)
    llm.reconcile(args=[])
    assert llm.state == IDLE


def test_rejected_trial_does_not_start_previous_version(llm):
    changed = make_service(**llm.spec | CHANGE).model_copy(update={"status": llm.status})
    plan = build_reconcile_plan(changed, llm.plan.workload.observed, CONFIG, llm.now)
    assert DEPLOYMENT in [get_kind(write.manifest) for write in plan.writes]
    assert plan.last_ready_scale_writes == []


def test_stopped_service_starts_no_trial():
    llm = SimulatedService(autoscaling=None, replicas=0)
    llm.reconcile(**CHANGE)
    assert llm.state[:2] == (0, "ScaledToZero")


def test_operator_upgrade_starts_no_trial(llm):
    llm.reconcile(**CHANGE)
    stored = llm.status.to_manifest()
    del stored["rollout"]["needsTrial"]
    llm.status = LLMServiceStatus.model_validate(stored)
    llm.reconcile()
    assert llm.state == IDLE
