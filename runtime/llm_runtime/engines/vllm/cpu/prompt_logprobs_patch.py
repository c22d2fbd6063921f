"""Computes each request's prompt logprobs with its own LoRA adapter.

vLLM reuses the sampling step's adapter mapping, which has one entry per request. On a CPU that
crashes the engine unless the step has only one request. The bug is in 0.32's model runner, which
0.36 has removed.
"""

from typing import Any


def patch_lora_prompt_logprobs(runner: Any) -> None:
    upstream_get_prompt_logprobs = runner._get_prompt_logprobs_dict

    def get_prompt_logprobs(
        hidden_states: Any, scheduled_token_counts: dict[str, int]
    ) -> dict[str, Any]:
        logprobs_by_request: dict[str, Any] = {}
        # Sorted, since the ranks gather logits together and each orders a set differently.
        for request_id in sorted(runner.num_prompt_logprobs.keys() & scheduled_token_counts.keys()):
            adapter = runner.requests[request_id].lora_request
            lora_mapping = (adapter.lora_int_id if adapter else 0,)
            runner._set_active_loras(lora_mapping, lora_mapping, {adapter} - {None})
            logprobs_by_request |= upstream_get_prompt_logprobs(
                hidden_states, {request_id: scheduled_token_counts[request_id]}
            )
        return logprobs_by_request

    runner._get_prompt_logprobs_dict = get_prompt_logprobs
