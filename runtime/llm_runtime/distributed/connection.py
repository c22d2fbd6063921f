"""The connection between rank 0 and one other rank. It stays open until either exits.

Each end first sends a random nonce. Every message then carries an HMAC of its sequence number and
content, under a key derived from GROUP_SECRET, both nonces and the sender's role. So a message
cannot be forged, replayed or reflected, and none is decoded before it is verified.
"""

import asyncio
import hmac
import itertools
import secrets
import socket

import msgspec

from llm_core.errors import EngineError
from llm_runtime.engines.interface import EngineConfig

MAX_MESSAGE_BYTES = 2**24  # an EngineConfig contains a chat template
_NONCE_BYTES = 32

# A node that loses power or network does not close its connections; time out after 30 seconds.
_KEEPALIVE_OPTIONS = {
    socket.TCP_KEEPIDLE: 10,
    socket.TCP_KEEPINTVL: 5,
    socket.TCP_USER_TIMEOUT: 30_000,
}


class JoinMessage(msgspec.Struct, tag=True):
    rank: int
    node_count: int


class AcceptMessage(msgspec.Struct, tag=True):
    """From rank 0, in response to `JoinMessage`: proves that it has the secret too."""


class ServingMessage(msgspec.Struct, tag=True):
    """From rank 0: every rank has loaded its shard."""


class LeaveMessage(msgspec.Struct, tag=True):
    """To rank 0: finish the running requests, since this rank is terminating."""


class FailureMessage(msgspec.Struct, tag=True):
    message: str


RankMessage = (
    JoinMessage | AcceptMessage | EngineConfig | ServingMessage | LeaveMessage | FailureMessage
)

_decoder: msgspec.json.Decoder[RankMessage] = msgspec.json.Decoder(RankMessage)


class _MessageSigner:
    """Signs the consecutive messages of one direction of one connection."""

    def __init__(self, secret: str, context: bytes) -> None:
        self._key = hmac.digest(secret.encode(), context, "sha256")
        self._sequence = itertools.count()

    def sign_next(self, payload: bytes) -> bytes:
        signed = b"%d %b" % (next(self._sequence), payload)
        return hmac.digest(self._key, signed, "sha256").hex().encode()


class RankConnection:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.rank = 0  # the peer's rank
        self._reader = reader
        self._writer = writer
        tcp_socket = writer.get_extra_info("socket")
        tcp_socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _KEEPALIVE_OPTIONS.items():
            tcp_socket.setsockopt(socket.IPPROTO_TCP, option, value)

    @property
    def local_address(self) -> str:
        address: str = self._writer.get_extra_info("sockname")[0]
        return address.removeprefix("::ffff:")  # IPv4-mapped address of a dual-stack socket

    async def exchange_nonces(self, secret: str, *, is_leader: bool) -> None:
        """Derive the connection's keys. Must precede `send` and `receive`."""
        own_nonce = secrets.token_bytes(_NONCE_BYTES)
        self._writer.write(own_nonce)
        peer_nonce = await self._reader.readexactly(_NONCE_BYTES)
        own_role, peer_role = (b"leader", b"member") if is_leader else (b"member", b"leader")
        self._outgoing = _MessageSigner(secret, own_role + own_nonce + peer_nonce)
        self._incoming = _MessageSigner(secret, peer_role + peer_nonce + own_nonce)

    def send(self, message: RankMessage) -> None:
        if not self._writer.is_closing():
            payload = msgspec.json.encode(message)
            self._writer.write(b"%b %b\n" % (self._outgoing.sign_next(payload), payload))

    async def receive[M: RankMessage](self, expected_type: type[M]) -> M:
        """Return the next message. Raises EngineError if the peer fails or disconnects."""
        try:
            signature, _, payload = (await self._reader.readuntil())[:-1].partition(b" ")
            if not hmac.compare_digest(signature, self._incoming.sign_next(payload)):
                raise EngineError(f"a message from rank {self.rank} failed authentication")
            message = _decoder.decode(payload)
        except (OSError, EOFError, asyncio.LimitOverrunError, msgspec.DecodeError):
            raise EngineError(f"rank {self.rank} has left the group") from None
        if isinstance(message, FailureMessage):
            raise EngineError(f"rank {self.rank} failed: {message.message}")
        if not isinstance(message, expected_type):
            raise EngineError(
                f"rank {self.rank} sent {type(message).__name__} instead of "
                f"{expected_type.__name__}; run the same version on all nodes"
            )
        return message

    def close(self) -> None:
        self._writer.close()
