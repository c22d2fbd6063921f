"""A real follower, with the test acting as rank 0."""

import asyncio
import socket

import psutil
import pytest

from llm_core.errors import EngineError
from llm_runtime.distributed.connection import FailureMessage, LeaveMessage, ServingMessage
from llm_runtime.distributed.rendezvous import accept_followers
from llm_runtime.engines.interface import EngineConfig
from tests.support.servers import RuntimeServer

SECRET = "the-test-group-secret"


@pytest.fixture
async def ready_follower(smollm):
    """A ready follower, its engine process and its connection. The engine is suspended."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        host, port = listener.getsockname()
        group_environment = {
            "NUM_NODES": "2",
            "NODE_RANK": "1",
            "LEADER_HOST": host,
            "LEADER_PORT": str(port),
        }
        with RuntimeServer(
            ["--model-path", str(smollm)], group_environment | {"GROUP_SECRET": SECRET}
        ) as follower:
            async with asyncio.timeout(120):
                (connection,) = await accept_followers(listener, node_count=2, secret=SECRET)
            (engine,) = psutil.Process(follower.process.pid).children()
            engine.suspend()
            connection.send(
                EngineConfig({}, str(smollm), str(smollm), "", {}, tensor_parallel_size=2)
            )
            connection.send(ServingMessage())
            follower.wait_until_ready()
            yield follower, engine, connection
            connection.close()


def wait_for_exit_message(follower):
    assert follower.process.wait(60) == 1
    return follower.log.splitlines()[-1]


async def test_follower_notifies_leader_and_exits_when_engine_is_killed(ready_follower):
    follower, engine, connection = ready_follower
    engine.kill()
    with pytest.raises(EngineError, match="rank 1 failed: the engine's process was killed"):
        await connection.receive(LeaveMessage)
    assert wait_for_exit_message(follower).startswith("error: the engine's process was killed")


async def test_follower_exits_with_leader_failure_message(ready_follower):
    follower, _, connection = ready_follower
    connection.send(FailureMessage("out of memory"))
    assert wait_for_exit_message(follower) == "error: rank 0 failed: out of memory"
