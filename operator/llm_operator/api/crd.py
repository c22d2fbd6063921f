"""Generates the CustomResourceDefinitions. `make crds` writes them to the committed files."""

import sys
from copy import deepcopy
from typing import Any, NamedTuple

import yaml
from pydantic import TypeAdapter

from llm_operator.api.llmpool import LLM_POOL_VALIDATOR
from llm_operator.api.llmservice import LLM_SERVICE_VALIDATOR
from llm_operator.kube.kinds import LLM_POOL, LLM_SERVICE, LLM_USAGE, Kind, KubeObject

_READY_CONDITION_PATH = '.status.conditions[?(@.type=="Ready")]'
_IMAGE_COLUMN = {"name": "Image", "type": "string", "jsonPath": ".status.image"}
_STATE_COLUMNS = [
    {"name": "GPUs", "type": "string", "jsonPath": ".status.gpus"},
    {"name": "Ready", "type": "integer", "jsonPath": ".status.readyReplicas"},
    {"name": "Phase", "type": "string", "jsonPath": ".status.phase"},
]
_LAST_COLUMNS: list[KubeObject] = [
    {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"},
    {
        "name": "Message",
        "type": "string",
        "jsonPath": f"{_READY_CONDITION_PATH}.message",
        "priority": 1,
    },
]
_SCALE_SUBRESOURCE = {
    "specReplicasPath": ".spec.replicas",
    "statusReplicasPath": ".status.replicas",
    "labelSelectorPath": ".status.selector",
}


class _Definition(NamedTuple):
    validator: TypeAdapter[Any]
    short_names: list[str]
    printer_columns: list[KubeObject]


_DEFINITIONS = {
    LLM_SERVICE: _Definition(
        LLM_SERVICE_VALIDATOR,
        ["llm"],
        [
            {"name": "Model", "type": "string", "jsonPath": ".status.model"},
            _IMAGE_COLUMN,
            *_STATE_COLUMNS,
            {"name": "URL", "type": "string", "jsonPath": ".status.url"},
            *_LAST_COLUMNS,
            {"name": "Pool", "type": "string", "jsonPath": ".spec.pool", "priority": 1},
        ],
    ),
    LLM_POOL: _Definition(
        LLM_POOL_VALIDATOR,
        ["llmp"],
        [
            *_STATE_COLUMNS,
            {"name": "Services", "type": "integer", "jsonPath": ".status.services"},
            {"name": "Loaded", "type": "string", "jsonPath": ".status.loaded"},
            *_LAST_COLUMNS,
            _IMAGE_COLUMN | {"priority": 1},
        ],
    ),
}
_USAGE_SCHEMA = {
    "type": "object",
    "description": "A service's requests and tokens, which its routers write. "
    "Read it with `llmservice usage`.",
    "properties": {
        "data": {
            "type": "object",
            "description": "The counts, in the format that data.formatVersion identifies.",
            "x-kubernetes-preserve-unknown-fields": True,
            "x-kubernetes-map-type": "atomic",  # keeps each period out of managedFields
        }
    },
}
KINDS_BY_PLURAL = {kind.plural: kind for kind in (*_DEFINITIONS, LLM_USAGE)}


def build_crd(kind: Kind = LLM_SERVICE) -> KubeObject:
    if kind is LLM_USAGE:
        return _build_crd_manifest(kind, {}, {"schema": {"openAPIV3Schema": _USAGE_SCHEMA}})
    definition = _DEFINITIONS[kind]
    version = {
        "subresources": {"status": {}, "scale": _SCALE_SUBRESOURCE},
        "additionalPrinterColumns": definition.printer_columns,
        "schema": {"openAPIV3Schema": build_root_schema(kind)},
    }
    return _build_crd_manifest(kind, {"shortNames": definition.short_names}, version)


def _build_crd_manifest(kind: Kind, names: KubeObject, version: KubeObject) -> KubeObject:
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": f"{kind.plural}.{kind.group}",
            # Deleting the CRD would delete every resource of the kind.
            "annotations": {"helm.sh/resource-policy": "keep"},
        },
        "spec": {
            "group": kind.group,
            "scope": "Namespaced",
            "names": {
                "kind": kind.name,
                "plural": kind.plural,
                "singular": kind.name.lower(),
                **names,
            },
            "versions": [{"name": kind.version, "served": True, "storage": True, **version}],
        },
    }


def render_crd(kind: Kind = LLM_SERVICE) -> str:
    header = "# Generated from llm_operator.api by `make crds`. Do not edit.\n"
    return header + yaml.safe_dump(build_crd(kind), sort_keys=False, width=100)


def build_root_schema(kind: Kind = LLM_SERVICE) -> KubeObject:
    schema = _DEFINITIONS[kind].validator.json_schema()
    root = _to_structural_schema(schema, schema.pop("$defs"))
    root["properties"]["metadata"] = {"type": "object"}  # defined by the API server
    root["required"].remove("metadata")
    # A health check would otherwise find no status on a new resource, and fail or pass it.
    root["properties"]["status"]["default"] = {"observedGeneration": -1}
    return root


def _to_structural_schema(schema: KubeObject, definitions: KubeObject) -> KubeObject:
    """Convert `schema` to a structural schema: no $ref, anyOf or `additionalProperties: false`."""
    node = deepcopy(schema)
    if "anyOf" in node:
        (non_null_option,) = (
            option for option in node.pop("anyOf") if option.get("type") != "null"
        )
        node = non_null_option | node
    if "$ref" in node:
        node = deepcopy(definitions[node.pop("$ref").rpartition("/")[2]]) | node

    node.pop("title", None)
    if node.get("default") in (None, [], {}):
        node.pop("default", None)
    elif "properties" in node:
        node["default"] = {}  # the API server then applies each field's default
    if "description" in node:
        node["description"] = " ".join(node["description"].split())
    if node.get("additionalProperties") is False:
        del node["additionalProperties"]

    for keyword in ("items", "additionalProperties"):
        if keyword in node:
            node[keyword] = _to_structural_schema(node[keyword], definitions)
    if "properties" in node:
        node["properties"] = {
            name: _to_structural_schema(field, definitions)
            for name, field in node["properties"].items()
        }
    return node


if __name__ == "__main__":
    print(render_crd(KINDS_BY_PLURAL[sys.argv[1]]), end="")
