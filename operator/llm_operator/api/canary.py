"""`spec.rollout.canary`, which moves requests to a new version in steps."""

from typing import Annotated

from pydantic import Field

from llm_operator.api.schema import ApiModel, ValidationRule


class CanaryStep(ApiModel):
    weight: int = Field(ge=0, le=100)
    """The percentage of conversations that go to the new version. At 0 it gets only requests that
    name it in the x-llmservice-version header."""
    pause_seconds: Annotated[int, Field(ge=0, le=2_592_000)] | None = None
    """How long the step lasts once its replicas are ready. If unset, it lasts until `llmservice
    promote`."""


class CanarySpec(ApiModel):
    steps: list[CanaryStep] = Field(min_length=1, max_length=20)
    """The steps, in order. After the last one, the new version takes all requests."""
    max_error_increase_percent: int = Field(1, ge=0, le=100)
    """The new version is rolled back if its error rate exceeds the old one's by more than this many
    percentage points."""
    max_latency_increase_percent: int = Field(50, ge=0, le=100_000)
    """The new version is rolled back if its latency exceeds the old one's by more than this
    percentage."""


def _has_sorted_weights(canary: CanarySpec) -> bool:
    weights = [step.weight for step in canary.steps]
    return weights == sorted(weights)


ValidatedCanarySpec = Annotated[
    CanarySpec,
    ValidationRule(
        message="a step's weight must not be lower than the previous step's",
        cel="self.steps.map(step, step.weight).isSorted()",
        predicate=_has_sorted_weights,
    ),
]
