"""Gives a new request the output tokens that another replica generated.

The request is then in the state of a preempted one, which vLLM recomputes and continues.
"""

import time
from typing import Any

from llm_core.errors import RequestError

RESUMED_TOKENS_KEY = "llmservice_resumed_token_ids"
"""Passes the tokens to the CPU's model runner, in `SamplingParams.extra_args`."""
_RESUME_PARAM = "stream_options.resume"
_GRAMMAR_POLL_SECONDS = 0.001


def restore_output(core: Any, request: Any, token_ids: list[int]) -> None:
    """Append `token_ids` to the output of vLLM's `request`, and advance its grammar over them."""
    if not token_ids:
        return
    if request.num_tokens + len(token_ids) >= core.vllm_config.model_config.max_model_len:
        raise RequestError(f"{_RESUME_PARAM} fills the model's context", param=_RESUME_PARAM)
    if structured_request := request.structured_output_request:
        while not structured_request.is_grammar_ready:
            time.sleep(_GRAMMAR_POLL_SECONDS)
        if isinstance(structured_request.grammar, Exception):
            return  # the scheduler fails the request
    request.sampling_params.extra_args = {RESUMED_TOKENS_KEY: token_ids}
    # While it records these, the scheduler asserts that a cache hit is within the prompt.
    request.prefill_stats = None
    for token_id in token_ids:
        request.append_output_token_ids(token_id)
        if not core.structured_output_manager.accept_tokens(request, [token_id]):
            message = f"{_RESUME_PARAM} has tokens that the request's grammar rejects"
            raise RequestError(message, param=_RESUME_PARAM)
