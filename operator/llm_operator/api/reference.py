"""Generates each resource's reference page from its CRD. `make crds` writes the files."""

import json
import sys
from collections.abc import Iterator

from llm_operator.api.crd import KINDS_BY_PLURAL, build_root_schema
from llm_operator.kube.kinds import LLM_POOL, LLM_SERVICE, Kind, KubeObject

_HEADER = "<!-- Generated from llm_operator.api by `make crds`. Do not edit. -->\n"
_SERVICE_INTRODUCTION = """\
# The LLMService resource

Every field of `llmservice.dev/v1alpha1`, as `kubectl explain llm` also describes it.
[The operator](../guides/services.md) and [storage](../guides/storage.md) show how to use them.
"""
_POOL_INTRODUCTION = """\
# The LLMPool resource

Every field of `llmservice.dev/v1alpha1`, as `kubectl explain llmpool` also describes it.
[Model pools](../guides/model-pools.md) shows how to use them.
"""
_INTRODUCTIONS = {LLM_SERVICE: _SERVICE_INTRODUCTION, LLM_POOL: _POOL_INTRODUCTION}


def render_reference(kind: Kind = LLM_SERVICE) -> str:
    root = build_root_schema(kind)
    sections = [_HEADER, _INTRODUCTIONS[kind]]
    for section_name in ("spec", "status"):
        rows = [_format_row(*field) for field in _iter_fields(root["properties"][section_name])]
        sections.append(_format_table(section_name, "field | type | default | description", rows))
    rules = [
        f"`{path}` | {_escape_cell(rule['message'])}"
        for path, schema in [("metadata.name", root), *(field[:2] for field in _iter_fields(root))]
        for rule in schema.get("items", schema).get("x-kubernetes-validations", [])
    ]
    sections.append(_format_table("Validation rules", "field | message", rules))
    return "\n".join(sections)


def _iter_fields(schema: KubeObject, prefix: str = "") -> Iterator[tuple[str, KubeObject, bool]]:
    """Yield each field's path and schema, and whether it is required."""
    for name, field in schema.get("properties", {}).items():
        yield prefix + name, field, name in schema.get("required", [])
        suffix = "[]." if "items" in field else "."
        yield from _iter_fields(field.get("items", field), prefix + name + suffix)


def _format_row(path: str, field: KubeObject, required: bool) -> str:
    default = "required" if required else ""
    if "default" in field and "properties" not in field:
        default = "`" + json.dumps(field["default"]).strip('"') + "`"
    return f"`{path}` | {_format_type(field)} | {default} | {_escape_cell(field['description'])}"


def _format_type(field: KubeObject) -> str:
    if "enum" in field:
        return ", ".join(f"`{value}`" for value in field["enum"])
    if "maximum" in field:
        return f"{field['minimum']} to {field['maximum']}"
    if "additionalProperties" in field:
        return "map"
    name: str = field.get("type", "quantity")
    return "list" if name == "array" else name


def _format_table(title: str, header: str, rows: list[str]) -> str:
    separator = "|---" * (header.count("|") + 1) + "|\n"
    return f"## {title}\n\n| {header} |\n{separator}" + "".join(f"| {row} |\n" for row in rows)


def _escape_cell(text: str) -> str:
    return text.replace("|", r"\|")


if __name__ == "__main__":
    print(render_reference(KINDS_BY_PLURAL[sys.argv[1]]), end="")
