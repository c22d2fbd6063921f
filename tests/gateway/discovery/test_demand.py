"""When and what a router writes to its Lease, using a fake clock."""

import asyncio
import contextlib
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from llm_core.contracts import router_contract
from llm_gateway.discovery import demand
from llm_gateway.discovery.kube_client import ApiServerError, InClusterClient
from llm_gateway.upstream.pool import ReplicaPool
from llm_gateway.upstream.request_queue import QueueLimits
from tests.gateway.fake_api_server import POD_NAME, FakeApiServer
from tests.support.gateway import wait_until

PAST_TIME = datetime(2020, 1, 1, tzinfo=UTC)


@contextlib.asynccontextmanager
async def start_reporter(directory, *, is_ready):
    pool, now = ReplicaPool("main", QueueLimits(10, 2**20, 60), 600, None, None), [0.0]
    pool.ready_replicas = ["a replica"] * is_ready
    async with FakeApiServer(directory) as server, InClusterClient(server.account) as api:
        reporter = demand.DemandReporter(api, "main", POD_NAME, pool, lambda: now[0])

        async def report_after(seconds):
            """Advance the clock, poll once, and return the counts written."""
            now[0] += seconds
            server.records.clear()
            await reporter.report_if_due()
            return [record.requests for record in server.records]

        yield SimpleNamespace(
            pool=pool, server=server, reporter=reporter, report_after=report_after
        )


async def test_reporter_writes_only_changes_and_at_most_every_five_seconds(tmp_path):
    async with start_reporter(tmp_path, is_ready=True) as env:
        assert await env.report_after(3600) == []
        env.pool.start_request()
        assert await env.report_after(0) == [1]
        env.pool.start_request()
        assert [await env.report_after(seconds) for seconds in (4, 1)] == [[], [2]]
        env.pool.finish_request()
        env.pool.start_request()
        assert await env.report_after(50) == []
        env.pool.finish_request()
        env.pool.finish_request()
        assert [await env.report_after(seconds) for seconds in (0, 3600)] == [[0], []]


async def test_reporter_records_activity_for_requests_between_polls(tmp_path):
    async with start_reporter(tmp_path, is_ready=True) as env:
        env.pool.start_request()
        env.pool.finish_request()
        assert await env.report_after(0) == [0]
        assert env.server.records[0].active_at > PAST_TIME
        assert await env.report_after(3600) == []


async def test_reporter_reports_scale_from_zero_immediately_and_rewrites_recreated_lease(tmp_path):
    async with start_reporter(tmp_path, is_ready=False) as env:
        env.pool.start_request()
        env.pool.finish_request()  # the fallback has responded
        assert [await env.report_after(seconds) for seconds in (0, 5)] == [[1], [0]]
        env.pool.start_request()
        assert await env.report_after(0) == [1]
        previous_annotations = env.server.annotations.copy()
        env.server.annotations.clear()
        assert [await env.report_after(seconds) for seconds in (4, 1)] == [[], [1]]
        assert env.server.annotations == previous_annotations


async def test_request_without_replica_interrupts_poll_interval(tmp_path, monkeypatch):
    monkeypatch.setattr(demand, "_POLL_INTERVAL_SECONDS", 3600)
    async with start_reporter(tmp_path, is_ready=False) as env:
        reporter_task = asyncio.create_task(env.reporter.run())
        await wait_until(lambda: env.server.queries)
        env.pool.start_request()
        await wait_until(lambda: env.server.records)
        reporter_task.cancel()


async def test_reporter_retries_failed_write(tmp_path):
    async with start_reporter(tmp_path, is_ready=False) as env:
        env.server.start_outage()
        env.pool.start_request()
        env.pool.finish_request()
        with pytest.raises(ApiServerError, match="503: not now"):
            await env.report_after(0)
        env.server.is_down = False
        assert await env.report_after(0) == [1]


@pytest.mark.parametrize(
    ("stale_record", "expected_counts"),
    [
        (router_contract.DemandRecord(3, PAST_TIME).to_json(), [0]),
        ("?", [0]),
        (router_contract.DemandRecord(0, PAST_TIME).to_json(), []),
    ],
)
async def test_restarted_reporter_clears_only_nonzero_or_invalid_record(
    tmp_path, stale_record, expected_counts
):
    async with start_reporter(tmp_path, is_ready=False) as env:
        env.server.annotations[router_contract.get_demand_annotation_key(POD_NAME)] = stale_record
        assert await env.report_after(0) == expected_counts


@pytest.mark.parametrize(
    "invalid_record",
    [
        "",
        "7",
        "[" * 1_000_000,
        "\ud800",
        '{"requests": -1, "activeAt": "2020-01-01T00:00:00Z"}',
        '{"requests": 1e99, "activeAt": "2020-01-01T00:00:00Z"}',
        '{"requests": 1, "activeAt": "2020-01-01T00:00:00"}',
    ],
    ids=range(7),
)
def test_parse_demand_records_isolates_invalid_record(invalid_record):
    valid_record = router_contract.DemandRecord(2, PAST_TIME)
    annotations = {router_contract.get_demand_annotation_key("a"): invalid_record, "other": "1"}
    annotations[router_contract.get_demand_annotation_key("b")] = valid_record.to_json()
    assert router_contract.parse_demand_records(annotations) == {"a": None, "b": valid_record}
