import asyncio
import socket

import pytest

from llm_core.errors import EngineError, SettingError
from llm_core.settings import Settings
from llm_runtime.distributed.connection import (
    AcceptMessage,
    FailureMessage,
    RankConnection,
    ServingMessage,
)
from llm_runtime.distributed.rendezvous import accept_followers, connect_to_leader
from llm_runtime.server.launch import launch_runtime
from tests.support.gateway import wait_until

SECRET = "the-test-group-secret"


@pytest.fixture
def listener():
    """A bound socket, which refuses connections until `accept_followers` listens on it."""
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        yield listener


def build_follower_settings(listener, rank, node_count, secret=SECRET):
    host, port = listener.getsockname()
    return Settings(
        num_nodes=node_count,
        node_rank=rank,
        leader_host=host,
        leader_port=port,
        group_secret=secret,
    )


async def test_rendezvous_accepts_ranks_in_any_order_and_ignores_other_clients(listener):
    early = asyncio.create_task(
        connect_to_leader(build_follower_settings(listener, 2, node_count=3))
    )
    await asyncio.sleep(0.05)
    assert not early.done()

    accept_task = asyncio.create_task(accept_followers(listener, 3, SECRET))
    await early
    reader, writer = await asyncio.open_connection(*listener.getsockname())
    writer.write(b"GET / HTTP/1.1\r\nHost: localhost:29500\r\n\r\n")
    assert len(await reader.read()) == 32  # only the nonce
    assert not accept_task.done()

    late = await connect_to_leader(build_follower_settings(listener, 1, node_count=3))
    connections = {connection.rank: connection for connection in await accept_task}
    assert sorted(connections) == [1, 2]
    connections[1].send(ServingMessage())
    assert await late.receive(ServingMessage) == ServingMessage()


async def test_rendezvous_reports_node_count_mismatch_and_duplicate_rank(listener):
    accept_task = asyncio.create_task(accept_followers(listener, 3, SECRET))
    mismatched = await connect_to_leader(build_follower_settings(listener, 1, node_count=2))
    with pytest.raises(EngineError, match="it has NUM_NODES=3, and this node has 2"):
        await mismatched.receive(ServingMessage)

    first = await connect_to_leader(build_follower_settings(listener, 1, node_count=3))
    duplicate = await connect_to_leader(build_follower_settings(listener, 1, node_count=3))
    with pytest.raises(EngineError, match="another node has joined with NODE_RANK=1"):
        await first.receive(ServingMessage)
    assert not accept_task.done()
    accept_task.cancel()
    duplicate.close()


async def test_connection_reports_peer_failure_and_disconnect(listener):
    (leader_end,), follower_end = await asyncio.gather(
        accept_followers(listener, 2, SECRET),
        connect_to_leader(build_follower_settings(listener, 1, node_count=2)),
    )
    follower_end.send(FailureMessage("out of memory"))
    with pytest.raises(EngineError, match="rank 1 failed: out of memory"):
        await leader_end.receive(ServingMessage)
    leader_end.close()
    with pytest.raises(EngineError, match="rank 0 has left the group"):
        await follower_end.receive(ServingMessage)


async def test_rank_with_another_secret_is_rejected(listener, caplog):
    accept_task = asyncio.create_task(accept_followers(listener, 2, SECRET))
    join_task = asyncio.create_task(
        connect_to_leader(build_follower_settings(listener, 1, node_count=2, secret="x" * 16))
    )
    await wait_until(lambda: "Authentication with" in caplog.text)
    assert "Rejected an unauthenticated peer" in caplog.text
    assert not accept_task.done()
    assert not join_task.done()
    join_task.cancel()

    await connect_to_leader(build_follower_settings(listener, 1, node_count=2))
    assert [connection.rank for connection in await accept_task] == [1]


async def test_rank_rejects_leader_with_another_secret(listener, caplog):
    async def accept_unverified(reader, writer):
        connection = RankConnection(reader, writer)
        await connection.exchange_nonces("x" * 16, is_leader=True)
        connection.send(AcceptMessage())
        await reader.read()
        connection.close()

    async with await asyncio.start_server(accept_unverified, sock=listener):
        join_task = asyncio.create_task(
            connect_to_leader(build_follower_settings(listener, 1, node_count=2))
        )
        await wait_until(lambda: "Authentication with" in caplog.text or join_task.done())
        assert not join_task.done()
        join_task.cancel()


async def test_recorded_handshake_holds_no_secret_and_is_invalid_on_another_connection(listener):
    recorded = asyncio.Queue()

    async def record(reader, writer):
        writer.write(bytes(32))
        recorded.put_nowait(await reader.readexactly(32) + await reader.readline())
        writer.close()

    async with await asyncio.start_server(record, "127.0.0.1", 0) as recorder:
        join_task = asyncio.create_task(
            connect_to_leader(build_follower_settings(recorder.sockets[0], 1, node_count=2))
        )
        handshake = await recorded.get()
        join_task.cancel()
    assert b"JoinMessage" in handshake
    assert SECRET.encode() not in handshake

    listener.listen()
    accept_task = asyncio.create_task(accept_followers(listener, 2, SECRET))
    reader, writer = await asyncio.open_connection(*listener.getsockname())
    writer.write(handshake)
    assert len(await reader.read()) == 32
    assert not accept_task.done()
    accept_task.cancel()


def test_group_does_not_start_without_a_secret():
    with pytest.raises(SettingError, match="NUM_NODES=2 needs GROUP_SECRET"):
        launch_runtime(Settings(num_nodes=2))
