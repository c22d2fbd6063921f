"""Describes the normal transitions between two statuses: rollouts, scaling and readiness."""

from collections.abc import Iterator

from llm_operator.api.status import (
    ROUTE_ACCEPTED_CONDITION,
    CanaryPhase,
    CanaryStatus,
    Condition,
    LLMServiceStatus,
    Phase,
    RolloutStatus,
)

type Transition = tuple[str, str]
"""The reason and message of a Normal Event."""


def iter_transitions(previous: LLMServiceStatus, current: LLMServiceStatus) -> Iterator[Transition]:
    if current.rollout:
        yield from _iter_rollout_transitions(previous.rollout, current.rollout)
    # A pooled service has no scale time, so that only its pool reports the pool's replicas.
    if current.last_scale_time:
        yield from _iter_scale_transitions(previous.desired_replicas, current.desired_replicas)
    yield from _iter_readiness_transitions(previous, current)


def _iter_rollout_transitions(
    previous: RolloutStatus | None, current: RolloutStatus
) -> Iterator[Transition]:
    version, ready_version = current.version, current.ready_version
    was_in_progress = previous and previous.version == version and _is_in_progress(previous)
    if _is_in_progress(current) and not was_in_progress:
        replacement = f", to replace {ready_version}" if ready_version else ""
        yield "RolloutStarted", f"Version {version} is rolling out{replacement}."
    if current.canary:
        yield from _iter_canary_transitions(previous.canary if previous else None, current.canary)
    if ready_version and ready_version != (previous and previous.ready_version):
        yield "RolloutCompleted", f"Version {ready_version} is ready, and no other serves."
    elif previous and previous.version != version == ready_version:
        message = f"The spec is that of version {version} again, so {previous.version} is removed."
        yield "RolloutReverted", message


def _iter_canary_transitions(
    previous: CanaryStatus | None, current: CanaryStatus
) -> Iterator[Transition]:
    is_same_step = previous and (previous.id, previous.step) == (current.id, current.step)
    previous_phase = previous.phase if previous and is_same_step else None
    step = f"Step {current.step} of {current.step_count}"
    if current.phase is CanaryPhase.PROMOTING:
        if previous_phase is not CanaryPhase.PROMOTING:
            yield "CanaryPromoted", "The canary's steps have ended. It replaces the old version."
    elif not is_same_step:
        yield "CanaryStepStarted", f"{step} has the weight {current.target_weight}."
    if current.phase is CanaryPhase.PAUSED and previous_phase is not CanaryPhase.PAUSED:
        yield "CanaryPaused", f"{step} waits for `llmservice promote`."


def _is_in_progress(rollout: RolloutStatus) -> bool:
    return rollout.version != rollout.ready_version and not rollout.rolled_back


def _iter_scale_transitions(previous: int | None, current: int | None) -> Iterator[Transition]:
    if previous is not None and current is not None and previous != current:
        reason = "ScaledUp" if current > previous else "ScaledDown"
        yield reason, f"The desired replica count changed from {previous} to {current}."


def _iter_readiness_transitions(
    previous: LLMServiceStatus, current: LLMServiceStatus
) -> Iterator[Transition]:
    for condition_type in ("Ready", ROUTE_ACCEPTED_CONDITION):
        condition = current.get_condition(condition_type)
        was_true = _is_true(previous.get_condition(condition_type))
        if condition and _is_true(condition) and not was_true:
            yield condition_type, condition.message
    ready = current.get_condition("Ready")
    # A failure has a Warning instead.
    is_expected = current.phase in (Phase.STARTING, Phase.STOPPED)
    if ready and is_expected and _is_true(previous.get_condition("Ready")):
        yield "NotReady", ready.message


def _is_true(condition: Condition | None) -> bool:
    return condition is not None and condition.status == "True"
