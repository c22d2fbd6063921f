"""The `/v1/chat/completions` endpoint."""

from functools import partial

import msgspec

from llm_core.errors import RequestError
from llm_core.openai.protocol import TextPart
from llm_core.translation.writer import ResponseWriter
from llm_runtime.api import generation, logprobs, unsupported_fields
from llm_runtime.api.chat_rendering import RenderedChat, render_chat
from llm_runtime.api.prompt_details import format_prompt_details
from llm_runtime.api.protocol import ChatCompletionRequest, JsonObject, NamedTool
from llm_runtime.api.request_handler import ResponseGenerator
from llm_runtime.api.sampling import (
    build_sampling_options,
    create_repetition_detector,
    get_included_stops,
    get_stop_strings,
    should_join_special_tokens,
    should_keep_special_tokens,
    truncate_prompt,
)
from llm_runtime.api.structured_outputs import build_grammar
from llm_runtime.engines.interface import EngineRequest, Grammar, OutputParser, ToolCallDelta
from llm_runtime.model.served_model import ServedModel
from llm_runtime.output_processing.detokenizer import IncrementalDetokenizer
from llm_runtime.output_processing.processor import OutputDelta, OutputProcessor


def prepare_chat_completion(
    model: ServedModel, data: bytes, cache_scope: str, writer: ResponseWriter | None = None
) -> ResponseGenerator:
    """Prepare a chat request. With a `writer`, the response is in that writer's protocol."""
    body = unsupported_fields.CHAT.parse_body(data, ChatCompletionRequest)
    model.require_task("generate")
    name, adapter = model.resolve_name(body.model)
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true", param="top_logprobs")
    rendered_chat = render_chat(model, body)
    if rendered_chat.image_urls:
        _reject_prompt_token_fields(body)
    max_tokens = body.max_completion_tokens or body.max_tokens
    token_ids = truncate_prompt(model, body, rendered_chat.prompt.token_ids, max_tokens)
    model.validate_prompt(token_ids, "messages")
    _validate_tool_choice(model, body, rendered_chat)

    defaults, grammar = model.sampling_defaults[name], build_grammar(body)
    if grammar and grammar.kind != "json" and rendered_chat.tools:
        message = f"{grammar.param} cannot be combined with tools; send one of them"
        raise RequestError(message, param=grammar.param)
    all_stop_strings = [
        *get_stop_strings(body),
        *(() if body.ignore_eos else model.prompt_builder.stop_strings),
    ]
    requests, processors = [], []
    for choice_index in range(body.n or 1):
        sampling = build_sampling_options(
            model,
            body,
            defaults,
            prompt_length=len(token_ids),
            max_tokens=max_tokens,
            choice_index=choice_index,
            logprobs=(body.top_logprobs or 0) if body.logprobs else None,
        )
        parser = _create_output_parser(model, body, rendered_chat, grammar)
        detokenizer = IncrementalDetokenizer(
            model.vocabulary,
            continues_text=body.continue_final_message
            or model.prompt_builder.template_name == "generate",
            join_special_tokens=should_join_special_tokens(body, defaults),
            keep_special_tokens=should_keep_special_tokens(body, defaults)
            or bool(parser and parser.needs_special_tokens),
        )
        effective_grammar = parser.grammar if parser else grammar
        requests.append(
            EngineRequest(token_ids, sampling, grammar=effective_grammar, adapter=adapter)
        )
        processors.append(
            OutputProcessor(
                detokenizer,
                all_stop_strings,
                sampling.stop_token_ids,
                parser,
                min_tokens=sampling.min_tokens,
                included_stops=get_included_stops(body, sampling, defaults),
                repetition_detector=create_repetition_detector(body),
            )
        )
    formatter = _create_formatter(model, body, token_ids)
    return generation.create_response(
        model,
        generation.GenerationJob(
            body, name, formatter, requests, processors, rendered_chat.image_urls, writer
        ),
        cache_scope,
    )


def _reject_prompt_token_fields(body: ChatCompletionRequest) -> None:
    """Reject the fields that need the final prompt, since only the engine expands image tokens."""
    for param, is_set in (
        ("truncate_prompt_tokens", body.truncate_prompt_tokens is not None),
        ("prompt_logprobs", body.returns_prompt_logprobs),
        ("return_token_ids", body.return_token_ids),
    ):
        if is_set:
            raise RequestError(f"{param} cannot be combined with images", param=param)


def _validate_tool_choice(
    model: ServedModel, body: ChatCompletionRequest, rendered_chat: RenderedChat
) -> None:
    names = [tool["function"]["name"] for tool in rendered_chat.tools]
    if body.tool_choice == "required" and not names:
        raise RequestError('tool_choice is "required", but tools is empty', param="tool_choice")
    if isinstance(body.tool_choice, NamedTool) and body.tool_choice.function.name not in names:
        raise RequestError("tool_choice names a function that is not in tools", param="tool_choice")
    if names and not (model.parser_factory and model.parser_factory.supports_tool_calls):
        if model.files.settings.engine == "deepspeed":
            raise RequestError("tool calls need the angel-vllm image", param="tools")
        raise RequestError(
            f"the tool call format of {model.files.name} is unknown; "
            "serve it with -- --tool-call-parser NAME",
            param="tools",
        )


def _create_output_parser(
    model: ServedModel,
    body: ChatCompletionRequest,
    rendered_chat: RenderedChat,
    grammar: Grammar | None,
) -> OutputParser | None:
    if model.parser_factory is None:
        return None
    fields: JsonObject = {"messages": [], "chat_template_kwargs": rendered_chat.template_kwargs}
    if body.continue_final_message:
        fields |= {"continue_final_message": True, "add_generation_prompt": False}
    if rendered_chat.tools:
        fields["tools"] = rendered_chat.tools
        fields["tool_choice"] = msgspec.to_builtins(body.tool_choice or "auto")
        fields["parallel_tool_calls"] = body.parallel_tool_calls is not False
    return model.parser_factory.create_parser(fields, rendered_chat.prompt.token_ids, grammar)


def _get_echoed_text(body: ChatCompletionRequest) -> str:
    """Return the last message's text, unless the response starts another role's turn."""
    message = body.messages[-1]
    has_generation_prompt = not (body.continue_final_message or body.add_generation_prompt is False)
    if has_generation_prompt and message.role != "assistant":
        return ""
    parts = message.content if isinstance(message.content, list) else [message.content]
    texts = (part.text if isinstance(part, TextPart) else part for part in parts)
    return "\n".join(text for text in texts if isinstance(text, str))


def _create_formatter(
    model: ServedModel, body: ChatCompletionRequest, prompt: list[int]
) -> generation.ResponseFormatter:
    started_choices: set[int] = set()
    echoed_text = _get_echoed_text(body) if body.echo else ""

    def format_choice(index: int, delta: OutputDelta, key: str, message: JsonObject) -> JsonObject:
        if delta.reasoning and body.include_reasoning is not False:
            # Clients differ in which of the two field names they read.
            message["reasoning_content"] = message["reasoning"] = delta.reasoning
        if delta.tool_calls:
            message["tool_calls"] = [
                _format_tool_call(call, key == "delta") for call in delta.tool_calls
            ]
        formatted_logprobs = None
        if body.logprobs:
            formatted_logprobs = logprobs.format_chat_logprobs(
                model.vocabulary,
                delta.logprob_tokens,
                None if body.logprob_token_ids else body.top_logprobs or 0,
                as_token_ids=bool(body.return_tokens_as_token_ids),
            )
        choice: JsonObject = {
            "index": index,
            key: message,
            "logprobs": formatted_logprobs,
            "finish_reason": delta.finish_reason,
        }
        if delta.finish_reason and (stop_reason := generation.get_stop_reason(body, delta)):
            choice["stop_reason"] = stop_reason
        if body.return_token_ids:
            reveals_reasoning = body.include_reasoning is False and model.parser_factory
            choice["token_ids"] = None if reveals_reasoning else delta.token_ids
        return choice

    def format_full_choice(index: int, delta: OutputDelta) -> JsonObject:
        text = echoed_text + delta.content
        content = None if delta.tool_calls and not text else text
        message = {"role": "assistant", "content": content, "refusal": None}
        return format_choice(index, delta, "message", message)

    def format_chunk_choice(index: int, delta: OutputDelta) -> JsonObject:
        if index in started_choices:
            return format_choice(index, delta, "delta", {"content": delta.content})
        started_choices.add(index)
        message = {"role": "assistant", "content": echoed_text + delta.content}
        return format_choice(index, delta, "delta", message)

    return generation.ResponseFormatter(
        "chatcmpl",
        "chat.completion",
        "chat.completion.chunk",
        format_full_choice,
        format_chunk_choice,
        partial(format_prompt_details, model.vocabulary, body, prompt),
    )


def _format_tool_call(call: ToolCallDelta, is_streaming: bool) -> JsonObject:
    index_field = {"index": call.index} if is_streaming else {}
    if is_streaming and call.name is None:
        return {**index_field, "function": {"arguments": call.arguments}}
    function = {"name": call.name or "", "arguments": call.arguments}
    return {
        **index_field,
        "id": call.id or f"call-{call.index}",
        "type": "function",
        "function": function,
    }
