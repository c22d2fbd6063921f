"""The `/v1/completions` endpoint."""

from collections.abc import Callable
from functools import partial

from llm_core.errors import RequestError
from llm_runtime.api import generation, logprobs, unsupported_fields
from llm_runtime.api.prompt_details import format_prompt_details
from llm_runtime.api.protocol import CompletionRequest, JsonObject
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
from llm_runtime.api.validation import split_prompts
from llm_runtime.engines.interface import EngineRequest
from llm_runtime.model.served_model import ServedModel
from llm_runtime.output_processing.detokenizer import IncrementalDetokenizer
from llm_runtime.output_processing.processor import (
    EchoOutputProcessor,
    OutputDelta,
    OutputProcessor,
)

_DEFAULT_MAX_TOKENS = 16  # OpenAI's default


def prepare_completion(model: ServedModel, data: bytes, cache_scope: str) -> ResponseGenerator:
    body = unsupported_fields.COMPLETIONS.parse_body(data, CompletionRequest)
    model.require_task("generate")
    name, adapter = model.resolve_name(body.model)
    _reject_unsupported_options(body)
    defaults, grammar = model.sampling_defaults[name], build_grammar(body)
    prompts = split_prompts(body.prompt, "prompt", choice_count=body.n or 1)
    echoes_text = bool(body.echo) and not body.return_token_ids  # as in vLLM
    requests, processors = [], []
    for prompt in prompts:
        token_ids = model.encode_prompt(prompt, "prompt", body.add_special_tokens)
        token_ids = truncate_prompt(model, body, token_ids, body.max_tokens)
        model.validate_prompt(token_ids, "prompt")
        for choice_index in range(body.n or 1):
            sampling = build_sampling_options(
                model,
                body,
                defaults,
                prompt_length=len(token_ids),
                # Engines compute prompt logprobs only while generating the first token.
                max_tokens=1 if body.echo and body.max_tokens == 0 else body.max_tokens,
                default_max_tokens=_DEFAULT_MAX_TOKENS,
                choice_index=choice_index,
                logprobs=body.logprobs,
                score_prompt=echoes_text and body.logprobs is not None,
            )
            requests.append(EngineRequest(token_ids, sampling, grammar=grammar, adapter=adapter))
            detokenizer = IncrementalDetokenizer(
                model.vocabulary,
                continues_text=not echoes_text,
                join_special_tokens=should_join_special_tokens(body, defaults),
                keep_special_tokens=should_keep_special_tokens(body, defaults),
            )
            stop_conditions = get_stop_strings(body), sampling.stop_token_ids
            create_processor: Callable[..., OutputProcessor] = (
                partial(
                    EchoOutputProcessor,
                    prompt=token_ids if echoes_text else [],
                    prompt_only=body.max_tokens == 0,
                )
                if body.echo
                else OutputProcessor
            )
            included_stops = get_included_stops(body, sampling, defaults)
            processors.append(
                create_processor(
                    detokenizer,
                    *stop_conditions,
                    min_tokens=sampling.min_tokens,
                    included_stops=included_stops,
                    repetition_detector=create_repetition_detector(body),
                )
            )

    formatter = _create_formatter(model, body, [request.token_ids for request in requests])
    return generation.create_response(
        model, generation.GenerationJob(body, name, formatter, requests, processors), cache_scope
    )


def _create_formatter(
    model: ServedModel, body: CompletionRequest, choice_prompts: list[list[int]]
) -> generation.ResponseFormatter:
    unsent_prompts = dict(enumerate(choice_prompts))

    def format_choice(index: int, delta: OutputDelta) -> JsonObject:
        formatted_logprobs = None
        if body.logprobs is not None:
            formatted_logprobs = logprobs.format_completion_logprobs(
                model.vocabulary,
                delta.logprob_tokens,
                None if body.logprob_token_ids else body.logprobs,
                as_token_ids=bool(body.return_tokens_as_token_ids),
            )
        choice: JsonObject = {
            "index": index,
            "text": delta.content,
            "logprobs": formatted_logprobs,
            "finish_reason": delta.finish_reason,
        }
        if delta.finish_reason and (stop_reason := generation.get_stop_reason(body, delta)):
            choice["stop_reason"] = stop_reason
        if body.return_token_ids:
            choice["token_ids"] = delta.token_ids
        if index in unsent_prompts:
            choice |= format_prompt_details(
                model.vocabulary, body, unsent_prompts.pop(index), delta
            )
        return choice

    return generation.ResponseFormatter(
        "cmpl", "text_completion", "text_completion", format_choice, format_choice
    )


def _reject_unsupported_options(body: CompletionRequest) -> None:
    if body.suffix:
        raise RequestError("suffix is not supported; put it in the prompt", param="suffix")
    if body.best_of not in (None, body.n or 1):
        raise RequestError("best_of is not supported; use n and logprobs", param="best_of")
