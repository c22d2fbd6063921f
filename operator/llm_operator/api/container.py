"""The Kubernetes container fields that an LLMService passes through to its pods."""

from typing import Annotated, get_args

from pydantic import Field, StringConstraints, WithJsonSchema

from llm_core.settings.table import SETTING_INFO, Settings
from llm_operator.api.schema import (
    ApiModel,
    ObjectName,
    SecretKey,
    ValidationRule,
    require_exactly_one,
)

_QUANTITY_PATTERN = r"^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$"

Quantity = Annotated[
    Annotated[int, Field(ge=0)] | Annotated[str, StringConstraints(pattern=_QUANTITY_PATTERN)],
    WithJsonSchema(
        {"x-kubernetes-int-or-string": True, "pattern": _QUANTITY_PATTERN, "minimum": 0}
    ),
]
_FieldPath = Annotated[str, StringConstraints(min_length=1, max_length=253)]
_EnvVarName = Annotated[str, StringConstraints(max_length=253, pattern="^[ -<>-~]+$")]


class ObjectReference(ApiModel):
    name: ObjectName
    """The object's name, in the service's namespace."""
    optional: bool | None = None
    """Whether pods may start without it."""


class KeySelector(ObjectReference):
    key: SecretKey
    """The key to read."""


class ObjectFieldSelector(ApiModel):
    field_path: _FieldPath
    """The pod's field, such as metadata.name."""


class ResourceFieldSelector(ApiModel):
    resource: _FieldPath
    """The container's resource, such as limits.cpu."""
    divisor: Quantity | None = None
    """The value's unit. Defaults to 1."""


class EnvVarSource(ApiModel):
    secret_key_ref: KeySelector | None = None
    """A key of a Secret. The kubelet reads it; the operator cannot."""
    config_map_key_ref: KeySelector | None = None
    """A key of a ConfigMap."""
    field_ref: ObjectFieldSelector | None = None
    """A field of the pod."""
    resource_field_ref: ResourceFieldSelector | None = None
    """A request or limit of the container."""


class _EnvVar(ApiModel):
    name: _EnvVarName
    """The variable's name."""
    value: str | None = None
    """The value. Quote numbers."""
    value_from: (
        Annotated[
            EnvVarSource,
            require_exactly_one(
                "secret_key_ref", "config_map_key_ref", "field_ref", "resource_field_ref"
            ),
        ]
        | None
    ) = None
    """A source for the value."""


class _EnvFromSource(ApiModel):
    secret_ref: ObjectReference | None = None
    """A Secret whose keys all become variables."""
    config_map_ref: ObjectReference | None = None
    """A ConfigMap whose keys all become variables."""
    prefix: str | None = None
    """A prefix for each variable's name."""


def _build_enum_setting_rule(setting: str) -> ValidationRule:
    """Restrict `setting` to its enum values.

    An empty value counts as unset, and only the kubelet can resolve a `$(REFERENCE)`.
    """
    name = SETTING_INFO[setting].env_var
    values = get_args(Settings.model_fields[setting].annotation)
    return ValidationRule(
        message=f"{name} must be {', '.join(values[:-1])} or {values[-1]}",
        cel=f"self.name != '{name}' || !has(self.value) || self.value in {['', *values]} "
        "|| self.value.startsWith('$(')",
        predicate=lambda variable: (
            variable.name != name
            or variable.value in (None, "", *values)
            or variable.value.startswith("$(")
        ),
    )


EnvVar = Annotated[
    _EnvVar,
    ValidationRule(
        message="set value or valueFrom, not both",
        cel="!(has(self.value) && has(self.valueFrom))",
        predicate=lambda variable: variable.value is None or variable.value_from is None,
    ),
    _build_enum_setting_rule("quantization"),
]
EnvFromSource = Annotated[_EnvFromSource, require_exactly_one("secret_ref", "config_map_ref")]


class ResourceRequirements(ApiModel):
    requests: dict[str, Quantity] | None = None
    """Resource requests for each pod."""
    limits: dict[str, Quantity] | None = None
    """Resource limits for each pod."""
