"""vLLM's tool-call and reasoning parsers behind the engine interface."""

import copy
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser.parser_manager import ParserManager
from vllm.sampling_params import StructuredOutputsParams
from vllm.tokenizers.hf import get_cached_tokenizer

from llm_core.errors import ModelError, RequestError
from llm_runtime.engines.interface import Grammar, OutputParser, ParsedOutput, ToolCallDelta
from llm_runtime.engines.vllm.parser_selection import ParserNames

# Parsers quote the completion in their warnings, and completions must never be logged.
for _name in ("vllm.parser", "vllm.reasoning", "vllm.tool_parsers"):
    logging.getLogger(_name).setLevel(logging.CRITICAL + 1)


class VllmParserFactory:
    def __init__(self, parser_names: ParserNames, tokenizer: Any) -> None:
        self.supports_tool_calls = parser_names.tool_call_parser is not None
        self._supports_reasoning = parser_names.reasoning_parser is not None
        # Parsers look tokens up for every request; vLLM's wrapper makes that cheap.
        self._tokenizer = get_cached_tokenizer(copy.deepcopy(tokenizer))
        self._request_type = ChatCompletionRequest
        parser_type: Callable[..., Any] = partial(
            ParserManager.get_parser,
            parser_names.tool_call_parser,
            parser_names.reasoning_parser,
            self.supports_tool_calls,
            tokenizer=self._tokenizer,
        )
        try:
            self._default_parser_type = parser_type()
            # With a response schema, tool calls need their own grammar, or the schema excludes
            # them.
            self._strict_parser_type = parser_type(tool_strict_level="function")
        except Exception as error:
            raise ModelError(
                f"the output parsers do not support this model: {error}; select others with "
                "-- --tool-call-parser NAME --reasoning-parser NAME"
            ) from None

    def create_parser(
        self, body: Mapping[str, Any], prompt: Sequence[int], grammar: Grammar | None
    ) -> OutputParser | None:
        if not self._supports_reasoning and not body.get("tools"):
            return None
        try:
            request = self._request_type.model_validate(dict(body))
            if grammar:
                constraint: dict[str, Any] = {grammar.kind: grammar.source}
                request.structured_outputs = StructuredOutputsParams(**constraint)
            create_vllm_parser = partial(
                self._strict_parser_type if grammar else self._default_parser_type,
                self._tokenizer,
                request.tools,
                chat_template_kwargs=request.chat_template_kwargs,
            )
            parser = _VllmOutputParser(
                create_vllm_parser, request, list(prompt), grammar.param if grammar else "tools"
            )
        except Exception as error:  # each parser raises its own exception types
            raise RequestError(f"the tools cannot be used: {error}", param="tools") from None
        is_auto_tool_choice = body.get("tool_choice") == "auto"
        if is_auto_tool_choice and parser.grammar and parser.grammar.kind == "json":
            param = grammar.param if grammar else "response_format"
            message = f"this model cannot choose between tools and {param}; send one of them"
            raise RequestError(message, param=param)
        return parser


class _VllmOutputParser:
    def __init__(
        self, create_vllm_parser: Callable[[], Any], request: Any, prompt: list[int], param: str
    ) -> None:
        self._create_vllm_parser = create_vllm_parser
        self._parser = parser = create_vllm_parser()
        self._request = request = parser.adjust_request(request)
        self._prompt = prompt
        self._input_texts: list[str] = []
        self._emitted_output = ParsedOutput()
        self.needs_special_tokens = not request.skip_special_tokens
        is_reasoning = parser.reasoning_parser is not None and not parser.is_reasoning_end(prompt)
        self.grammar = _convert_structured_outputs(
            request.structured_outputs, param, after_reasoning=is_reasoning
        )

    def feed(self, text: str, token_ids: list[int], *, is_last: bool) -> ParsedOutput:
        self._input_texts.append(text)
        parsed = ParsedOutput()
        delta = self._parser.parse_delta(
            text, token_ids, self._request, self._prompt, finished=is_last
        )
        if delta is not None:
            parsed.content, parsed.reasoning = delta.content or "", delta.reasoning or ""
            parsed.tool_calls = [
                ToolCallDelta(
                    call.index, call.id, call.function.name, call.function.arguments or ""
                )
                for call in delta.tool_calls or ()
                if call.function and (call.index == 0 or self._request.parallel_tool_calls)
            ]
        self._emitted_output.extend(parsed)
        if is_last and self._request.tools and not self._emitted_output.tool_calls:
            parsed.content += self._get_withheld_content()
        return parsed

    def _get_withheld_content(self) -> str:
        """Return the text that the parser buffered as a possible tool call, and never emitted."""
        text = "".join(self._input_texts)
        if self._emitted_output.reasoning:
            text = self._create_vllm_parser().extract_reasoning(text, self._request)[1] or ""
        offset = text.find(self._emitted_output.content)
        return text[offset + len(self._emitted_output.content) :] if offset >= 0 else ""


def _convert_structured_outputs(
    constraint: Any, param: str, *, after_reasoning: bool
) -> Grammar | None:
    if constraint is None:
        return None
    if constraint.structural_tag:
        tag = json.loads(constraint.structural_tag, object_hook=_limit_whitespace)
        return Grammar("structural_tag", json.dumps(tag), after_reasoning, "tools")
    if constraint.regex:
        return Grammar("regex", constraint.regex, after_reasoning, param)
    if constraint.grammar:
        return Grammar("grammar", constraint.grammar, after_reasoning, param)
    if constraint.json is None:
        raise ValueError("the model's parser requires an unsupported grammar type")
    schema = constraint.json
    source = schema if isinstance(schema, str) else json.dumps(schema)
    return Grammar("json", source, after_reasoning, param)


def _limit_whitespace(node: dict[str, Any]) -> dict[str, Any]:
    """Limit whitespace in tool arguments, which `disable_any_whitespace` does not cover."""
    is_arguments = node.get("type") == "json_schema" and "max_whitespace_cnt" in node
    return node | {"max_whitespace_cnt": 2} if is_arguments else node
