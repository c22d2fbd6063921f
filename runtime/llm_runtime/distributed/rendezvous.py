"""Connects the ranks of a group. They may start in any order, and wait without a timeout."""

import asyncio
import logging
import socket

from llm_core.errors import EngineError, SettingError
from llm_core.settings import Settings
from llm_runtime.distributed.connection import (
    MAX_MESSAGE_BYTES,
    AcceptMessage,
    FailureMessage,
    JoinMessage,
    RankConnection,
)

log = logging.getLogger(__name__)

_RETRY_INTERVAL_SECONDS = 1
_CONNECT_TIMEOUT_SECONDS = 5  # the name may still resolve to a deleted pod
_HANDSHAKE_TIMEOUT_SECONDS = 30
_HANDSHAKE_ERRORS = (EngineError, EOFError, OSError)
_AUTHENTICATION_HINT = "every node needs the same GROUP_SECRET and the same version"


def get_group_secret(settings: Settings) -> str:
    if settings.group_secret is None:
        raise SettingError(
            f"NUM_NODES={settings.num_nodes} needs GROUP_SECRET; generate one with "
            "`openssl rand -hex 32` and set it on every node"
        )
    return settings.group_secret.get_secret_value()


async def accept_followers(
    listener: socket.socket, node_count: int, secret: str
) -> list[RankConnection]:
    """Wait on rank 0 for a connection from every other rank, then close `listener`."""
    connections: dict[int, RankConnection] = {}
    all_joined_event = asyncio.Event()

    async def handle_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connection = RankConnection(reader, writer)
        try:
            async with asyncio.timeout(_HANDSHAKE_TIMEOUT_SECONDS):
                await connection.exchange_nonces(secret, is_leader=True)
                join_message = await connection.receive(JoinMessage)
        except _HANDSHAKE_ERRORS:
            peer = writer.get_extra_info("peername")
            log.warning("Rejected an unauthenticated peer %s; %s", peer, _AUTHENTICATION_HINT)
            connection.close()
            return
        connection.send(AcceptMessage())
        if join_message.node_count != node_count:
            connection.send(
                FailureMessage(
                    f"it has NUM_NODES={node_count}, and this node has {join_message.node_count}"
                )
            )
            connection.close()
            return
        if previous_connection := connections.get(join_message.rank):
            previous_connection.send(
                FailureMessage(f"another node has joined with NODE_RANK={join_message.rank}")
            )
            previous_connection.close()
        connection.rank = join_message.rank
        connections[connection.rank] = connection
        log.info("Rank %d has joined", connection.rank)
        if len(connections) == node_count - 1:
            all_joined_event.set()

    log.info("Waiting for the other nodes, on port %d", listener.getsockname()[1])
    server = await asyncio.start_server(handle_connection, sock=listener)
    try:
        await all_joined_event.wait()
    finally:
        server.close()
    return list(connections.values())


async def connect_to_leader(settings: Settings) -> RankConnection:
    """Connect and authenticate to rank 0, retrying until it succeeds."""
    host, port = settings.leader_host, settings.leader_port
    log.info("Waiting for rank 0 at %s:%d", host, port)
    while True:
        try:
            async with asyncio.timeout(_CONNECT_TIMEOUT_SECONDS):
                connection = RankConnection(
                    *await asyncio.open_connection(host, port, limit=MAX_MESSAGE_BYTES)
                )
        except OSError:
            pass
        else:
            if await _authenticate_to_leader(connection, settings):
                return connection
            # Not fatal: the name may still resolve to an address that another pod has taken.
            log.warning("Authentication with %s:%d failed; %s", host, port, _AUTHENTICATION_HINT)
        await asyncio.sleep(_RETRY_INTERVAL_SECONDS)


async def _authenticate_to_leader(connection: RankConnection, settings: Settings) -> bool:
    """Send `JoinMessage`, and verify the response. Closes `connection` on failure."""
    try:
        # No timeout: rank 0 binds its port at once, but accepts only once it has the model's files.
        await connection.exchange_nonces(get_group_secret(settings), is_leader=False)
        async with asyncio.timeout(_HANDSHAKE_TIMEOUT_SECONDS):
            connection.send(JoinMessage(settings.node_rank, settings.num_nodes))
            await connection.receive(AcceptMessage)
    except _HANDSHAKE_ERRORS:
        connection.close()
        return False
    return True
