"""Keeps a router's report on a model pool, a canary or per-key limits up to date in the Lease."""

import asyncio
import math
import time
from collections.abc import Callable

from llm_core.contracts.canary import CANARY_REPORT_PREFIX, CanaryReport
from llm_core.contracts.pool_routes import REPORT_ANNOTATION_PREFIX, RouterReport
from llm_core.contracts.rate_limits import KEY_LIMITS_REPORT_PREFIX, KeyLimitsReport
from llm_gateway.discovery.kube_client import ApiServerError, ErrorLogDeduplicator, InClusterClient
from llm_gateway.discovery.lease import patch_lease
from llm_gateway.upstream.pool import ReplicaPool

_POLL_INTERVAL_SECONDS = 0.5
_PLACEMENT_INTERVAL_SECONDS = 5  # placement changes with traffic, and only people read it
_REWRITE_INTERVAL_SECONDS = 30  # in case the Lease was recreated


async def report_pool_state(
    client: InClusterClient,
    lease_name: str,
    pod_name: str,
    build_report: Callable[[], RouterReport],
) -> None:
    """Write the router's report to the Lease whenever it changes, until cancelled."""

    def get_interval(report: RouterReport, written: RouterReport) -> float:
        if report.routes != written.routes:
            return 0
        return _REWRITE_INTERVAL_SECONDS if report == written else _PLACEMENT_INTERVAL_SECONDS

    annotation_key = REPORT_ANNOTATION_PREFIX + pod_name
    await _write_reports(client, lease_name, annotation_key, build_report, get_interval)


async def report_canary_state(
    client: InClusterClient, lease_name: str, pod_name: str, pool: ReplicaPool
) -> None:
    """Write the canary's report whenever it changes and remove it afterwards, until cancelled."""

    def get_report() -> CanaryReport | None:
        return pool.canary.get_report() if pool.canary else None

    annotation_key = CANARY_REPORT_PREFIX + pod_name
    await _write_reports(client, lease_name, annotation_key, get_report, _get_write_interval)


async def report_unknown_key_names(
    client: InClusterClient,
    lease_name: str,
    pod_name: str,
    find_names: Callable[[], tuple[str, ...]],
) -> None:
    """Keep the result of `find_names` in the Lease while it is not empty, until cancelled."""

    def build_report() -> KeyLimitsReport | None:
        return KeyLimitsReport(names) if (names := find_names()) else None

    annotation_key = KEY_LIMITS_REPORT_PREFIX + pod_name
    await _write_reports(client, lease_name, annotation_key, build_report, _get_write_interval)


def _get_write_interval(report: object, written: object) -> float:
    if report != written:
        return 0
    return _REWRITE_INTERVAL_SECONDS if report else math.inf


async def _write_reports[T: (RouterReport, CanaryReport | None, KeyLimitsReport | None)](
    client: InClusterClient,
    lease_name: str,
    annotation_key: str,
    build_report: Callable[[], T],
    get_interval: Callable[[T, T], float],
) -> None:
    """Write a report once the last one written is `get_interval(report, written)` seconds old."""
    error_log = ErrorLogDeduplicator(f"write {annotation_key} to the Lease {lease_name}")
    written, written_at = build_report(), -math.inf
    while True:
        report = build_report()
        if time.monotonic() - written_at >= get_interval(report, written):
            text = None if report is None else report.to_json()
            try:
                await patch_lease(client, lease_name, {annotation_key: text})
            except ApiServerError as error:
                error_log.log_error(error)
            else:
                error_log.log_recovery()
                written, written_at = report, time.monotonic()
        await asyncio.sleep(_POLL_INTERVAL_SECONDS)
