"""Compares a server's log-probabilities with those of transformers in float32."""

import random
import statistics
from concurrent.futures import ThreadPoolExecutor

from tests.support.generated_models import VOCABULARY_SIZE
from tests.support.tiny_models import (
    compute_reference_logprobs,
    fetch_prompt_logprobs,
    stream_completion,
)

COMPLETION_LENGTH = 32
# An upper bound on the mean error of 16-bit arithmetic.
MAX_ROUNDING_ERROR = 0.04


def build_prompt(length, seed=0):
    return random.Random(seed).choices(range(300, VOCABULARY_SIZE), k=length)


def compute_mean_error(actual, expected):
    return statistics.mean(abs(a - b) for a, b in zip(actual, expected, strict=True))


def measure_prompt_error(server, reference, **fields):
    prompt = build_prompt(300)
    actual = fetch_prompt_logprobs(server, prompt, **fields)
    return compute_mean_error(actual, compute_reference_logprobs(reference, prompt))


def complete_concurrently(server, prompts, **fields):
    def complete(prompt):
        return stream_completion(server, prompt, max_tokens=COMPLETION_LENGTH, **fields)

    with ThreadPoolExecutor(len(prompts)) as pool:
        return list(pool.map(complete, prompts))


def compute_completion_error(reference, prompts, completions):
    """Return the largest mean error of any completion."""
    return max(
        compute_mean_error(
            logprobs, compute_reference_logprobs(reference, prompt + token_ids)[len(prompt) - 1 :]
        )
        for prompt, (token_ids, logprobs) in zip(prompts, completions, strict=True)
    )
