"""Resolves a request's `model` to a replica pool or a hosted model."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from llm_core.errors import ModelNotFoundError, format_suggestion
from llm_gateway.hosted import HostedModel, HostedModelCatalog
from llm_gateway.upstream.pool import ReplicaPool, TenantPool

_MAX_NAME_LENGTH_IN_ERROR = 200

Destination = ReplicaPool | HostedModel


class ModelRoute(NamedTuple):
    destination: Destination
    body_overrides: Mapping[str, str | None] = {}  # replaces `model` with the upstream's name


class ModelRegistry:
    """Names that the administrator configures take precedence over tenants' names."""

    def __init__(
        self,
        pools: Mapping[str, ReplicaPool],
        catalog: HostedModelCatalog | None,
        aliases: Mapping[str, str],
        *,
        has_tenants: bool,
    ) -> None:
        self.pools = pools
        self.has_tenants = has_tenants
        self.tenants: dict[str, TenantPool] = {}
        self._catalog = catalog
        self._aliases = aliases
        self._reserved_names: set[str] = set()
        self.reserve_hosted_names()
        has_single_pool = len(pools) == 1 and not (catalog or aliases or has_tenants)
        # With a single pool, its replicas validate the model name.
        self._default_route = ModelRoute(next(iter(pools.values()))) if has_single_pool else None

    def reserve_hosted_names(self) -> None:
        """Reserve the hosted models' names, so that no tenant takes over one that is removed."""
        self._reserved_names.update(self._hosted_models)

    def is_reserved_name(self, name: str) -> bool:
        return name in self.pools or name in self._aliases or name in self._reserved_names

    @property
    def accepts_any_model_name(self) -> bool:
        return self._default_route is not None

    def is_removed_tenant(self, name: str) -> bool:
        return name not in self.tenants and not self.is_reserved_name(name)

    def get_listed_name(self, name: str) -> str:
        route = self.resolve_route(name)
        return route.destination.name if self._default_route else name

    def resolve_route(self, name: str | None, *, is_blind: bool = False) -> ModelRoute:
        """Return the route for `name`, or raise ModelNotFoundError.

        `is_blind` also allows the hosted models that are restricted to blind comparisons.
        """
        if route := self._default_route or self._find_route(name or "", is_blind):
            return route
        truncated_name = (name or "")[:_MAX_NAME_LENGTH_IN_ERROR]
        suggestion = format_suggestion(truncated_name, dict(self.iter_routes()))
        raise ModelNotFoundError(
            f"model {truncated_name!r} not found{suggestion}; "
            "GET /v1/models lists the available models"
        )

    def find_tenant_requiring_key(self, name: str | None) -> ModelRoute | None:
        route = self._find_route(name or "", is_blind=False)
        tenant = route and route.destination
        return route if isinstance(tenant, TenantPool) and tenant.requires_api_key else None

    def iter_routes(self, *, is_blind: bool = False) -> Iterator[tuple[str, ModelRoute]]:
        names = [*self.pools, *self._aliases, *self._hosted_models, *sorted(self.tenants)]
        for name in dict.fromkeys(names):
            if route := self._find_route(name, is_blind):
                yield name, route

    @property
    def _hosted_models(self) -> Mapping[str, HostedModel]:
        return self._catalog.models if self._catalog else {}

    def _find_route(self, requested_name: str, is_blind: bool) -> ModelRoute | None:
        name = self._aliases.get(requested_name, requested_name)
        if pool := self.pools.get(name):
            return ModelRoute(
                pool, {} if name == requested_name else {"model": pool.upstream_model}
            )
        if hosted := self._hosted_models.get(name):
            return ModelRoute(hosted) if is_blind or not hosted.endpoint.anony_only else None
        parts = name.split("/", 2)  # NAMESPACE/SERVICE[/ADAPTER]
        if name not in self._reserved_names and (tenant := self.tenants.get("/".join(parts[:2]))):
            return ModelRoute(tenant, {"model": "".join(parts[2:]) or None})
        return None
