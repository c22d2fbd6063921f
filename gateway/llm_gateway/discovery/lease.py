"""Writes annotations to the Lease through which routers report to the operator."""

from collections.abc import Mapping

import msgspec
from msgspec import Struct

from llm_gateway.discovery.kube_client import InClusterClient

_PATCH_TIMEOUT_SECONDS = 5


class _LeaseMetadata(Struct):
    annotations: dict[str, str] = {}


class _Lease(Struct):
    metadata: _LeaseMetadata


async def patch_lease(
    client: InClusterClient, name: str, annotations: Mapping[str, str | None]
) -> dict[str, str]:
    """Merge `annotations` into the Lease, and return all of its annotations. None removes one."""
    async with client.request(
        f"/apis/coordination.k8s.io/v1/namespaces/{client.namespace}/leases/{name}",
        {"fieldManager": "llmservice-router"},
        timeout_seconds=_PATCH_TIMEOUT_SECONDS,
        patch={"metadata": {"annotations": annotations}} if annotations else {},
    ) as response:
        return msgspec.json.decode(await response.read(), type=_Lease).metadata.annotations
