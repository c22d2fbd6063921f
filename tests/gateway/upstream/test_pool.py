"""A replica pool under membership changes, unresponsive replicas and local overload."""

import asyncio
import contextlib
import errno
import os
import time

import aiohappyeyeballs
import pytest

from llm_core.contracts.container import PAUSED_HEADER
from llm_core.errors import UnavailableError
from llm_core.http.asgi import RequestBodyReader
from llm_gateway.proxy.forwarder import RequestForwarder
from llm_gateway.proxy.metrics import GatewayMetrics
from llm_gateway.proxy.request import InferenceRequest
from llm_gateway.server import runner
from llm_gateway.server.runner import create_upstream_session
from llm_gateway.upstream import replica
from llm_gateway.upstream.pool import ReplicaPool
from llm_gateway.upstream.request_queue import QueueLimits
from tests.support.gateway import (
    CHAT_PATH,
    DONE_EVENT,
    FakeBackend,
    begin_stream,
    encode_text_event,
    hang_forever,
    respond_as_replica,
    wait_until,
)


@contextlib.asynccontextmanager
async def create_pool(stall_timeout=600):
    async with create_upstream_session() as session, asyncio.TaskGroup() as tasks:
        pool = ReplicaPool("main", QueueLimits(10, 2**20, 60), stall_timeout, session, tasks)
        yield pool
        pool.set_replicas([])  # the task group exits once all health checks end


async def forward_request(pool):
    sent_messages = asyncio.Queue()
    headers = {"content-type": "application/json"}
    request = InferenceRequest({"method": "POST", "path": CHAT_PATH}, headers, bytearray(b"{}"))
    await RequestForwarder(
        request, pool, GatewayMetrics(), RequestBodyReader(UnavailableError), sent_messages.put
    ).forward()
    return sent_messages.get_nowait()["status"]


async def test_removed_replica_finishes_requests_while_new_replica_serves():
    proceed = asyncio.Event()

    async def respond_when_released(request, body):
        await proceed.wait()
        return await respond_as_replica(request, body)

    async with FakeBackend() as old, FakeBackend() as new, create_pool() as pool:
        old.handler = respond_when_released
        first = asyncio.create_task(forward_request(pool))
        await wait_until(lambda: len(pool.request_queue))
        pool.set_replicas([old.url])
        await wait_until(lambda: old.in_flight_count)
        pool.set_replicas([new.url])
        assert await forward_request(pool) == 200
        proceed.set()
        assert await first == 200
        assert len(old.bodies) == len(new.bodies) == 1


async def test_paused_replica_gets_requests_only_if_no_other_is_ready():
    async with FakeBackend() as paused, FakeBackend() as other, create_pool() as pool:
        paused.probe_headers = {PAUSED_HEADER: "1"}
        pool.set_replicas([paused.url, other.url])
        await wait_until(lambda: len(pool.ready_replicas) == 2)
        await asyncio.gather(*(forward_request(pool) for _ in range(6)))
        pool.set_replicas([paused.url])
        assert await forward_request(pool) == 200
        assert (len(paused.bodies), len(other.bodies)) == (1, 6)


@pytest.mark.parametrize("is_removed", [False, True])
async def test_unresponsive_replica_requests_are_retried_on_another(monkeypatch, is_removed):
    monkeypatch.setattr(replica, "_PROBE_TIMEOUT_SECONDS", 1)
    monkeypatch.setattr(replica, "_UNRESPONSIVE_TIMEOUT_SECONDS", 1)
    async with FakeBackend() as frozen, FakeBackend() as healthy, create_pool() as pool:
        frozen.handler = hang_forever
        pool.set_replicas([frozen.url])
        request_task = asyncio.create_task(forward_request(pool))
        await wait_until(lambda: frozen.in_flight_count)
        frozen.probe_status = None
        pool.set_replicas([healthy.url] if is_removed else [frozen.url, healthy.url])
        assert await request_task == 200
        assert [entry.name for entry in pool.ready_replicas] == [healthy.url]
        frozen.probe_status = 200
        await wait_until(lambda: len(pool.ready_replicas) == (1 if is_removed else 2))


@contextlib.asynccontextmanager
async def start_ready_replica(**options):
    """Yield a pool and its one replica, to which each probe opens a new connection."""
    async with FakeBackend() as backend, create_pool(**options) as pool:
        backend.probe_headers = {"Connection": "close"}
        pool.set_replicas([backend.url])
        await wait_until(lambda: pool.ready_replicas)
        yield pool, pool.ready_replicas[0]


async def test_event_loop_lag_expires_no_connect_probe_or_stall_timeout(monkeypatch):
    connect, connection_count = aiohappyeyeballs.start_connection, 0

    async def connect_with_lag(**options):
        nonlocal connection_count
        connection_count += 1
        if connection_count <= 2:  # the request's and the probe's
            time.sleep(3.2)  # noqa: ASYNC251  # blocks the loop for longer than each timeout
            await asyncio.sleep(0.01)
        return await connect(**options)

    async with start_ready_replica(stall_timeout=2) as (pool, upstream):
        monkeypatch.setattr(aiohappyeyeballs, "start_connection", connect_with_lag)
        assert await asyncio.gather(forward_request(pool), upstream.probe()) == [200, None]
        assert upstream.ejection_count == 0


@pytest.mark.parametrize("error_number", [errno.EMFILE, errno.EADDRNOTAVAIL, errno.ENOBUFS])
async def test_local_resource_exhaustion_is_reported_and_ejects_no_replica(
    monkeypatch, error_number
):
    async def fail_to_connect(**options):
        raise OSError(error_number, os.strerror(error_number))

    async with start_ready_replica() as (pool, upstream):
        with monkeypatch.context() as patch:
            patch.setattr(aiohappyeyeballs, "start_connection", fail_to_connect)
            await upstream.probe()
            assert upstream.ejection_count == 0
            with pytest.raises(UnavailableError, match=os.strerror(error_number)):
                await forward_request(pool)
        assert await forward_request(pool) == 200
        assert upstream.ejection_count == 0


async def test_connect_timeout_is_retried_and_ejects_no_replica(monkeypatch):
    connect, stalled_tasks = aiohappyeyeballs.start_connection, []

    async def stall_first_request(**options):
        if not stalled_tasks and asyncio.current_task() is not upstream.health_check_task:
            stalled_tasks.append(asyncio.current_task())
            await asyncio.Event().wait()
        return await connect(**options)

    async with start_ready_replica() as (pool, upstream):
        monkeypatch.setattr(runner, "_CONNECT_TIMEOUT_SECONDS", 1)
        monkeypatch.setattr(aiohappyeyeballs, "start_connection", stall_first_request)
        assert await forward_request(pool) == 200
        assert (len(stalled_tasks), upstream.ejection_count) == (1, 0)


async def test_probe_timeout_ejects_a_replica_only_if_it_sends_no_response_data(monkeypatch):
    is_done = asyncio.Event()

    async def stream_until_done(request, body):
        response = await begin_stream(request)
        while not is_done.is_set():
            await response.write(encode_text_event("a"))
            await asyncio.sleep(0.02)
        await response.write(DONE_EVENT)
        return response

    async with FakeBackend() as backend, create_pool() as pool:
        backend.handler = stream_until_done
        pool.set_replicas([backend.url])
        request = asyncio.create_task(forward_request(pool))
        await wait_until(lambda: backend.in_flight_count)
        (upstream,) = pool.ready_replicas
        monkeypatch.setattr(replica, "_PROBE_TIMEOUT_SECONDS", 1)
        backend.probe_status = None
        await upstream.probe()
        is_done.set()
        assert upstream.ejection_count == 0
        assert await request == 200
        await wait_until(lambda: not pool.ready_replicas)
