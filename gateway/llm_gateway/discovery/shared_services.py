"""Discovers the Services that are published on the shared gateway. Their owners are untrusted."""

import ipaddress
from collections.abc import Callable, Collection, Mapping

from msgspec import Struct, field
from yarl import URL

from llm_core.contracts import container, router_contract
from llm_gateway.discovery.kube_client import InClusterClient
from llm_gateway.discovery.watch import ListWatcher, WatchedObject
from llm_gateway.upstream.pool import TenantEndpoint


class _ServicePort(Struct):
    port: int


class _ServiceSpec(Struct):
    cluster_ip: str = field(default="", name="clusterIP")
    selector: dict[str, str] = {}
    ports: list[_ServicePort] = []


class SharedService(WatchedObject):
    spec: _ServiceSpec


def create_shared_service_watcher(
    client: InClusterClient,
    namespace: str,
    on_change: Callable[[Mapping[str, TenantEndpoint]], None],
) -> ListWatcher[SharedService]:
    """Create a watcher that reports tenants by NAMESPACE/NAME. An empty `namespace` means all."""
    path = f"/api/v1/namespaces/{namespace}/services" if namespace else "/api/v1/services"
    return ListWatcher(
        client,
        path,
        router_contract.SHARED_LABEL,
        SharedService,
        lambda services: on_change(_get_tenant_endpoints(services)),
    )


def _get_tenant_endpoints(services: Collection[SharedService]) -> dict[str, TenantEndpoint]:
    return {
        f"{service.metadata.namespace}/{service.metadata.name}": TenantEndpoint(
            url,
            requires_api_key=router_contract.REQUIRES_API_KEY_LABEL.items()
            <= service.metadata.labels.items(),
        )
        for service in services
        if (url := _get_cluster_ip_url(service.spec))
    }


def _get_cluster_ip_url(spec: _ServiceSpec) -> str | None:
    """Return the Service's URL if it has a cluster IP and selects its namespace's own pods.

    An ExternalName or manually managed endpoints could point anywhere, and so could a DNS name
    through the search path.
    """
    try:
        address = ipaddress.ip_address(spec.cluster_ip)
    except ValueError:
        return None
    if not spec.selector or all(port.port != container.PORT for port in spec.ports):
        return None
    return str(URL.build(scheme="http", host=str(address), port=container.PORT))
