"""Finds the pods that share this pod's limits: those in the EndpointSlices of its own Service.

Their credentials derive from the UIDs of the slice and the pod, which are random and which only the
API server gives out. The API keys would not do: there may be none, or one client may have them all.
"""

import hashlib
from collections.abc import Callable, Collection, Mapping

from yarl import URL

from llm_gateway.access.shared_limits import PeerEndpoint
from llm_gateway.discovery.endpoints import EndpointSlice, create_endpoint_slice_watcher
from llm_gateway.discovery.kube_client import InClusterClient
from llm_gateway.discovery.watch import ListWatcher


def create_peer_watcher(
    client: InClusterClient,
    service_name: str,
    port: int,
    on_change: Callable[[Mapping[str, PeerEndpoint]], None],
) -> ListWatcher[EndpointSlice]:
    """Create a watcher that reports the endpoints by pod name, including this pod's."""
    return create_endpoint_slice_watcher(
        client, service_name, lambda slices: on_change(_get_endpoints(slices, port))
    )


def _get_endpoints(slices: Collection[EndpointSlice], port: int) -> dict[str, PeerEndpoint]:
    """Include unready pods: a starting pod needs the usage, and a draining pod has requests."""
    endpoints: dict[str, PeerEndpoint] = {}
    # A pod may be in several slices, and every peer must choose the same one.
    for endpoint_slice in sorted(slices, key=lambda item: (item.address_type, item.metadata.uid)):
        for endpoint in endpoint_slice.endpoints or ():
            pod = endpoint.target_ref
            if endpoint_slice.metadata.uid and pod.name not in endpoints:
                url = str(URL.build(scheme="http", host=endpoint.addresses[0], port=port))
                secret = f"{endpoint_slice.metadata.uid} {pod.uid} {url}"
                endpoints[pod.name] = PeerEndpoint(
                    url, _derive_token(secret, "request"), _derive_token(secret, "response")
                )
    return endpoints


def _derive_token(secret: str, purpose: str) -> str:
    return hashlib.sha256(f"{purpose} {secret}".encode()).hexdigest()
