"""The versions of a service's pod template.

Each template is built once and stored in a ControllerRevision, so that neither an operator upgrade
nor new default images change it, and a rollback can restore it.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast

import msgspec
from msgspec.structs import asdict

from llm_operator.api.llmservice import PartialLLMService
from llm_operator.api.status import CanaryPhase, RolloutStatus
from llm_operator.kube.kinds import STATEFUL_SET, KubeObject, get_kind
from llm_operator.kube.objects import PodTemplate, WorkloadController
from llm_operator.manifests.metadata import (
    CANARY_LABEL,
    add_manifest_hash,
    get_annotation,
)
from llm_operator.manifests.spec_hash import get_spec_hash
from llm_operator.manifests.workload import extract_group_template
from llm_operator.state.observed import ObservedState

KUBECTL_RESTART_ANNOTATION = "kubectl.kubernetes.io/restartedAt"
_ROLLBACK_ANNOTATION = "llmservice.dev/way-back"
_MAX_ROLLBACK_ANNOTATION_LENGTH = 128 * 1024  # half of the API server's annotation limit


class _PodTemplate(msgspec.Struct):
    metadata: dict[str, dict[str, str]]
    spec: KubeObject


@dataclass(frozen=True)
class Revisions:
    templates: Mapping[str, PodTemplate]
    rollout: RolloutStatus | None
    """None until the first version is built."""

    @property
    def desired_template(self) -> PodTemplate | None:
        """The newest version's template, or the last ready one after a rollback."""
        if self.rollout is None:
            return None
        return (
            self.last_ready_template
            if self.rollout.rolled_back
            else self.templates[self.rollout.version]
        )

    @property
    def last_ready_template(self) -> PodTemplate | None:
        version = self.rollout and self.rollout.ready_version
        return self.templates[version] if version else None

    @property
    def is_canary_stepping(self) -> bool:
        """Whether a canary has yet to be promoted, so the last ready version must keep serving."""
        canary = self.rollout.canary if self.rollout else None
        return canary is not None and canary.phase is not CanaryPhase.PROMOTING

    @property
    def retained_templates(self) -> dict[str, PodTemplate]:
        """The templates of the newest and the last ready version, by version."""
        versions = (self.rollout.version, self.rollout.ready_version) if self.rollout else ()
        return {version: self.templates[version] for version in versions if version}


def load_revisions(service: PartialLLMService, observed: ObservedState) -> Revisions:
    """Load the revisions that the previous reconcile stored.

    The template of a deleted ControllerRevision is recovered from the workload controllers.
    """
    controllers = observed.workload_controllers
    live_templates = [
        *filter(None, map(_parse_rollback_annotation, controllers)),
        *map(_extract_pod_template, controllers),
    ]
    revision_templates = (revision["data"] for revision in observed.controller_revisions)
    templates = {
        version: template
        for template in (*live_templates, *revision_templates)
        if (version := get_spec_hash(template))
    }
    return Revisions(templates, _drop_missing_revisions(service.status.rollout, templates))


def add_rollback_annotation(controller: KubeObject, last_ready_template: PodTemplate) -> KubeObject:
    """Store `last_ready_template` in an annotation of `controller`, unless it is too large.

    During a rollout, the ControllerRevision would otherwise be its only copy.
    """
    metadata, text = controller["metadata"], json.dumps(last_ready_template, sort_keys=True)
    if len(text) > _MAX_ROLLBACK_ANNOTATION_LENGTH:
        return controller
    annotations = metadata["annotations"] | {_ROLLBACK_ANNOTATION: text}
    return add_manifest_hash(controller | {"metadata": metadata | {"annotations": annotations}})


def _parse_rollback_annotation(controller: WorkloadController) -> PodTemplate | None:
    try:
        text = get_annotation(controller, _ROLLBACK_ANNOTATION) or ""
        return cast("PodTemplate", asdict(msgspec.json.decode(text, type=_PodTemplate)))
    except msgspec.DecodeError:  # the annotation is missing or malformed
        return None


def _extract_pod_template(controller: WorkloadController) -> PodTemplate:
    is_group = get_kind(controller) is STATEFUL_SET
    template = extract_group_template(controller) if is_group else controller["spec"]["template"]
    metadata = template["metadata"]
    annotations = dict(metadata.get("annotations", {}))
    annotations.pop(KUBECTL_RESTART_ANNOTATION, None)  # set by kubectl; not part of the version
    labels = {name: value for name, value in metadata["labels"].items() if name not in CANARY_LABEL}
    return template | {"metadata": {"labels": labels, "annotations": annotations}}


def _drop_missing_revisions(
    rollout: RolloutStatus | None, templates: Mapping[str, PodTemplate]
) -> RolloutStatus | None:
    """Remove versions from `rollout` whose revision was deleted or rejected by the API server."""
    if rollout is None:
        return None
    if rollout.ready_version not in templates:
        rollout = rollout.model_copy(
            update=dict.fromkeys(("ready_version", "rolled_back", "canary"))
        )
    if rollout.version in templates:
        return rollout
    if rollout.ready_version is None:
        return None
    return RolloutStatus(
        version=rollout.ready_version,
        strategy=rollout.strategy,
        ready_version=rollout.ready_version,
    )
