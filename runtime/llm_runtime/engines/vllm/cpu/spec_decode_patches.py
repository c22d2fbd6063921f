"""Patches for speculative decoding in vLLM 0.32.

0.32 cannot apply `logit_bias` and `min_p` to draft tokens, so it disables both for the whole
engine. The first two patches enable them again: they work for a request without drafts, and the
scheduler drafts nothing for such requests. 0.36 applies both to draft tokens.

`patch_rejection_sampler` fixes three bugs in draft verification, in code that 0.36 has removed.
"""

import copy
from itertools import accumulate, pairwise
from typing import Any

from vllm import SamplingParams
from vllm.v1.sample import rejection_sampler
from vllm.v1.sample.logits_processor import build_logitsprocs
from vllm.v1.worker import gpu_model_runner


def patch_request_validation() -> None:
    """Accept `logit_bias` and `min_p`. Call this in the process that validates requests."""
    SamplingParams._validate_spec_decode = lambda *_: None


def patch_logits_processors() -> None:
    """Build all logits processors. Call this in each rank, before it builds its input batch."""
    gpu_model_runner.build_logitsprocs = _build_all_processors


def _build_all_processors(
    config: Any, device: Any, is_pin_memory: bool, is_pooling_model: bool, custom_processors: Any
) -> Any:
    if not custom_processors:  # vLLM rejects those, as they would skip drafted tokens
        config = copy.copy(config)
        config.speculative_config = None
    return build_logitsprocs(config, device, is_pin_memory, is_pooling_model, custom_processors)


def patch_rejection_sampler() -> None:
    """Fix vLLM's draft verification. Call this once in each rank."""
    upstream_forward = rejection_sampler.RejectionSampler.forward
    nans_to_dict = gpu_model_runner.nans_to_dict
    draft_lengths: list[int] = []

    def verify_or_sample(
        self: Any, draft_metadata: Any, draft_probs: Any, logits: Any, sampling_metadata: Any
    ) -> Any:
        """Skip verification of a step with no drafts: it is slow, and crashes with top_k."""
        draft_lengths[:] = draft_metadata.num_draft_tokens
        if draft_metadata.max_spec_len == 0:
            return self.sampler(logits=logits, sampling_metadata=sampling_metadata)
        return upstream_forward(self, draft_metadata, draft_probs, logits, sampling_metadata)

    def count_nans_by_request(counts: list[int], request_indices: dict[str, int]) -> Any:
        """Sum NaN counts by request. vLLM assumes one row per request, and fails the wrong one."""
        if any(counts):
            cumulative_counts = accumulate((length + 1 for length in draft_lengths), initial=0)
            counts = [sum(counts[start:end]) for start, end in pairwise(cumulative_counts)]
        return nans_to_dict(counts, request_indices)

    rejection_sampler.RejectionSampler.forward = verify_or_sample
    rejection_sampler.expand_batch_to_tokens = _expand_batch_to_tokens
    gpu_model_runner.nans_to_dict = count_nans_by_request


def _expand_batch_to_tokens(
    values: Any,
    cumulative_counts: Any,
    token_count: int,
    replace_from: int = 0,
    replace_to: int = 0,
) -> Any:
    """Repeat each request's temperature, top_k or top_p once per draft token.

    vLLM's CPU version fills a temporary copy and returns uninitialized memory.
    """
    counts = cumulative_counts.diff(prepend=cumulative_counts.new_zeros(1))
    values = values.masked_fill(values == replace_from, replace_to)
    return values.repeat_interleave(counts, output_size=token_count)
