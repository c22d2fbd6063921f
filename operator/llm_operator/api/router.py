"""`spec.router` and `spec.autoscaling`, which scales on the load that routers report."""

from typing import Annotated

from pydantic import Field, StringConstraints
from pydantic.alias_generators import to_camel

from llm_core.contracts.rate_limits import RateLimits
from llm_core.contracts.router_contract import CLOUD_ID_PATTERN, REGION_PATTERN
from llm_operator.api.schema import (
    ApiModel,
    ObjectName,
    SecretKey,
    ServiceName,
    ValidationRule,
    build_list_map_extensions,
    require_exactly_one,
)

_RateLimitValue = Annotated[int, Field(ge=1, le=2_000_000_000)]
_ApiTypeName = Annotated[
    str, StringConstraints(max_length=63, pattern="^[A-Za-z0-9][-A-Za-z0-9_.]*$")
]
_CloudId = Annotated[str, StringConstraints(max_length=63, pattern=f"^{CLOUD_ID_PATTERN}$")]
_Region = Annotated[str, StringConstraints(max_length=63, pattern=f"^{REGION_PATTERN}$")]
# No userinfo, query or fragment: each could contain an API key, which belongs in a Secret.
_URL_PATTERN = (
    r"^https?://([-A-Za-z0-9_.]+|\[[0-9A-Fa-f:.]+\])(:[0-9]{1,5})?(/[-A-Za-z0-9_.~%:@+=,/]*)?$"
)


class _RateLimitFields(ApiModel):
    requests_per_minute: _RateLimitValue | None = None
    """The request rate limit per API key."""
    tokens_per_minute: _RateLimitValue | None = None
    """The rate limit per API key on prompt plus completion tokens."""
    concurrent_requests: _RateLimitValue | None = None
    """Maximum in-flight requests per API key."""

    def dump_limits(self) -> dict[str, int | None]:
        return {name: getattr(self, name) for name in _RateLimitFields.model_fields}


class KeyRateLimitSpec(_RateLimitFields):
    name: SecretKey
    """The key's name: its entry in the Secret, without a pooled service's prefix."""


_ValidatedKeyRateLimitSpec = Annotated[
    KeyRateLimitSpec,
    ValidationRule(
        message="set requestsPerMinute, tokensPerMinute or concurrentRequests",
        cel="has(self.requestsPerMinute) || has(self.tokensPerMinute) "
        "|| has(self.concurrentRequests)",
        predicate=lambda limits: any(limits.dump_limits().values()),
    ),
]


class RateLimitSpec(_RateLimitFields):
    keys: list[_ValidatedKeyRateLimitSpec] = Field(
        [], max_length=256, json_schema_extra=build_list_map_extensions("name")
    )
    """Overrides for single keys. A limit that an override omits keeps the value above."""

    @property
    def overrides(self) -> dict[str, RateLimits]:
        return {key.name: RateLimits(**key.dump_limits()) for key in self.keys}


class ProviderKeyRef(ApiModel):
    name: ObjectName
    """The Secret's name, in the service's namespace."""
    key: SecretKey = "key"
    """The entry holding the provider's API key."""


class HostedModelSpec(ApiModel):
    api_type: _ApiTypeName = "openai"
    """The provider's API type, as in api_endpoints.json: openai, anthropic, gemini and so on."""
    model_name: str = Field(max_length=256, pattern="^[!-~]+$")
    """The provider's name for the model."""
    api_base: Annotated[str, StringConstraints(max_length=1024, pattern=_URL_PATTERN)] | None = None
    """The base URL, such as https://api.example.com/v1. Defaults to the provider's."""
    key_secret_ref: ProviderKeyRef | None = None
    """The provider's API key, or a Vertex AI service account's JSON. Only routers mount it."""
    folder_id: _CloudId | None = None
    """The cloud folder, for yandexgpt."""
    project_id: _CloudId | None = None
    """The Google Cloud project, for vertex and anthropic_message_vertex."""
    location: _Region | None = None
    """Its region, such as us-central1."""


def _require_fields_for_api_types(api_types: list[str], *fields: str) -> ValidationRule:
    names = [to_camel(field) for field in fields]
    return ValidationRule(
        message=f"apiType {' or '.join(api_types)} needs {' and '.join(names)}",
        cel=f"!(self.apiType in {api_types}) || {' && '.join(f'has(self.{n})' for n in names)}",
        predicate=lambda hosted: (
            hosted.api_type not in api_types or all(getattr(hosted, field) for field in fields)
        ),
    )


_VERTEX_API_TYPES = ["vertex", "anthropic_message_vertex"]
_ValidatedHostedModelSpec = Annotated[
    HostedModelSpec,
    _require_fields_for_api_types(["yandexgpt"], "folder_id"),
    _require_fields_for_api_types(_VERTEX_API_TYPES, "project_id", "location"),
    ValidationRule(
        message="set the provider's API key in keySecretRef, or apiBase for a keyless server",
        cel=f"has(self.keySecretRef) || has(self.apiBase) || self.apiType in {_VERTEX_API_TYPES}",
        predicate=lambda hosted: (
            hosted.key_secret_ref or hosted.api_base or hosted.api_type in _VERTEX_API_TYPES
        ),
    ),
]


class FallbackSpec(ApiModel):
    service: ServiceName | None = None
    """Another LLMService in this namespace. The client's API key is forwarded if this service has
    keys."""
    hosted: _ValidatedHostedModelSpec | None = None
    """A hosted provider's model. Requires API keys or allowAnonymous."""


class RouterSpec(ApiModel):
    enabled: bool = True
    """If false, clients connect to model pods directly. Changing this may drop connections."""
    replicas: int = Field(2, ge=1, le=64)
    """Number of router pods."""
    limits: RateLimitSpec | None = None
    """Per-key rate limits. Excess requests get 429."""
    wait_seconds: int = Field(300, ge=0, le=3600)
    """Queue timeout while no replica is ready. Requests then get 503."""
    fallback: Annotated[FallbackSpec, require_exactly_one("service", "hosted")] | None = None
    """The backend that serves requests, without queueing, while no replica is ready."""
    shared: bool = False
    """Publishes the service on the shared gateway as NAMESPACE/NAME. Requires API keys or
    allowAnonymous."""

    @property
    def hosted_fallback(self) -> HostedModelSpec | None:
        return self.fallback.hosted if self.fallback else None


class AutoscalingSpec(ApiModel):
    min_replicas: int = Field(1, ge=0, le=10_000)
    """Minimum replicas. 0 enables scale-to-zero when idle; a request scales back up."""
    max_replicas: int = Field(ge=1, le=10_000)
    """Maximum replicas."""
    target_concurrency: int = Field(16, ge=1, le=100_000)
    """Target running plus queued requests per replica. Exceeding it scales up."""
    idle_seconds: int = Field(600, ge=1, le=604_800)
    """With minReplicas: 0, the idle timeout before scaling to zero."""


ValidatedAutoscalingSpec = Annotated[
    AutoscalingSpec,
    ValidationRule(
        message="minReplicas must not exceed maxReplicas",
        cel="self.minReplicas <= self.maxReplicas",
        predicate=lambda scaling: scaling.min_replicas <= scaling.max_replicas,
    ),
]
