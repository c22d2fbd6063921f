"""The messages between the server and an engine process: length-prefixed msgpack."""

import asyncio
from typing import BinaryIO

import msgspec

from llm_runtime.engines.interface import (
    AudioRequest,
    EngineConfig,
    EngineInfo,
    EngineRequest,
    StepOutput,
    SwapResult,
)


class AbortRequest(msgspec.Struct, tag=True):
    id: int


class SwapRequest(msgspec.Struct, tag=True):
    engine_config: EngineConfig
    keep_weights: bool


class DropWeightsRequest(msgspec.Struct, tag=True):
    weights_key: str


class DropTokenizerRequest(msgspec.Struct, tag=True):
    model_key: str


class PingMessage(msgspec.Struct, tag=True):
    """Echoed by an engine process that has finished its imports and has no model yet."""


class FatalErrorMessage(msgspec.Struct, tag=True):
    """Sent by an engine process before it exits because of an error."""

    message: str


MessageToEngine = (
    EngineConfig
    | EngineRequest
    | AudioRequest
    | AbortRequest
    | SwapRequest
    | DropWeightsRequest
    | DropTokenizerRequest
    | PingMessage
)
MessageFromEngine = EngineInfo | StepOutput | SwapResult | PingMessage | FatalErrorMessage

_LENGTH_PREFIX_BYTES = 4
_encoder = msgspec.msgpack.Encoder()
_to_engine_decoder: msgspec.msgpack.Decoder[MessageToEngine] = msgspec.msgpack.Decoder(
    MessageToEngine
)
_from_engine_decoder: msgspec.msgpack.Decoder[MessageFromEngine] = msgspec.msgpack.Decoder(
    MessageFromEngine
)


def encode_frame(message: MessageToEngine | MessageFromEngine) -> bytes:
    body = _encoder.encode(message)
    return len(body).to_bytes(_LENGTH_PREFIX_BYTES) + body


def read_from_server(stream: BinaryIO) -> MessageToEngine:
    length = int.from_bytes(stream.read(_LENGTH_PREFIX_BYTES))
    if not length:
        raise EOFError
    return _to_engine_decoder.decode(stream.read(length))


class EngineMessageReader:
    """A cancelled `read_message` loses nothing, even within a frame."""

    def __init__(self, stream: asyncio.StreamReader) -> None:
        self._stream = stream
        self._body_length = 0

    async def read_message(self) -> MessageFromEngine:
        if not self._body_length:
            self._body_length = int.from_bytes(await self._stream.readexactly(_LENGTH_PREFIX_BYTES))
        body = await self._stream.readexactly(self._body_length)
        self._body_length = 0
        return _from_engine_decoder.decode(body)
