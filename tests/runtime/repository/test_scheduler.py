"""The scheduler's policy, with workers that record their messages in place of engines."""

import asyncio
from functools import partial
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from llm_core.errors import (
    EngineError,
    LLMServiceError,
    ModelError,
    SettingError,
    TooManyRequestsError,
    UnavailableError,
)
from llm_core.settings import Settings, read_settings
from llm_core.sizing.quantization import DeviceInfo
from llm_core.units import GIB
from llm_runtime.engines.interface import EngineConfig, EngineRequest, SwapResult
from llm_runtime.metrics import RuntimeMetrics
from llm_runtime.repository import engine_slot, scheduler
from llm_runtime.repository.device_memory import DeviceMemory, MemoryDemand
from llm_runtime.repository.preparation import FilesChangedError, ModelVersion
from tests.runtime.repository.fake_workers import FakeSupply


def create_version(name, architecture="llama", min_gib=30, desired_gib=60):
    frontend = SimpleNamespace(
        files=SimpleNamespace(settings=Settings()), create_served_model=lambda *_: name
    )
    config = EngineConfig({}, name, name, "", {}, 1, model_key=name, weights_key=name)
    demand = MemoryDemand(GIB, 2 * GIB, min_gib * GIB, desired_gib * GIB)
    return ModelVersion(name, frontend, config, architecture, demand, stamps=None)


A, B, C, D = map(create_version, "abcd")
EMBEDDER = create_version("embedder", "bert", 4, 5)


@pytest.fixture
async def create_pool(monkeypatch):
    monkeypatch.setattr(ModelVersion, "verify_files", AsyncMock())
    tasks = []

    def create(cache_gib=10, max_engine_count=None, **settings):
        memory = DeviceMemory(
            DeviceInfo("cuda"), 1, 80 * GIB, 72 * GIB, max_engine_count, cache_gib * GIB
        )
        pool = FakeSupply()
        pool.scheduler = scheduler.ModelScheduler(
            Settings(**{"model_time_slice": 0} | settings), memory, pool, RuntimeMetrics()
        )
        tasks.append(asyncio.create_task(pool.scheduler.run()))
        return pool

    yield create
    for task in tasks:
        assert not task.done()
        task.cancel()


async def serve(pool, *versions):
    for version in versions:
        model = await pool.scheduler.acquire_lease(version)
        assert model.served_model == version.name
        pool.scheduler.release_lease(model)


async def enqueue(pool, version):
    """Start a request, and return its task once the scheduler has seen it."""
    task = asyncio.create_task(serve(pool, version))
    for _ in range(20):
        await asyncio.sleep(0)
    return task


def get_states(pool, *versions):
    return [pool.scheduler.get_state(version) for version in versions]


async def test_requests_are_batched_by_model_in_arrival_order(create_pool):
    pool = create_pool()
    running = await pool.scheduler.acquire_lease(A)
    tasks = [await enqueue(pool, version) for version in (B, A, C, B, A, C, B)]
    assert pool.operations == ["start a"]  # the running request is not cut
    assert not any(task.done() for task in tasks)  # and new ones cannot keep its model loaded
    pool.scheduler.release_lease(running)
    await asyncio.gather(*tasks)
    assert pool.operations == ["start a", "swap b", "swap a", "swap c"]


async def test_alternating_callers_share_a_time_slice(create_pool):
    pool = create_pool(model_time_slice=3600)
    running = await pool.scheduler.acquire_lease(A)
    waiting = await enqueue(pool, B)
    pool.scheduler.release_lease(running)
    for _ in range(5):
        await (await enqueue(pool, A))
    await waiting
    assert pool.operations == ["start a", "swap b"]


async def test_cancelled_request_ends_the_drain(create_pool):
    pool = create_pool()
    await pool.scheduler.acquire_lease(A)
    other, blocked = await enqueue(pool, B), await enqueue(pool, A)
    other.cancel()
    await blocked
    assert pool.operations == ["start a"]


async def test_full_queue_rejects_only_its_own_models_requests(create_pool):
    pool = create_pool(max_waiting=2)
    running = await pool.scheduler.acquire_lease(A)
    tasks = [await enqueue(pool, version) for version in (B, B, C, A)]
    with pytest.raises(TooManyRequestsError, match=r"2 requests are waiting for b .*MAX_WAITING=2"):
        await serve(pool, B)
    pool.scheduler.release_lease(running)
    await asyncio.gather(*tasks)


async def test_stale_lease_neither_blocks_nor_reaches_the_next_model(create_pool, monkeypatch):
    pool = create_pool()
    stale = await pool.scheduler.acquire_lease(A)
    monkeypatch.setattr(engine_slot, "STALE_LEASE_SECONDS", -1)
    await serve(pool, B)
    with pytest.raises(UnavailableError, match="a was unloaded"):
        stale.pool.submit([EngineRequest([1])])


async def test_request_ids_are_not_reused_after_a_swap(create_pool):
    """The engine may still be preparing an aborted request, and would run it under the same id."""
    pool, requests = create_pool(), [EngineRequest([1]), EngineRequest([2])]
    for version, request in zip((A, B), requests, strict=True):
        model = await pool.scheduler.acquire_lease(version)
        model.pool.close(model.pool.submit([request]))
        pool.scheduler.release_lease(model)
    assert requests[0].id != requests[1].id


@pytest.mark.parametrize("iteration_count", range(3))
async def test_engine_that_crashes_as_its_turn_ends_is_stopped_once(create_pool, iteration_count):
    pool = create_pool()
    await (await enqueue(pool, A))
    pool.outcomes["swap b"] = EngineError("crashed")
    request = asyncio.create_task(serve(pool, B))
    for _ in range(iteration_count):
        await asyncio.sleep(0)
    pool.workers[0].crash_event.set()
    await request
    assert pool.operations.count("stop") == 1


async def test_host_cache_evicts_least_recently_used(create_pool):
    pool = create_pool(cache_gib=3)
    await serve(pool, A, B, C, A, D)
    assert get_states(pool, A, B, C, D) == ["cached", "on_disk", "cached", "loaded"]
    assert pool.operations[-2:] == ["drop b", "swap d"]


async def test_host_cache_counts_measured_size_above_the_estimate(create_pool):
    pool = create_pool(cache_gib=4)
    pool.outcomes["swap c"] = SwapResult(host_bytes=2 * GIB)
    await serve(pool, A, B, C)
    assert get_states(pool, A, B, C) == ["on_disk", "cached", "loaded"]
    await serve(pool, D)
    assert pool.operations[-2:] == ["drop b", "swap d"]  # room is made before the load


@pytest.mark.parametrize(
    ("cache_gib", "expected"), [(1, ["drop a", "replace b"]), (0, ["stop", "start b"])]
)
async def test_small_host_cache_is_never_exceeded(create_pool, cache_gib, expected):
    pool = create_pool(cache_gib=cache_gib)
    await serve(pool, A, B)
    assert pool.operations[1:] == expected


async def test_models_that_fit_share_the_device(create_pool):
    pool = create_pool()
    reranker = create_version("reranker", "roberta", 4, 20)
    await serve(pool, A, EMBEDDER, reranker, B)
    assert get_states(pool, B, EMBEDDER, reranker) == ["loaded"] * 3
    shares = [worker.settings["gpu_memory_utilization"] * 80 + 1 for worker in pool.workers]
    assert shares == pytest.approx([60, 5, 7])
    await serve(pool, create_version("mixtral", "mixtral", 10, 70))
    assert get_states(pool, B, EMBEDDER, reranker) == ["loaded", "on_disk", "on_disk"]


async def test_max_loaded_models_bounds_the_engines(create_pool):
    pool = create_pool(max_engine_count=1)
    await serve(pool, EMBEDDER, A)
    assert pool.operations == ["start embedder", "stop", "start a"]


async def test_cached_swap_does_not_wait_for_another_engine_to_start(create_pool):
    pool = create_pool()
    await serve(pool, A, B)
    pool.outcomes["start embedder"] = started = asyncio.Event()
    starting = await enqueue(pool, EMBEDDER)
    await serve(pool, A)
    assert get_states(pool, EMBEDDER) == ["loading"]
    started.set()
    await starting


async def test_failed_swap_leaves_no_model_loaded(create_pool):
    pool = create_pool()
    pool.outcomes["swap b"] = SwapResult("b is corrupt")
    with pytest.raises(ModelError, match="b is corrupt"):
        await serve(pool, A, B)
    assert get_states(pool, A, B) == ["cached", "on_disk"]
    await serve(pool, A)
    assert pool.operations == ["start a", "swap b", "drop b", "swap a"]


async def test_failed_model_stops_other_engines_only_once(create_pool):
    pool = create_pool(max_engine_count=1)
    pool.outcomes["start embedder"] = EngineError("it is corrupt")
    for message in ("it is corrupt$", "it is corrupt .*would stop another model's engine"):
        with pytest.raises(LLMServiceError, match=message):
            await serve(pool, A, EMBEDDER)
    assert pool.operations == ["start a", "stop", "start embedder", "stop", "start a"]
    await serve(pool, create_version("embedder with new files", "bert"))


async def test_model_that_crashed_an_engine_is_not_swapped_in_again(create_pool):
    pool = create_pool(max_engine_count=1)
    pool.outcomes = dict.fromkeys(["swap b", "start b"], EngineError("crashed"))
    for _ in range(2):
        with pytest.raises(LLMServiceError, match="crashed"):
            await serve(pool, A, B)
    assert pool.operations == ["start a", "swap b", "stop", "start b", "stop", "start a"]


@pytest.mark.parametrize("version", [B, EMBEDDER])
async def test_failed_model_is_retried_if_that_stops_no_engine(create_pool, version):
    pool = create_pool()
    pool.outcomes[f"start {version.name}"] = EngineError("I/O error")
    with pytest.raises(EngineError):
        await serve(pool, version)
    await serve(pool, A, version)


async def test_model_that_has_loaded_before_may_stop_engines_after_a_failure(create_pool):
    pool = create_pool(max_engine_count=1)
    await serve(pool, EMBEDDER, A)
    pool.outcomes["start embedder"] = EngineError("I/O error")
    with pytest.raises(EngineError):
        await serve(pool, EMBEDDER)
    await serve(pool, A, EMBEDDER)


async def test_start_that_fails_during_a_copy_is_reported_as_changed_files(create_pool):
    pool = create_pool()
    pool.outcomes["start a"] = EngineError("it is cut short")
    ModelVersion.verify_files.side_effect = FilesChangedError("a")
    with pytest.raises(FilesChangedError):
        await serve(pool, A)


async def test_tokenizers_and_weights_share_the_host_cache(create_pool):
    def release(name):
        released.append(name)
        return True

    pool, released = create_pool(cache_gib=6), []
    for version in (A, B, C):
        pool.scheduler.cache.add_tokenizers(version.key, GIB, partial(release, version.name))
        pool.outcomes[f"swap {version.name}"] = SwapResult(tokenizer_bytes=GIB)
        await serve(pool, version)
    assert get_states(pool, A, B, C) == ["on_disk", "cached", "loaded"]
    assert (released, pool.scheduler.cache.used_bytes) == (["a"], 6 * GIB)
    await serve(pool, D, A)
    assert pool.operations[-4:] == ["drop b", "swap d", "drop tokenizer b", "swap a"]


async def test_weights_that_changed_during_the_load_are_discarded(create_pool):
    pool = create_pool()
    await serve(pool, A)
    ModelVersion.verify_files.side_effect = FilesChangedError("changed")
    with pytest.raises(FilesChangedError):
        await serve(pool, B)
    assert pool.operations[-1] == "drop b"


@pytest.mark.parametrize("outcome", [SwapResult("other layout", True), EngineError("crashed")])
async def test_model_that_cannot_be_swapped_in_gets_a_new_engine(create_pool, outcome):
    pool = create_pool(max_engine_count=1)
    pool.outcomes["swap b"] = outcome
    await serve(pool, A, B)
    assert pool.operations[-2:] == ["stop", "start b"]


async def test_underestimated_model_is_retried_with_the_whole_device(create_pool):
    pool = create_pool()
    pool.outcomes["start embedder"] = EngineError("out of memory, with 1 GiB of weights")
    await serve(pool, EMBEDDER)
    assert pool.workers[-1].settings == {}


async def test_crashed_engine_fails_only_its_own_requests(create_pool):
    pool = create_pool()
    await serve(pool, EMBEDDER)
    model = await pool.scheduler.acquire_lease(A)
    group = model.pool.submit([EngineRequest([1])])
    pool.workers[-1].crash_event.set()
    with pytest.raises(UnavailableError, match="the engine crashed"):
        await group.wait_for_outputs()
    await (await enqueue(pool, A))
    assert get_states(pool, A, EMBEDDER) == ["loaded", "loaded"]
    assert pool.operations[-2:] == ["stop", "start a"]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--max-loaded-models=2"], "--max-loaded-models=2 needs MODEL_REPOSITORY"),
        (["--model-repository=/m", "--worker-num=2"], "--worker-num=2 cannot be used with"),
    ],
)
def test_conflicting_settings_are_rejected(args, message):
    with pytest.raises(SettingError, match=message):
        read_settings(args, {})
