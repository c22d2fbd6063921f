"""Confines `logprob_token_ids` to the requests that set it.

When one request sets it, vLLM 0.32 replaces the top logprobs of the whole batch, and its draft
verification reads the result as logits. The bugs are in the model runner that 0.36 has removed.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.functional import pad


def patch_logprob_token_ids(runner: Any) -> None:
    """Hide the field from vLLM's sampler, and apply it where the sampler gathers top logprobs."""
    upstream_sample = runner._sample

    def sample(*args: Any, **kwargs: Any) -> Any:
        batch, sampler = runner.input_batch, runner.sampler
        metadata = batch.sampling_metadata
        if not metadata.logprob_token_ids:
            return upstream_sample(*args, **kwargs)
        upstream_gather = sampler.gather_logprobs

        def gather_logprobs(logprobs: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            top = upstream_gather(logprobs, *args, **kwargs)
            return _replace_top_tokens(top, logprobs, metadata.logprob_token_ids, batch.num_reqs)

        batch.sampling_metadata = dataclasses.replace(
            metadata, logprob_token_ids=None, max_num_logprobs=metadata.max_num_logprobs or 0
        )
        sampler.gather_logprobs = gather_logprobs  # only here, since prompt logprobs use it too
        try:
            return upstream_sample(*args, **kwargs)
        finally:
            batch.sampling_metadata, sampler.gather_logprobs = metadata, upstream_gather

    runner._sample = sample


def _replace_top_tokens(
    top: Any, logprobs: torch.Tensor, ids_by_request: Mapping[int, list[int]], request_count: int
) -> Any:
    """Write the requested tokens into their requests' rows of `top`, after the sampled token."""
    rows_per_request = len(logprobs) // request_count  # drafts are padded to one length
    column_count = 1 + max(map(len, ids_by_request.values()))
    padding = (0, max(0, column_count - top.logprobs.shape[1]))
    top_ids = pad(top.logprob_token_ids, padding)
    top_logprobs = pad(top.logprobs, padding, value=-math.inf)
    for index, token_ids in ids_by_request.items():
        rows = slice(index * rows_per_request, (index + 1) * rows_per_request)
        columns = slice(1, 1 + len(token_ids))
        top_ids[rows, columns] = torch.tensor(token_ids)
        top_logprobs[rows, columns] = logprobs[rows, token_ids]
    return top._replace(logprob_token_ids=top_ids, logprobs=top_logprobs)
