"""Translates a request of OpenAI's Responses API. Undeclared fields are hints, and ignored."""

from collections.abc import Iterator
from typing import Any, Literal

import msgspec
from msgspec import Raw, Struct, field

from llm_core.errors import RequestError
from llm_core.openai.parsing import parse_json
from llm_core.openai.protocol import ImagePart, ImageUrl, TextPart, encode_json
from llm_core.translation import chat_request
from llm_core.translation.chat_request import ContentPart, Conversation, JsonObject, omit_none
from llm_core.translation.responses_tools import (
    TOOL_SEARCH_NAME,
    ToolChoice,
    ToolSet,
    get_function_name,
)
from llm_core.translation.responses_writer import ResponsesWriter

_SEND_HISTORY = "the server stores nothing, so send the whole conversation in input"
_USE_CHAT = "use /v1/chat/completions with logprobs"
_UNSUPPORTED_FIELDS = {
    "previous_response_id": _SEND_HISTORY,
    "conversation": _SEND_HISTORY,
    "background": "use stream",
    "context_management": "shorten input in the client",
    "moderation": "remove it",
    "prompt": "use instructions",
    "top_logprobs": _USE_CHAT,
}


class _InputText(Struct, tag="input_text"):
    text: str


class _OutputText(Struct, tag="output_text"):
    text: str


class _Refusal(Struct, tag="refusal"):
    text: str = field(name="refusal")


class _InputImage(Struct, tag="input_image"):
    image_url: str | ImageUrl


_Content = str | list[_InputText | _OutputText | TextPart | _Refusal | _InputImage]


class _ItemType(Struct):
    type: str | None = None


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content


class _ReasoningText(Struct):
    text: str


class _Reasoning(Struct):
    content: list[_ReasoningText] | None = None
    summary: list[_ReasoningText] | None = None
    encrypted_content: str | None = None


class _Call(Struct):
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = ""  # of a function
    input: str | None = None  # of a custom tool


class _CallOutput(Struct):
    call_id: str
    output: _Content


class _ToolSearchCall(Struct):
    call_id: str
    arguments: Any = None


class _LoadedTools(Struct):
    tools: list[Raw]
    call_id: str | None = None  # of the tool search that found them


class _ReasoningConfig(Struct, omit_defaults=True):
    effort: str | None = None
    summary: str | None = None


class _TextFormat(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema: JsonObject | None = None
    strict: bool | None = None


class _TextConfig(Struct):
    format: _TextFormat | None = None


class _Request(Struct):
    input: str | list[Raw] = []
    model: str | None = None
    instructions: str | None = None
    max_output_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    stream: bool | None = None
    tools: list[Raw] | None = None
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning: _ReasoningConfig | None = None
    text: _TextConfig | None = None
    include: list[str] | None = None
    metadata: JsonObject | None = None


def translate_responses_request(data: bytes) -> tuple[bytes, ResponsesWriter]:
    fields = chat_request.read_extension_fields(data, _UNSUPPORTED_FIELDS)
    request = parse_json(data, _Request)
    if "message.output_text.logprobs" in (request.include or ()):
        raise RequestError(f"include cannot request logprobs; {_USE_CHAT}", param="include")
    tool_set = ToolSet()
    offered_tools = tool_set.add_tools(request.tools or [], "tools")
    reasoning = request.reasoning or _ReasoningConfig()
    text_format = (request.text or _TextConfig()).format or _TextFormat("text")
    fields |= omit_none(
        model=request.model,
        messages=_convert_input(request, tool_set),
        max_tokens=request.max_output_tokens,
        temperature=request.temperature,
        top_p=request.top_p,
        reasoning_effort=reasoning.effort,
        response_format=_convert_text_format(text_format),
    )
    fields |= tool_set.build_chat_fields(
        request.tool_choice or "auto",
        allows_parallel_calls=request.parallel_tool_calls is not False,
    )
    writer = ResponsesWriter(
        _build_echoed_fields(request, offered_tools, text_format),
        tool_set.identities,
        uses_summary=reasoning.summary not in (None, "none"),
    )
    return chat_request.encode_chat_request(fields, is_stream=bool(request.stream)), writer


def _convert_input(request: _Request, tool_set: ToolSet) -> list[JsonObject]:
    conversation = Conversation()
    if request.instructions:
        conversation.add_content("system", [TextPart(request.instructions)])
    if isinstance(request.input, str):
        conversation.add_content("user", [TextPart(request.input)])
    else:
        for index, item in enumerate(request.input):
            _add_item(conversation, tool_set, item, f"input[{index}]")
    return conversation.build_messages("input")


def _add_item(conversation: Conversation, tool_set: ToolSet, item: Raw, param: str) -> None:
    match item_type := parse_json(item, _ItemType, param).type or "message":
        case "message":
            message = parse_json(item, _Message, param)
            role: chat_request.Role = "system" if message.role == "developer" else message.role
            conversation.add_content(role, [*_convert_content(message.content)])
        case "reasoning":
            reasoning = parse_json(item, _Reasoning, param)
            for part in reasoning.content or reasoning.summary or ():
                conversation.add_reasoning(part.text)
            conversation.add_signed_reasoning(reasoning.encrypted_content or "")
        case "function_call" | "custom_tool_call":
            call = parse_json(item, _Call, param)
            arguments = call.arguments
            if call.input is not None:
                arguments = encode_json({"input": call.input}).decode()
            name = get_function_name(call.name, call.namespace)
            conversation.add_tool_call(call.call_id, name, arguments)
        case "function_call_output" | "custom_tool_call_output":
            result = parse_json(item, _CallOutput, param)
            conversation.add_tool_result(result.call_id, [*_convert_content(result.output)])
        case "tool_search_call":
            search = parse_json(item, _ToolSearchCall, param)
            arguments = encode_json(search.arguments or {}).decode()
            conversation.add_tool_call(search.call_id, TOOL_SEARCH_NAME, arguments)
        case "tool_search_output" | "additional_tools":
            loaded = parse_json(item, _LoadedTools, param)
            tool_set.add_tools(loaded.tools, f"{param}.tools")
            if loaded.call_id:
                text = "The matching tools are now available." if loaded.tools else "No matches."
                conversation.add_tool_result(loaded.call_id, [TextPart(text)])
        case _:
            recommendation = _SEND_HISTORY if item_type == "item_reference" else "remove it"
            raise RequestError(
                f"{param} has the type {item_type[:100]}, which is not supported; {recommendation}",
                param=param,
            )


def _convert_content(content: _Content) -> Iterator[ContentPart]:
    for part in [TextPart(content)] if isinstance(content, str) else content:
        if isinstance(part, _InputImage):
            url = part.image_url
            yield ImagePart(ImageUrl(url) if isinstance(url, str) else url)
        else:
            yield TextPart(part.text)


def _convert_text_format(text_format: _TextFormat) -> JsonObject | None:
    if text_format.type != "json_schema":
        return None if text_format.type == "text" else {"type": text_format.type}
    if text_format.schema is None:
        raise RequestError("text.format.schema is missing", param="text.format.schema")
    json_schema = omit_none(
        name=text_format.name or "output",
        description=text_format.description,
        schema=text_format.schema,
        strict=text_format.strict,
    )
    return {"type": "json_schema", "json_schema": json_schema}


def _build_echoed_fields(
    request: _Request, tools: list[Raw], text_format: _TextFormat
) -> dict[str, Raw]:
    """Return the settings that a response repeats, encoded once for all of its events."""
    fields = {
        "instructions": request.instructions,
        "max_output_tokens": request.max_output_tokens,
        "temperature": request.temperature,
        "top_p": request.top_p,
        # The client's JSON may contain newlines, which would split an event.
        "tools": [Raw(msgspec.json.format(bytes(tool), indent=-1)) for tool in tools],
        "tool_choice": request.tool_choice or "auto",
        "parallel_tool_calls": request.parallel_tool_calls is not False,
        "reasoning": request.reasoning,
        "text": {"format": text_format},
        "metadata": request.metadata or {},
    }
    return {name: Raw(encode_json(value)) for name, value in fields.items()}
