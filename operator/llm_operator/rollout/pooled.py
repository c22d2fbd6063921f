"""The rollout of a pooled service: a new version serves once a trial load has succeeded.

With a canary, the steps follow the trial. As for pods, the next state is stored in the status
before a route acts on it.
"""

from dataclasses import dataclass, field, replace
from datetime import datetime

from llm_core.contracts.canary import OUTPUT_TOKEN
from llm_core.contracts.pool_routes import LoadResult
from llm_core.model_files.fingerprint import parse_mismatch
from llm_operator.api.llmservice import LLMService
from llm_operator.api.spec import RolloutStrategy
from llm_operator.api.status import (
    CanaryPhase,
    FailureRecord,
    FileChange,
    LLMServiceStatus,
    PooledModelStatus,
    RolloutStatus,
)
from llm_operator.diagnosis.pooled import build_load_failure
from llm_operator.diagnosis.result import Diagnosis
from llm_operator.kube.accessors import format_timestamp
from llm_operator.manifests.canary import build_canary_route
from llm_operator.rollout.canary_steps import (
    CANARY_FAILED_REASON,
    CanaryObservation,
    advance_step,
    find_regression,
    start_canary,
    suspend_canary,
    update_weight,
)
from llm_operator.rollout.file_changes import record_file_change
from llm_operator.state.canary import CanaryTraffic, sum_canary_reports
from llm_operator.state.pool import PoolState


@dataclass(frozen=True)
class PooledRollout:
    status: RolloutStatus | None
    ready_model: PooledModelStatus | None
    file_change: FileChange | None
    candidate: PooledModelStatus | None = None
    """The version that awaits its trial load, or is the canary."""
    serving_error: str | None = None
    """Why the ready version no longer loads."""
    canary_traffic: CanaryTraffic = field(default_factory=CanaryTraffic)

    @property
    def failure(self) -> FailureRecord | None:
        """Why the newest version failed its trial load or its canary."""
        return self.status.rolled_back if self.status else None


def load_pooled_rollout(status: LLMServiceStatus) -> PooledRollout:
    return PooledRollout(_suspend_rollout(status.rollout), status.ready_model, status.file_change)


def evaluate_pooled_rollout(
    service: LLMService, desired: PooledModelStatus | None, pool: PoolState, now: datetime
) -> PooledRollout:
    """Return the next state. `desired` is None while preflight blocks the spec's version."""
    name, stored = service.metadata.name, service.status
    rollout, ready_model = stored.rollout, stored.ready_model
    serving_result = pool.find_load_result(name, ready_model.version) if ready_model else None
    trial_result = candidate = None
    if desired:
        rollout = _start_rollout(desired.version, stored)
        # The failed trial may have run on an outdated pod. Its result must leave the reports first.
        has_new_pods = rollout.pool_version != pool.ready_version
        # Only a trial is repeated, since a canary would fail requests again.
        is_retryable = not rollout.rolled_back or rollout.rolled_back.reason != CANARY_FAILED_REASON
        if has_new_pods and is_retryable and not pool.find_load_result(name, desired.version):
            rollout = rollout.model_copy(update={"rolled_back": None, "pool_version": None})
        if rollout.version != rollout.ready_version and not rollout.rolled_back:
            candidate, trial_result = desired, pool.find_load_result(name, desired.version)

    file_change = stored.file_change
    if fingerprint := _find_mismatch(trial_result) or _find_mismatch(serving_result):
        file_change = record_file_change(service, fingerprint, rollout)
    serving_error = serving_result.error if serving_result else None
    route, reports = build_canary_route(rollout), pool.canary_reports.get(name, ())
    traffic = sum_canary_reports(route, reports) if route else CanaryTraffic()
    state = PooledRollout(rollout, ready_model, file_change, candidate, serving_error, traffic)
    if not (rollout and trial_result and file_change == stored.file_change):
        return replace(state, status=_suspend_rollout(rollout))
    if trial_result.error is not None:
        return _roll_back(state, build_load_failure(trial_result.error), pool, now)
    return _advance_loaded_candidate(service, state, pool, now)


def _advance_loaded_candidate(
    service: LLMService, state: PooledRollout, pool: PoolState, now: datetime
) -> PooledRollout:
    rollout, ready_model, candidate = state.status, state.ready_model, state.candidate
    assert rollout
    assert candidate
    if canary := rollout.canary:
        observation = _observe_canary(state.canary_traffic)
        if regression := find_regression(service, canary, observation, now):
            return _roll_back(state, regression, pool, now)
        canary = advance_step(service, update_weight(canary, observation), observation, now)
    # There is nothing to compare if the ready version is the same model, or no longer loads.
    elif ready_model and ready_model.descriptor != candidate.descriptor and not state.serving_error:
        canary = start_canary(service, rollout.version)
    if canary and canary.phase is not CanaryPhase.PROMOTING:
        return replace(state, status=rollout.model_copy(update={"canary": canary}))
    rollout = rollout.model_copy(update={"ready_version": rollout.version, "canary": None})
    return replace(state, status=rollout, ready_model=candidate, serving_error=None)


def _roll_back(
    state: PooledRollout, cause: Diagnosis, pool: PoolState, now: datetime
) -> PooledRollout:
    assert state.status
    failure = cause.to_failure(format_timestamp(now))
    changes = {"rolled_back": failure, "pool_version": pool.ready_version, "canary": None}
    return replace(state, status=state.status.model_copy(update=changes), candidate=None)


def _observe_canary(traffic: CanaryTraffic) -> CanaryObservation:
    """Any of the pool's pods can serve either version, so a canary never lacks capacity."""
    return CanaryObservation(
        traffic,
        capacity_percent=100,
        are_replicas_ready=True,
        # The other measures include the wait for a swap, which the rarer version meets more often.
        latency_measures=(OUTPUT_TOKEN,),
    )


def _suspend_rollout(rollout: RolloutStatus | None) -> RolloutStatus | None:
    if not (rollout and rollout.canary):
        return rollout
    return rollout.model_copy(update={"canary": suspend_canary(rollout.canary)})


def _start_rollout(version: str, stored: LLMServiceStatus) -> RolloutStatus:
    ready_version = stored.ready_model.version if stored.ready_model else None
    if stored.rollout and stored.rollout.version == version:
        return stored.rollout.model_copy(update={"ready_version": ready_version})
    return RolloutStatus(
        version=version, strategy=RolloutStrategy.AUTO, ready_version=ready_version
    )


def _find_mismatch(result: LoadResult | None) -> str | None:
    return parse_mismatch(result.error) if result and result.error else None
