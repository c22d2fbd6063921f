"""Calls Claude through Anthropic's SDK.

Anthropic's OpenAI-compatible endpoint is not used, because it silently ignores some fields.
"""

import os
from collections.abc import AsyncGenerator, Iterator
from typing import Any

from anthropic import (
    APIConnectionError,
    APIStatusError,
    AsyncAnthropic,
    AsyncAnthropicVertex,
    AsyncStream,
    BadRequestError,
    DefaultAsyncHttpxClient,
    Omit,
    Timeout,
)
from anthropic.types import MessageDeltaUsage, RawContentBlockDeltaEvent, RawMessageStreamEvent
from anthropic.types import Usage as MessageStartUsage

from llm_gateway.hosted.apis.claude_requests import SAMPLING_FIELDS, build_messages_request
from llm_gateway.hosted.apis.claude_thinking import BlockRecorder, has_thinking
from llm_gateway.hosted.apis.urls import get_vertex_base_url
from llm_gateway.hosted.call import (
    CONNECT_TIMEOUT_SECONDS,
    READ_TIMEOUT_SECONDS,
    Call,
    build_truncated_error,
)
from llm_gateway.hosted.deltas import Delta, ProviderOutput, ToolCall, Usage
from llm_gateway.hosted.errors import ProviderError

_FINISH_REASONS = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "tool_use": "tool_calls",
    "refusal": "content_filter",
}
# Without a key, the SDK would search for other credentials and send them to `base_url`.
_PLACEHOLDER_KEY = "none"
# The SDK's default API version rejects sampling parameters on every model. These accept them.
_SAMPLING_API_VERSION, _SAMPLING_VERTEX_API_VERSION = "2023-06-01", "vertex-2023-10-16"
_PROMPT_TOKEN_FIELDS = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")


def call_anthropic(call: Call) -> AsyncGenerator[ProviderOutput, None]:
    """Stream a response from Anthropic's API."""
    base_url = call.endpoint.api_base.removesuffix("/messages").removesuffix("/v1")
    key = call.key or _PLACEHOLDER_KEY
    # The SDK would send this variable's headers, which may hold a key, to any `base_url`.
    lines = os.environ.get("ANTHROPIC_CUSTOM_HEADERS", "").split("\n")
    names = [line.partition(":")[0].strip() for line in lines if ":" in line]
    headers = {
        name: f"Bearer {key}" if name.lower() == "authorization" else Omit() for name in names
    }
    return _stream_outputs(
        call, AsyncAnthropic, base_url=base_url, api_key=key, default_headers=headers
    )


def call_anthropic_vertex(call: Call) -> AsyncGenerator[ProviderOutput, None]:
    """Stream a response from Claude on Vertex AI."""
    endpoint = call.endpoint
    return _stream_outputs(
        call,
        AsyncAnthropicVertex,
        base_url=get_vertex_base_url(endpoint.api_base, endpoint.location),
        project_id=endpoint.project_id,
        region=endpoint.location,
        access_token=call.key or _PLACEHOLDER_KEY,
    )


async def _stream_outputs(
    call: Call, client_type: type[AsyncAnthropic | AsyncAnthropicVertex], **client_options: Any
) -> AsyncGenerator[ProviderOutput, None]:
    converter = _EventConverter()
    client = client_type(
        http_client=await call.http_clients.get_or_create(_create_http_client),
        timeout=Timeout(READ_TIMEOUT_SECONDS, connect=CONNECT_TIMEOUT_SECONDS),
        max_retries=0,
        **client_options,
    )
    try:
        async with await _open_stream(client, call) as stream:
            async for event in stream:
                for output in converter.convert_event(event):
                    yield output
    except APIStatusError as error:
        retry_after = error.response.headers.get("Retry-After", "")
        raise ProviderError.from_body(error.body, error.status_code, retry_after) from None
    except APIConnectionError as error:
        cause = type(error.__cause__ or error).__name__
        raise ProviderError(f"it cannot be reached, timed out or disconnected ({cause})") from None
    except (AttributeError, TypeError):  # the SDK does not validate responses
        raise ProviderError("the response is malformed") from None
    if not converter.is_finished:
        raise build_truncated_error()


async def _open_stream(
    client: AsyncAnthropic | AsyncAnthropicVertex, call: Call, *, replays_thinking: bool = True
) -> AsyncStream[RawMessageStreamEvent]:
    request, headers = build_messages_request(call, replays_thinking=replays_thinking), {}
    if any(name in request for name in SAMPLING_FIELDS):
        headers["anthropic-version"] = _SAMPLING_API_VERSION
        if isinstance(client, AsyncAnthropicVertex):
            request["anthropic_version"] = _SAMPLING_VERTEX_API_VERSION
    messages = request.pop("messages")
    try:
        return await client.messages.create(
            model=request.pop("model"),
            max_tokens=request.pop("max_tokens"),
            messages=messages,
            stream=True,
            extra_headers=headers,
            extra_body=request,  # the SDK has no arguments for sampling
        )
    except BadRequestError as error:
        if not ("thinking" in str(error) and any(has_thinking(m["content"]) for m in messages)):
            raise
    # A block is bound to the prompt before it, which the client may have edited since.
    return await _open_stream(client, call, replays_thinking=False)


def _create_http_client() -> DefaultAsyncHttpxClient:
    return DefaultAsyncHttpxClient(follow_redirects=False)


class _EventConverter:
    """Converts Messages API stream events to Delta and Usage values."""

    def __init__(self) -> None:
        self.is_finished = False
        self._prompt_token_counts: dict[str, int] = {}
        self._tool_call_indexes: dict[int, int] = {}  # tool call index by content block index
        self._blocks_without_arguments: set[int] = set()
        self._recorder = BlockRecorder()

    def convert_event(self, event: RawMessageStreamEvent) -> Iterator[ProviderOutput]:
        self._recorder.record_event(event)
        if event.type == "message_start":
            yield self._convert_usage(event.message.usage)
        elif event.type == "content_block_start" and event.content_block.type == "tool_use":
            tool_call_index = self._tool_call_indexes[event.index] = len(self._tool_call_indexes)
            self._blocks_without_arguments.add(event.index)
            block = event.content_block
            yield Delta(tool_calls=[ToolCall(tool_call_index, block.id, block.name)])
        elif event.type == "content_block_delta":
            yield self._convert_delta(event)
        elif event.type == "content_block_stop" and event.index in self._blocks_without_arguments:
            yield Delta(tool_calls=[ToolCall(self._tool_call_indexes[event.index], arguments="{}")])
        elif event.type == "message_delta":
            yield self._convert_usage(event.usage)
            if (reason := event.delta.stop_reason) == "schema_enforcement_failed":
                raise ProviderError("the output did not match the JSON schema")
            if reason:
                self.is_finished = True
                if self._tool_call_indexes and (
                    extra_content := self._recorder.build_extra_content()
                ):
                    yield Delta(tool_calls=[ToolCall(0, extra_content=extra_content)])
                yield Delta(finish_reason=_FINISH_REASONS.get(reason, "stop"))

    def _convert_delta(self, event: RawContentBlockDeltaEvent) -> Delta:
        delta = event.delta
        if delta.type == "text_delta":
            return Delta(content=delta.text)
        if delta.type == "thinking_delta":
            return Delta(reasoning=delta.thinking)
        if (
            delta.type == "input_json_delta"
            and delta.partial_json
            and event.index in self._tool_call_indexes
        ):
            self._blocks_without_arguments.discard(event.index)
            call = ToolCall(self._tool_call_indexes[event.index], arguments=delta.partial_json)
            return Delta(tool_calls=[call])
        return Delta()

    def _convert_usage(self, usage: MessageStartUsage | MessageDeltaUsage) -> Usage:
        """Return the cumulative usage. Cached tokens are reported separately, and maybe once."""
        self._prompt_token_counts |= {
            name: count for name in _PROMPT_TOKEN_FIELDS if (count := getattr(usage, name))
        }
        cached = self._prompt_token_counts.get("cache_read_input_tokens")
        details = usage.output_tokens_details
        reasoning_tokens = details.thinking_tokens if details else None
        return Usage(
            sum(self._prompt_token_counts.values()),
            usage.output_tokens or 0,
            cached,
            reasoning_tokens,
        )
