"""Canaries of a pooled service, as sequences of plans and statuses."""

from datetime import timedelta

import pytest

from llm_core.contracts.canary import CanaryReport, LogMoments, VersionStatistics
from llm_core.contracts.pool_routes import LoadResult, RouteReport, parse_route
from llm_operator.api.llmpool import LLMPool
from llm_operator.api.status import LLMServiceStatus
from llm_operator.controller.pooled_plan import build_pooled_plan
from llm_operator.manifests.canary import PROMOTE_ANNOTATION, format_promotion
from llm_operator.state.observed import ObservedState
from llm_operator.state.pool import PoolState
from llm_operator.status.pool import build_pooled_service_status
from tests.operator.cluster_state_builders import CONFIG, NOW, format_time_ago
from tests.operator.manifest_builders import PVC_SOURCE, SERVICE_NAME, parse_unresolved_service
from tests.support.llmservices import build_pool, build_pooled_service

ROLLOUT = {"canary": {"steps": [{"weight": 10, "pauseSeconds": 600}, {"weight": 50}]}}
AVAILABLE = {"type": "Available", "status": "True", "reason": "", "message": ""} | {
    "observedGeneration": 1,
    "lastTransitionTime": format_time_ago(0),
}


class SimulatedPooledService:
    """Its router applies each route at once, and reports the candidate's trial."""

    def __init__(self):
        self.spec = {"preflight": False, "rollout": ROLLOUT, "model": {"path": "v1"}}
        self.status, self.route, self.now, self.annotations = LLMServiceStatus(), None, NOW, {}
        self.pool_version, self.statistics, self.trial_error = "first", (), None
        self.run()

    def run(self, seconds=0, **changes):
        self.now += timedelta(seconds=seconds)
        self.spec |= changes
        for _ in range(6):
            resource = build_pooled_service(SERVICE_NAME, "a10", "", **self.spec)
            resource["metadata"]["annotations"] = self.annotations
            service = parse_unresolved_service(resource).model_copy(update={"status": self.status})
            pool = self._build_pool_state()
            plan = build_pooled_plan(service, pool, 10_000, ObservedState(), CONFIG, self.now)
            manifests = (write.manifest for write in plan.writes if write.kind.name == "Service")
            self.route = parse_route(next(manifests)["metadata"]["annotations"])
            self.status = build_pooled_service_status(
                service,
                pool.pool,
                diagnosis=plan.diagnosis,
                availability=plan.availability,
                route_acceptance=None,
                preflight=plan.preflight,
                rollout=plan.rollout,
                now=self.now,
            )

    @property
    def state(self):
        """The reason, the model that the route serves, and the canary's weight."""
        assert self.route.serving.version == self.status.ready_model.version
        weight = self.route.canary and self.route.canary.weight
        return self.status.get_condition("Ready").reason, self.status.model, weight

    def _build_pool_state(self):
        rollout = {"version": self.pool_version, "strategy": "Auto"}
        status = {"rollout": rollout, "readyReplicas": 1, "conditions": [AVAILABLE]}
        pool = LLMPool.model_validate(build_pool("a10", storage=PVC_SOURCE) | {"status": status})
        if not (route := self.route):
            return PoolState(pool, [])
        trial = route.candidate and LoadResult(route.candidate.version, self.trial_error)
        reports = [{SERVICE_NAME: RouteReport(route.digest, (trial,) if trial else ())}]
        if not (canary := route.canary):
            return PoolState(pool, reports)
        canary_report = CanaryReport(canary.digest, canary.analysis_id, *self.statistics)
        return PoolState(pool, reports, {SERVICE_NAME: [canary_report]})


@pytest.fixture
def llm():
    """A service in the first step of a canary from v1 to v2."""
    simulated = SimulatedPooledService()
    simulated.run(model={"path": "v2"})
    assert simulated.state == ("Canary", "v1", 10)
    return simulated


def test_steps_end_by_timer_and_promotion(llm):
    llm.run(seconds=600)
    assert llm.state == ("CanaryPaused", "v1", 50)
    assert [(item.model, item.weight) for item in llm.status.versions] == [("v1", 50), ("v2", 50)]
    llm.annotations = {PROMOTE_ANNOTATION: format_promotion(llm.status.rollout.canary, full=False)}
    llm.run()
    assert llm.state == ("Serving", "v2", None)
    assert (llm.route.candidate, llm.status.versions) == (None, None)


def test_errors_roll_back_and_new_pool_pods_do_not_repeat_the_canary(llm):
    llm.statistics = VersionStatistics(100), VersionStatistics(30, errors=30)
    llm.run()
    llm.pool_version, llm.statistics = "second", ()
    llm.run()
    assert (*llm.state, llm.route.candidate) == ("RolledBack", "v1", None, None)
    assert llm.status.last_failure.reason == "CanaryFailed"


@pytest.mark.parametrize(("measure", "expected"), [("ttft", "Canary"), ("tpot", "RolledBack")])
def test_only_latency_that_excludes_swaps_rolls_back(llm, measure, expected):
    llm.statistics = [
        VersionStatistics(100, latency={f"{measure}/0": moments})
        for moments in (LogMoments(100, 0, 1), LogMoments(100, 100, 101))
    ]
    llm.run(seconds=60)
    assert llm.state[0] == expected


def test_step_restarts_after_an_invalid_spec(llm):
    llm.run(env=[{"name": "TP", "value": "2"}])
    assert llm.state == ("InvalidSpec", "v1", None)
    llm.run(seconds=600, env=[])
    assert llm.state == ("Canary", "v1", 10)


def test_revert_ends_the_canary_and_the_same_model_needs_none(llm):
    llm.run(model={"path": "v1"})
    assert llm.state == ("Serving", "v1", None)
    llm.run(restartedAt="now")
    assert llm.state == ("Serving", "v1", None)


def test_failed_trial_gets_no_requests(llm):
    llm.trial_error = "out of memory"
    llm.run(model={"path": "v3"})
    assert llm.state == ("RolledBack", "v1", None)
