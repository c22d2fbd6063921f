"""The LLMService spec and its cross-field validation rules."""

from enum import StrEnum
from typing import Annotated

from pydantic import Field, WithJsonSchema

from llm_core.contracts.container import PORT
from llm_core.settings.table import SETTING_INFO
from llm_operator.api.canary import ValidatedCanarySpec
from llm_operator.api.container import EnvFromSource, EnvVar, ResourceRequirements
from llm_operator.api.exposure import ApiKeysSpec, ClientServiceSpec, HttpRouteSpec, IngressSpec
from llm_operator.api.model_source import ValidatedModelSpec
from llm_operator.api.pooled_fields import POOL_RULES
from llm_operator.api.router import RouterSpec, ValidatedAutoscalingSpec
from llm_operator.api.schema import (
    Annotations,
    ApiModel,
    Labels,
    LabelValue,
    ServiceName,
    ValidationRule,
    build_list_map_extensions,
)
from llm_operator.kube.kinds import KubeObject

API_KEYS_VARIABLE = SETTING_INFO["api_keys"].env_var
_PRESERVE_UNKNOWN_FIELDS = WithJsonSchema(
    {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
)


class GpuSpec(ApiModel):
    type: LabelValue | None = None
    """A GPU type such as A10, A100-80GB or H100, a common alias, or the exact value of the nodes'
    GPU product label. Defaults to any GPU."""
    count: Annotated[int, Field(ge=1, le=64)] | None = None
    """GPUs per pod. Defaults to the count that preflight computes."""


class RolloutStrategy(StrEnum):
    AUTO = "Auto"
    SURGE = "Surge"
    IN_PLACE = "InPlace"


class RolloutSpec(ApiModel):
    strategy: RolloutStrategy = RolloutStrategy.AUTO
    """Surge starts a new pod before stopping an old one; InPlace stops the old one first. Auto uses
    Surge while the cluster has capacity for the extra pod."""
    drain_seconds: int = Field(120, ge=1, le=86_400)
    """The grace period for a terminating pod to finish in-flight requests."""
    canary: ValidatedCanarySpec | None = None
    """Moves requests to a new version in steps, and rolls it back if it is clearly worse."""


class PodMetadata(ApiModel):
    labels: Labels = Field({})
    """Additional pod labels."""
    annotations: Annotations = Field({})
    """Additional pod annotations."""


class PodTemplatePatch(ApiModel):
    metadata: PodMetadata = PodMetadata()
    """The pods' labels and annotations."""
    spec: Annotated[KubeObject, _PRESERVE_UNKNOWN_FIELDS] = Field({})
    """A partial pod spec. The model's container is named model."""


class LLMServiceSpec(ApiModel):
    image: str = Field("angel-vllm", max_length=512, pattern="^[!-~]+$")
    """angel-vllm or angel-deepspeed, aliases for the installation's GPU or CPU image, or a full
    image reference."""
    model: ValidatedModelSpec
    """The model files: one storage source and a directory within it. With pool, no source."""
    pool: ServiceName | None = None
    """An LLMPool in this namespace, whose pods serve the model. The service then has no pods."""
    gpu: GpuSpec | None = None
    """The GPUs of each pod. If unset, the model runs on the CPU."""
    replicas: int = Field(1, ge=0, le=10_000)
    """Number of model replicas. Ignored while autoscaling is set."""
    autoscaling: ValidatedAutoscalingSpec | None = None
    """Scales replicas with the request load, optionally to zero."""
    nodes: int = Field(1, ge=1, le=64)
    """Pods per replica. Above 1, vLLM runs multi-node distributed inference."""
    env: list[EnvVar] = Field(
        [], max_length=256, json_schema_extra=build_list_map_extensions("name")
    )
    """Environment variables, as in a container, including runtime settings."""
    env_from: list[EnvFromSource] = Field([], max_length=64)
    """Secrets and ConfigMaps providing environment variables, as in a container."""
    command: list[str] = Field([])
    """Overrides the image's command, run. Any other program gets a TCP readiness probe."""
    args: list[str] = Field([])
    """The command's arguments, such as the runtime's flags."""
    port: int = Field(PORT, ge=1, le=65_535)
    """The container port. The Service port is always 8501."""
    resources: ResourceRequirements | None = None
    """CPU and memory requests and limits. Defaults depend on the GPUs or model. Request GPUs in
    spec.gpu."""
    api_keys: ApiKeysSpec | None = None
    """API keys that authenticate requests."""
    router: RouterSpec = RouterSpec()
    """The proxy pods behind the Service, which load-balance, retry and queue requests."""
    service: ClientServiceSpec = ClientServiceSpec()
    """The Service that clients call."""
    ingress: IngressSpec | None = None
    """An Ingress for the API. Requires API keys or allowAnonymous."""
    http_route: HttpRouteSpec | None = None
    """A Gateway API HTTPRoute for the API. Requires API keys or allowAnonymous."""
    allow_anonymous: bool = False
    """Allows a service without API keys to be exposed externally, be shared, or use a hosted
    fallback."""
    rollout: RolloutSpec = RolloutSpec()
    """Rolling update settings."""
    preflight: bool = True
    """Whether to validate the model's files and size before any pod requests a GPU."""
    restarted_at: str | None = Field(None, max_length=64)
    """Any new value reruns preflight and restarts the pods. `llmservice restart` sets it to a
    timestamp."""
    pod_template: PodTemplatePatch | None = None
    """A strategic merge patch, applied last: tolerations, affinity, pull secrets, sidecars."""

    @property
    def uses_runtime(self) -> bool:
        """Whether the command is the runtime. For a custom command, only the port is known."""
        return not self.command or self.command[0].rpartition("/")[2] == "run"

    @property
    def has_api_keys(self) -> bool:
        """Whether the router, the runtime or both require an API key."""
        has_keys_in_env = any(
            var.name == API_KEYS_VARIABLE and (var.value or var.value_from) for var in self.env
        )
        return (self.uses_runtime or self.router.enabled) and (
            self.api_keys is not None or has_keys_in_env
        )

    @property
    def external_routes(self) -> list[IngressSpec | HttpRouteSpec]:
        return [route for route in (self.ingress, self.http_route) if route]

    @property
    def is_exposed(self) -> bool:
        return self.service.type != "ClusterIP" or bool(self.external_routes)

    @property
    def max_replicas(self) -> int:
        return self.autoscaling.max_replicas if self.autoscaling else self.replicas

    @property
    def has_runtime_auth(self) -> bool:
        return self.uses_runtime and self.has_api_keys

    @property
    def has_router_only_auth(self) -> bool:
        return self.has_api_keys and not self.uses_runtime


_MAX_GROUPS = 256

# The CEL equivalents of LLMServiceSpec's properties.
_CEL_USES_RUNTIME = (
    "(!has(self.command) || size(self.command) == 0 || self.command[0] == 'run' "
    "|| self.command[0].endsWith('/run'))"
)
_CEL_CAN_AUTHENTICATE = f"(self.router.enabled || {_CEL_USES_RUNTIME})"
_CEL_HAS_API_KEYS = (
    f"{_CEL_CAN_AUTHENTICATE} && (has(self.apiKeys) || has(self.env) && self.env.exists(v, "
    f"v.name == '{API_KEYS_VARIABLE}' && (has(v.valueFrom) || has(v.value) && v.value != '')))"
)
_CEL_IS_EXPOSED = "(self.service.type != 'ClusterIP' || has(self.ingress) || has(self.httpRoute))"
_CEL_MAX_REPLICAS = "(has(self.autoscaling) ? self.autoscaling.maxReplicas : self.replicas)"

ValidatedSpec = Annotated[
    LLMServiceSpec,
    ValidationRule(
        message="only a router can check apiKeys for a custom command; "
        "remove router.enabled: false",
        cel=f"!has(self.apiKeys) || {_CEL_CAN_AUTHENTICATE}",
        predicate=lambda spec: spec.api_keys is None or spec.has_api_keys,
    ),
    # Not on RouterSpec: the API server validates its default before applying the field defaults.
    ValidationRule(
        message="limits, fallback and shared need a router; remove router.enabled: false",
        cel="self.router.enabled "
        "|| !(has(self.router.limits) || has(self.router.fallback) || self.router.shared)",
        predicate=lambda spec: (
            spec.router.enabled
            or not (spec.router.limits or spec.router.fallback or spec.router.shared)
        ),
    ),
    ValidationRule(
        message="autoscaling needs the load that routers report; remove router.enabled: false",
        cel="!has(self.autoscaling) || self.router.enabled",
        predicate=lambda spec: spec.autoscaling is None or spec.router.enabled,
    ),
    ValidationRule(
        message="an ingress, an httpRoute, a NodePort or a LoadBalancer requires API keys; "
        f"set apiKeys or an {API_KEYS_VARIABLE} entry of env, or set allowAnonymous: true",
        cel=f"!{_CEL_IS_EXPOSED} || self.allowAnonymous || {_CEL_HAS_API_KEYS}",
        predicate=lambda spec: not spec.is_exposed or spec.allow_anonymous or spec.has_api_keys,
    ),
    ValidationRule(
        message="the shared gateway or a hosted fallback requires API keys; "
        f"set apiKeys or an {API_KEYS_VARIABLE} entry of env, or set allowAnonymous: true",
        cel="!(self.router.shared || has(self.router.fallback) && has(self.router.fallback.hosted))"
        f" || self.allowAnonymous || {_CEL_HAS_API_KEYS}",
        predicate=lambda spec: (
            not (spec.router.shared or spec.router.hosted_fallback)
            or spec.allow_anonymous
            or spec.has_api_keys
        ),
    ),
    ValidationRule(
        message="without a router, a custom command can be exposed only by an ingress or an "
        "httpRoute with no path prefix, which keeps its /metrics private",
        cel=f"{_CEL_CAN_AUTHENTICATE} || self.service.type == 'ClusterIP' "
        "&& (!has(self.ingress) || self.ingress.path in ['', '/']) "
        "&& (!has(self.httpRoute) || self.httpRoute.path in ['', '/'])",
        predicate=lambda spec: (
            spec.router.enabled
            or spec.uses_runtime
            or (
                spec.service.type == "ClusterIP"
                and all(route.path in ("", "/") for route in spec.external_routes)
            )
        ),
    ),
    ValidationRule(
        message="with nodes above 1, pods are replaced in place; remove rollout.strategy",
        cel="self.nodes == 1 || self.rollout.strategy != 'Surge'",
        predicate=lambda spec: (
            spec.nodes == 1 or spec.rollout.strategy is not RolloutStrategy.SURGE
        ),
    ),
    ValidationRule(
        message=f"with nodes above 1, each replica is a StatefulSet; use at most {_MAX_GROUPS}",
        cel=f"self.nodes == 1 || {_CEL_MAX_REPLICAS} <= {_MAX_GROUPS}",
        predicate=lambda spec: spec.nodes == 1 or spec.max_replicas <= _MAX_GROUPS,
    ),
    ValidationRule(
        message="rollout.canary needs routers to split the requests; remove router.enabled: false",
        cel="!has(self.rollout.canary) || self.router.enabled",
        predicate=lambda spec: spec.rollout.canary is None or spec.router.enabled,
    ),
    ValidationRule(
        message="rollout.canary does not support nodes above 1; remove one of them",
        cel="!has(self.rollout.canary) || self.nodes == 1",
        predicate=lambda spec: spec.rollout.canary is None or spec.nodes == 1,
    ),
    ValidationRule(
        message="rollout.canary runs two versions at once, so strategy InPlace needs 2 replicas or "
        "more; raise replicas or autoscaling.maxReplicas, or remove rollout.strategy",
        cel="!has(self.rollout.canary) || self.rollout.strategy != 'InPlace' "
        f"|| {_CEL_MAX_REPLICAS} != 1",
        predicate=lambda spec: (
            spec.rollout.canary is None
            or spec.rollout.strategy is not RolloutStrategy.IN_PLACE
            or spec.max_replicas != 1
        ),
    ),
    *POOL_RULES,
]
