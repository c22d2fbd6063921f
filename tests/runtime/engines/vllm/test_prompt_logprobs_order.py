"""Tensor-parallel ranks must gather the prompt logits of their requests in one order."""

from types import SimpleNamespace

from llm_runtime.engines.vllm.cpu.prompt_logprobs_patch import patch_lora_prompt_logprobs


def test_request_order_does_not_depend_on_the_hash_seed():
    counts = dict.fromkeys((f"request-{index:02}" for index in range(20)), 1)
    runner = SimpleNamespace(
        num_prompt_logprobs=counts,
        requests=dict.fromkeys(counts, SimpleNamespace(lora_request=None)),
        _set_active_loras=lambda *_: None,
        _get_prompt_logprobs_dict=lambda _, scheduled_counts: scheduled_counts,
    )
    patch_lora_prompt_logprobs(runner)
    assert list(runner._get_prompt_logprobs_dict(None, counts)) == list(counts)
