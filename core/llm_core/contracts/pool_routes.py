"""What the operator and a pool's routers exchange about pooled services.

The operator writes a `PoolRoute` to an annotation of each pooled service's Service, which the
routers watch. Each router writes a `RouterReport` to an annotation of the pool's Lease.
"""

import hashlib
from collections.abc import Mapping
from typing import Annotated

import msgspec
from msgspec import Struct

from llm_core.contracts.canary import CanaryReport, CanaryRoute
from llm_core.contracts.decoding import decode_or_none, parse_lease_reports
from llm_core.contracts.rate_limits import RateLimit, RateLimits

POOL_LABEL = "llmservice.dev/pool"
ROUTE_ANNOTATION = "llmservice.dev/route"
REPORT_ANNOTATION_PREFIX = "models.llmservice.dev/"
# Each service takes two consecutive ports, below the kernel's ephemeral range.
SERVICE_PORTS = range(10_000, 30_000, 2)


class ModelVersion(Struct, frozen=True, rename="camel"):
    version: str
    # The value of the descriptor header. Only pool pods interpret it.
    descriptor: Annotated[str, msgspec.Meta(pattern=r"\A[ -~]+\Z")]
    model_ids: tuple[str, ...]  # the model's, then its adapters'


class PoolRoute(Struct, frozen=True, rename="camel", omit_defaults=True):
    """How a pool's routers serve one service."""

    uid: str  # the LLMService's
    port: Annotated[int, msgspec.Meta(ge=1, le=65_534)]
    serving: ModelVersion | None = None
    candidate: ModelVersion | None = None  # gets a trial load, and requests only with `canary`
    has_failed: bool = False  # no version is coming, so requests are not queued
    requires_api_key: bool = False
    allows_anonymous: bool = False
    requests_per_minute: RateLimit | None = None
    tokens_per_minute: RateLimit | None = None
    concurrent_requests: RateLimit | None = None
    key_limits: dict[str, RateLimits] = {}  # overrides, by key name
    canary: CanaryRoute | None = None  # splits requests between `serving` and `candidate`

    @property
    def public_port(self) -> int:
        return self.port + 1

    @property
    def digest(self) -> str:
        return hashlib.sha256(msgspec.json.encode(self)).hexdigest()[:12]

    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()


class LoadResult(Struct, frozen=True, omit_defaults=True):
    version: str
    error: str | None = None


class RouteReport(Struct, frozen=True, omit_defaults=True):
    digest: str  # of the route that the router applies
    results: tuple[LoadResult, ...] = ()  # the candidate's trial, and a serving version's failure
    canary: CanaryReport | None = None
    unknown_key_names: tuple[str, ...] = ()  # overrides that match none of the service's keys


class PodModels(Struct, frozen=True, omit_defaults=True):
    """The services whose model one pool pod holds."""

    loaded: tuple[str, ...] = ()
    cached: tuple[str, ...] = ()  # in host memory


class RouterReport(Struct, frozen=True):
    routes: dict[str, RouteReport] = {}  # by service name
    pods: dict[str, PodModels] = {}  # by pod IP address

    def to_json(self) -> str:
        return msgspec.json.encode(self, order="deterministic").decode()


def parse_route(annotations: Mapping[str, str]) -> PoolRoute | None:
    """Parse a Service's route. Return None if it is missing or malformed."""
    return decode_or_none(annotations.get(ROUTE_ANNOTATION, ""), PoolRoute)


def parse_router_reports(annotations: Mapping[str, str]) -> dict[str, RouterReport]:
    return parse_lease_reports(annotations, REPORT_ANNOTATION_PREFIX, RouterReport)
