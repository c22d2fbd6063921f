"""The spec hash, and the annotations that record it on a pod template."""

from typing import cast

from llm_operator.api.llmservice import LLMService
from llm_operator.api.status import FileChange
from llm_operator.kube.objects import AnyPod, PodTemplate
from llm_operator.manifests.metadata import (
    RESTARTED_AT_ANNOTATION,
    UPGRADED_AT_ANNOTATION,
    add_manifest_hash,
    compute_hash,
    get_annotation,
)

_SPEC_HASH_ANNOTATION = "llmservice.dev/shape"
_NODE_COUNT_ANNOTATION = "llmservice.dev/nodes"

# An exclusion list, so that a new field is hashed by default.
NON_POD_FIELDS = {
    "replicas",
    "autoscaling",
    "router",
    "service",
    "ingress",
    "http_route",
    "allow_anonymous",
    "preflight",
    "rollout",
}


def compute_spec_hash(service: LLMService) -> str:
    """Hash the spec fields that affect pods, independent of operator version and configuration."""
    spec = service.spec
    # With a custom command, only the router uses the API keys.
    excluded_fields = NON_POD_FIELDS if spec.uses_runtime else NON_POD_FIELDS | {"api_keys"}
    # Excluding defaults keeps the hash stable when a later release adds a field.
    fields = spec.model_dump(
        mode="json", by_alias=True, exclude_defaults=True, exclude=excluded_fields
    )
    return compute_hash([fields, spec.rollout.drain_seconds, get_restart_timestamps(service)])


def get_file_change(service: LLMService) -> FileChange | None:
    """Return the last change to the model files, if it happened under the current spec."""
    change = service.status.file_change
    return change if change and change.spec_digest == compute_spec_hash(service) else None


def get_desired_version(service: LLMService) -> str:
    """Return `compute_spec_hash`, or a digest derived from it once the model files have changed."""
    change = get_file_change(service)
    return (
        compute_hash([change.spec_digest, change.count]) if change else compute_spec_hash(service)
    )


def get_restart_timestamps(service: LLMService) -> list[str | None]:
    return [
        service.metadata.annotations.get(name)
        for name in (RESTARTED_AT_ANNOTATION, UPGRADED_AT_ANNOTATION)
    ]


def build_revision_annotations(service: LLMService) -> dict[str, str]:
    return {
        _SPEC_HASH_ANNOTATION: get_desired_version(service),
        _NODE_COUNT_ANNOTATION: str(service.spec.nodes),
    }


def derive_template(template: PodTemplate, version: str) -> PodTemplate:
    """Return `template`, which was edited after it was built, as the template of `version`."""
    annotations = template["metadata"]["annotations"] | {_SPEC_HASH_ANNOTATION: version}
    metadata = {**template["metadata"], "annotations": annotations}
    return cast("PodTemplate", add_manifest_hash({**template, "metadata": metadata}))


def get_spec_hash(pod: AnyPod) -> str | None:
    """Return the `get_desired_version` value recorded on a pod or its template."""
    return get_annotation(pod, _SPEC_HASH_ANNOTATION)


def get_node_count(pod: AnyPod) -> int:
    """Return the pods per replica recorded on `pod`. After a rollback it may not be
    `spec.nodes`."""
    return int(get_annotation(pod, _NODE_COUNT_ANNOTATION) or 1)
