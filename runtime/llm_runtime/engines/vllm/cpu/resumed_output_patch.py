"""Makes the model runner accept a new request that has output tokens.

0.32's runner assumes that a new request has none. 0.36's reads them from the scheduler, and derives
each draw from the seed and the position.
"""

from typing import Any

import torch

from llm_runtime.engines.vllm.resumed_output import RESUMED_TOKENS_KEY


def patch_resumed_output(input_batch: Any) -> None:
    upstream_add_request = input_batch.add_request

    def add_request(request: Any) -> Any:
        extra_args = request.sampling_params and request.sampling_params.extra_args
        # A request is added again after each preemption, and then has its tokens.
        if extra_args and RESUMED_TOKENS_KEY in extra_args and not request.output_token_ids:
            request.output_token_ids += extra_args[RESUMED_TOKENS_KEY]
            if request.generator:
                for _ in request.output_token_ids:  # the draw of TopKTopPSampler.forward_cpu
                    torch.randint(0, 2**31, (1,), generator=request.generator)
        return upstream_add_request(request)

    input_batch.add_request = add_request
