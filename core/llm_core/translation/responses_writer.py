"""Writes a completion as a response or a stream of OpenAI's Responses API."""

import time
from collections.abc import Mapping
from typing import NamedTuple

from msgspec import Raw

from llm_core.errors import RequestError
from llm_core.openai.protocol import encode_json
from llm_core.translation.chat_request import JsonObject, omit_none
from llm_core.translation.custom_input import CustomInputDecoder
from llm_core.translation.responses_tools import ToolIdentity
from llm_core.translation.writer import (
    Block,
    ResponseWriter,
    encode_named_event,
    generate_id,
    parse_arguments,
)


class _ItemFormat(NamedTuple):
    """How one type of output item holds its text, and the events that stream it."""

    item_type: str
    id_prefix: str
    field: str  # of the item: its text, or its list of parts
    text_event: str | None  # the prefix of the .delta and .done events
    item_fields: JsonObject
    part_event: str | None = None  # the prefix of the .added and .done events
    part_fields: JsonObject = {}  # noqa: RUF012  # never mutated
    event_fields: JsonObject = {}  # noqa: RUF012


_MESSAGE = _ItemFormat(
    *("message", "msg", "content", "response.output_text", {"role": "assistant"}),
    "response.content_part",
    {"type": "output_text", "annotations": [], "logprobs": []},
    {"content_index": 0, "logprobs": []},
)
_REASONING = _ItemFormat(
    *("reasoning", "rs", "content", "response.reasoning_text", {"summary": []}),
    "response.content_part",
    {"type": "reasoning_text"},
    {"content_index": 0},
)
_REASONING_SUMMARY = _ItemFormat(
    *("reasoning", "rs", "summary", "response.reasoning_summary_text", {}),
    "response.reasoning_summary_part",
    {"type": "summary_text"},
    {"summary_index": 0},
)
_FUNCTION_CALL = _ItemFormat(
    "function_call", "fc", "arguments", "response.function_call_arguments", {}
)
_CUSTOM_CALL = _ItemFormat(
    "custom_tool_call", "ctc", "input", "response.custom_tool_call_input", {}
)
_SEARCH_CALL = _ItemFormat("tool_search_call", "tsc", "arguments", None, {"execution": "client"})
_CALL_FORMATS = {call.item_type: call for call in (_FUNCTION_CALL, _CUSTOM_CALL, _SEARCH_CALL)}
_INCOMPLETE_REASONS = {
    "length": "max_output_tokens",
    "repetition": "max_output_tokens",
    "content_filter": "content_filter",
}


class ResponsesWriter(ResponseWriter):
    def __init__(
        self,
        echoed_fields: Mapping[str, Raw],
        tools: Mapping[str, ToolIdentity],
        *,
        uses_summary: bool,
    ) -> None:
        """With `uses_summary`, reasoning is sent as its own summary, which is what clients show."""
        super().__init__()
        self._id, self._created_at = generate_id("resp"), int(time.time())
        self._echoed_fields, self._tools = echoed_fields, tools
        self._reasoning_format = _REASONING_SUMMARY if uses_summary else _REASONING
        self._sequence_number = -1
        self._output: list[JsonObject] = []
        # The state of the open item.
        self._format = _MESSAGE
        self._item: JsonObject = {}
        self._location: JsonObject = {}
        self._delta_template = b""
        self._input_decoder: CustomInputDecoder | None = None

    def start(self) -> bytes:
        response = self._build_snapshot("in_progress")
        return self._encode_event("response.created", response=response) + self._encode_event(
            "response.in_progress", response=response
        )

    def fail(self, error: RequestError) -> bytes:
        """Encode both failure events: SDKs raise on the `error` member, and Codex on the other."""
        detail = {"code": error.code, "message": str(error), "param": error.param}
        code = "rate_limit_exceeded" if error.status == 429 else "server_error"
        response = self._build_snapshot("failed") | {"error": {"code": code, "message": str(error)}}
        return self._encode_event(
            "error", **detail, error={"type": code, **detail}
        ) + self._encode_event("response.failed", response=response)

    def build_response(self) -> JsonObject:
        usage, reason = self.usage, _INCOMPLETE_REASONS.get(self.finish_reason or "")
        return self._build_snapshot("incomplete" if reason else "completed") | {
            "incomplete_details": reason and {"reason": reason},
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }

    def _encode_block_start(self, block: Block) -> bytes:
        self._format, call_fields = self._select_format(block)
        item_format, item_id = self._format, generate_id(self._format.id_prefix)
        self._item = {"id": item_id, "type": item_format.item_type}
        self._item |= item_format.item_fields | call_fields
        self._location = {"item_id": item_id, "output_index": block.index}
        self._location |= item_format.event_fields
        self._input_decoder = CustomInputDecoder() if item_format is _CUSTOM_CALL else None
        self._delta_template = encode_named_event(
            f"{item_format.text_event}.delta", sequence_number="%d", delta="%b", **self._location
        ).replace(b'"%d","delta":"%b"', b'%d,"delta":%b')

        empty_value = [] if item_format.part_event else {} if item_format is _SEARCH_CALL else ""
        item = self._item | {"status": "in_progress", item_format.field: empty_value}
        events = self._encode_event(
            "response.output_item.added", output_index=block.index, item=item
        )
        return events + self._encode_part_event("added", "")

    def _encode_delta(self, block: Block, text: str) -> bytes:
        if self._input_decoder:
            text = self._input_decoder.feed(text)
        if not (text and self._format.text_event):
            return b""
        self._sequence_number += 1
        return self._delta_template % (self._sequence_number, encode_json(text))

    def _encode_block_end(self, block: Block) -> bytes:
        item_format, text, events = self._format, block.text, b""
        if decoder := self._input_decoder:
            self._input_decoder = None
            events = self._encode_delta(block, decoder.flush())
            decoder = CustomInputDecoder()
            text = decoder.feed(text) + decoder.flush()
        elif item_format is _FUNCTION_CALL and not text:
            text = "{}"  # clients parse the arguments, even of a function without parameters
            events = self._encode_delta(block, text)

        value: object = text
        if item_format.part_event:
            value = [item_format.part_fields | {"text": text}]
        elif item_format is _SEARCH_CALL:
            value = parse_arguments(text) or {}
        if item_format.text_event:
            text_field = {"text" if item_format.part_event else item_format.field: text}
            events += self._encode_event(
                f"{item_format.text_event}.done", **self._location, **text_field
            )
        events += self._encode_part_event("done", text)
        is_truncated = self.finish_reason in _INCOMPLETE_REASONS and block is self._blocks[-1]
        status = "incomplete" if is_truncated else "completed"
        item = self._item | {"status": status, item_format.field: value}
        self._output.append(item)
        return events + self._encode_event(
            "response.output_item.done", output_index=block.index, item=item
        )

    def _encode_signed_reasoning(self, index: int, value: str) -> bytes:
        item_id = generate_id(_REASONING.id_prefix)
        item = {"id": item_id, "type": "reasoning", "summary": [], "encrypted_content": value}
        self._output.append(item)
        return b"".join(
            self._encode_event(f"response.output_item.{suffix}", output_index=index, item=item)
            for suffix in ("added", "done")
        )

    def _encode_end(self) -> bytes:
        response = self.build_response()
        return self._encode_event(f"response.{response['status']}", response=response)

    def _select_format(self, block: Block) -> tuple[_ItemFormat, JsonObject]:
        """Return the format of `block`, and the fields that identify it if it is a call."""
        if block.kind != "tool_call":
            return _MESSAGE if block.kind == "text" else self._reasoning_format, {}
        tool = self._tools.get(block.name) or ToolIdentity("function_call", block.name)
        fields = omit_none(call_id=block.call_id, name=tool.name, namespace=tool.namespace)
        return _CALL_FORMATS[tool.call_type], fields

    def _encode_part_event(self, suffix: str, text: str) -> bytes:
        if not (prefix := self._format.part_event):
            return b""
        part = self._format.part_fields | {"text": text}
        location = {name: value for name, value in self._location.items() if name != "logprobs"}
        return self._encode_event(f"{prefix}.{suffix}", **location, part=part)

    def _encode_event(self, event_type: str, **fields: object) -> bytes:
        self._sequence_number += 1
        return encode_named_event(event_type, sequence_number=self._sequence_number, **fields)

    def _build_snapshot(self, status: str) -> JsonObject:
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created_at,
            "model": self.model,
            "status": status,
            "output": self._output,
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "store": False,
            "truncation": "disabled",
            **self._echoed_fields,
        }
