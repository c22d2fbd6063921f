"""Samples one request's tokens, with its own sampling options and random generator."""

import math
import secrets
from collections import Counter
from collections.abc import Sequence

import torch
import transformers

from llm_runtime.engines.interface import SamplingOptions, TokenFilter, TokenLogprobs
from llm_runtime.quantization.int8 import Tensor

_SMALLEST_NORMAL_FLOAT32 = torch.finfo(torch.float32).tiny
_LOGPROB_CHUNK_ROWS = 32  # a row is as long as the vocabulary


class Sampler:
    def __init__(self, sampling: SamplingOptions, prompt: list[int], device: str) -> None:
        self._sampling = sampling
        self._device = device
        self._prompt_token_ids = set(prompt) if sampling.repetition_penalty != 1 else set()
        self._output_token_counts: Counter[int] = Counter()
        self._output_token_ids: list[int] = []
        self._logit_bias = (
            self._to_sparse_tensors(sampling.logit_bias) if sampling.logit_bias else None
        )
        self._warpers = _build_warpers(sampling)
        self._generator = None
        self._skipped_draw_count = 0
        if sampling.temperature:
            seed = secrets.randbits(63) if sampling.seed is None else sampling.seed
            self._generator = torch.Generator(device).manual_seed(seed)

    def restore_output(self, token_ids: list[int]) -> None:
        """Enter the state that sampling `token_ids` would have produced."""
        self._output_token_counts.update(token_ids)
        self._output_token_ids += token_ids
        if self._sampling.seed is not None:
            self._skipped_draw_count = len(token_ids)  # a draw's size is known only from logits

    def sample_token(self, logits: Tensor) -> int:
        """Sample the next token from one row of `logits`.

        Each call consumes the same amount of randomness, so seeded output does not depend on
        drafts.
        """
        logits = self._apply_penalties(logits.float()[None])
        if self._generator is not None:
            for warp in self._warpers:
                logits = warp(None, logits)
            # Gumbel-max sampling. Unlike a search of cumulative probabilities, it is insensitive to
            # the rounding differences between batches.
            for _ in range(self._skipped_draw_count + 1):
                noise = torch.rand(logits.shape, generator=self._generator, device=self._device)
            self._skipped_draw_count = 0
            logits = logits - noise.clamp_min_(_SMALLEST_NORMAL_FLOAT32).log_().neg_().log_()
        token = int(logits.argmax())
        self._output_token_counts[token] += 1
        self._output_token_ids.append(token)
        return token

    def _apply_penalties(self, logits: Tensor) -> Tensor:
        sampling = self._sampling
        if self._logit_bias:
            logits = logits.index_add(1, *self._logit_bias)
        if sampling.token_filter:
            logits = self._apply_token_filter(logits, sampling.token_filter)
        if sampling.min_tokens and self._output_token_counts.total() < sampling.min_tokens:
            stop_ids = torch.tensor(sampling.stop_token_ids, dtype=torch.long, device=self._device)
            logits = logits.index_fill(1, stop_ids[stop_ids < logits.shape[1]], -math.inf)
        if sampling.repetition_penalty != 1:
            seen_token_ids = torch.tensor(
                [[*self._prompt_token_ids, *self._output_token_counts]], device=self._device
            )
            penalize = transformers.RepetitionPenaltyLogitsProcessor(
                float(sampling.repetition_penalty)
            )
            logits = penalize(seen_token_ids, logits)
        if self._output_token_counts and (sampling.presence_penalty or sampling.frequency_penalty):
            penalties = {
                token: -sampling.presence_penalty - sampling.frequency_penalty * count
                for token, count in self._output_token_counts.items()
            }
            logits = logits.index_add(1, *self._to_sparse_tensors(penalties))
        return logits

    def _apply_token_filter(self, logits: Tensor, token_filter: TokenFilter) -> Tensor:
        is_masked = torch.full_like(logits[0], bool(token_filter.allowed_ids), dtype=torch.bool)
        is_masked[token_filter.allowed_ids] = False
        banned_ids = [
            last_id
            for *prefix, last_id in token_filter.banned_sequences
            if not prefix or self._output_token_ids[-len(prefix) :] == prefix
        ]
        is_masked[banned_ids] = True
        return logits.masked_fill(is_masked, -math.inf)

    def _to_sparse_tensors(self, values: dict[int, float]) -> tuple[Tensor, Tensor]:
        return (
            torch.tensor(list(values), device=self._device),
            torch.tensor([list(values.values())], dtype=torch.float32, device=self._device),
        )


def is_finite(logits: Tensor) -> bool:
    """Return whether each row's maximum is finite. Models use -inf to mask single tokens."""
    return all(map(math.isfinite, logits.amax(-1).tolist()))


def compute_logprobs(
    logits: Tensor, token_ids: list[int], top_logprob_count: int, requested_ids: Sequence[int] = ()
) -> list[TokenLogprobs]:
    """Return the logprobs of `token_ids` and the top tokens, before penalties and temperature.

    `requested_ids`, if any, replace the top tokens.
    """
    results = []
    for start in range(0, len(token_ids), _LOGPROB_CHUNK_ROWS):
        tokens = token_ids[start : start + _LOGPROB_CHUNK_ROWS]
        logprobs = logits[start : start + len(tokens)].float().log_softmax(-1)
        token_logprobs = logprobs[range(len(tokens)), tokens]
        ranks = (logprobs >= token_logprobs[:, None]).sum(-1).tolist()
        if requested_ids:
            values, ids = logprobs[:, list(requested_ids)].tolist(), [requested_ids] * len(tokens)
        else:
            values, ids = (part.tolist() for part in logprobs.topk(top_logprob_count))
        results += [
            TokenLogprobs(logprob, list(zip(*top, strict=True)), rank)
            for logprob, rank, *top in zip(token_logprobs.tolist(), ranks, ids, values, strict=True)
        ]
    return results


def _build_warpers(sampling: SamplingOptions) -> list[transformers.LogitsProcessor]:
    if not sampling.temperature:
        return []
    warpers = [transformers.TemperatureLogitsWarper(float(sampling.temperature))]
    if sampling.min_p:
        warpers.append(transformers.MinPLogitsWarper(sampling.min_p))
    if sampling.top_k:
        warpers.append(transformers.TopKLogitsWarper(sampling.top_k))
    if sampling.top_p < 1:
        warpers.append(transformers.TopPLogitsWarper(sampling.top_p))
    return warpers
