"""Fixes two bugs in vLLM 0.36's draft verification. No release has fixed either yet.

`tests/cuda_build/test_patches.py` fails on the first release that changes the code concerned.
"""

from typing import Any

import torch
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu import model_runner
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler
from vllm.v1.worker.gpu_worker import Worker

_PLACEHOLDER_TOKEN_ID = -1  # vLLM's kernels reject it, and sample as if there were no draft


class PatchedRejectionSampler(RejectionSampler):  # type: ignore[misc]
    def __call__(self, logits: torch.Tensor, input_batch: InputBatch, *args: Any) -> SamplerOutput:
        """Count NaNs by request.

        Upstream bug: it counts them by row of logits, and `AsyncOutput` pairs the rows with
        request ids. One request's overflow then fails another, or goes unnoticed.
        """
        output = super().__call__(logits, input_batch, *args)
        if output.num_nans is not None:
            output.num_nans = sum_by_request(output.num_nans, input_batch.cu_num_logits)
        return output

    def _verify_in_chunks(
        self,
        logits: torch.Tensor,
        input_batch: InputBatch,
        draft_logits: Any,
        draft_sampled: torch.Tensor,
        *args: Any,
    ) -> Any:
        """Discard the drafts of sampled requests that have a seed.

        Upstream bug: seeded output depends on the drafts, and therefore on other requests.
        """
        states = self.sampler.sampling_states
        is_seeded = states.seeds_set & (states.temperature.np > 0)
        if is_seeded[input_batch.idx_mapping_np].any():
            is_seeded_row = async_tensor_h2d(is_seeded, logits.device)[
                input_batch.expanded_idx_mapping
            ]
            is_draft_row = input_batch.expanded_local_pos > 0
            draft_sampled.masked_fill_(is_seeded_row & is_draft_row, _PLACEHOLDER_TOKEN_ID)
        return super()._verify_in_chunks(logits, input_batch, draft_logits, draft_sampled, *args)


def sum_by_request(row_counts: torch.Tensor, row_offsets: torch.Tensor) -> torch.Tensor:
    """Sum `row_counts` between consecutive `row_offsets`, without waiting for the device."""
    totals = torch.nn.functional.pad(row_counts.cumsum(0), (1, 0))
    return totals[row_offsets].diff()


class PatchedWorker(Worker):  # type: ignore[misc]
    """Installs the patch in each process that runs the model."""

    def load_model(self, **kwargs: Any) -> None:
        vars(model_runner)["RejectionSampler"] = PatchedRejectionSampler
        super().load_model(**kwargs)
