"""Validates the pod spec fields that the operator reads before the API server validates them."""

from pydantic import ConfigDict, Field, ValidationError

from llm_operator.api.schema import ApiModel, format_validation_error
from llm_operator.errors import SpecError
from llm_operator.kube.kinds import KubeObject


class _PartialModel(ApiModel):
    model_config = ConfigDict(extra="ignore", validate_by_name=False)


class _ContainerPort(_PartialModel):
    container_port: int


class _PartialEnvVar(_PartialModel):
    name: str
    value: str = ""


class _PartialResourceRequirements(_PartialModel):
    limits: KubeObject = Field({})
    requests: KubeObject = Field({})


class _PartialContainer(_PartialModel):
    resources: _PartialResourceRequirements = _PartialResourceRequirements()
    args: list[str] = Field([])
    env: list[_PartialEnvVar] = Field([])
    ports: list[_ContainerPort] = Field([])


class _PartialClaimVolumeSource(_PartialModel):
    claim_name: str


class _PartialVolume(_PartialModel):
    persistent_volume_claim: _PartialClaimVolumeSource | None = None


class _PartialPodSpec(_PartialModel):
    containers: list[_PartialContainer]
    init_containers: list[_PartialContainer] = Field([])
    volumes: list[_PartialVolume]
    affinity: KubeObject = Field({})


def validate_merged_pod_spec(pod: KubeObject) -> None:
    try:
        _PartialPodSpec.model_validate(pod)
    except ValidationError as error:
        raise SpecError(
            f"spec.podTemplate.spec, once merged: {format_validation_error(error)}"
        ) from None
