"""Converts a request's structured output fields to the one grammar that the engine enforces."""

import json
from collections.abc import Iterator

import msgspec

from llm_core.errors import RequestError
from llm_core.openai.parsing import parse_json
from llm_runtime.api.protocol import (
    RAW_NULL,
    GenerationRequest,
    JsonObject,
    ResponseFormat,
    StructuredOutputs,
)
from llm_runtime.api.validation import parse_free_form_json, validate_json_size
from llm_runtime.engines.interface import Grammar

_ANY_OBJECT_SCHEMA = '{"type":"object"}'


def build_grammar(body: GenerationRequest) -> Grammar | None:
    guided_options = StructuredOutputs(
        json=body.guided_json,
        regex=body.guided_regex,
        choice=body.guided_choice,
        grammar=body.guided_grammar,
    )
    grammars = [
        *_convert_response_format(body.response_format),
        *_convert_options(body.structured_outputs or StructuredOutputs(), "structured_outputs."),
        *_convert_options(guided_options, "guided_"),
        *_convert_options(StructuredOutputs(structural_tag=body.structural_tag), ""),
    ]
    for other in grammars[1:]:
        if (other.kind, other.source) != (grammars[0].kind, grammars[0].source):
            message = f"{other.param} conflicts with {grammars[0].param}; send one of them"
            raise RequestError(message, param=other.param)
    return grammars[0] if grammars else None


def _convert_response_format(response_format: ResponseFormat | None) -> Iterator[Grammar]:
    if response_format is None or response_format.type == "text":
        return
    if response_format.type == "json_object":
        yield Grammar("json", _ANY_OBJECT_SCHEMA)
        return
    if response_format.type == "structural_tag":
        members = msgspec.structs.asdict(response_format).items()
        tag = {name: value for name, value in members if value not in (None, RAW_NULL)}
        source = _normalize_schema(msgspec.Raw(msgspec.json.encode(tag)), "response_format")
        yield Grammar("structural_tag", source)
        return
    param = "response_format.json_schema"
    if response_format.json_schema is None:
        raise RequestError(f"{param} is missing", param=param)
    yield Grammar("json", _normalize_schema(response_format.json_schema.schema, f"{param}.schema"))


def _convert_options(options: StructuredOutputs, prefix: str) -> Iterator[Grammar]:
    if options.structural_tag:
        param = f"{prefix}structural_tag"
        yield Grammar(
            "structural_tag", _normalize_schema(options.structural_tag, param), param=param
        )
    if options.json != RAW_NULL:
        param = f"{prefix}json"
        is_string = bytes(options.json)[:1] == b'"'  # vLLM also takes a serialized schema
        schema = parse_json(options.json, str, param) if is_string else options.json
        yield Grammar("json", _normalize_schema(schema, param), param=param)
    if options.json_object:
        yield Grammar("json", _ANY_OBJECT_SCHEMA, param=f"{prefix}json_object")
    if options.regex:
        param = f"{prefix}regex"
        if "\0" in options.regex:
            raise RequestError(f"{param} contains a NUL character", param=param)
        yield Grammar("regex", options.regex, param=param)
    if options.choice:
        param = f"{prefix}choice"
        # A JSON string is also an EBNF literal.
        source = "root ::= " + " | ".join(
            json.dumps(choice, ensure_ascii=False) for choice in options.choice
        )
        validate_json_size(source, param)
        yield Grammar("grammar", source, param=param)
    if options.grammar:
        yield Grammar("grammar", options.grammar, param=f"{prefix}grammar")


def _normalize_schema(data: str | msgspec.Raw, param: str) -> str:
    return msgspec.json.encode(parse_free_form_json(data, JsonObject, param)).decode()
