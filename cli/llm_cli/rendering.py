"""Builds the Kubernetes objects for a file of LLMServices and LLMPools, without a cluster."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from pydantic import ValidationError

from llm_cli.yaml_io import read_documents
from llm_core.contracts.pool_routes import SERVICE_PORTS
from llm_core.errors import format_suggestion
from llm_operator.api.llmpool import LLM_POOL_VALIDATOR
from llm_operator.api.llmservice import LLM_SERVICE_VALIDATOR, LLMService
from llm_operator.api.schema import format_validation_error
from llm_operator.config import OperatorConfig
from llm_operator.errors import SpecError
from llm_operator.kube.kinds import LLM_POOL, LLM_SERVICE, Kind, KubeObject
from llm_operator.manifests.children import build_children
from llm_operator.manifests.context import BuildContext
from llm_operator.manifests.pod import build_pod_template
from llm_operator.manifests.pool import to_workload
from llm_operator.manifests.pooled_service import build_pooled_objects, build_route
from llm_operator.validation.checks import (
    describe_unknown_gpu,
    describe_unsupported_gpu,
    find_misspelled_settings,
    validate_service,
)
from llm_operator.validation.pool import (
    reword_for_pool,
    validate_pool_workload,
    validate_pooled_spec,
)

_TOP_LEVEL_FIELDS = ("apiVersion", "kind", "metadata", "spec", "status")
_HINTS_BY_ERROR_TYPE = {
    "string_type": "quote a number, yes or true to make it a string",
    "extra_forbidden": "`kubectl explain llm.spec` lists the fields",
}


@dataclass
class RenderResult:
    objects: list[KubeObject] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)


def render_services(
    file: BinaryIO, config: OperatorConfig, namespace: str | None = None
) -> RenderResult:
    """Build the objects of each LLMService in `file`, collecting the errors of all of them."""
    result, seen_keys = RenderResult(), set()
    for document_number, document in enumerate(_flatten_lists(read_documents(file)), start=1):
        label = _describe_document(document, document_number)
        try:
            if not (kind := _get_custom_kind(document)):
                result.warnings.append(f"{label}: not an LLMService, so it is skipped")
                continue
            service = _parse_service(kind, document, namespace)
            if (key := (service.metadata.namespace, service.metadata.name)) in seen_keys:
                raise SpecError("duplicate metadata.name")
            seen_keys.add(key)
            result.objects += _build_objects(service, config)
            result.warnings += (
                f"{label}: {warning}" for warning in _collect_warnings(service, config)
            )
        except SpecError as error:
            is_pool = label.startswith(f"{LLM_POOL.name} ")
            result.errors.append(f"{label}: {reword_for_pool(str(error)) if is_pool else error}")
    if not result.objects and not result.errors:
        raise SpecError("the file contains no LLMService")
    return result


def _flatten_lists(documents: list[Any]) -> Iterator[Any]:
    for document in documents:
        match document:
            case {"kind": "List" | "LLMServiceList", "items": list(items)}:
                yield from items  # the output format of `kubectl get -o yaml`
            case _:
                yield document


def _describe_document(document: Any, document_number: int) -> str:
    match document:
        case {"kind": str(kind), "metadata": {"name": str(name)}}:
            return f"{kind} {name}"
    return f"document {document_number}"


def _get_custom_kind(document: Any) -> Kind | None:
    match document:
        case {"kind": LLM_SERVICE.name, "apiVersion": LLM_SERVICE.api_version}:
            return LLM_SERVICE
        case {"kind": LLM_POOL.name, "apiVersion": LLM_POOL.api_version}:
            return LLM_POOL
        case {"kind": str(kind), "apiVersion": str(version)} if (
            kind.casefold() != LLM_SERVICE.name.casefold() and LLM_SERVICE.group not in version
        ):
            return None
    raise SpecError(
        f"expected `apiVersion: {LLM_SERVICE.api_version}` and `kind: {LLM_SERVICE.name}`"
    )


def _parse_service(kind: Kind, document: KubeObject, namespace: str | None) -> LLMService:
    if unknown_fields := [key for key in document if key not in _TOP_LEVEL_FIELDS]:
        hint = (
            format_suggestion(unknown_fields[0], _TOP_LEVEL_FIELDS)
            or "; is it indented under spec?"
        )
        raise SpecError(f"{unknown_fields[0]} is not a top-level field{hint}")
    metadata = document.get("metadata")
    if namespace and isinstance(metadata, dict):
        metadata = {"namespace": namespace, **metadata}
        if metadata["namespace"] != namespace:
            raise SpecError(
                f"metadata.namespace={metadata['namespace']} conflicts with --namespace={namespace}"
            )
    try:
        document_json = json.dumps({"metadata": metadata or {}, "spec": document.get("spec", {})})
        # Strict, like the API server, which accepts neither "2" for 2 nor env_from for envFrom.
        options: dict[str, Any] = {"strict": True, "by_alias": True, "by_name": False}
        if kind is LLM_POOL:
            return to_workload(LLM_POOL_VALIDATOR.validate_json(document_json, **options))
        return LLM_SERVICE_VALIDATOR.validate_json(document_json, **options)
    except ValidationError as error:
        error_types = {detail["type"] for detail in error.errors()}
        hints = [
            hint for error_type, hint in _HINTS_BY_ERROR_TYPE.items() if error_type in error_types
        ]
        raise SpecError("; ".join([format_validation_error(error), *hints])) from None
    except (TypeError, RecursionError):
        raise SpecError("the document contains a value that JSON cannot represent") from None


def _build_objects(service: LLMService, config: OperatorConfig) -> list[KubeObject]:
    spec = service.spec
    key_limits = spec.router.limits.keys if spec.router.limits else []
    for path, items in (
        ("spec.env", spec.env),
        ("spec.model.adapters", spec.model.adapters),
        ("spec.router.limits.keys", key_limits),
    ):
        for name, count in Counter(item.name for item in items).items():
            if count > 1:  # the API server would reject it
                raise SpecError(f"{path}: duplicate name {name}")
    if spec.pool:
        validate_pooled_spec(service)
        # The operator allocates the port, and adds the model once preflight has pinned it.
        objects = build_pooled_objects(service, build_route(service, SERVICE_PORTS[0], None))
    else:
        validate = validate_pool_workload if service.metadata.is_pool else validate_service
        service = validate(service, config, BuildContext())
        if message := describe_unsupported_gpu(service.spec, config.gpu):
            raise SpecError(message)
        objects = build_children(service, config, build_pod_template(service, config))
    for manifest in objects:  # only a cluster can assign the owner's UID
        manifest["metadata"].pop("ownerReferences", None)
    return objects


def _collect_warnings(service: LLMService, config: OperatorConfig) -> list[str]:
    spec = service.spec
    is_gpu_count_unset = spec.preflight and spec.gpu and not spec.gpu.count
    sizing_warning = "preflight will choose gpu.count; `llmservice inspect --gpu` shows the count"
    gpu_warnings = (
        describe_unknown_gpu(spec, config.gpu),
        sizing_warning if is_gpu_count_unset else None,
    )
    return [*find_misspelled_settings(spec), *filter(None, gpu_warnings)]
