"""The manager's retries and its bound on idle models, with a scheduler that loads nothing."""

import time
from types import SimpleNamespace
from unittest.mock import AsyncMock, MagicMock, Mock

import pytest

from llm_core.contracts.model_pool import (
    ModelDescriptor,
    ModelLoadError,
    ModelState,
    encode_descriptor,
)
from llm_core.errors import ModelError
from llm_core.settings import Settings
from llm_runtime.model.provider import ModelSelector
from llm_runtime.repository import catalog
from llm_runtime.repository import manager as manager_module
from llm_runtime.repository.catalog import FileStamps


@pytest.fixture
def pool(tmp_path, monkeypatch):
    """Every model is an adapter of the directory `base`."""
    (base := tmp_path / "base").mkdir()
    scheduler = Mock(acquire_lease=AsyncMock(), **{"get_state.return_value": ModelState.CACHED})
    pool = SimpleNamespace(base=base, scheduler=scheduler, elapsed_seconds=0)
    pool.prepare_version = Mock(
        side_effect=lambda *_: MagicMock(stamps=FileStamps.read([base]), verify_files=AsyncMock())
    )
    monkeypatch.setattr(catalog, "SETTLE_SECONDS", 0)
    clock = Mock(wraps=time, monotonic=lambda: time.monotonic() + pool.elapsed_seconds)
    monkeypatch.setattr(manager_module, "time", clock)
    monkeypatch.setattr(manager_module, "prepare_version", pool.prepare_version)
    monkeypatch.setattr(manager_module, "ModelScheduler", lambda *_: scheduler)
    settings = Settings(model_repository=str(tmp_path))
    pool.manager = manager_module.RepositoryManager(settings, Mock(), Mock(), Mock())
    return pool


async def request_model(pool, name="support"):
    selector = ModelSelector(encode_descriptor(ModelDescriptor(name, name, base_directory="base")))
    async with pool.manager.acquire_model(selector):
        pass


async def list_attempt_times(pool, duration_seconds):
    attempt_times = []
    for pool.elapsed_seconds in range(0, duration_seconds, 30):
        pool.prepare_version.reset_mock()
        with pytest.raises(ModelLoadError, match="corrupt"):
            await request_model(pool)
        attempt_times += [pool.elapsed_seconds] * pool.prepare_version.call_count
    return attempt_times


async def test_load_that_fails_in_an_engine_is_retried_with_backoff(pool):
    pool.scheduler.acquire_lease.side_effect = ModelError("corrupt")
    assert await list_attempt_times(pool, 2800) == [0, 30, 90, 210, 450, 930, 1830, 2730]
    pool.scheduler.acquire_lease.side_effect = None
    (pool.base / "config.json").write_text("{}")
    await request_model(pool)  # at once, although only its base model has changed


async def test_failed_preparation_is_retried_at_a_fixed_interval(pool):
    pool.prepare_version.side_effect = ModelError("corrupt")
    assert await list_attempt_times(pool, 100) == [0, 30, 60, 90]


async def test_idle_models_on_cached_weights_are_bounded(pool):
    """Any number of adapters and revisions can share their weights."""
    for index in range(100):
        await request_model(pool, f"adapter-{index}")
    names = [status.name for status in pool.manager.get_pool_status().models.values()]
    assert names == [f"adapter-{index}" for index in range(35, 100)]
