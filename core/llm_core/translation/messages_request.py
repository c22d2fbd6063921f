"""Translates a request of Anthropic's Messages API. Undeclared fields are hints, and ignored."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

from msgspec import Meta, Struct

from llm_core.errors import RequestError
from llm_core.openai.parsing import parse_json
from llm_core.openai.protocol import (
    THINKING_BUDGET_HINT,
    ImagePart,
    ImageUrl,
    TextPart,
    encode_json,
)
from llm_core.translation import chat_request
from llm_core.translation.chat_request import ContentPart, Conversation, JsonObject, omit_none
from llm_core.translation.messages_writer import MessagesWriter

_UNSUPPORTED_FIELDS = {
    "compaction": "shorten messages in the client",
    "container": "the server runs no code",
    "mcp_servers": "call them from the client, through tools",
    "thread": "send the whole conversation in messages",
}
# Claude Code's first system block. It varies between requests, which defeats the prefix cache.
_ATTRIBUTION_PREFIX = "x-anthropic-billing-header:"
_MAX_BUDGET_BY_EFFORT = {"low": 4096, "medium": 16_384}


class _Base64Source(Struct, tag="base64"):
    media_type: str
    data: str


class _UrlSource(Struct, tag="url"):
    url: str


class _Image(Struct, tag="image"):
    source: _Base64Source | _UrlSource


class _TextSource(Struct, tag="text"):
    data: str


class _ContentSource(Struct, tag="content"):
    content: str | list[TextPart | _Image]


class _Citations(Struct):
    enabled: bool = False


class _Document(Struct, tag="document"):
    source: _TextSource | _ContentSource | _Base64Source | _UrlSource
    title: str | None = None
    context: str | None = None
    citations: _Citations | None = None


class _SearchResult(Struct, tag="search_result"):
    source: str
    title: str
    content: list[TextPart]
    citations: _Citations | None = None


class _ToolReference(Struct, tag="tool_reference"):
    tool_name: str


_ContentBlock = TextPart | _Image | _Document | _SearchResult | _ToolReference


class _Thinking(Struct, tag="thinking"):
    thinking: str = ""


class _RedactedThinking(Struct, tag="redacted_thinking"):
    data: str = ""


class _ToolUse(Struct, tag="tool_use"):
    id: str
    name: str
    input: JsonObject


class _ToolResult(Struct, tag="tool_result"):
    tool_use_id: str
    content: str | list[_ContentBlock] | None = None
    is_error: bool | None = None


class _Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[_ContentBlock | _Thinking | _RedactedThinking | _ToolUse | _ToolResult]


class _Tool(Struct):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: JsonObject | None = None
    input_examples: list[JsonObject] | None = None
    strict: bool | None = None


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class _ThinkingConfig(Struct):
    type: Literal["enabled", "disabled", "adaptive", "between_tools"]
    budget_tokens: Annotated[int, Meta(ge=0)] | None = None
    display: str | None = None


class _OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: JsonObject


class _OutputConfig(Struct):
    effort: str | None = None
    format: _OutputFormat | None = None


class _ContextEdit(Struct):
    type: str


class _ContextManagement(Struct):
    edits: list[_ContextEdit] = []


class _Request(Struct):
    messages: Annotated[list[_Message], Meta(min_length=1)]
    model: str | None = None
    system: str | list[TextPart] | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    stop_sequences: list[str] | None = None
    stream: bool | None = None
    tools: list[_Tool] | None = None
    tool_choice: _ToolChoice | None = None
    thinking: _ThinkingConfig | None = None
    output_config: _OutputConfig | None = None
    output_format: _OutputFormat | None = None  # the earlier name of output_config.format
    context_management: _ContextManagement | None = None


def translate_messages_request(data: bytes) -> tuple[bytes, MessagesWriter]:
    request = parse_json(data, _Request)
    output_format = (request.output_config or _OutputConfig()).format or request.output_format
    fields = _build_prompt_fields(request, data) | omit_none(
        # Here 0 only warms the prefix cache, whereas in a chat request it means no limit.
        max_tokens=1 if request.max_tokens == 0 else request.max_tokens,
        temperature=request.temperature,
        top_p=request.top_p,
        stop=request.stop_sequences or None,
    )
    if output_format:
        json_schema = {"name": "output", "schema": output_format.schema}
        fields["response_format"] = {"type": "json_schema", "json_schema": json_schema}
    thinking = request.thinking
    if thinking and thinking.type == "enabled" and thinking.budget_tokens is not None:
        fields[THINKING_BUDGET_HINT] = thinking.budget_tokens
    omits_thinking = bool(thinking and thinking.display == "omitted")
    return (
        chat_request.encode_chat_request(fields, is_stream=bool(request.stream)),
        MessagesWriter(omits_thinking=omits_thinking),
    )


def translate_count_tokens_request(data: bytes) -> tuple[bytes, None]:
    """Return the body of a `/tokenize` request for the same prompt."""
    fields = _build_prompt_fields(parse_json(data, _Request), data)
    if fields.get("tool_choice") == "none":
        del fields["tools"]
    return encode_json(fields), None


def _build_prompt_fields(request: _Request, data: bytes) -> JsonObject:
    fields = chat_request.read_extension_fields(data, _UNSUPPORTED_FIELDS)
    # The clear_* edits are optional savings, and a response without `applied_edits` reports none.
    for edit in (request.context_management or _ContextManagement()).edits:
        if not edit.type.startswith("clear_"):
            message = f"context_management has the edit {edit.type[:100]}, which is not supported"
            raise RequestError(f"{message}; remove it", param="context_management")
    conversation = Conversation()
    conversation.add_content("system", _convert_system(request.system or []))
    for index, input_message in enumerate(request.messages):
        _add_message(conversation, input_message, f"messages[{index}]")
    choice = request.tool_choice or _ToolChoice("auto")
    fields |= omit_none(
        model=request.model,
        messages=conversation.build_messages("messages"),
        continue_final_message=conversation.ends_with_assistant_text or None,
        reasoning_effort=_get_reasoning_effort(request),
    )
    return fields | chat_request.build_tool_fields(
        [_convert_tool(tool, f"tools[{index}]") for index, tool in enumerate(request.tools or ())],
        _convert_tool_choice(choice),
        allows_parallel_calls=not choice.disable_parallel_tool_use,
    )


def _convert_system(system: str | list[TextPart]) -> list[TextPart]:
    parts = [TextPart(system)] if isinstance(system, str) else system
    return [
        part
        for part in parts
        if not (part.text.startswith(_ATTRIBUTION_PREFIX) and "\n" not in part.text.strip())
    ]


def _add_message(conversation: Conversation, message: _Message, param: str) -> None:
    blocks = [TextPart(message.content)] if isinstance(message.content, str) else message.content
    parts: list[ContentPart] = []
    for block in blocks:
        match block:
            case _ToolResult() if message.role == "user":
                result = list(_convert_content(block.content or [], param))
                error_marker = [TextPart("Error:")] if block.is_error else []
                conversation.add_tool_result(block.tool_use_id, [*error_marker, *result])
            case _ToolUse() if message.role == "assistant":
                conversation.add_tool_call(block.id, block.name, encode_json(block.input).decode())
            case _Thinking() if message.role == "assistant":
                conversation.add_reasoning(block.thinking)
            case _ToolResult() | _ToolUse() | _Thinking():
                raise RequestError(
                    f"{param} has the role {message.role}, which cannot have a "
                    f"{block.__struct_config__.tag} block",
                    param=param,
                )
            case _RedactedThinking(data):
                conversation.add_signed_reasoning(data)
            case _:
                parts += _convert_content([block], param)
    # Added last, since tool results must directly follow their calls.
    conversation.add_content(message.role, parts)


def _convert_content(content: str | Sequence[_ContentBlock], param: str) -> Iterator[ContentPart]:
    for block in [TextPart(content)] if isinstance(content, str) else content:
        match block:
            case TextPart():
                yield block
            case _Image(_UrlSource(url)):
                yield ImagePart(ImageUrl(url))
            case _Image(_Base64Source(media_type, data)):
                yield ImagePart(ImageUrl(f"data:{media_type};base64,{data}"))
            case _ToolReference(tool_name):  # deferred tools are in the prompt from the start
                yield TextPart(f"The tool {tool_name} is available.")
            case _Document(citations=_Citations(True)) | _SearchResult(citations=_Citations(True)):
                message = f"{param} enables citations, which are not supported; disable them"
                raise RequestError(message, param=param)
            case _SearchResult(source, title, parts):
                yield from (TextPart(title), TextPart(source), *parts)
            case _Document(_TextSource(body) | _ContentSource(body), title, context):
                yield from (TextPart(text) for text in (title, context) if text)
                yield from _convert_content(body, param)
            case _:
                message = f"{param} has a PDF document, which is not supported; send its text"
                raise RequestError(message, param=param)


def _convert_tool(tool: _Tool, param: str) -> JsonObject:
    if tool.type not in (None, "custom"):
        raise RequestError(
            f"{param} has the type {str(tool.type)[:100]}, which only Anthropic provides; "
            "define a tool with an input_schema",
            param=param,
        )
    if not tool.name:
        raise RequestError(f"{param}.name is missing", param=f"{param}.name")
    examples = [f"Example: {encode_json(item).decode()}" for item in tool.input_examples or ()]
    return chat_request.build_function_tool(
        tool.name, [tool.description, *examples], tool.input_schema, strict=tool.strict
    )


def _convert_tool_choice(choice: _ToolChoice) -> str | JsonObject:
    if choice.type == "tool":
        return chat_request.build_named_tool_choice(choice.name)
    return "required" if choice.type == "any" else choice.type


def _get_reasoning_effort(request: _Request) -> str | None:
    """Return None for the model's default. Chat templates take an effort and no token budget."""
    thinking = request.thinking or _ThinkingConfig("adaptive")
    if thinking.type == "disabled":
        return "none"
    if request.output_config and request.output_config.effort:
        return request.output_config.effort
    if thinking.type != "enabled":
        return None
    budget = thinking.budget_tokens or 0
    efforts = (effort for effort, limit in _MAX_BUDGET_BY_EFFORT.items() if budget <= limit)
    return next(efforts, "high")
