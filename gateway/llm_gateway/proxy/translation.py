"""Converts the chat response that the gateway would send to the client's own protocol."""

from collections.abc import Awaitable
from typing import Annotated

import msgspec
from msgspec import Meta, Raw, Struct

from llm_core.errors import GenerationFailedError, RequestError
from llm_core.http import asgi
from llm_core.http.asgi import AsgiMessage, Headers, Send
from llm_core.openai import sse
from llm_core.openai.protocol import encode_json
from llm_core.translation.routes import build_token_count_response
from llm_core.translation.writer import ResponseWriter, TokenUsage

# A translated response stays in memory until it ends.
_MAX_RESPONSE_BYTES = 32 * 2**20
_DELTA_OVERHEAD_BYTES, _CALL_OVERHEAD_BYTES = 64, 256
_TEXT_CHUNK_INFIX = b'"choices":[{"index":0,"delta":{"content":'
_TEXT_CHUNK_SUFFIX = b'},"logprobs":null,"finish_reason":null}]}\n\n'
_NEWLINE = ord("\n")
_NULL = Raw(b"null")

_TokenCount = Annotated[int, Meta(ge=0, le=2**32)]


class _Function(Struct, gc=False):
    name: str | None = None
    arguments: str | None = None


class _ToolCall(Struct, gc=False):
    index: int | None = None  # only in a stream
    id: str | None = None
    function: _Function = msgspec.field(default_factory=_Function)
    extra_content: Raw = _NULL


class _Delta(Struct, gc=False):
    content: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_ToolCall] | None = None


class _Choice(Struct, gc=False):
    delta: _Delta | None = None
    message: _Delta | None = None
    finish_reason: str | None = None
    stop_reason: str | int | None = None


class _TokenDetails(Struct, gc=False):
    cached_tokens: _TokenCount | None = None
    reasoning_tokens: _TokenCount | None = None


class _Usage(Struct, gc=False):
    prompt_tokens: _TokenCount
    completion_tokens: _TokenCount | None = None
    prompt_tokens_details: _TokenDetails | None = None
    completion_tokens_details: _TokenDetails | None = None


class _Error(Struct, gc=False):
    message: str
    code: str | int | None = None


class _ChatResponse(Struct, gc=False):
    """A complete response, or one event of a stream."""

    model: str | None = None
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: _Error | None = None


class _TokenizeResponse(Struct):
    count: _TokenCount


_decode_string = msgspec.json.Decoder(str).decode
_decode_chat_response = msgspec.json.Decoder(_ChatResponse).decode


class ResponseTranslator:
    """Takes the ASGI messages of a successful response. Each body holds only complete events."""

    def __init__(self, writer: ResponseWriter | None, send: Send, *, is_stream: bool) -> None:
        """Without a `writer`, the upstream response is that of `/tokenize`."""
        self.has_started = False  # whether the client has the headers
        self._writer, self._send = writer, send
        self._stream_writer = writer if is_stream else None
        self._headers: Headers = []
        self._body = bytearray()
        self._unsent_events: list[bytes] = []  # those before an error in the same upstream read
        self._remaining_bytes = _MAX_RESPONSE_BYTES
        self._has_first_chunk = self._has_ended = False

    @property
    def buffered_bytes(self) -> int:
        """The size of the response body or the streamed output that is kept in memory."""
        return len(self._body) + _MAX_RESPONSE_BYTES - self._remaining_bytes

    def send(self, message: AsgiMessage) -> Awaitable[None]:
        if not (self.has_started and (writer := self._stream_writer)):
            return self._send_before_start(message)
        events = self._translate_text_chunk(writer, stream := message["body"])
        message["body"] = self._translate_events(writer, stream) if events is None else events
        return self._send(message)

    async def send_error(self, error: RequestError) -> None:
        """End a stream that has started."""
        assert self._stream_writer
        events = b"" if self._has_ended else self._stream_writer.fail(error)
        await self._send(
            {"type": "http.response.body", "body": b"".join((*self._unsent_events, events))}
        )

    async def _send_before_start(self, message: AsgiMessage) -> None:
        if message["type"] == "http.response.start":
            self._headers = [
                header for header in message["headers"] if header[0].lower() != b"content-length"
            ]
            if self._stream_writer:
                self.has_started = True
                await self._send({**message, "headers": self._headers})
            return
        self._body += message["body"]
        if len(self._body) > _MAX_RESPONSE_BYTES:
            raise _build_too_large_error()
        if not message.get("more_body"):
            await asgi.send_response(self._send, 200, self._headers, self._translate_body())

    def _translate_body(self) -> bytes:
        try:
            if not (writer := self._writer):
                token_count = msgspec.json.decode(self._body, type=_TokenizeResponse).count
                return encode_json(build_token_count_response(token_count))
            response = _decode_chat_response(self._body)
        except (ValueError, RecursionError):
            raise _build_malformed_error() from None
        if not response.choices:
            raise _build_malformed_error()
        self._write_chunk(writer, response)
        writer.finish()
        return encode_json(writer.build_response())

    def _translate_text_chunk(self, writer: ResponseWriter, event: bytes) -> bytes | None:
        """Translate a runtime's chunk that has only text, without parsing its envelope.

        Returns None if `event` is anything else.
        """
        head, _, tail = event.partition(_TEXT_CHUNK_INFIX)
        if not (tail and self._has_first_chunk) or self._has_ended or _NEWLINE in head:
            return None
        try:
            text = _decode_string(tail.removesuffix(_TEXT_CHUNK_SUFFIX))
        except ValueError:
            return None
        self._remaining_bytes -= len(text) + _DELTA_OVERHEAD_BYTES
        if self._remaining_bytes < 0:
            raise _build_too_large_error()
        return writer.write_text(text) if text else b""

    def _translate_events(self, writer: ResponseWriter, stream: bytes) -> bytes:
        for unterminated in filter(None, stream.split(sse.EVENT_TERMINATOR)):
            event = unterminated + sse.EVENT_TERMINATOR
            if (translated := self._translate_text_chunk(writer, event)) is not None:
                self._unsent_events.append(translated)
                continue
            for data in sse.EventDecoder(len(event)).feed(event):  # several, if lines end in CRLF
                if not self._has_ended:
                    self._unsent_events.append(self._translate_event(writer, data))
        events = b"".join(self._unsent_events)
        self._unsent_events.clear()
        return events

    def _translate_event(self, writer: ResponseWriter, data: bytes) -> bytes:
        if data == sse.DONE_DATA:
            events = self._write_chunk(writer, _ChatResponse()) + writer.finish()
            self._has_ended = True
            return events
        try:
            chunk = _decode_chat_response(data)
        except (ValueError, RecursionError):
            raise _build_malformed_error() from None
        return self._write_chunk(writer, chunk)

    def _write_chunk(self, writer: ResponseWriter, chunk: _ChatResponse) -> bytes:
        events = b""
        if not self._has_first_chunk:
            self._has_first_chunk, writer.model = True, chunk.model or writer.model
            events = writer.start()
        if error := chunk.error:
            self._has_ended = True
            code = None if error.code is None else str(error.code)
            return events + writer.fail(GenerationFailedError(error.message, code=code))
        if chunk.usage:
            writer.usage = _convert_usage(chunk.usage)
        if chunk.choices:
            choice = chunk.choices[0]
            if delta := choice.delta or choice.message:
                events += self._write_delta(writer, delta)
            if choice.finish_reason:
                writer.finish_reason = choice.finish_reason
                if isinstance(choice.stop_reason, str):
                    writer.stop_string = choice.stop_reason
        return events

    def _write_delta(self, writer: ResponseWriter, delta: _Delta) -> bytes:
        reasoning = delta.reasoning_content or delta.reasoning or ""
        text = delta.content or delta.refusal or ""
        self._remaining_bytes -= len(reasoning) + len(text) + _DELTA_OVERHEAD_BYTES
        if delta.tool_calls:
            self._remaining_bytes -= len(
                encode_json(delta.tool_calls)
            ) + _CALL_OVERHEAD_BYTES * len(delta.tool_calls)
        if self._remaining_bytes < 0:
            raise _build_too_large_error()
        events = writer.write_reasoning(reasoning) if reasoning else b""
        if text:
            events += writer.write_text(text)
        return events + _write_tool_calls(writer, delta.tool_calls) if delta.tool_calls else events


def _write_tool_calls(writer: ResponseWriter, calls: list[_ToolCall]) -> bytes:
    events = []
    for position, call in enumerate(calls):
        index, function = position if call.index is None else call.index, call.function
        events.append(
            writer.write_tool_call(index, call.id, function.name, function.arguments or "")
        )
        if call.extra_content != _NULL:
            writer.add_extra_content(index, call.extra_content)
    return b"".join(events)


def _convert_usage(usage: _Usage) -> TokenUsage:
    return TokenUsage(
        usage.prompt_tokens,
        usage.completion_tokens or 0,
        (usage.prompt_tokens_details or _TokenDetails()).cached_tokens or 0,
        (usage.completion_tokens_details or _TokenDetails()).reasoning_tokens or 0,
    )


def _build_malformed_error() -> RequestError:
    return GenerationFailedError("the model's server sent a malformed response")


def _build_too_large_error() -> RequestError:
    return GenerationFailedError(f"the response is larger than {_MAX_RESPONSE_BYTES >> 20} MiB")
