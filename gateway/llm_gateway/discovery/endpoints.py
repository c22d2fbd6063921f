"""A router's replicas: the ready pods in a Service's EndpointSlices."""

from collections.abc import Callable, Collection

from msgspec import Struct, field
from yarl import URL

from llm_core.contracts import router_contract
from llm_gateway.discovery.kube_client import InClusterClient
from llm_gateway.discovery.watch import ListWatcher, WatchedObject


class _EndpointConditions(Struct):
    ready: bool | None = None  # unknown counts as ready
    terminating: bool | None = None


class _TargetRef(Struct):
    name: str = ""
    uid: str = ""


class _SliceEndpoint(Struct, rename="camel"):
    addresses: list[str]
    conditions: _EndpointConditions = field(default_factory=_EndpointConditions)
    target_ref: _TargetRef = field(default_factory=_TargetRef)

    @property
    def is_ready(self) -> bool:
        return self.conditions.ready is not False and not self.conditions.terminating


class _EndpointPort(Struct):
    name: str | None = None
    port: int | None = None


class EndpointSlice(WatchedObject, rename="camel"):
    address_type: str
    endpoints: list[_SliceEndpoint] | None = None
    ports: list[_EndpointPort] | None = None


def create_replica_watcher(
    client: InClusterClient,
    service_name: str,
    on_change: Callable[[Collection[str]], None],
    set_has_failed_pod: Callable[[bool], None] = lambda _: None,
) -> ListWatcher[EndpointSlice]:
    """Create a watcher that reports the ready pods' URLs, and whether a pod has failed.

    A failed pod was ready earlier, and is neither ready nor terminating now.
    """
    started_pods: set[str] = set()

    def handle_change(slices: Collection[EndpointSlice]) -> None:
        endpoints = [endpoint for item in slices for endpoint in item.endpoints or ()]
        ready_pods = {endpoint.target_ref.uid for endpoint in endpoints if endpoint.is_ready}
        started_pods.update(ready_pods)
        started_pods.intersection_update(
            endpoint.target_ref.uid for endpoint in endpoints if not endpoint.conditions.terminating
        )
        set_has_failed_pod(bool(started_pods - ready_pods))
        on_change(_get_ready_urls(slices))

    return create_endpoint_slice_watcher(client, service_name, handle_change)


def create_endpoint_slice_watcher(
    client: InClusterClient,
    service_name: str,
    on_change: Callable[[Collection[EndpointSlice]], None],
) -> ListWatcher[EndpointSlice]:
    return ListWatcher(
        client,
        f"/apis/discovery.k8s.io/v1/namespaces/{client.namespace}/endpointslices",
        {"kubernetes.io/service-name": service_name},
        EndpointSlice,
        on_change,
    )


def _get_ready_urls(slices: Collection[EndpointSlice]) -> list[str]:
    """Return one URL per ready pod, which may be in several slices and both IP families."""
    urls: dict[str, str] = {}
    for family in ("IPv4", "IPv6"):
        for endpoint_slice in (
            candidate for candidate in slices if candidate.address_type == family
        ):
            ports = {port.name: port.port for port in endpoint_slice.ports or ()}
            if not (port := ports.get(router_contract.PORT_NAME)):
                continue
            for endpoint in endpoint_slice.endpoints or ():
                if endpoint.is_ready:
                    url = str(URL.build(scheme="http", host=endpoint.addresses[0], port=port))
                    urls.setdefault(endpoint.target_ref.name or url, url)
    return sorted(set(urls.values()))
