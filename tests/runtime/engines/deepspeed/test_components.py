"""The block pool, micro-batching, the sampler and a kernel, each without a model."""

from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from llm_runtime.engines.deepspeed.block_pool import BLOCK_SIZE, BlockPool
from llm_runtime.engines.deepspeed.model.kernels import can_pack_for_onednn, create_onednn_matmul
from llm_runtime.engines.deepspeed.runners.interface import ScheduledChunk
from llm_runtime.engines.deepspeed.runners.micro_batches import BatchShape, split_into_micro_batches
from llm_runtime.engines.deepspeed.sampler import Sampler
from llm_runtime.engines.interface import SamplingOptions

ADAPTERS = st.sampled_from([None, "sql"])
PROBABILITIES = torch.tensor([0.5, 0.3, 0.15, 0.05])


@given(st.lists(st.tuples(ADAPTERS, st.lists(st.integers(0, 1), max_size=4), st.integers(0, 3))))
def test_block_pool_preserves_contents_of_referenced_blocks(arrivals):
    pool, contents, running = BlockPool(6), {}, []
    for adapter, block_values, max_running_count in arrivals:
        tokens = [value for value in block_values for _ in range(BLOCK_SIZE)]
        block_table = pool.get_cached_blocks(adapter, tokens)
        cached_block_count = len(block_table.blocks)
        if pool.allocate_blocks(block_table, len(tokens)):
            contents |= {
                block_table.blocks[n]: (adapter, block_values[: n + 1])
                for n in range(cached_block_count, len(block_values))
            }
            pool.cache_full_blocks(block_table, tokens, len(tokens))
            running.append((block_table, adapter, block_values))
        else:
            pool.free_blocks(block_table)
        for block_table, adapter, block_values in running:
            expected = [(adapter, block_values[: n + 1]) for n in range(len(block_values))]
            assert [contents[block] for block in block_table.blocks] == expected
        assert (
            pool.usage
            == len({block for block_table, *_ in running for block in block_table.blocks}) / 6
        )
        while len(running) > max_running_count:
            pool.free_blocks(running.pop(0)[0])
    assert set(contents) <= set(range(6))


def build_chunk(index, start, token_count, adapter=None):
    return ScheduledChunk(index, [0] * token_count, start, [], [], adapter=adapter)


@given(st.lists(st.tuples(st.integers(0, 30_000), st.integers(1, 512), ADAPTERS), max_size=20))
def test_micro_batches_partition_chunks_within_limits_and_by_adapter(shapes):
    chunks = [build_chunk(index, *shape) for index, shape in enumerate(shapes)]
    micro_batches = split_into_micro_batches(chunks, context_length=30_512, forward_pass_cost=100)
    assert sorted(chunk for micro_batch in micro_batches for chunk in micro_batch) == chunks
    for micro_batch in micro_batches:
        assert BatchShape.from_chunks(micro_batch).is_within_limits(30_512)
        assert len({chunk.adapter for chunk in micro_batch}) == 1


def test_micro_batches_separate_decodes_from_prefill_and_long_context():
    decode_chunks = [build_chunk(index, 30 * index, 1) for index in range(14)]
    prefill_chunk, long_decode_chunk = build_chunk(14, 0, 200), build_chunk(15, 4000, 1)
    micro_batches = split_into_micro_batches(
        [prefill_chunk, long_decode_chunk, *decode_chunks],
        context_length=8192,
        forward_pass_cost=12,
    )
    assert micro_batches == [decode_chunks, [long_decode_chunk], [prefill_chunk]]


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({"temperature": 1}, PROBABILITIES),
        ({"temperature": 0.5}, PROBABILITIES**2),
        ({"temperature": 1, "top_k": 3}, [0.5, 0.3, 0.15, 0]),
        ({"temperature": 1, "top_p": 0.82}, [0.5, 0.3, 0.15, 0]),
        ({"temperature": 1, "top_k": 3, "top_p": 0.82}, [0.5, 0.3, 0, 0]),
        ({"temperature": 1, "min_p": 0.2}, [0.5, 0.3, 0.15, 0]),
        ({"temperature": 0.5, "min_p": 0.2}, [0.25, 0.09, 0, 0]),
        ({"temperature": 1, "logit_bias": {0: -100}}, [0, 0.3, 0.15, 0.05]),
    ],
)
def test_sampler_matches_expected_distribution(settings, weights):
    sampler = Sampler(SamplingOptions(1, seed=0, **settings), [], "cpu")
    counts = Counter(sampler.sample_token(PROBABILITIES.log()) for _ in range(3000))
    expected = [float(weight / sum(weights)) for weight in weights]
    assert [counts[token] / 3000 for token in range(4)] == pytest.approx(expected, abs=0.03)
    assert set(counts) == {token for token in range(4) if weights[token]}


@pytest.mark.parametrize(
    ("settings", "expected_token_ids"),
    [
        ({"presence_penalty": 1.5}, [0, 1, 0, 0, 0]),
        ({"frequency_penalty": 1.5}, [0, 1, 0, 2, 1]),
        ({"repetition_penalty": 2.0}, [1, 0, 0, 0, 0]),  # only this one counts the prompt
    ],
)
def test_sampler_applies_penalties(settings, expected_token_ids):
    sampler = Sampler(SamplingOptions(5, **settings), [0], "cpu")
    assert [
        sampler.sample_token(torch.tensor([4.0, 3.0, 1.9])) for _ in expected_token_ids
    ] == expected_token_ids


@pytest.mark.parametrize("shape", [(0, 70), (1, 70), (3, 5, 70), (300, 70), (70,)])
def test_onednn_matmul_matches_torch(shape):
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(33, 70, generator=generator).bfloat16()
    if not can_pack_for_onednn(weight):
        pytest.skip("oneDNN has no bfloat16 for this processor")
    strided = torch.randn(*shape, 2, generator=generator).bfloat16()[..., 0]
    expected = (strided.float() @ weight.float().T).bfloat16()
    torch.testing.assert_close(create_onednn_matmul(weight)(strided), expected)
