"""Builds the model's pod template."""

from typing import cast

from llm_core.contracts.router_contract import REQUIRES_API_KEY_LABEL
from llm_operator.api.llmservice import LLMService
from llm_operator.api.pod_schema import validate_merged_pod_spec
from llm_operator.api.spec import LLMServiceSpec, PodTemplatePatch
from llm_operator.api.status import PodSizing, PreflightStatus
from llm_operator.config import OperatorConfig
from llm_operator.errors import SpecError
from llm_operator.kube.kinds import KubeObject
from llm_operator.kube.objects import PodTemplate
from llm_operator.kube.strategic_merge import apply_strategic_merge
from llm_operator.manifests import live_adapters
from llm_operator.manifests.containers import (
    API_KEYS_VOLUME_NAME,
    PRE_STOP_DELAY_SECONDS,
    SCRATCH_VOLUMES,
    build_download_container,
    build_model_container,
)
from llm_operator.manifests.gpus import build_gpu_scheduling_fields
from llm_operator.manifests.images import build_image_annotations, get_pinned_image
from llm_operator.manifests.metadata import (
    MODEL_CONTAINER_NAME,
    VERSION_LABEL,
    add_manifest_hash,
    build_model_labels,
    drop_empty_fields,
)
from llm_operator.manifests.node_cache import add_node_cache
from llm_operator.manifests.pinned_files import pin_commit, pin_files
from llm_operator.manifests.resources import build_serverless_annotations
from llm_operator.manifests.runtime_settings import ResolvedService
from llm_operator.manifests.spec_hash import (
    build_revision_annotations,
    get_desired_version,
    get_file_change,
)
from llm_operator.manifests.tokens import add_credentials
from llm_operator.manifests.volumes import build_model_volume
from llm_operator.manifests.workload import LEADER_RANK_LABELS

_USER_ID = 2000
# No fsGroup, except with the node cache: it would rewrite the owners of a shared volume's files.
POD_SECURITY_CONTEXT = {
    "runAsNonRoot": True,
    "runAsUser": _USER_ID,
    "runAsGroup": _USER_ID,
    "seccompProfile": {"type": "RuntimeDefault"},
}
_DEFAULT_SIZING = PodSizing()


def build_pod_template(
    service: ResolvedService,
    config: OperatorConfig,
    sizing: PodSizing = _DEFAULT_SIZING,
    previous_template: PodTemplate | None = None,
    *,
    preflight: PreflightStatus | None = None,
    allows_node_cache: bool = False,
) -> PodTemplate:
    """Build the model's pod template, keeping the image of the current `previous_template`.

    `sizing` comes from preflight. Without `preflight`, the files are not pinned.
    """
    spec = service.spec
    patch = spec.pod_template or PodTemplatePatch()
    pinned_service = pin_commit(service, preflight.commit if preflight else None)
    image, capacity = get_pinned_image(service, config, previous_template), None
    if preflight and live_adapters.supports_live_adapters(service, config, image, preflight):
        capacity = live_adapters.compute_required_capacity(
            service, preflight, has_fixed_buffers=spec.nodes > 1
        )
        pinned_service = live_adapters.remove_adapters(pinned_service)
        if preflight.fingerprint:
            fingerprint = live_adapters.get_base_fingerprint(preflight)
            preflight = preflight.model_copy(update={"fingerprint": fingerprint})
    pod = build_pod_spec(pinned_service, config, sizing, previous_template)
    if preflight:
        pod = pin_files(pod, pinned_service.spec, config, preflight, get_file_change(service))
    if capacity:
        pod = live_adapters.add_adapter_list(pod, service.metadata, capacity)
    if allows_node_cache:
        pod = add_node_cache(pod, service.metadata, config)
    pod = add_credentials(pod, service)
    labels = {
        **patch.metadata.labels,
        **build_model_labels(service.metadata),
        **LEADER_RANK_LABELS,  # keeps one selector valid while spec.nodes changes
        **build_auth_label(spec.has_runtime_auth),
        **({VERSION_LABEL: get_desired_version(service)} if spec.rollout.canary else {}),
    }
    annotations = {
        **build_serverless_annotations(spec, config.gpu, sizing),
        **patch.metadata.annotations,
        **build_revision_annotations(service),
        **build_image_annotations(service),
        **live_adapters.build_capacity_annotation(capacity),
    }
    metadata = {"labels": labels, "annotations": annotations}
    return cast("PodTemplate", add_manifest_hash({"metadata": metadata, "spec": pod}))


def build_pod_spec(
    service: ResolvedService,
    config: OperatorConfig,
    sizing: PodSizing = _DEFAULT_SIZING,
    previous_template: PodTemplate | None = None,
) -> KubeObject:
    spec, is_downloaded = service.spec, service.spec.model.is_downloaded
    image = get_pinned_image(service, config, previous_template)
    pod = {
        "initContainers": [build_download_container(spec, config, sizing)] if is_downloaded else [],
        "containers": [build_model_container(spec, config, sizing, image)],
        "volumes": _build_volumes(service),
        "imagePullSecrets": [{"name": name} for name in config.image_pull_secrets],
        "automountServiceAccountToken": False,
        # A Service named "vllm" would otherwise set VLLM_PORT, which the engine reads.
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": PRE_STOP_DELAY_SECONDS + spec.rollout.drain_seconds,
        "securityContext": POD_SECURITY_CONTEXT,
        **build_gpu_scheduling_fields(spec, config.gpu),
    }
    return _apply_pod_template_patch(
        drop_empty_fields(pod), spec.pod_template.spec if spec.pod_template else {}
    )


def build_auth_label(has_auth: bool) -> dict[str, str]:
    return REQUIRES_API_KEY_LABEL if has_auth else dict.fromkeys(REQUIRES_API_KEY_LABEL, "none")


def build_api_keys_volume(spec: LLMServiceSpec) -> KubeObject:
    source = {"secret": {"secretName": spec.api_keys.secret_name}} if spec.api_keys else None
    return {"name": API_KEYS_VOLUME_NAME, **(source or {"emptyDir": {}})}


def _build_volumes(service: LLMService) -> list[KubeObject]:
    volumes = [
        build_model_volume(service),
        *(
            {"name": name, "emptyDir": empty_dir}
            for name, (_, empty_dir) in SCRATCH_VOLUMES.items()
        ),
    ]
    if service.spec.has_runtime_auth:
        volumes.append(build_api_keys_volume(service.spec))
    return volumes


def _apply_pod_template_patch(pod: KubeObject, patch: KubeObject) -> KubeObject:
    merged = apply_strategic_merge(pod, patch, "spec.podTemplate.spec")
    base_container, merged_container = pod["containers"][0], merged.get("containers", [{}])[0]
    # The probes, authentication and image pinning depend on these two fields.
    for field in ("image", "command"):
        if base_container.get(field) != merged_container.get(field):
            raise SpecError(
                f"spec.podTemplate cannot change the {field} of the container "
                f"{MODEL_CONTAINER_NAME}; use spec.{field}"
            )
    for field in ("env", "volumeMounts"):  # they provide the API keys and the model files
        if field not in merged_container:
            raise SpecError(
                f"spec.podTemplate cannot remove the {field} of the container "
                f"{MODEL_CONTAINER_NAME}; omit the field"
            )
    validate_merged_pod_spec(merged)
    return merged
