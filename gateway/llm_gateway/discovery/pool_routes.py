"""Discovers a pool's services."""

from collections.abc import Callable, Collection, Mapping

from llm_core.contracts.pool_routes import POOL_LABEL, PoolRoute, parse_route
from llm_gateway.discovery.kube_client import InClusterClient
from llm_gateway.discovery.watch import AnnotatedObject, ListWatcher


def create_route_watcher(
    client: InClusterClient, pool_name: str, on_change: Callable[[Mapping[str, PoolRoute]], None]
) -> ListWatcher[AnnotatedObject]:
    """Create a watcher that reports the routes of the pool's services, by service name."""
    return ListWatcher(
        client,
        f"/api/v1/namespaces/{client.namespace}/services",
        {POOL_LABEL: pool_name},
        AnnotatedObject,
        lambda services: on_change(_get_routes(services)),
    )


def _get_routes(services: Collection[AnnotatedObject]) -> dict[str, PoolRoute]:
    return {
        service.metadata.name: route
        for service in services
        if (route := parse_route(service.metadata.annotations))
    }
