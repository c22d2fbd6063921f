"""Parses OpenAI chat responses, including the variants that compatible providers send."""

from collections import defaultdict
from collections.abc import AsyncGenerator, Iterator
from typing import Annotated, Any

import aiohttp
import msgspec
from msgspec import Meta, Struct

from llm_core.openai import protocol
from llm_gateway.hosted.call import build_truncated_error, events, read_response_body
from llm_gateway.hosted.deltas import Delta, ProviderOutput, ToolCall, Usage
from llm_gateway.hosted.errors import ProviderError

_TokenCount = Annotated[int, Meta(ge=0, le=2**53)]
_FINISH_REASONS = {
    "length": "length",
    "model_length": "length",
    "max_tokens": "length",
    "tool_calls": "tool_calls",
    "content_filter": "content_filter",
}
_ERROR_FINISH_REASONS = ("error", "abort", "malformed_function_call", "function_call_filter")


class _ContentPart(Struct):
    """Mistral's reasoning models send content as a list of these."""

    text: str = ""
    thinking: list["_ContentPart"] = []


class _ResponseFunction(Struct):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class _ResponseToolCall(Struct):
    index: int | None = None
    id: str | None = None
    function: _ResponseFunction | None = None
    extra_content: Any = None


class _ResponseMessage(Struct):
    content: str | list[_ContentPart] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    tool_calls: list[_ResponseToolCall] | None = None


class _ResponseLogprobs(Struct):
    content: list[Any] | None = None


class _ResponseChoice(Struct):
    index: Annotated[int, Meta(ge=0, lt=1024)] = 0
    delta: _ResponseMessage | None = None
    message: _ResponseMessage | None = None
    logprobs: _ResponseLogprobs | None = None
    finish_reason: str | None = None


class _TokenDetails(Struct):
    cached_tokens: _TokenCount | None = None
    reasoning_tokens: _TokenCount | None = None


class _ResponseUsage(Struct):
    prompt_tokens: _TokenCount | None = None
    completion_tokens: _TokenCount | None = None
    total_tokens: _TokenCount | None = None
    prompt_tokens_details: _TokenDetails | None = None
    completion_tokens_details: _TokenDetails | None = None


class _ResponseBody(Struct):
    choices: list[_ResponseChoice] | None = None
    usage: _ResponseUsage | None = None
    error: Any = None
    object: str | None = None


_decode_body = msgspec.json.Decoder(_ResponseBody | list[_ResponseBody]).decode


async def parse_openai_response(
    response: aiohttp.ClientResponse,
) -> AsyncGenerator[ProviderOutput, None]:
    """Yield the deltas and usage of a streaming or non-streaming response.

    Raises ProviderError if the response reports an error or is incomplete.
    """
    converter = _ChunkConverter()
    if response.content_type != "text/event-stream":
        body = _parse_body(await read_response_body(response))
        if body.choices is None and body.usage is None:
            raise ProviderError("the response is malformed")
        for output in converter.convert_chunk(body):
            yield output
        return
    async for event in events(response):
        if event == b"[DONE]":
            return
        for output in converter.convert_chunk(_parse_body(event)):
            yield output
    if not converter.is_finished:
        raise build_truncated_error()


class _ChunkConverter:
    def __init__(self) -> None:
        self._is_choice_finished: dict[int, bool] = {}
        self._indexers = defaultdict[int, _ToolCallIndexer](_ToolCallIndexer)

    @property
    def is_finished(self) -> bool:
        return bool(self._is_choice_finished) and all(self._is_choice_finished.values())

    def convert_chunk(self, body: _ResponseBody) -> Iterator[ProviderOutput]:
        for choice in body.choices or ():
            if not self._is_choice_finished.get(choice.index):
                self._is_choice_finished[choice.index] = bool(choice.finish_reason)
            yield self._convert_choice(choice)
        if body.usage and body.usage.prompt_tokens is not None:
            yield _convert_usage(body.usage, body.usage.prompt_tokens)

    def _convert_choice(self, choice: _ResponseChoice) -> Delta:
        message = choice.delta or choice.message or _ResponseMessage()
        parts = (
            message.content
            if isinstance(message.content, list)
            else [_ContentPart(message.content or "")]
        )
        reasoning = "".join(thinking_part.text for part in parts for thinking_part in part.thinking)
        return Delta(
            index=choice.index,
            content="".join(part.text for part in parts),
            reasoning=message.reasoning_content or message.reasoning or reasoning,
            refusal=message.refusal or "",
            tool_calls=[
                self._indexers[choice.index].assign_index(tool_call)
                for tool_call in message.tool_calls or ()
            ],
            logprobs=(choice.logprobs and choice.logprobs.content) or [],
            finish_reason=_normalize_finish_reason(choice.finish_reason)
            if choice.finish_reason
            else None,
        )


class _ToolCallIndexer:
    """Assigns tool call indexes: Gemini omits them, and Mistral may repeat one."""

    def __init__(self) -> None:
        self._next_index = 0
        self._latest_calls: dict[int | None, tuple[int, str | None]] = {}

    def assign_index(self, call: _ResponseToolCall) -> ToolCall:
        function = call.function or _ResponseFunction()
        raw_arguments = "" if function.arguments is None else function.arguments
        arguments = (
            raw_arguments
            if isinstance(raw_arguments, str)
            else protocol.encode_json(raw_arguments).decode()
        )
        if latest := self._latest_calls.get(call.index):
            index, known_id = latest
            is_new_call = call.id != known_id if call.id else call.index is None
            if not (function.name and is_new_call):
                return ToolCall(index, arguments=arguments, extra_content=call.extra_content)
        index, self._next_index = self._next_index, self._next_index + 1
        self._latest_calls[call.index] = index, call.id
        return ToolCall(index, call.id or "", function.name or "", arguments, call.extra_content)


def _parse_body(data: bytes) -> _ResponseBody:
    body: _ResponseBody | list[_ResponseBody] = _decode_body(data)
    if isinstance(body, list) or body.error or body.object == "error":
        raise ProviderError.from_body(msgspec.json.decode(data))
    return body


def _normalize_finish_reason(provider_reason: str) -> str:
    reason = provider_reason.lower().partition(":")[0]  # Gemini appends a detail after a colon
    if reason in _ERROR_FINISH_REASONS:
        raise ProviderError(f"the response ended with finish_reason {provider_reason}")
    return _FINISH_REASONS.get(reason, "stop")


def _convert_usage(usage: _ResponseUsage, prompt_tokens: int) -> Usage:
    # Gemini bills reasoning tokens, but includes them only in total_tokens.
    completion_tokens = max(usage.completion_tokens or 0, (usage.total_tokens or 0) - prompt_tokens)
    return Usage(
        prompt_tokens,
        completion_tokens,
        (usage.prompt_tokens_details or _TokenDetails()).cached_tokens,
        (usage.completion_tokens_details or _TokenDetails()).reasoning_tokens,
    )
