"""The LLMPool resource: pods and routers that serve the models of several LLMServices."""

import re
from typing import Annotated, ClassVar

from pydantic import ConfigDict, Field, TypeAdapter, WithJsonSchema
from pydantic.json_schema import SkipJsonSchema

from llm_operator.api.container import EnvFromSource, EnvVar, ResourceRequirements
from llm_operator.api.llmservice import ObjectMeta
from llm_operator.api.model_source import CfsSource, GooseFsSource, HostPathSource, PvcSource
from llm_operator.api.router import RouterSpec, ValidatedAutoscalingSpec
from llm_operator.api.schema import (
    SERVICE_NAME_PATTERN,
    ApiModel,
    ObjectName,
    StatusModel,
    ValidationRule,
    build_list_map_extensions,
    require_exactly_one,
)
from llm_operator.api.spec import GpuSpec, PodTemplatePatch, RolloutSpec
from llm_operator.api.status import Condition, LLMServiceStatus
from llm_operator.kube.kinds import LLM_POOL, Kind


class StorageSpec(ApiModel):
    cfs: CfsSource | None = None
    """A CFS or CFS Turbo file system, or any other NFS server."""
    goosefs: GooseFsSource | None = None
    """A COS bucket, or a GooseFS cluster."""
    pvc: PvcSource | None = None
    """An existing PersistentVolumeClaim."""
    host_path: HostPathSource | None = None
    """A directory on the node. The baseline and restricted Pod Security levels forbid this."""


class PoolGpuSpec(GpuSpec):
    count: Annotated[int, Field(ge=1, le=64)] | None = None
    """GPUs per pod. Defaults to the fewest that the settings allow, usually 1."""


class PoolApiKeysSpec(ApiModel):
    secret_name: ObjectName
    """A Secret with one API key per entry, named SERVICE.OWNER. It need not exist yet. Updates
    apply without a restart."""


class PoolRouterSpec(ApiModel):
    replicas: int = Field(2, ge=1, le=64)
    """Number of router pods."""
    wait_seconds: int = Field(300, ge=0, le=3600)
    """Queue timeout while no replica is ready. Requests then get 503."""


class PoolRolloutSpec(RolloutSpec):
    # Declared, because the API server would otherwise drop the field without an error.
    canary: Annotated[None, WithJsonSchema({"type": "object"})] = None
    """Rejected. Set it on each LLMService."""


_NO_CANARY_RULE = ValidationRule(
    message="a pool's pods have no canary; set rollout.canary on each LLMService",
    cel="!has(self.canary)",
    predicate=lambda rollout: rollout.canary is None,
)


class LLMPoolSpec(ApiModel):
    storage: Annotated[StorageSpec, require_exactly_one("cfs", "goosefs", "pvc", "host_path")]
    """The storage that holds every model. A pooled service's model.path is relative to it."""
    image: str = Field("angel-vllm", max_length=512, pattern="^[!-~]+$")
    """angel-vllm, an alias for the installation's GPU or CPU image, or a full image reference."""
    gpu: PoolGpuSpec | None = None
    """The GPUs of each pod. If unset, the models run on the CPU."""
    replicas: int = Field(1, ge=0, le=10_000)
    """Number of pods. Ignored while autoscaling is set."""
    autoscaling: ValidatedAutoscalingSpec | None = None
    """Scales replicas with the total load of the pool's services, optionally to zero."""
    env: list[EnvVar] = Field(
        [], max_length=200, json_schema_extra=build_list_map_extensions("name")
    )
    """Environment variables, as in a container, including runtime settings for all models."""
    env_from: list[EnvFromSource] = Field([], max_length=64)
    """Secrets and ConfigMaps providing environment variables, as in a container."""
    resources: ResourceRequirements | None = None
    """CPU and memory requests and limits. Models in host memory count against the limit."""
    api_keys: PoolApiKeysSpec | None = None
    """The Secret that holds the services' API keys. Defaults to the pool's name plus -keys."""
    router: PoolRouterSpec = PoolRouterSpec()
    """The proxy pods behind every pooled service's address."""
    rollout: Annotated[PoolRolloutSpec, _NO_CANARY_RULE] = PoolRolloutSpec()
    """Rolling update settings."""
    restarted_at: str | None = Field(None, max_length=64)
    """Any new value restarts the pods. `llmservice restart pool/NAME` sets it to a timestamp."""
    pod_template: PodTemplatePatch | None = None
    """A strategic merge patch, applied last: tolerations, affinity, pull secrets, sidecars."""


class PoolPodStatus(StatusModel):
    name: str
    """The pod's name."""
    loaded: list[str] = Field([])
    """The services whose model is on the pod's device."""
    cached: list[str] = Field([])
    """The services whose model is in the pod's host memory."""


class LLMPoolStatus(LLMServiceStatus):
    OMITTED_FIELDS: ClassVar = {
        "url",
        "model",
        "desired_model",
        "preflight",
        "file_change",
        "ready_model",
        "adapters",
        "adapter_sets",
        "downloads",
        "versions",
    }
    """They describe one model."""

    url: SkipJsonSchema[None] = None
    downloads: SkipJsonSchema[None] = None
    model: SkipJsonSchema[None] = None
    desired_model: SkipJsonSchema[None] = None
    adapters: SkipJsonSchema[None] = None
    adapter_sets: SkipJsonSchema[None] = None
    preflight: SkipJsonSchema[None] = None
    file_change: SkipJsonSchema[None] = None
    ready_model: SkipJsonSchema[None] = None
    versions: SkipJsonSchema[None] = None

    conditions: list[Condition] = Field([], json_schema_extra=build_list_map_extensions("type"))
    """Ready, Available and Progressing, as for an LLMService. They describe the pods and routers,
    not any one model."""
    services: int | None = None
    """Number of LLMServices that name this pool."""
    loaded: str | None = None
    """The loaded models, each with its number of pods if above one."""
    pods: list[PoolPodStatus] = Field([])
    """The models that each ready pod holds, as the routers last reported."""


class PartialLLMPool(ApiModel):
    """The metadata and status of a pool, which parse even if its spec is invalid."""

    model_config = ConfigDict(extra="ignore")

    metadata: ObjectMeta
    status: LLMPoolStatus = LLMPoolStatus()
    """The last observed state."""


class LLMPool(PartialLLMPool):
    """Pods that serve the models of several LLMServices, loading each on demand."""

    spec: LLMPoolSpec
    """The storage and the pods."""

    @property
    def keys_secret_name(self) -> str:
        keys = self.spec.api_keys
        return keys.secret_name if keys else f"{self.metadata.name}-keys"


LLM_POOL_VALIDATOR = TypeAdapter[LLMPool](
    Annotated[
        LLMPool,
        ValidationRule(
            message="use a name of up to 63 lower-case letters, digits and '-', starting with a "
            "letter",
            cel=f"self.metadata.name.matches('{SERVICE_NAME_PATTERN}')",
            predicate=lambda pool: re.fullmatch(SERVICE_NAME_PATTERN, pool.metadata.name),
        ),
    ]
)
"""Enforces the same rules as the API server."""


class PoolWorkloadMeta(ObjectMeta):
    """The metadata of the internal service that a pool resolves to."""

    pool_name: str

    @property
    def owner(self) -> tuple[Kind, str]:
        return LLM_POOL, self.pool_name


class PoolWorkloadRouterSpec(RouterSpec):
    """The routers of the internal service that a pool resolves to."""

    pool_name: str
    keys_secret_name: str
