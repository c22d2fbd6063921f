"""Each patch of vLLM's GPU release, and whether its upstream bug is still there."""

import inspect
from types import SimpleNamespace

import numpy as np
import torch
from vllm.v1.worker.gpu import async_utils, model_runner
from vllm.v1.worker.gpu.spec_decode import rejection_sampler

from llm_runtime.engines.vllm.gpu import rejection_sampler_patch
from llm_runtime.engines.vllm.gpu.rejection_sampler_patch import PatchedRejectionSampler

UPSTREAM = rejection_sampler.RejectionSampler


def test_model_runner_creates_sampler_by_patched_name():
    assert "self.rejection_sampler = RejectionSampler(" in inspect.getsource(model_runner)


def test_upstream_still_pairs_nan_counts_of_rows_with_requests():
    assert "num_nans=num_nans," in inspect.getsource(UPSTREAM.__call__)
    assert "num_nans = get_num_nans(logits) if" in inspect.getsource(UPSTREAM.__call__)
    assert "req_ids, self.num_nans.tolist())" in inspect.getsource(async_utils)


def test_upstream_still_verifies_drafts_of_seeded_requests():
    assert "explicit_seed" not in inspect.getsource(rejection_sampler)
    parameter_names = list(inspect.signature(UPSTREAM._verify_in_chunks).parameters)
    assert parameter_names[1:5] == ["logits", "input_batch", "draft_logits", "draft_sampled"]


def test_sampler_counts_nans_by_request(monkeypatch):
    row_counts = torch.tensor([0, 0, 0, 5, 0, 2, 1], dtype=torch.int32)
    monkeypatch.setattr(UPSTREAM, "__call__", lambda *_: SimpleNamespace(num_nans=row_counts))
    batch = SimpleNamespace(cu_num_logits=torch.tensor([0, 3, 4, 7], dtype=torch.int32))
    output = object.__new__(PatchedRejectionSampler)(None, batch, None)
    assert output.num_nans.tolist() == [0, 5, 3]


def test_sampler_discards_drafts_of_seeded_sampled_requests(monkeypatch):
    monkeypatch.setattr(UPSTREAM, "_verify_in_chunks", lambda *args: args[4].tolist())
    monkeypatch.setattr(rejection_sampler_patch, "async_tensor_h2d", lambda a, _: torch.tensor(a))
    sampler = object.__new__(PatchedRejectionSampler)
    # By request slot: seeded and sampled, seeded and greedy, sampled with no seed.
    states = SimpleNamespace(
        seeds_set=np.array([True, True, False]), temperature=SimpleNamespace(np=np.array([1, 0, 1]))
    )
    sampler.sampler = SimpleNamespace(sampling_states=states)
    batch = SimpleNamespace(
        idx_mapping_np=np.array([2, 0, 1]),
        expanded_idx_mapping=torch.tensor([2, 2, 0, 0, 0, 1, 1]),
        expanded_local_pos=torch.tensor([0, 1, 0, 1, 2, 0, 1]),
    )
    token_ids = sampler._verify_in_chunks(torch.empty(0), batch, None, torch.arange(10, 17))
    assert token_ids == [10, 11, 12, -1, -1, 15, 16]
