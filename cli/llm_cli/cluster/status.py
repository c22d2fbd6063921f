"""Fetches what `llmservice status` prints."""

from http import HTTPStatus
from typing import NamedTuple

from llm_cli.cluster.connection import (
    ClusterConnection,
    KubeOptions,
    connect_to_cluster,
    parse_resource_name,
)
from llm_cli.cluster.pools import PoolSummary, summarize_pool
from llm_cli.cluster.services import ServiceSummary, summarize_service
from llm_operator.errors import ApiError
from llm_operator.kube.kinds import LLM_POOL, LLM_SERVICE, ObjectKey


class StatusReport(NamedTuple):
    summaries: list[ServiceSummary]
    """The matching services, or the matching pools if the name was pool/NAME."""
    pools: dict[ObjectKey, PoolSummary]
    scope: str
    """A description of the namespaces searched."""


async def fetch_status_report(options: KubeOptions, argument: str | None) -> StatusReport:
    async with connect_to_cluster(options) as cluster:
        if argument is None:
            kind, resources = LLM_SERVICE, await cluster.find_services()
        else:
            kind, name = parse_resource_name(argument)
            resources = await cluster.find_resources(kind, name)
        summaries = list(map(summarize_pool if kind is LLM_POOL else summarize_service, resources))
        needs_pools = argument is None or any(summary.pool_name for summary in summaries)
        pools = await _fetch_pools(cluster) if needs_pools else []
        return StatusReport(
            summaries, {pool.key: pool for pool in pools}, cluster.scope_description
        )


async def _fetch_pools(cluster: ClusterConnection) -> list[PoolSummary]:
    """Return no pools if the cluster lacks their CRD, or the user may read only LLMServices."""
    try:
        resources = cluster.client.list_objects(LLM_POOL, cluster.namespace)
        return [summarize_pool(resource) async for resource in resources]
    except ApiError as error:
        if error.status not in (HTTPStatus.NOT_FOUND, HTTPStatus.FORBIDDEN):
            raise
        return []
