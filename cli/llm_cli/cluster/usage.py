"""Reads the services' LLMUsage resources, and sums their usage over a time range."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from llm_cli.cluster.connection import (
    ClusterConnection,
    KubeOptions,
    connect_to_cluster,
    parse_resource_name,
)
from llm_core.usage.counts import UsageCounts, sum_by_group
from llm_core.usage.ledger import UsageFormatError, parse_ledger
from llm_core.usage.periods import parse_period
from llm_operator.kube.kinds import LLM_POOL, LLM_USAGE, KubeObject, get_key


class UsageLabels(NamedTuple):
    namespace: str
    service: str
    key: str
    model: str


@dataclass(frozen=True)
class UsageReport:
    """`since` and `until` are widened to the bounds of the stored periods that they fall within."""

    since: datetime
    until: datetime | None
    rows: dict[UsageLabels, UsageCounts]


async def fetch_usage_report(
    options: KubeOptions, name: str | None, since: datetime, until: datetime | None
) -> UsageReport:
    async with connect_to_cluster(options) as cluster:
        resources = await _find_usage_resources(cluster, name)
    return build_usage_report(resources, since, until)


def build_usage_report(
    resources: Iterable[KubeObject], since: datetime, until: datetime | None
) -> UsageReport:
    """Sum each period that overlaps the range. Raise UsageFormatError if one cannot be read."""
    report_since, report_until = since, until
    rows: dict[UsageLabels, UsageCounts] = {}
    for resource in resources:
        key = get_key(resource)
        try:
            ledger = parse_ledger(resource.get("data"))
            tables = []
            for period in ledger.periods:
                start, end = parse_period(period)
                if end > since and (until is None or start < until):
                    tables.append(ledger.read_period(period))
                    report_since = min(report_since, start)
                    report_until = report_until and max(report_until, end)
        except UsageFormatError as error:
            raise UsageFormatError(f"the LLMUsage {key} cannot be read: {error}") from None
        totals = sum_by_group(row for table in tables for row in table.items())
        rows |= {UsageLabels(*key, *series): counts for series, counts in totals.items()}
    return UsageReport(report_since, report_until, rows)


async def _find_usage_resources(cluster: ClusterConnection, name: str | None) -> list[KubeObject]:
    """Return the usage of all services, of one, or of a pool's. An unknown `name` is an error."""
    if name is None:
        return await cluster.list_resources(LLM_USAGE)
    kind, name = parse_resource_name(name)
    if kind is LLM_POOL:
        await cluster.find_resources(kind, name)
        services = await cluster.find_services()
        keys = {get_key(service) for service in services if service["spec"].get("pool") == name}
        return [
            usage for usage in await cluster.list_resources(LLM_USAGE) if get_key(usage) in keys
        ]
    resources = await cluster.list_named_resources(LLM_USAGE, name)
    if not resources:  # a service has none until its first request
        await cluster.find_resources(kind, name)
    return resources
