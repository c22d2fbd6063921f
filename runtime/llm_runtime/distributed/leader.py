"""The engine worker of rank 0, which fails as soon as any other rank does."""

import asyncio
import socket
from collections.abc import Awaitable, Callable, Mapping

import msgspec

from llm_core.errors import EngineError
from llm_core.settings import Settings
from llm_runtime.distributed.connection import (
    FailureMessage,
    LeaveMessage,
    RankConnection,
    RankMessage,
    ServingMessage,
)
from llm_runtime.distributed.rendezvous import accept_followers, get_group_secret
from llm_runtime.engines.interface import EngineConfig, EngineInfo, StepOutput
from llm_runtime.engines.worker import EngineWorker


class LeaderWorker(EngineWorker):
    def __init__(
        self, settings: Settings, environment: Mapping[str, str], listener: socket.socket
    ) -> None:
        self._secret = get_group_secret(settings)
        super().__init__(settings.engine, environment)
        self._node_count = settings.num_nodes
        self._listener = listener
        self._connections: list[RankConnection] = []
        self._failure_watchers: list[asyncio.Task[EngineError]] = []
        self._rank_leaving_event = asyncio.Event()

    async def load(self, engine_config: EngineConfig) -> EngineInfo:
        self._connections = await accept_followers(self._listener, self._node_count, self._secret)
        self._failure_watchers = [
            asyncio.create_task(self._wait_for_rank_failure(connection))
            for connection in self._connections
        ]
        # Use an address that a follower has reached: a name may be stale or resolve to loopback.
        settings = engine_config.settings | {"leader_host": self._connections[0].local_address}
        for connection in self._connections:
            connection.send(
                msgspec.structs.replace(
                    engine_config, settings=settings | {"node_rank": connection.rank}
                )
            )
        leader_config = msgspec.structs.replace(engine_config, settings=settings)
        info = await self._run_until_rank_failure(super().load(leader_config))
        self._broadcast(ServingMessage())
        return info

    async def receive_step(self) -> StepOutput:
        return await self._run_until_rank_failure(super().receive_step())

    async def drain_when_rank_leaves(self, drain: Callable[[], None]) -> None:
        await self._rank_leaving_event.wait()
        drain()

    async def _wait_for_rank_failure(self, connection: RankConnection) -> EngineError:
        try:
            while True:
                await connection.receive(LeaveMessage)
                self._rank_leaving_event.set()
        except EngineError as error:
            return error

    async def _run_until_rank_failure[T](self, awaitable: Awaitable[T]) -> T:
        """Await `awaitable`, or raise EngineError as soon as a rank fails.

        The engine itself would block on a lost rank, or not detect it until the next request.
        """
        task = asyncio.ensure_future(awaitable)
        try:
            await asyncio.wait([task, *self._failure_watchers], return_when=asyncio.FIRST_COMPLETED)
            if task.done():
                return task.result()
            raise next(watcher.result() for watcher in self._failure_watchers if watcher.done())
        except EngineError as error:
            self._broadcast(FailureMessage(str(error)))
            raise
        finally:
            task.cancel()

    def _broadcast(self, message: RankMessage) -> None:
        for connection in self._connections:
            connection.send(message)
