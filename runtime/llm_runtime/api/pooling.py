"""The steps that embeddings and scores share: each input has one output, from one forward pass."""

from collections.abc import Sequence

from llm_core.errors import RequestError
from llm_runtime.engines.interface import EngineRequest
from llm_runtime.model.served_model import ServedModel


def get_text_token_limit(model: ServedModel, requested_limit: int, special_token_count: int) -> int:
    """Return how many tokens of text `truncate_prompt_tokens` leaves. -1 means the context."""
    context_length = model.engine_info.context_length
    limit = context_length if requested_limit == -1 else min(requested_limit, context_length)
    if limit <= special_token_count:
        message = f"truncate_prompt_tokens is {limit}, which leaves no token for the input"
        raise RequestError(message, param="truncate_prompt_tokens")
    return limit - special_token_count


async def run_pooling_requests(
    model: ServedModel, requests: Sequence[EngineRequest]
) -> list[bytes]:
    """Return each request's output, as little-endian float32 values."""
    if not requests:
        return []
    vectors: dict[int, bytes] = {}
    request_group = model.pool.submit(requests)
    try:
        while len(vectors) < len(requests):
            for index, output in await request_group.wait_for_outputs():
                if output.embedding is not None:
                    vectors[index] = output.embedding
    finally:
        model.pool.close(request_group)
    token_count = sum(len(request.token_ids) for request in requests)
    model.metrics.prompt_tokens.inc(token_count)
    request_group.record.prompt_tokens = token_count
    return [vectors[index] for index in range(len(requests))]
