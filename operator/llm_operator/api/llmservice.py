"""The top-level LLMService model and its root validation rules."""

import re
from typing import Annotated

from pydantic import ConfigDict, Field, TypeAdapter

from llm_operator.api.schema import SERVICE_NAME_PATTERN, ApiModel, ValidationRule
from llm_operator.api.spec import ValidatedSpec
from llm_operator.api.status import LLMServiceStatus
from llm_operator.kube.kinds import LLM_POOL, LLM_SERVICE, Kind

# CEL can read metadata.name only at the root of the schema.
NAME_RULE = ValidationRule(
    message="the name becomes a Service's name: use up to 63 lower-case letters, digits and '-', "
    "starting with a letter",
    cel=f"self.metadata.name.matches('{SERVICE_NAME_PATTERN}')",
    predicate=lambda service: re.fullmatch(SERVICE_NAME_PATTERN, service.metadata.name),
)
_CEL_FALLBACK = "self.spec.router.fallback"
_NO_SELF_FALLBACK_RULE = ValidationRule(
    message="a service cannot be its own fallback; change spec.router.fallback.service",
    cel=f"!has({_CEL_FALLBACK}) || !has({_CEL_FALLBACK}.service) "
    f"|| {_CEL_FALLBACK}.service != self.metadata.name",
    predicate=lambda service: (
        (fallback := service.spec.router.fallback) is None
        or fallback.service != service.metadata.name
    ),
)


class ObjectMeta(ApiModel):
    model_config = ConfigDict(extra="ignore")

    name: str
    namespace: str = "default"
    uid: str = ""
    generation: int = 1
    annotations: dict[str, str] = Field({})

    @property
    def owner(self) -> tuple[Kind, str]:
        """The kind and name of the resource that owns the children and stores the status."""
        return LLM_SERVICE, self.name

    @property
    def is_pool(self) -> bool:
        return self.owner[0] is LLM_POOL


class PartialLLMService(ApiModel):
    """The metadata and status of a service, which parse even if its spec is invalid."""

    model_config = ConfigDict(extra="ignore")

    metadata: ObjectMeta
    status: LLMServiceStatus = LLMServiceStatus()
    """The last observed state."""


class LLMService(PartialLLMService):
    """A model directory served as an OpenAI-compatible endpoint."""

    spec: ValidatedSpec
    """The model and its desired deployment."""


LLM_SERVICE_VALIDATOR = TypeAdapter[LLMService](
    Annotated[LLMService, NAME_RULE, _NO_SELF_FALLBACK_RULE]
)
"""Enforces the same rules as the API server."""
