"""Lookahead on a CPU: the scheduler proposes drafts, and vLLM's sampler verifies them."""

from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler

from llm_core.contracts.cache_scope import combine_scopes
from llm_runtime.engines.vllm.cpu.spec_decode_patches import (
    patch_logits_processors,
    patch_rejection_sampler,
    patch_request_validation,
)
from llm_runtime.speculative import Drafter, get_step_cost_in_tokens


class NoOpProposer:
    """Enables vLLM's draft verification, and proposes nothing.

    A proposer sees batch rows but not requests, so `DraftingScheduler` does the drafting.
    """

    def __init__(self, vllm_config: Any) -> None:
        patch_rejection_sampler()
        patch_logits_processors()

    def load_model(self, model: Any) -> None:
        pass

    def propose(self, sampled_token_ids: list[list[int]], *_: Any, **__: Any) -> list[list[int]]:
        return [[] for _ in sampled_token_ids]


class DraftingScheduler(Scheduler):  # type: ignore[misc]
    """vLLM's scheduler, with draft tokens from the project's `Drafter`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        step_cost = get_step_cost_in_tokens("cpu")
        self.drafter = Drafter(self.num_spec_tokens, step_cost)
        # Declares that draft lengths vary, so that vLLM does not pad requests with placeholders.
        self.dynamic_sd_lookup = [self.num_spec_tokens] * (self.scheduler_config.max_num_seqs + 1)

    def update_draft_token_ids(self, drafts: Any) -> None:
        drafts.draft_token_ids = [
            self._propose_draft(self.requests.get(request_id)) for request_id in drafts.req_ids
        ]
        super().update_draft_token_ids(drafts)

    def _propose_draft(self, request: Any) -> list[int]:
        if request is None or request.is_finished() or request.is_prefill_chunk:
            return []
        sampling = request.sampling_params
        # Drafts depend on other requests, and would change how a seeded generator is consumed.
        if sampling.seed is not None and sampling.temperature > 0:
            return []
        # vLLM skips logit_bias and min_p for draft tokens, and a draft can overshoot min_tokens.
        if sampling.logit_bias or sampling.min_p or request.num_output_tokens < sampling.min_tokens:
            return []
        adapter = request.lora_request
        return self.drafter.draft(
            request.request_id,
            request.all_token_ids,
            prompt_length=request.num_prompt_tokens,
            batch_size=len(self.running),
            cache_salt=combine_scopes(adapter and adapter.lora_name, request.cache_salt),
        )

    def _free_request(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        self.drafter.finish(request.request_id, request.all_token_ids)
        return super()._free_request(request, *args, **kwargs)


def enable_lookahead(args: Any, max_draft_length: int) -> None:
    patch_request_validation()
    args.scheduler_cls = f"{__name__}.{DraftingScheduler.__name__}"
    args.async_scheduling = False  # drafting needs the last sampled token
    args.speculative_config = {
        "method": "custom_class",
        "model": f"{__name__}.{NoOpProposer.__name__}",
        "num_speculative_tokens": max_draft_length,
    }
