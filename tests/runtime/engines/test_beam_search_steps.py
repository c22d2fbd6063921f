"""Beam search over a real pool, whose worker reads its logprobs from a table."""

import asyncio
import itertools
import math
import random

import pytest

from llm_core.errors import TooManyRequestsError
from llm_runtime.engines.beam_search import BeamSearch, BeamSearchOptions
from llm_runtime.engines.interface import (
    AdapterRef,
    EngineOutput,
    EngineRequest,
    SamplingOptions,
    StepOutput,
    TokenLogprobs,
)
from llm_runtime.engines.ipc import AbortRequest
from llm_runtime.engines.pool import WorkerPool
from llm_runtime.metrics import RuntimeMetrics

STOP_ID, PROMPT = 0, [9, 9]


def compute_logprobs(token_ids):
    """Return a fixed distribution over the stop token and two others."""
    generator = random.Random(str(token_ids))
    weights = [generator.random() for _ in range(3)]
    return [math.log(weight / sum(weights)) for weight in weights]


class TableWorker:
    def __init__(self):
        self.messages, self.is_paused = [], False
        self._steps = asyncio.Queue()
        self.receive_step = self._steps.get

    def send(self, message):
        self.messages.append(message)
        if isinstance(message, EngineRequest) and not self.is_paused:
            top = sorted(enumerate(compute_logprobs(message.token_ids)), key=lambda pair: -pair[1])
            token_id, logprob = top[0]
            output = EngineOutput(message.id, [token_id], "length", [TokenLogprobs(logprob, top)])
            output.prompt_tokens = len(message.token_ids)
            self._steps.put_nowait(StepOutput([output]))


@pytest.fixture
async def worker():
    return TableWorker()


@pytest.fixture
async def pool(worker):
    pool = WorkerPool([worker], concurrency=2, max_waiting=1, metrics=RuntimeMetrics())
    task = asyncio.create_task(pool.run(stall_timeout=600))
    yield pool
    task.cancel()


def build_request(max_tokens, **fields):
    return EngineRequest(PROMPT, SamplingOptions(max_tokens, stop_token_ids=(STOP_ID,)), **fields)


@pytest.mark.parametrize("length_penalty", [-1, 0, 1, 3])
async def test_wide_search_equals_exhaustive_search(pool, length_penalty):
    def compute_score(token_ids):
        logprobs = (
            compute_logprobs([*PROMPT, *token_ids[:index]])[token_id]
            for index, token_id in enumerate(token_ids)
        )
        return sum(logprobs) / len(token_ids) ** length_penalty

    prefixes = [ids for length in range(4) for ids in itertools.product((1, 2), repeat=length)]
    sequences = [[*ids, STOP_ID] for ids in prefixes]
    sequences += map(list, itertools.product((1, 2), repeat=4))
    outputs = await BeamSearch(pool, BeamSearchOptions(8, length_penalty), 99).run(build_request(4))
    expected = sorted(sequences, key=compute_score, reverse=True)[:8]
    assert [output.token_ids for output in outputs] == expected


async def test_search_ends_when_no_running_beam_can_win(pool):
    search = BeamSearch(pool, BeamSearchOptions(2, length_penalty=0), 9999)
    outputs = await search.run(build_request(5000))
    assert [output.finish_reason for output in outputs] == ["stop", "stop"]
    assert search.generated_token_count <= 20


async def test_steps_keep_salt_and_adapter_and_stay_within_context(pool, worker):
    adapter = AdapterRef("tuned", "/tuned", "1")
    search = BeamSearch(pool, BeamSearchOptions(2, length_penalty=10), context_length=5)
    await search.run(build_request(50, cache_salt="key", adapter=adapter))
    assert [len(request.token_ids) for request in worker.messages] == [2, 3, 3, 4, 4]
    assert {(item.cache_salt, item.adapter) for item in worker.messages} == {("key", adapter)}
    assert search.generated_token_count == 2 * 3


async def test_cancelled_search_aborts_its_step(pool, worker):
    worker.is_paused = True
    task = asyncio.create_task(BeamSearch(pool, BeamSearchOptions(2, 1), 99).run(build_request(9)))
    await asyncio.sleep(0)
    assert pool.load == 1
    task.cancel()
    await asyncio.wait([task])
    request, abort = worker.messages
    assert (abort, pool.load) == (AbortRequest(request.id), 0)


async def test_full_queue_rejects_new_search_but_not_next_step(pool, worker):
    worker.is_paused = True
    running_group, *_ = [pool.submit([EngineRequest([token_id])]) for token_id in (1, 2, 3)]
    with pytest.raises(TooManyRequestsError):
        await BeamSearch(pool, BeamSearchOptions(2, 1), 99).run(build_request(9))
    pool.submit_continuation([EngineRequest([4])])
    pool.close(running_group)
    assert worker.messages[-1].token_ids == [4]
