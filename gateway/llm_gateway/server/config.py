"""The gateway's configuration, and validation of its flag combinations."""

import ipaddress
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import msgspec

from llm_core.errors import SettingError
from llm_core.http.api_keys import ApiKeyStore
from llm_gateway.access.rate_limit import RateLimitPolicy
from llm_gateway.arena import PlaygroundConfig
from llm_gateway.discovery.kube_client import ServiceAccount
from llm_gateway.hosted import HostedModelCatalog
from llm_gateway.server.options import parse_base_url
from llm_gateway.upstream.request_queue import QueueLimits

_OBJECT_NAME_PATTERN = re.compile(r"[a-z0-9]([-.a-z0-9]*[a-z0-9])?")


class _FallbackOption(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    url: str | None = None
    hosted: dict[str, Any] | None = None


@dataclass(frozen=True)
class RouterFallbackConfig:
    """A router's fallback. Clients cannot request it by name."""

    name: str
    target: str | HostedModelCatalog  # another service's URL, or a catalog of one hosted model

    @classmethod
    def from_option(cls, option: str, key_file: Path | None) -> Self:
        try:
            parsed = msgspec.json.decode(option, type=_FallbackOption)
        except ValueError as error:
            raise SettingError(f"--router-fallback: {error}") from None
        if parsed.hosted is not None and parsed.url is None:
            key = {"api_key_file": str(key_file)} if key_file else {}
            # Pass an empty environment: a router has the model's envFrom, whose keys are not for
            # the fallback.
            catalog = HostedModelCatalog.from_entries({parsed.name: parsed.hosted | key}, {})
            if not catalog.models:
                api_type = parsed.hosted.get("api_type")
                raise SettingError(f"--router-fallback: {api_type!r} is not a provider's type")
            return cls(parsed.name, catalog)
        if parsed.url is not None and parsed.hosted is None and not key_file:
            return cls(parsed.name, parse_base_url(parsed.url, "--router-fallback"))
        raise SettingError("--router-fallback takes either url or hosted; only hosted has a key")


@dataclass(frozen=True)
class ModelPoolConfig:
    name: str
    keys_directory: Path  # has a file SERVICE.OWNER for each key
    has_fixed_size: bool = False  # its Lease is then only for the models' states


@dataclass(frozen=True)
class CanaryConfig:
    service_name: str  # exists only during a canary
    lease_name: str


@dataclass(frozen=True)
class RouterConfig:
    name: str
    service_account: ServiceAccount
    pods_service: str
    model_ids: Sequence[str]
    forwards_unknown_routes: bool
    lease_name: str | None
    pod_name: str
    fallback: RouterFallbackConfig | None
    stores_usage: bool = False
    service_uid: str = ""  # of the LLMUsage's owner; a pooled service's is in its route
    token: str = ""  # proves to the pods that a request comes from a router
    pool: ModelPoolConfig | None = None  # set if the pods are a model pool's
    canary: CanaryConfig | None = None
    key_limits_lease_name: str | None = None

    def __post_init__(self) -> None:
        _check_object_name("--pods-service", self.pods_service)
        if self.pool:
            _check_object_name("--pool", self.pool.name)
            _check_object_name("--lease, which --pool needs,", self.lease_name or "")
        if self.canary:
            _check_object_name("--canary-service", self.canary.service_name)
            _check_object_name("--canary-lease", self.canary.lease_name)
            _check_object_name("POD_NAME, which --canary-lease needs,", self.pod_name)
        if self.key_limits_lease_name is not None:
            _check_object_name("--key-limits-lease", self.key_limits_lease_name)
            _check_object_name("POD_NAME, which --key-limits-lease needs,", self.pod_name)
        if self.lease_name is not None:
            _check_object_name("--lease", self.lease_name)
            _check_object_name("POD_NAME, which --lease needs,", self.pod_name)


@dataclass(frozen=True)
class SharedGatewayConfig:
    service_account: ServiceAccount
    namespaces: Sequence[str]  # empty means all namespaces

    def __post_init__(self) -> None:
        for namespace in self.namespaces:
            _check_object_name("--namespace", namespace)


@dataclass(frozen=True)
class PeeringConfig:
    """The pods behind `service` enforce one set of limits, and sync on `port`."""

    service_account: ServiceAccount
    service_name: str
    pod_name: str
    port: int

    def __post_init__(self) -> None:
        _check_object_name("--peers-service", self.service_name)
        _check_object_name("POD_NAME, which --peers-service needs,", self.pod_name)


def _check_object_name(setting: str, name: str) -> None:
    if not _OBJECT_NAME_PATTERN.fullmatch(name):
        raise SettingError(f"{setting} must be a Kubernetes name, not {name[:300]!r}")


@dataclass(frozen=True)
class GatewayConfig:
    backends: Mapping[str, list[str]]
    fallbacks: Mapping[str, str]
    aliases: Mapping[str, str]
    catalog: HostedModelCatalog | None
    router: RouterConfig | None
    shared_gateway: SharedGatewayConfig | None
    playground: PlaygroundConfig
    keys: ApiKeyStore
    forward_keys: bool
    allow_anonymous: bool
    allowed_origins: Sequence[str]
    rate_limits: RateLimitPolicy
    peering: PeeringConfig | None
    metrics_token_sha256: str | None
    queue_limits: QueueLimits
    stall_timeout: float
    drain_delay: int
    host: str
    port: int
    public_port: int | None

    def __post_init__(self) -> None:
        is_gateway = bool(self.backends or self.catalog or self.shared_gateway)
        if self.router and is_gateway:
            raise SettingError(
                "--router-for serves one service, so it cannot be combined with --backend, "
                "--register or --shared"
            )
        if not (self.router or is_gateway):
            raise SettingError(
                "there is nothing to serve; give --backend NAME=URL, or "
                "--register-api-endpoint-file FILE"
            )
        if self.shared_gateway and self.forward_keys:
            raise SettingError(
                "--forward-keys cannot be combined with --shared: tenants would get the keys"
            )
        digest = self.metrics_token_sha256
        if digest is not None and not re.fullmatch("[0-9a-f]{64}", digest):
            raise SettingError(
                "--metrics-token-sha256 must be 64 lowercase hexadecimal digits, as printed by: "
                'printf %s "$TOKEN" | sha256sum'
            )
        is_access_acceptable = (
            self.keys.is_required or self.allow_anonymous or _is_loopback(self.host)
        )
        if self.has_hosted_models and not is_access_acceptable:
            raise SettingError(
                f"hosted models cost money, and anyone who can reach {self.host} could use them; "
                "give --api-keys or --api-keys-dir, or else --allow-anonymous"
            )

    @property
    def has_hosted_models(self) -> bool:
        fallback = self.router and self.router.fallback
        return bool(self.catalog or (fallback and isinstance(fallback.target, HostedModelCatalog)))


def get_default_stall_timeout(*, in_cluster: bool) -> int:
    """Return the default --stall-timeout, in seconds.

    In a cluster, the upstream may be a router that queues a request for an hour, and a service
    cannot raise this timeout.
    """
    return 4200 if in_cluster else 600


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
