"""Translates the Responses API's tools, which all become chat functions."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from msgspec import Raw, Struct

from llm_core.errors import RequestError
from llm_core.openai.parsing import parse_json
from llm_core.translation import chat_request
from llm_core.translation.chat_request import JsonObject

TOOL_SEARCH_NAME = "tool_search"

CallType = Literal["function_call", "custom_tool_call", "tool_search_call"]

_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The tool's raw input."}},
    "required": ["input"],
    "additionalProperties": False,
}


class ToolIdentity(NamedTuple):
    call_type: CallType
    name: str
    namespace: str | None = None


class _InputFormat(Struct):
    type: Literal["text", "grammar"]
    syntax: str = ""
    definition: str = ""


class _Tool(Struct):
    type: str
    name: str = ""
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None
    format: _InputFormat | None = None
    execution: str | None = None
    tools: list[Raw] = []


class _FunctionChoice(Struct, tag="function", omit_defaults=True):
    name: str
    namespace: str | None = None


class _CustomChoice(_FunctionChoice, tag="custom"):
    pass


class _AllowedTools(Struct, tag="allowed_tools"):
    mode: Literal["auto", "required"]
    tools: list[_FunctionChoice | _CustomChoice]


ToolChoice = Literal["none", "auto", "required"] | _FunctionChoice | _CustomChoice | _AllowedTools


def get_function_name(name: str, namespace: str | None) -> str:
    return f"{namespace}__{name}" if namespace else name


class ToolSet:
    def __init__(self) -> None:
        self.identities: dict[str, ToolIdentity] = {}  # by function name
        self._functions: dict[str, JsonObject] = {}

    def add_tools(self, tools: Sequence[Raw], param: str) -> list[Raw]:
        """Add `tools`, and return those that the model is offered."""
        parsed = [parse_json(raw, _Tool, f"{param}[{index}]") for index, raw in enumerate(tools)]
        # Codex offers web search beside its own tools by default, and works without it.
        is_search_optional = any(tool.type == "function" for tool in parsed)
        offered = []
        for index, (raw, tool) in enumerate(zip(tools, parsed, strict=True)):
            if tool.type == "namespace":
                self._add_namespace(tool, f"{param}[{index}]")
            elif tool.type == "web_search" and is_search_optional:
                continue
            else:
                self._add_tool(tool, f"{param}[{index}]")
            offered.append(raw)
        return offered

    def build_chat_fields(self, choice: ToolChoice, *, allows_parallel_calls: bool) -> JsonObject:
        names = list(self._functions)
        chat_choice: str | JsonObject
        if isinstance(choice, str):
            chat_choice = choice
        elif isinstance(choice, _AllowedTools):
            names, chat_choice = [*dict.fromkeys(map(self._resolve, choice.tools))], choice.mode
        else:
            chat_choice = chat_request.build_named_tool_choice(self._resolve(choice))
        return chat_request.build_tool_fields(
            [self._functions[name] for name in names],
            chat_choice,
            allows_parallel_calls=allows_parallel_calls,
        )

    def _resolve(self, reference: _FunctionChoice) -> str:
        name = get_function_name(reference.name, reference.namespace)
        if name not in self._functions:
            message = f"tool_choice names {name[:100]!r}, which is not in tools"
            raise RequestError(message, param="tool_choice")
        return name

    def _add_namespace(self, namespace: _Tool, param: str) -> None:
        _validate_name(namespace.name, param)
        for index, raw in enumerate(namespace.tools):
            tool_param = f"{param}.tools[{index}]"
            # The namespace's description appears once in the prompt, with its first tool.
            preamble = None if index else namespace.description
            self._add_tool(parse_json(raw, _Tool, tool_param), tool_param, namespace.name, preamble)

    def _add_tool(
        self, tool: _Tool, param: str, namespace: str | None = None, preamble: str | None = None
    ) -> None:
        descriptions, parameters = [preamble, tool.description], tool.parameters
        if tool.type == "function":
            identity = ToolIdentity("function_call", tool.name, namespace)
        elif tool.type == "custom":
            identity = ToolIdentity("custom_tool_call", tool.name, namespace)
            parameters = _CUSTOM_PARAMETERS
            if (grammar := tool.format) and grammar.type == "grammar":
                descriptions += [f"The input must match this {grammar.syntax}:", grammar.definition]
        elif tool.type == "tool_search" and tool.execution == "client":
            identity = ToolIdentity("tool_search_call", TOOL_SEARCH_NAME)
        else:
            raise RequestError(
                f"{param} has the type {tool.type[:100]}, which is not supported; "
                "use a function or custom tool",
                param=param,
            )
        _validate_name(identity.name, param)
        name = get_function_name(identity.name, identity.namespace)
        if self.identities.setdefault(name, identity) != identity:
            raise RequestError(f"{param} has the name of another tool, {name}", param=param)
        self._functions[name] = chat_request.build_function_tool(
            name, descriptions, parameters, strict=tool.strict
        )


def _validate_name(name: str, param: str) -> None:
    if not 1 <= len(name) <= 128:
        raise RequestError(f"{param}.name must have 1 to 128 characters", param=f"{param}.name")
