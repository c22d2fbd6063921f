import pytest

from llm_core.errors import TooManyRequestsError
from llm_runtime.engines.interface import EngineRequest
from llm_runtime.engines.pool import WorkerPool
from llm_runtime.metrics import RuntimeMetrics


class FakeWorker(list):
    """Records the messages that the pool sends to it."""

    send = list.append

    def get_prompts(self):
        return [message.token_ids for message in self if isinstance(message, EngineRequest)]


def create_pool(workers, concurrency=8):
    return WorkerPool(workers, concurrency=concurrency, max_waiting=8, metrics=RuntimeMetrics())


def test_pool_dispatches_to_worker_with_cached_prefix():
    workers = [FakeWorker(), FakeWorker()]
    pool = create_pool(workers)
    first_groups = [pool.submit([EngineRequest([token_id] * 500)]) for token_id in (1, 2)]
    for group in first_groups:
        pool.close(group)
    for token_id in (2, 2, 1, 2, 1):
        pool.close(pool.submit([EngineRequest([token_id] * 600)]))
    token_ids_by_worker = sorted(
        [prompt[0] for prompt in worker.get_prompts()] for worker in workers
    )
    assert token_ids_by_worker == [[1, 1, 1], [2, 2, 2, 2]]


def test_pool_prefers_free_worker_to_waiting_for_cached_prefix():
    workers = [FakeWorker(), FakeWorker()]
    pool = create_pool(workers, concurrency=1)
    for _ in range(3):
        pool.submit([EngineRequest([1] * 5000)])
    assert [len(worker.get_prompts()) for worker in workers] == [1, 1]
    assert pool.load == 3


def test_pool_rejects_request_when_queued_bytes_exceed_limit():
    pool, image = create_pool([FakeWorker()], concurrency=1), bytes(60 * 2**20)
    groups = [
        pool.submit([EngineRequest([1], images=(image,))]) for _ in range(5)
    ]  # the first runs
    with pytest.raises(TooManyRequestsError, match="images are waiting"):
        pool.submit([EngineRequest([1], images=(image,))])
    with pytest.raises(TooManyRequestsError, match="long prompts"):
        pool.submit([EngineRequest([1] * 2**20)])
    pool.submit([EngineRequest([1] * 4000)] * 128)  # choices share their prompt
    pool.close(groups[1])
    pool.submit([EngineRequest([1], images=(image,))])
