"""Rewrites a chat request for Anthropic's Messages API."""

import re
from typing import Any, Literal

from msgspec import Struct

from llm_core.errors import RequestError
from llm_core.openai.parsing import parse_json
from llm_core.openai.protocol import ImagePart, TextPart
from llm_gateway.hosted.apis.claude_thinking import ContentBlock, has_thinking, restore_thinking
from llm_gateway.hosted.apis.messages import HistoryMessage, convert_field
from llm_gateway.hosted.call import Call

SAMPLING_FIELDS = ("temperature", "top_p", "top_k")
# The API requires `max_tokens`, and thinking counts against it.
_DEFAULT_MAX_TOKENS = 64_000  # the lowest output limit from Claude 4.5 on
_SMALL_MAX_TOKENS = 4096  # every model allows this one
_MODEL_VERSION_PATTERN = re.compile(r"claude-(?:[a-z]+-)?(\d{1,2})(?:[-.](\d{1,2}))?(?!\d)")
_UNKNOWN_VERSION = (0, 0)
_EFFORTS = {"none": "low", "minimal": "low"}  # OpenAI's levels below Claude's lowest
_ADAPTIVE_THINKING_VERSION = (4, 6)  # earlier models take a thinking budget, and no effort
_MANUAL_THINKING_VERSION = (3, 7)
_THINKING_BUDGETS = {"low": 4096, "medium": 16_384}
_MIN_THINKING_BUDGET, _MAX_THINKING_BUDGET = 1024, 24_576  # Opus 4 has 32,000 output tokens
_DATA_URL_PATTERN = re.compile(r"data:([^;,]{1,100});base64,")
_TOOL_CHOICES = {"auto": "auto", "none": "none", "required": "any"}


class _FunctionDefinition(Struct):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _ToolDefinition(Struct):
    function: _FunctionDefinition


class _JsonSchema(Struct):
    schema: dict[str, Any]


class _ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None


class _RequestFields(Struct):
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    stop: str | list[str] | None = None
    tools: list[_ToolDefinition] = []
    tool_choice: Literal["auto", "none", "required"] | _ToolDefinition = "auto"
    parallel_tool_calls: bool = True
    response_format: _ResponseFormat | None = None
    reasoning_effort: str | None = None
    thinking: dict[str, Any] | None = None
    thinking_budget_hint: int | None = None


def build_messages_request(call: Call, *, replays_thinking: bool) -> dict[str, Any]:
    """Build the Messages API body for `call`. `replays_thinking` restores thinking blocks."""
    fields = convert_field(call.fields, _RequestFields)
    messages = convert_field(call.messages, list[HistoryMessage], "messages")
    model_name = call.endpoint.model_name
    version = _parse_model_version(model_name)
    turns = _build_turns(
        [message for message in messages if not message.is_system], replays_thinking
    )
    fields.thinking = fields.thinking or _convert_effort_to_thinking(fields, version, turns)
    output = {
        "effort": _get_effort(fields, version) if _supports_effort(model_name) else None,
        "format": _convert_response_format(fields.response_format),
    }
    thinking = _get_thinking(fields, turns)
    request = {
        "model": model_name,
        "max_tokens": _get_max_tokens(fields, version),
        "system": [
            block
            for system_message in messages
            if system_message.is_system
            for block in _build_content_blocks(system_message)
        ]
        or None,
        "messages": turns,
        **_get_sampling(fields, version),
        "stop_sequences": [fields.stop] if isinstance(fields.stop, str) else fields.stop,
        "tools": [_convert_tool(tool.function) for tool in fields.tools] or None,
        "tool_choice": _convert_tool_choice(fields),
        "output_config": _drop_none_values(output) or None,
        "thinking": thinking,
    }
    return _drop_none_values(request)


def _parse_model_version(model_name: str) -> tuple[int, int]:
    if "claude-mythos-preview" in model_name:
        return 4, 7
    match = _MODEL_VERSION_PATTERN.search(model_name)
    return (int(match[1]), int(match[2] or 0)) if match else _UNKNOWN_VERSION


def _get_max_tokens(fields: _RequestFields, version: tuple[int, int]) -> int:
    if fields.max_tokens is not None:
        return fields.max_tokens
    if version >= (4, 5):
        return _DEFAULT_MAX_TOKENS
    budget = (fields.thinking or {}).get("budget_tokens")
    return _SMALL_MAX_TOKENS + (budget if isinstance(budget, int) else 0)


def _get_sampling(fields: _RequestFields, version: tuple[int, int]) -> dict[str, float | None]:
    """Return the sampling parameters. Claude 4.7+ and models with thinking enabled accept none."""
    if version >= (4, 7) or (fields.thinking and fields.thinking.get("type") != "disabled"):
        return {}
    temperature, top_p = fields.temperature, None if fields.top_p == 1 else fields.top_p
    if version >= (4, 1) and temperature is not None and top_p is not None:  # rejected together
        temperature, top_p = (None, top_p) if temperature == 1 else (temperature, None)
    return {"temperature": temperature, "top_p": top_p, "top_k": fields.top_k}


def _supports_effort(model_name: str) -> bool:
    is_earlier = _UNKNOWN_VERSION < _parse_model_version(model_name) < _ADAPTIVE_THINKING_VERSION
    return not is_earlier or "opus-4-5" in model_name


def _convert_effort_to_thinking(
    fields: _RequestFields, version: tuple[int, int], turns: list[dict[str, Any]]
) -> dict[str, Any] | None:
    """Return the `thinking` that `reasoning_effort` requests, if the API allows it here."""
    effort = fields.reasoning_effort
    forces_tool_call = fields.tool_choice not in ("auto", "none")
    has_prefill = bool(turns) and turns[-1]["role"] == "assistant"
    if not effort or effort in _EFFORTS or forces_tool_call or has_prefill:
        return None
    if version >= _ADAPTIVE_THINKING_VERSION:
        return {"type": "adaptive", "display": "summarized"}
    budget = _THINKING_BUDGETS.get(effort, _MAX_THINKING_BUDGET)
    if fields.thinking_budget_hint is not None:
        budget = min(budget, fields.thinking_budget_hint)
    if fields.max_tokens is not None:
        budget = min(budget, fields.max_tokens // 2)  # the other half is for the completion
    if version < _MANUAL_THINKING_VERSION or budget < _MIN_THINKING_BUDGET:
        return None
    return {"type": "enabled", "budget_tokens": budget}


def _get_effort(fields: _RequestFields, version: tuple[int, int]) -> str | None:
    if effort := fields.reasoning_effort:
        return _EFFORTS.get(effort, effort)
    # Claude 5 thinks by default, which could use up a small `max_tokens` before any text.
    is_small = fields.max_tokens is not None and fields.max_tokens < _SMALL_MAX_TOKENS
    return "low" if version >= (5, 0) and is_small and not fields.thinking else None


def _get_thinking(fields: _RequestFields, turns: list[dict[str, Any]]) -> dict[str, Any] | None:
    """Return the `thinking` field, or None in a tool loop that has lost its thinking blocks.

    With a manual budget, the API rejects such a request.
    """
    if fields.thinking and fields.thinking.get("type") == "enabled":
        is_tool_loop = bool(turns) and turns[-1]["content"][0]["type"] == "tool_result"
        if is_tool_loop and not any(has_thinking(turn["content"]) for turn in turns):
            return None
    return fields.thinking


def _find_tool_loop_start(messages: list[HistoryMessage]) -> int:
    """Return the index after the last assistant message without tool calls.

    That message's thinking is not recorded, and replayed thinking blocks may have no gap.
    """
    indexes = [
        index + 1
        for index, message in enumerate(messages)
        if message.role == "assistant" and not message.tool_calls
    ]
    return max(indexes, default=0)


def _build_turns(messages: list[HistoryMessage], replays_thinking: bool) -> list[dict[str, Any]]:
    """Convert `messages` to turns. Parallel tool results share a turn, and no turn is empty."""
    turns: list[dict[str, Any]] = []
    tool_loop_start = _find_tool_loop_start(messages)
    for index, message in enumerate(messages):
        role, blocks = message.role, _build_content_blocks(message)
        if replays_thinking and index >= tool_loop_start:
            blocks = restore_thinking(message, blocks)
        if role == "tool":
            result = {"type": "tool_result", "tool_use_id": message.tool_call_id, "content": blocks}
            role, blocks = "user", [result]
        if turns and turns[-1]["role"] == role:
            turns[-1]["content"] += blocks
        elif blocks:
            turns.append({"role": role, "content": blocks})
    return turns


def _build_content_blocks(message: HistoryMessage) -> list[ContentBlock]:
    blocks = [_convert_content_part(part) for part in message.parts if part != TextPart("")]
    for call in message.tool_calls or ():
        arguments = parse_json(
            call.function.arguments or "{}", dict[str, Any], "tool_calls.arguments"
        )
        blocks.append(
            {"type": "tool_use", "id": call.id, "name": call.function.name, "input": arguments}
        )
    return blocks


def _convert_content_part(part: TextPart | ImagePart) -> ContentBlock:
    if isinstance(part, TextPart):
        return {"type": "text", "text": part.text}
    if data_url_match := _DATA_URL_PATTERN.match(part.url):
        source = {
            "type": "base64",
            "media_type": data_url_match[1],
            "data": part.url[data_url_match.end() :],
        }
        return {"type": "image", "source": source}
    return {"type": "image", "source": {"type": "url", "url": part.url}}


def _convert_tool(function: _FunctionDefinition) -> dict[str, Any]:
    tool = {"name": function.name, "description": function.description, "strict": function.strict}
    return _drop_none_values(tool) | {"input_schema": function.parameters or {"type": "object"}}


def _convert_tool_choice(fields: _RequestFields) -> dict[str, Any] | None:
    requested = fields.tool_choice
    if not fields.tools and requested in ("auto", "none"):
        return None
    choice: dict[str, Any] = (
        {"type": _TOOL_CHOICES[requested]}
        if isinstance(requested, str)
        else {"type": "tool", "name": requested.function.name}
    )
    if not fields.parallel_tool_calls and requested != "none":
        choice["disable_parallel_tool_use"] = True
    return choice


def _convert_response_format(requested: _ResponseFormat | None) -> dict[str, Any] | None:
    if requested is None or requested.type == "text":
        return None
    if requested.type == "json_object" or not requested.json_schema:
        message = "response_format: this model needs type json_schema, with a schema, for JSON"
        raise RequestError(message, param="response_format", code="unsupported_parameter")
    return {"type": "json_schema", "schema": requested.json_schema.schema}


def _drop_none_values(members: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in members.items() if value is not None}
