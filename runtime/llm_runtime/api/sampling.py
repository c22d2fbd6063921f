"""Converts a request's generation fields to `SamplingOptions` and stop conditions."""

from msgspec import UNSET, UnsetType

from llm_core.errors import RequestError
from llm_runtime.api.protocol import GenerationRequest
from llm_runtime.api.token_filter import build_token_filter
from llm_runtime.engines.interface import SamplingOptions
from llm_runtime.model.sampling_defaults import SamplingDefaults
from llm_runtime.model.served_model import ServedModel
from llm_runtime.output_processing.repetition import RepetitionDetector
from llm_runtime.prompts.text_pairs import truncate

_MIN_TEMPERATURE = 0.01  # dividing logits by less can overflow


def build_sampling_options(
    model: ServedModel,
    body: GenerationRequest,
    defaults: SamplingDefaults,
    *,
    prompt_length: int,
    max_tokens: float | None,
    default_max_tokens: int | None = None,
    choice_index: int,
    logprobs: int | None,
    score_prompt: bool = False,
) -> SamplingOptions:
    """Validate the sampling fields of `body`, and fill the omitted ones from `defaults`."""
    context_length = model.engine_info.context_length
    model.validate_token_ids(list(body.logit_bias or ()), "logit_bias")
    model.validate_token_ids(body.stop_token_ids or [], "stop_token_ids")
    model.validate_token_ids(body.logprob_token_ids or [], "logprob_token_ids")
    if body.logprob_token_ids and logprobs is None:
        raise RequestError("logprob_token_ids needs logprobs to be set", param="logprob_token_ids")
    if body.prompt_logprobs and body.stream:
        raise RequestError("prompt_logprobs needs stream to be false", param="prompt_logprobs")
    if body.returns_prompt_logprobs:
        # Engines take one count for the prompt and the completion. Formatting truncates each.
        score_prompt, logprobs = True, max(logprobs or 0, body.prompt_logprobs or 0)
    min_tokens = body.min_tokens or 0
    if max_tokens and 0 < max_tokens < min_tokens:
        message = f"min_tokens is {min_tokens}, more than max_tokens of {max_tokens:.0f}"
        raise RequestError(message, param="min_tokens")
    default_max_tokens = max(
        defaults.max_new_tokens or default_max_tokens or context_length, min_tokens
    )
    max_tokens = min(
        _resolve_max_tokens(max_tokens, context_length) or default_max_tokens,
        context_length - prompt_length,
    )
    model_stop_ids = frozenset() if body.ignore_eos else model.prompt_builder.stop_token_ids
    stop_token_ids = tuple(sorted(model_stop_ids.union(body.stop_token_ids or ())))
    temperature = _get_or_default(body.temperature, defaults.temperature)
    seed = model.files.settings.seed if body.seed is None else body.seed
    top_k = _get_or_default(body.top_k, defaults.top_k)
    return SamplingOptions(
        max_tokens=max_tokens,
        min_tokens=min(min_tokens, max_tokens),
        temperature=temperature if temperature >= _MIN_TEMPERATURE else 0.0,
        top_p=_get_or_default(body.top_p, defaults.top_p),
        min_p=_get_or_default(body.min_p, defaults.min_p),
        top_k=top_k if 0 < top_k < model.engine_info.vocabulary_size else 0,
        presence_penalty=_get_or_default(body.presence_penalty, defaults.presence_penalty),
        frequency_penalty=_get_or_default(body.frequency_penalty, defaults.frequency_penalty),
        repetition_penalty=_get_or_default(body.repetition_penalty, defaults.repetition_penalty),
        seed=None if seed is None else (seed + choice_index) % 2**63,
        logit_bias=body.logit_bias or None,
        stop_token_ids=stop_token_ids,
        logprobs=logprobs,
        score_prompt=score_prompt,
        token_filter=build_token_filter(model, body, stop_token_ids if min_tokens else ()),
        thinking_token_budget=_resolve_thinking_budget(model, body.thinking_token_budget),
        thinking_budget_hint=_resolve_thinking_hint(body.thinking_budget_hint, max_tokens),
        logprob_token_ids=list(dict.fromkeys(body.logprob_token_ids or ())) or UNSET,
        watermarking=False if body.watermarking is False else UNSET,
    )


def create_repetition_detector(body: GenerationRequest) -> RepetitionDetector | None:
    if (options := body.repetition_detection) is None:
        return None
    param = "repetition_detection"
    if options.min_pattern_size > options.max_pattern_size:
        raise RequestError(
            f"{param}.min_pattern_size is {options.min_pattern_size}, "
            f"more than max_pattern_size of {options.max_pattern_size}",
            param=f"{param}.min_pattern_size",
        )
    if not options.max_pattern_size:
        return None
    if options.min_count < 2:
        message = f"{param}.min_count is {options.min_count}; it must be at least 2"
        raise RequestError(message, param=f"{param}.min_count")
    return RepetitionDetector(options.min_pattern_size, options.max_pattern_size, options.min_count)


def truncate_prompt(
    model: ServedModel, body: GenerationRequest, token_ids: list[int], max_tokens: float | None
) -> list[int]:
    """Apply `truncate_prompt_tokens`. At -1, it leaves enough of the context for `max_tokens`."""
    if (limit := body.truncate_prompt_tokens) is None:
        return token_ids
    if limit == 0:
        raise RequestError("truncate_prompt_tokens cannot be 0", param="truncate_prompt_tokens")
    context_length = model.engine_info.context_length
    if limit == -1:
        reserved_count = _resolve_max_tokens(max_tokens, context_length) or 0
        limit = context_length - reserved_count or context_length
    return truncate(token_ids, min(limit, context_length - 1), body.truncation_side or "left")


def get_stop_strings(body: GenerationRequest) -> list[str]:
    return [body.stop] if isinstance(body.stop, str) else body.stop or []


def get_included_stops(
    body: GenerationRequest, sampling: SamplingOptions, defaults: SamplingDefaults
) -> set[str | int]:
    """Return the stop strings and stop token ids that stay in the completion's text."""
    if not body.include_stop_str_in_output:
        return set()
    token_ids = (
        sampling.stop_token_ids
        if should_keep_special_tokens(body, defaults)
        else body.stop_token_ids
    )
    return {*get_stop_strings(body), *(token_ids or ())}


def should_keep_special_tokens(body: GenerationRequest, defaults: SamplingDefaults) -> bool:
    return not _get_or_default(body.skip_special_tokens, defaults.skip_special_tokens)


def should_join_special_tokens(body: GenerationRequest, defaults: SamplingDefaults) -> bool:
    is_requested = body.spaces_between_special_tokens is False
    return is_requested and should_keep_special_tokens(body, defaults)


def _resolve_thinking_budget(model: ServedModel, budget: int | None) -> int | UnsetType:
    if budget is None or budget == -1:
        return UNSET
    if model.engine_info.supports_thinking_budget:
        return min(budget, model.engine_info.context_length)
    param = "thinking_token_budget"
    if model.files.settings.engine == "deepspeed":
        raise RequestError(f"{param} needs the angel-vllm image", param=param)
    raise RequestError(
        f"the tokens that delimit the reasoning of {model.files.name} are unknown; "
        f"remove {param}, or serve the model with -- --reasoning-parser NAME",
        param=param,
    )


def _resolve_thinking_hint(budget: int | None, max_tokens: int) -> int | UnsetType:
    return budget if budget is not None and 0 <= budget < max_tokens else UNSET


def _resolve_max_tokens(max_tokens: float | None, context_length: int) -> int | None:
    """Return the limit, at most `context_length`, or None if the request leaves it unset."""
    if not max_tokens:
        return None
    if not 0 < max_tokens < context_length:
        return context_length
    if max_tokens % 1:
        raise RequestError(f"max_tokens is {max_tokens}, not an integer", param="max_tokens")
    return int(max_tokens)


def _get_or_default[T](requested: T | None, default: T) -> T:
    return default if requested is None else requested
