"""Base models, validation rules and constrained string types for the resource.

The string patterns ensure that an accepted value is also valid in the generated objects.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    GetJsonSchemaHandler,
    StringConstraints,
)
from pydantic.alias_generators import to_camel
from pydantic.json_schema import JsonSchemaValue
from pydantic_core import CoreSchema, PydanticCustomError, ValidationError, core_schema

from llm_operator.kube.kinds import KubeObject


class ApiModel(BaseModel):
    """Serialized in camelCase. A field's docstring is its `kubectl explain` description."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        use_attribute_docstrings=True,
        extra="forbid",
        frozen=True,
    )

    def to_manifest(self) -> KubeObject:
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)


class StatusModel(ApiModel):
    # After a downgrade, the stored status may have fields that this version does not know.
    model_config = ConfigDict(extra="ignore")


@dataclass(frozen=True)
class ValidationRule:
    """A rule that the API server (as CEL) and pydantic both enforce, with the same message."""

    message: str
    cel: str
    predicate: Callable[[Any], object]

    def __get_pydantic_core_schema__(
        self, source: type, handler: GetCoreSchemaHandler
    ) -> CoreSchema:
        return core_schema.no_info_after_validator_function(self._validate, handler(source))

    def __get_pydantic_json_schema__(
        self, schema: CoreSchema, handler: GetJsonSchemaHandler
    ) -> JsonSchemaValue:
        json_schema = handler(schema)
        rules = [*json_schema.get("x-kubernetes-validations", []), self.cel_validation]
        return {**json_schema, "x-kubernetes-validations": rules}

    @property
    def cel_validation(self) -> KubeObject:
        return {"rule": self.cel, "message": self.message}

    def _validate(self, value: object) -> object:
        if not self.predicate(value):
            raise PydanticCustomError("rule", self.message)
        return value


def require_exactly_one(*fields: str, allow_none: bool = False) -> ValidationRule:
    """With `allow_none`, another rule must cover the case in which no field is set."""
    names = [to_camel(field) for field in fields]
    presence = f"[{', '.join(f'has(self.{name})' for name in names)}]"
    allowed_counts = (0, 1) if allow_none else (1,)
    return ValidationRule(
        message=f"set exactly one of {', '.join(names[:-1])} and {names[-1]}",
        cel=f"size({presence}.filter(given, given)) <= 1"
        if allow_none
        else f"{presence}.exists_one(given, given)",
        predicate=lambda model: (
            sum(getattr(model, field) is not None for field in fields) in allowed_counts
        ),
    )


def build_list_map_extensions(field: str) -> KubeObject:
    """Return the schema extensions for a list whose items have the unique key `field`."""
    return {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": [field]}


def format_validation_error(error: ValidationError) -> str:
    """Return one line that names each invalid field."""
    return "; ".join(
        f"{'.'.join(map(str, detail['loc'])) or 'the top level'}: {detail['msg']}"
        for detail in error.errors()
    )


_DNS_LABEL_PATTERN = "[a-z0-9]([-a-z0-9]*[a-z0-9])?"
DNS_NAME_PATTERN = rf"{_DNS_LABEL_PATTERN}(\.{_DNS_LABEL_PATTERN})*"
_QUALIFIED_NAME_PATTERN = "[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
_METADATA_KEY_PATTERN = (
    f"^({_DNS_LABEL_PATTERN}([.]{_DNS_LABEL_PATTERN})*/)?{_QUALIFIED_NAME_PATTERN}$"
)
SERVICE_NAME_PATTERN = "^[a-z]([-a-z0-9]{0,61}[a-z0-9])?$"

ServiceName = Annotated[str, StringConstraints(max_length=63, pattern=SERVICE_NAME_PATTERN)]
ObjectName = Annotated[str, StringConstraints(max_length=253, pattern=f"^{DNS_NAME_PATTERN}$")]
SecretKey = Annotated[
    str, StringConstraints(max_length=253, pattern=r"^\.?[-A-Za-z0-9_][-A-Za-z0-9_.]*$")
]
LabelValue = Annotated[str, StringConstraints(pattern=f"^{_QUALIFIED_NAME_PATTERN}$")]

_METADATA_KEYS_RULE = ValidationRule(
    message="each key must be a name of up to 63 letters, digits, '-', '_' and '.', with an "
    "optional prefix such as example.com/",
    cel=f"self.all(key, size(key) <= 253 && key.matches('{_METADATA_KEY_PATTERN}'))",
    predicate=lambda entries: all(
        len(key) <= 253 and re.fullmatch(_METADATA_KEY_PATTERN, key) for key in entries
    ),
)
Annotations = Annotated[dict[str, str], Field(max_length=64), _METADATA_KEYS_RULE]
Labels = Annotated[
    dict[str, Annotated[str, StringConstraints(pattern=f"^({_QUALIFIED_NAME_PATTERN})?$")]],
    Field(max_length=64),
    _METADATA_KEYS_RULE,
]

NO_PARENT_DIRECTORY_RULE = ValidationRule(
    message="must not contain '..'; use a normalized path",
    cel="!('/' + self + '/').contains('/../')",
    predicate=lambda path: ".." not in path.split("/"),
)
DirectoryPath = Annotated[
    str, StringConstraints(max_length=1024, pattern=r"^[^\x00-\x1f]*$"), NO_PARENT_DIRECTORY_RULE
]
