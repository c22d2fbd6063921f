"""Encodes a provider's outputs as an OpenAI chat completion, streaming or non-streaming."""

import time
import uuid
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

from msgspec.structs import replace

from llm_core.openai import protocol
from llm_gateway.hosted.call import MAX_RESPONSE_BYTES, build_too_large_error
from llm_gateway.hosted.deltas import Delta, ProviderOutput, ToolCall, Usage


class ChatResponseEncoder:
    def __init__(self, model: str, *, allows_parallel_tool_calls: bool) -> None:
        self._id, self._created = f"chatcmpl-{uuid.uuid4().hex}", int(time.time())
        self._model = model
        self._allows_parallel_tool_calls = allows_parallel_tool_calls
        self._usage: Usage | None = None
        self._finish_reasons = {0: "stop"}
        self._tool_call_choice_indexes: set[int] = set()

    async def encode_stream(
        self, outputs: AsyncIterator[ProviderOutput]
    ) -> AsyncGenerator[bytes, None]:
        """Yield server-sent events.

        Nothing is yielded before the first delta, so an earlier failure can set the HTTP status.
        """
        started_indexes: set[int] = set()

        def encode_delta(delta: Delta, finish_reason: str | None = None) -> bytes:
            events = b""
            if delta.index not in started_indexes:
                started_indexes.add(delta.index)
                events = self._encode_chunk(
                    Delta(index=delta.index), {"role": "assistant", "content": ""}
                )
            return events + self._encode_chunk(delta, _build_message(delta), finish_reason)

        async for output in outputs:
            if delta := self._record_output(output):
                yield encode_delta(delta)
        final_events = [
            encode_delta(Delta(index=index), reason) for index, reason in self._get_finish_reasons()
        ]
        if self._usage:
            final_events.append(
                protocol.encode_event_without_choices(
                    self._build_response("chat.completion.chunk", [], self._usage)
                )
            )
        yield b"".join((*final_events, protocol.DONE_EVENT))

    async def encode_full_response(
        self, outputs: AsyncIterator[ProviderOutput]
    ) -> AsyncGenerator[bytes, None]:
        """Yield one JSON response after the last output."""
        deltas, size = defaultdict[int, list[Delta]](list), 0
        async for output in outputs:
            if delta := self._record_output(output):
                deltas[delta.index].append(delta)
                if (size := size + len(protocol.encode_json(delta))) > MAX_RESPONSE_BYTES:
                    raise build_too_large_error()
        choices = []
        for index, reason in self._get_finish_reasons():
            merged = _merge_deltas(index, deltas[index])
            message: dict[str, Any] = {"role": "assistant", "refusal": None}
            message |= {"content": None if merged.tool_calls else ""} | _build_message(merged)
            for call in message.get("tool_calls", ()):
                del call["index"]
            choices.append(_build_choice(merged, reason, message=message))
        yield protocol.encode_json(self._build_response("chat.completion", choices, self._usage))

    def _record_output(self, output: ProviderOutput) -> Delta | None:
        """Record usage and finish reasons for the end. Return the delta to send now, if any."""
        if isinstance(output, Usage):
            self._usage = output
            return None
        delta = Delta(content=output) if isinstance(output, str) else output
        reason = self._finish_reasons.get(delta.index, "stop")
        self._finish_reasons[delta.index] = delta.finish_reason or reason
        if not self._allows_parallel_tool_calls:
            # Not all providers enforce this. The model can make the other calls in its next turn.
            delta = replace(delta, tool_calls=[call for call in delta.tool_calls if not call.index])
        if delta.tool_calls:
            self._tool_call_choice_indexes.add(delta.index)
        return delta if _build_message(delta) or delta.logprobs else None

    def _get_finish_reasons(self) -> list[tuple[int, str]]:
        # Gemini streams report "stop" after a tool call, which would end an agent's loop.
        return [
            (
                index,
                "tool_calls"
                if reason == "stop" and index in self._tool_call_choice_indexes
                else reason,
            )
            for index, reason in sorted(self._finish_reasons.items())
        ]

    def _encode_chunk(
        self, delta: Delta, message: dict[str, Any], finish_reason: str | None = None
    ) -> bytes:
        choice = _build_choice(delta, finish_reason, delta=message)
        return protocol.encode_event(self._build_response("chat.completion.chunk", [choice]))

    def _build_response(
        self, object_type: str, choices: list[Any], usage: Usage | None = None
    ) -> dict[str, Any]:
        body = protocol.build_response_envelope(
            self._id, object_type, self._created, self._model
        ) | {"choices": choices}
        return body | {"usage": _build_usage(usage)} if usage else body


def _build_choice(
    source_delta: Delta, finish_reason: str | None, **content_fields: dict[str, Any]
) -> dict[str, Any]:
    logprobs = (
        {"content": source_delta.logprobs, "refusal": None} if source_delta.logprobs else None
    )
    return {
        "index": source_delta.index,
        **content_fields,
        "logprobs": logprobs,
        "finish_reason": finish_reason,
    }


def _build_message(delta: Delta) -> dict[str, Any]:
    message = {
        "content": delta.content,
        "reasoning_content": delta.reasoning,  # clients read either field
        "reasoning": delta.reasoning,
        "refusal": delta.refusal,
        "tool_calls": [_build_tool_call(call) for call in delta.tool_calls],
    }
    return {name: value for name, value in message.items() if value}


def _build_tool_call(call: ToolCall) -> dict[str, Any]:
    result: dict[str, Any] = {"index": call.index, "function": {"arguments": call.arguments}}
    if call.name:
        result |= {"id": call.id or f"call_{uuid.uuid4().hex}", "type": "function"}
        result["function"]["name"] = call.name
    if call.extra_content:
        result["extra_content"] = call.extra_content
    return result


def _merge_deltas(index: int, deltas: list[Delta]) -> Delta:
    calls = defaultdict[int, list[ToolCall]](list)
    for delta in deltas:
        for call in delta.tool_calls:
            calls[call.index].append(call)
    return Delta(
        index=index,
        content="".join(delta.content for delta in deltas),
        reasoning="".join(delta.reasoning for delta in deltas),
        refusal="".join(delta.refusal for delta in deltas),
        logprobs=[entry for delta in deltas for entry in delta.logprobs],
        tool_calls=[_merge_tool_call_parts(parts) for parts in calls.values()],
    )


def _merge_tool_call_parts(parts: list[ToolCall]) -> ToolCall:
    first, arguments = parts[0], "".join(part.arguments for part in parts)
    extra_content = next((part.extra_content for part in parts if part.extra_content), None)
    return ToolCall(first.index, first.id, first.name, arguments, extra_content)


def _build_usage(usage: Usage) -> dict[str, Any]:
    return protocol.build_usage(
        usage.prompt_tokens,
        usage.completion_tokens,
        usage.cached_tokens or None,
        usage.reasoning_tokens,
    )
