"""Recovery from expired, stalled and malformed watches."""

import asyncio
import contextlib
from types import SimpleNamespace

from llm_gateway.discovery import watch
from llm_gateway.discovery.endpoints import create_replica_watcher
from llm_gateway.discovery.kube_client import InClusterClient
from tests.gateway.fake_api_server import FakeApiServer, build_endpoint_slice
from tests.support.gateway import wait_until


def build_slice_with_port(port):
    return build_endpoint_slice(SimpleNamespace(host="127.0.0.1", port=port), name=str(port))


@contextlib.asynccontextmanager
async def start_watcher(directory):
    updates = []
    async with FakeApiServer(directory) as server, InClusterClient(server.account) as api:
        server.put(build_slice_with_port(1))
        watcher_task = asyncio.create_task(
            create_replica_watcher(api, "pods", updates.append).run()
        )
        await wait_until(lambda: any("watch" in query for query in server.queries))
        yield server, updates
        assert not watcher_task.done()
        watcher_task.cancel()


async def test_watcher_relists_after_expiry_without_reporting_empty_replicas(tmp_path):
    async with start_watcher(tmp_path) as (server, updates):
        server.emit_event("BOOKMARK", {"metadata": {}})
        server.put(build_slice_with_port(2), silently=True)
        server.delete("1", silently=True)
        server.emit_event("ERROR", {"code": 410, "message": "too old resource version"})
        await wait_until(lambda: len(updates) > 1)
        assert updates[:2] == [["http://127.0.0.1:1"], ["http://127.0.0.1:2"]]


async def test_watcher_relists_after_stalled_watch(tmp_path, monkeypatch):
    monkeypatch.setattr(watch, "_WATCH_TIMEOUT_SECONDS", 1)
    monkeypatch.setattr(watch, "_WATCH_GRACE_SECONDS", 0)
    async with start_watcher(tmp_path) as (server, updates):
        server.delete("1", silently=True)
        await wait_until(lambda: updates[-1] == [])


async def test_watcher_recovers_from_malformed_event(tmp_path):
    async with start_watcher(tmp_path) as (server, updates):
        server.emit_event("ADDED", {"metadata": {"name": "odd"}, "addressType": 4})
        server.put(build_slice_with_port(2))
        await wait_until(lambda: len(updates[-1]) == 2)
