"""The playground's chat route, which calls this server's OpenAI API in-process.

It moderates the request, and converts the response stream to text events and timing statistics.
"""

import time
from collections.abc import AsyncIterator
from contextlib import aclosing
from urllib.parse import unquote

import msgspec
from msgspec import Struct

from llm_core.errors import GenerationFailedError, RequestError
from llm_core.http.asgi import AsgiApp, Scope
from llm_core.http.client import parse_retry_after
from llm_core.openai import protocol, sse
from llm_core.openai.parsing import parse_json
from llm_core.openai.protocol import FALLBACK_HEADER
from llm_playground.internal_request import InternalRequest
from llm_playground.moderation import Moderator
from llm_playground.protocol import (
    ChatEvents,
    EndEvent,
    FallbackEvent,
    PlaygroundChatRequest,
    TextEvent,
)

_MAX_EVENT_BYTES = 4 * 2**20
_MIN_RATE_WINDOW_SECONDS = 0.01  # shorter responses have no meaningful token rate
PLAYGROUND_CHAT_PATH = "/playground/chat"
_STREAM_FIELDS = {"stream": True, "stream_options": {"include_usage": True}}


class _ChunkDelta(Struct):
    content: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class _ChunkChoice(Struct):
    delta: _ChunkDelta | None = None
    finish_reason: str | None = None


class _ChunkUsage(Struct):
    completion_tokens: int | None = None


class _ChunkError(Struct):
    message: str = ""
    code: str | int | None = None


class _StreamChunk(Struct):
    choices: list[_ChunkChoice] | None = None
    usage: _ChunkUsage | None = None
    error: _ChunkError | None = None


async def read_chat_events(request: InternalRequest) -> ChatEvents:
    """Yield the response's text, then an EndEvent with its token count and timing."""
    started_at = time.monotonic()
    end_event, first_token_at, last_token_at = EndEvent(), None, started_at
    async for chunk, sent_at in _iter_chunks(request):
        if fallback_model := request.headers.pop(FALLBACK_HEADER, None):
            yield FallbackEvent(unquote(fallback_model))
        if chunk.usage:
            end_event.tokens = chunk.usage.completion_tokens
        for choice in chunk.choices or ():
            end_event.is_truncated |= choice.finish_reason == "length"
            if text_event := _to_text_event(choice.delta or _ChunkDelta()):
                first_token_at, last_token_at = first_token_at or sent_at, sent_at
                yield text_event
    if first_token_at:
        end_event.first_token_seconds = first_token_at - started_at
        if end_event.tokens and last_token_at - first_token_at > _MIN_RATE_WINDOW_SECONDS:
            end_event.tokens_per_second = (end_event.tokens - 1) / (last_token_at - first_token_at)
    yield end_event


def _to_text_event(delta: _ChunkDelta) -> TextEvent | None:
    text, reasoning = delta.content or delta.refusal, delta.reasoning_content or delta.reasoning
    return TextEvent(text or "", reasoning or "") if text or reasoning else None


async def _iter_chunks(request: InternalRequest) -> AsyncIterator[tuple[_StreamChunk, float]]:
    decoder, error_body, is_complete = sse.LineDecoder(_MAX_EVENT_BYTES), b"", False
    try:
        # Read past [DONE], or the API would record a client disconnect.
        async for part, sent_at in request.iter_body_chunks():
            if request.status != 200:
                error_body += part
                if len(error_body) > _MAX_EVENT_BYTES:
                    raise sse.EventTooLargeError
                continue
            for data in map(sse.parse_data_line, decoder.feed(part)):
                if data == sse.DONE_DATA:
                    is_complete = True
                elif data:
                    yield _decode_chunk(data, request), sent_at
    except sse.EventTooLargeError:
        raise GenerationFailedError(
            f"the model sent an event of over {_MAX_EVENT_BYTES >> 20} MiB"
        ) from None
    if request.status != 200:
        _decode_chunk(error_body, request)
    if not is_complete and sse.parse_data_line(decoder.flush()) != sse.DONE_DATA:
        raise GenerationFailedError("the response stream ended before [DONE]")


def _decode_chunk(data: bytes, request: InternalRequest) -> _StreamChunk:
    """Decode a chunk. If it holds an error, raise that with the API's message and status."""
    try:
        chunk = msgspec.json.decode(data, type=_StreamChunk)
    except (ValueError, RecursionError):
        raise GenerationFailedError("the model's server is not OpenAI-compatible") from None
    if chunk.error:
        error = RequestError(chunk.error.message, code=str(chunk.error.code or "") or None)
        error.status = GenerationFailedError.status if request.status == 200 else request.status
        error.retry_after = parse_retry_after(
            request.headers.get(b"retry-after", b"").decode("latin-1")
        )
        raise error
    return chunk


class ChatHandler:
    def __init__(self, api: AsgiApp, moderator: Moderator | None) -> None:
        self._api = api
        self._moderator = moderator

    async def __call__(self, scope: Scope, body: bytearray) -> ChatEvents:
        return self.stream_events(scope, parse_json(body, PlaygroundChatRequest))

    async def stream_events(
        self, caller_scope: Scope, request: PlaygroundChatRequest
    ) -> ChatEvents:
        if self._moderator:
            await self._moderator.check_request(request)
        body = protocol.encode_json(msgspec.to_builtins(request) | _STREAM_FIELDS)
        async with InternalRequest(
            self._api, caller_scope, protocol.CHAT_PATH, body
        ) as internal_request:
            events = read_chat_events(internal_request)
            if self._moderator:
                events = self._moderator.moderate_stream(events)
            async with aclosing(events):
                async for event in events:
                    yield event
