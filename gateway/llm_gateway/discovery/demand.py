"""Reports a router's request count to the operator, through the service's Lease."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable
from datetime import UTC, datetime

from llm_core.contracts import router_contract
from llm_core.contracts.router_contract import DemandRecord
from llm_gateway.discovery.kube_client import ApiServerError, ErrorLogDeduplicator, InClusterClient
from llm_gateway.discovery.lease import patch_lease
from llm_gateway.upstream.pool import ReplicaPool

_REPORT_INTERVAL_SECONDS = 5
_REWRITE_INTERVAL_SECONDS = 60
_POLL_INTERVAL_SECONDS = 0.5
_RETRY_DELAY_SECONDS = 1


class DemandReporter:
    def __init__(
        self,
        client: InClusterClient,
        lease_name: str,
        pod_name: str,
        pool: ReplicaPool,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._clock = clock
        self._client = client
        self._lease_name = lease_name
        self._pod_name = pod_name
        self._pool = pool
        self._error_log = ErrorLogDeduplicator(f"report demand to the Lease {lease_name}")
        self._has_read_lease = False
        self._record: DemandRecord | None = None  # the last record written
        self._written_at = -math.inf
        self._reported_request_total = 0  # how many requests the record accounts for

    async def run(self) -> None:
        """Report demand until cancelled."""
        while True:
            self._pool.no_replica_event.clear()
            try:
                await self.report_if_due()
            except ApiServerError as error:
                self._error_log.log_error(error)
                await asyncio.sleep(_RETRY_DELAY_SECONDS)
                continue
            self._error_log.log_recovery()
            await self._wait_for_next_poll()

    async def report_final_demand(self) -> None:
        """Write a zero count at shutdown, so that no stale count or unreported activity remains."""
        if self._has_unreported_change:
            with contextlib.suppress(ApiServerError):
                await self._write_record(DemandRecord(0, _get_utc_now()))

    async def report_if_due(self) -> None:
        """Write a record if demand has changed or the last record is due to be rewritten."""
        if not self._has_read_lease:
            await self._clear_stale_count()
            self._has_read_lease = True
        pool, age = self._pool, self._clock() - self._written_at
        rewrite_interval = (
            _REWRITE_INTERVAL_SECONDS if pool.ready_replicas else _REPORT_INTERVAL_SECONDS
        )
        if self._has_unreported_change and not self._reported_demand and not pool.ready_replicas:
            # Report at least 1: the service must scale up even if the fallback has responded.
            await self._write_record(DemandRecord(max(1, pool.demand), _get_utc_now()))
        elif self._has_unreported_change and age >= _REPORT_INTERVAL_SECONDS:
            await self._write_record(DemandRecord(pool.demand, _get_utc_now()))
        elif self._record and self._reported_demand and age >= rewrite_interval:
            await self._write_record(self._record)  # a no-op unless the Lease was recreated

    async def _wait_for_next_poll(self) -> None:
        if self._reported_demand:
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)
            return
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_POLL_INTERVAL_SECONDS):
                await self._pool.no_replica_event.wait()

    @property
    def _reported_demand(self) -> int:
        return self._record.requests if self._record else 0

    @property
    def _has_unreported_change(self) -> bool:
        has_unreported_requests = (
            not self._reported_demand
            and self._pool.total_request_count > self._reported_request_total
        )
        return has_unreported_requests or self._pool.demand != self._reported_demand

    async def _clear_stale_count(self) -> None:
        """Clear a count left by this pod's previous container. An empty patch reads the Lease."""
        records = router_contract.parse_demand_records(
            await patch_lease(self._client, self._lease_name, {})
        )
        if self._pod_name not in records:
            return
        record = records[self._pod_name]
        if record is None or record.requests:
            await self._write_record(DemandRecord(0, _get_utc_now()))
            # That record does not cover this container's requests.
            self._reported_request_total, self._written_at = 0, -math.inf

    async def _write_record(self, record: DemandRecord) -> None:
        request_total = self._pool.total_request_count
        annotations = {router_contract.get_demand_annotation_key(self._pod_name): record.to_json()}
        await patch_lease(self._client, self._lease_name, annotations)
        self._record, self._written_at = record, self._clock()
        self._reported_request_total = request_total


def _get_utc_now() -> datetime:
    return datetime.now(UTC)
