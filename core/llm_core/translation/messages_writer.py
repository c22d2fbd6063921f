"""Writes a completion as a response or a stream of Anthropic's Messages API."""

from llm_core.errors import RequestError
from llm_core.openai.protocol import encode_json
from llm_core.translation.chat_request import JsonObject
from llm_core.translation.errors import build_messages_error_body
from llm_core.translation.writer import (
    Block,
    ResponseWriter,
    encode_named_event,
    generate_id,
    parse_arguments,
)

_DELTA_FIELDS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "tool_call": ("input_json_delta", "partial_json"),
}
_STOP_REASONS = {"length": "max_tokens", "repetition": "max_tokens", "content_filter": "refusal"}
# Clients drop a thinking block that has no signature from the history. It is never verified.
_SIGNATURE = "unsigned"


class MessagesWriter(ResponseWriter):
    def __init__(self, *, omits_thinking: bool) -> None:
        super().__init__()
        self._id = generate_id("msg")
        self._omits_thinking = omits_thinking
        self._delta_template = b""

    def write_reasoning(self, text: str) -> bytes:
        # Empty deltas keep the stream from reaching an idle timeout.
        return super().write_reasoning("" if self._omits_thinking else text)

    def start(self) -> bytes:
        stop_fields = {"stop_reason": None, "stop_sequence": None}
        return encode_named_event("message_start", message=self._build_message([]) | stop_fields)

    def fail(self, error: RequestError) -> bytes:
        return encode_named_event("error", error=build_messages_error_body(error)["error"])

    def build_response(self) -> JsonObject:
        content = [_build_content_block(block, block.text, _SIGNATURE) for block in self._blocks]
        content += map(_build_redacted_block, self._signed_reasoning)
        return self._build_message(content) | self._build_stop_fields()

    def _encode_block_start(self, block: Block) -> bytes:
        delta_type, field = _DELTA_FIELDS[block.kind]
        self._delta_template = encode_named_event(
            "content_block_delta", index=block.index, delta={"type": delta_type, field: "%b"}
        ).replace(b'"%b"', b"%b")
        content_block = _build_content_block(block, "", "")
        return encode_named_event(
            "content_block_start", index=block.index, content_block=content_block
        )

    def _encode_delta(self, block: Block, text: str) -> bytes:
        return self._delta_template % encode_json(text)

    def _encode_block_end(self, block: Block) -> bytes:
        events = b""
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": _SIGNATURE}
            events = encode_named_event("content_block_delta", index=block.index, delta=delta)
        return events + encode_named_event("content_block_stop", index=block.index)

    def _encode_signed_reasoning(self, index: int, value: str) -> bytes:
        return encode_named_event(
            "content_block_start", index=index, content_block=_build_redacted_block(value)
        ) + encode_named_event("content_block_stop", index=index)

    def _encode_end(self) -> bytes:
        return encode_named_event(
            "message_delta", delta=self._build_stop_fields(), usage=self._build_usage()
        ) + encode_named_event("message_stop")

    def _build_message(self, content: list[JsonObject]) -> JsonObject:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": content,
            "usage": self._build_usage(),
        }

    def _build_stop_fields(self) -> JsonObject:
        if reason := _STOP_REASONS.get(self.finish_reason or ""):
            return {"stop_reason": reason, "stop_sequence": None}
        if self.stop_string is not None:
            return {"stop_reason": "stop_sequence", "stop_sequence": self.stop_string}
        return {"stop_reason": "tool_use" if self._calls else "end_turn", "stop_sequence": None}

    def _build_usage(self) -> JsonObject:
        return {
            # Unlike in OpenAI's APIs, this count excludes cached tokens.
            "input_tokens": self.usage.prompt_tokens - self.usage.cached_tokens,
            "cache_read_input_tokens": self.usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.usage.completion_tokens,
        }


def _build_redacted_block(data: str) -> JsonObject:
    return {"type": "redacted_thinking", "data": data}


def _build_content_block(block: Block, text: str, signature: str) -> JsonObject:
    if block.kind == "text":
        return {"type": "text", "text": text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": signature}
    arguments = parse_arguments(text.strip() or "{}")
    tool_input = {"raw_arguments": text} if arguments is None else arguments
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": tool_input}
