"""Rejects the fields that beam search cannot apply. vLLM silently ignores most of them."""

from llm_core.errors import RequestError
from llm_runtime.api.protocol import GenerationRequest
from llm_runtime.engines.beam_search import MAX_BEAM_WIDTH
from llm_runtime.engines.interface import MAX_LOGPROB_TOKEN_IDS
from llm_runtime.model.served_model import ServedModel

_BAN_BIAS = -100


def validate_beam_search(model: ServedModel, body: GenerationRequest) -> None:
    if model.prompt_builder.is_encoder_decoder:  # its completion does not continue its prompt
        message = "an encoder-decoder text model does not support use_beam_search"
        raise RequestError(message, param="use_beam_search")
    if (width := body.n or 1) > MAX_BEAM_WIDTH:
        message = f"n is {width}; with use_beam_search, the limit is {MAX_BEAM_WIDTH}"
        raise RequestError(message, param="n")
    if (id_count := len(body.allowed_token_ids or ())) > MAX_LOGPROB_TOKEN_IDS:
        raise RequestError(
            f"allowed_token_ids has {id_count} ids; "
            f"with use_beam_search, the limit is {MAX_LOGPROB_TOKEN_IDS}",
            param="allowed_token_ids",
        )
    if any(bias != _BAN_BIAS for bias in (body.logit_bias or {}).values()):
        message = f"with use_beam_search, each value in logit_bias must be {_BAN_BIAS}"
        raise RequestError(message, param="logit_bias")
    _reject_set_fields(
        bad_words=body.bad_words,
        logprob_token_ids=body.logprob_token_ids,
        thinking_token_budget=body.thinking_token_budget not in (None, -1),
    )
    reject_penalties(body.presence_penalty, body.frequency_penalty, body.repetition_penalty)


def reject_penalties(
    presence: float | None, frequency: float | None, repetition: float | None
) -> None:
    _reject_set_fields(
        presence_penalty=presence,
        frequency_penalty=frequency,
        repetition_penalty=repetition not in (None, 1),
    )


def _reject_set_fields(**values: object) -> None:
    for param, value in values.items():
        if value:
            raise RequestError(f"{param} cannot be combined with use_beam_search", param=param)
