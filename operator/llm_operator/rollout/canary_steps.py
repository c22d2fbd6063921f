"""The state machine of a canary's steps, for a service with its own pods or with a pool."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from llm_core.contracts.canary import OUTPUT_TOKEN
from llm_operator.api.canary import CanarySpec, CanaryStep
from llm_operator.api.llmservice import LLMService, PartialLLMService
from llm_operator.api.status import CanaryPhase, CanaryStatus
from llm_operator.diagnosis.result import Diagnosis, build_failed_diagnosis
from llm_operator.kube.accessors import format_timestamp
from llm_operator.manifests.canary import PROMOTE_ANNOTATION, format_promotion
from llm_operator.manifests.metadata import compute_hash
from llm_operator.rollout.canary_analysis import (
    describe_error_regression,
    describe_performance_regression,
)
from llm_operator.state.canary import CanaryTraffic

CANARY_FAILED_REASON = "CanaryFailed"
WARM_UP_DURATION = timedelta(seconds=60)
"""How long a step runs before prefill latency is compared. Moved conversations miss the cache."""
_DEFAULT_LIMITS = CanarySpec(steps=[CanaryStep(weight=0, pause_seconds=None)])
_STARTING_FIELDS = {"phase": CanaryPhase.STARTING, "step_start_time": None, "step_end_time": None}


@dataclass(frozen=True)
class CanaryObservation:
    traffic: CanaryTraffic
    capacity_percent: int
    """The new version's share of the ready capacity, rounded up. 0 if it cannot serve."""
    are_replicas_ready: bool
    """Whether the new version has the capacity that the step plans."""
    latency_measures: Sequence[str]


def start_canary(service: LLMService, version: str) -> CanaryStatus | None:
    """Return the first step of `version`, or None if the spec has no canary."""
    if (spec := service.spec.rollout.canary) is None:
        return None
    return CanaryStatus(
        id=compute_hash([version, service.metadata.generation])[:10],
        step_count=len(spec.steps),
        target_weight=spec.steps[0].weight,
    )


def suspend_canary(canary: CanaryStatus) -> CanaryStatus:
    """Send the new version no requests. The step starts again once it can serve."""
    return canary.model_copy(update={"weight": 0, **_STARTING_FIELDS})


def find_regression(
    service: PartialLLMService, canary: CanaryStatus, observation: CanaryObservation, now: datetime
) -> Diagnosis | None:
    """Return why the canary must be rolled back. A promoted canary is not analyzed."""
    if canary.phase is CanaryPhase.PROMOTING:
        return None
    # A spec that is invalid, or that awaits preflight, may have no limits for the running canary.
    spec = service.spec.rollout.canary if isinstance(service, LLMService) else None
    limits, traffic = spec or _DEFAULT_LIMITS, observation.traffic
    message = describe_error_regression(limits, traffic.stable, traffic.canary)
    if not message and (measures := _select_latency_measures(canary, observation, now)):
        message = describe_performance_regression(limits, traffic.stable, traffic.canary, measures)
    return build_failed_diagnosis(CANARY_FAILED_REASON, message) if message else None


def _select_latency_measures(
    canary: CanaryStatus, observation: CanaryObservation, now: datetime
) -> Sequence[str]:
    """Return the measures to compare, or none if performance is not comparable now."""
    # A version that gets more than its share of the load is slower through no fault of its own.
    if canary.step_start_time is None or canary.weight > observation.capacity_percent:
        return ()
    if now - datetime.fromisoformat(canary.step_start_time) >= WARM_UP_DURATION:
        return observation.latency_measures
    # A step that is shorter than the warm-up must not pass a version that hangs or decodes slowly.
    return (OUTPUT_TOKEN,) if _has_step_expired(canary, now) else ()


def _has_step_expired(canary: CanaryStatus, now: datetime) -> bool:
    return bool(canary.step_end_time and datetime.fromisoformat(canary.step_end_time) <= now)


def update_weight(canary: CanaryStatus, observation: CanaryObservation) -> CanaryStatus:
    """Raise the weight with the ready capacity, so that a resize overloads neither version."""
    capacity_percent, weight = observation.capacity_percent, canary.weight
    if canary.phase is CanaryPhase.PROMOTING:
        return canary.model_copy(update={"weight": max(weight, capacity_percent)})
    if not capacity_percent:
        return suspend_canary(canary)
    weight = 100 if observation.are_replicas_ready else max(weight, capacity_percent)
    return canary.model_copy(update={"weight": min(weight, canary.target_weight)})


def advance_step(
    service: LLMService, canary: CanaryStatus, observation: CanaryObservation, now: datetime
) -> CanaryStatus:
    """Return the next state of `canary`, whose version must be the one that `service` specifies."""
    spec = service.spec.rollout.canary
    promotion = service.metadata.annotations.get(PROMOTE_ANNOTATION)
    is_promoted = promotion == format_promotion(canary, full=True)
    if spec is None or is_promoted or canary.phase is CanaryPhase.PROMOTING:
        return _start_promotion(canary)

    canary = canary.model_copy(update={"step_count": len(spec.steps)})
    step_number = min(canary.step, len(spec.steps))
    step = spec.steps[step_number - 1]
    if (step_number, step.weight) != (canary.step, canary.target_weight):  # the steps were edited
        return _start_step(canary, step_number, step)
    if canary.step_start_time is None and not observation.are_replicas_ready:
        return canary

    canary = _update_timer(canary, step, now)
    # A router that does not report would hide the canary's errors.
    is_complete = _has_step_expired(canary, now) and observation.traffic.is_route_applied
    if not (is_complete or promotion == format_promotion(canary, full=False)):
        return canary
    if step_number == len(spec.steps):
        return _start_promotion(canary)
    return _start_step(canary, step_number + 1, spec.steps[step_number])


def _update_timer(canary: CanaryStatus, step: CanaryStep, now: datetime) -> CanaryStatus:
    start_time = canary.step_start_time or format_timestamp(now)
    phase, end_time = CanaryPhase.PAUSED, None
    if step.pause_seconds is not None:
        end = datetime.fromisoformat(start_time) + timedelta(seconds=step.pause_seconds)
        phase, end_time = CanaryPhase.RUNNING, format_timestamp(end)
    return canary.model_copy(
        update={"phase": phase, "step_start_time": start_time, "step_end_time": end_time}
    )


def _start_step(canary: CanaryStatus, step_number: int, step: CanaryStep) -> CanaryStatus:
    changes = {
        "step": step_number,
        "target_weight": step.weight,
        "weight": min(canary.weight, step.weight),
        # At 100 the stable version gets no requests, so its earlier ones are the baseline.
        "analysis_step": canary.analysis_step if step.weight == 100 else step_number,
    }
    return canary.model_copy(update=changes | _STARTING_FIELDS)


def _start_promotion(canary: CanaryStatus) -> CanaryStatus:
    return canary.model_copy(update=_STARTING_FIELDS | {"phase": CanaryPhase.PROMOTING})
