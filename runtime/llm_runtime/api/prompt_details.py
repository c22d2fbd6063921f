"""Formats the response fields that describe the prompt: its token ids and their logprobs."""

from llm_runtime.api.logprobs import format_prompt_logprobs
from llm_runtime.api.protocol import GenerationRequest, JsonObject
from llm_runtime.output_processing.detokenizer import Vocabulary
from llm_runtime.output_processing.processor import OutputDelta


def format_prompt_details(
    vocabulary: Vocabulary, body: GenerationRequest, prompt: list[int], first_delta: OutputDelta
) -> JsonObject:
    details: JsonObject = {}
    if body.return_token_ids:
        details["prompt_token_ids"] = prompt
    if body.returns_prompt_logprobs:
        details["prompt_logprobs"] = format_prompt_logprobs(
            vocabulary, prompt, first_delta.prompt_logprobs or [], body.prompt_logprobs or 0
        )
    return details
