"""Discovers a canary's route and pods, from the canary Service and its EndpointSlices."""

from collections.abc import Callable, Collection

from yarl import URL

from llm_core.contracts.canary import CanaryRoute, parse_canary_route
from llm_gateway.discovery.endpoints import EndpointSlice, create_endpoint_slice_watcher
from llm_gateway.discovery.kube_client import InClusterClient
from llm_gateway.discovery.watch import AnnotatedObject, ListWatcher
from llm_gateway.upstream.canary import CanarySplit, PodVersion
from llm_gateway.upstream.pool import ReplicaPool


class CanaryDiscovery:
    """Keeps `pool.canary` up to date while its `watchers` run."""

    def __init__(
        self,
        client: InClusterClient,
        service_name: str,
        pool: ReplicaPool,
        on_route_change: Callable[[CanaryRoute | None], None],
    ) -> None:
        self._pool, self._on_route_change = pool, on_route_change
        self._canary_hosts: set[str] = set()  # updated in place, for the requests in flight too
        self.watchers = (
            create_endpoint_slice_watcher(client, service_name, self._set_endpoints),
            ListWatcher(
                client,
                f"/api/v1/namespaces/{client.namespace}/services",
                {},
                AnnotatedObject,
                self._set_route,
                object_name=service_name,
            ),
        )

    def _set_endpoints(self, slices: Collection[EndpointSlice]) -> None:
        """Include unready pods, so that a pod's version is known before it gets a request."""
        self._canary_hosts.clear()
        self._canary_hosts.update(
            str(URL.build(scheme="http", host=endpoint.addresses[0]).host)
            for endpoint_slice in slices
            for endpoint in endpoint_slice.endpoints or ()
        )

    def _set_route(self, services: Collection[AnnotatedObject]) -> None:
        route = next((parse_canary_route(item.metadata.annotations) for item in services), None)
        pool, hosts = self._pool, self._canary_hosts
        pool.canary = (
            CanarySplit(
                route,
                PodVersion(route.stable_version, hosts, is_canary=False),
                PodVersion(route.canary_version, hosts, is_canary=True),
                pool.canary,
            )
            if route
            else None
        )
        self._on_route_change(route)
