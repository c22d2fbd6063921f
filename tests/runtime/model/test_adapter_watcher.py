"""`AdapterWatcher`, with a mock in place of the engines."""

import json
from unittest.mock import AsyncMock, Mock

import pytest

from llm_core.errors import ModelNotFoundError, TooManyRequestsError, UnavailableError
from llm_core.settings import Settings
from llm_runtime.engines.interface import AdapterRef
from llm_runtime.model import live_adapters
from llm_runtime.model.model_files import ModelFiles
from llm_runtime.model.served_model import ServedModel


async def test_full_request_queue_delays_an_adapter_without_failing_it(tmp_path, monkeypatch):
    adapter = AdapterRef("sql", str(tmp_path / "sql"), "fingerprint")
    monkeypatch.setattr(live_adapters, "_check_adapter", Mock(return_value=adapter))
    (path := tmp_path / "adapters").write_text(json.dumps({"sql": adapter.path}))
    files = ModelFiles(Settings(), "base", tmp_path, "base", tmp_path, {})
    load_adapter = AsyncMock(side_effect=[TooManyRequestsError("the queue is full"), None])
    model = ServedModel(files, *[None] * 7, sampling_defaults={})
    engines = AsyncMock(load_adapter=load_adapter, needs_restart=AsyncMock(return_value=False))
    watcher = live_adapters.AdapterWatcher(model, str(path), engines, Mock())
    await watcher.poll()
    with pytest.raises(UnavailableError, match="not loaded yet"):  # not the base model's response
        watcher.model.resolve_name("sql")
    assert (watcher.model.names, watcher.model.adapter_errors) == (["base"], {})
    await watcher.poll()
    assert watcher.model.names == ["base", "sql"]


async def test_adapter_with_no_directory_yet_is_not_served_by_the_base_model(tmp_path):
    (path := tmp_path / "adapters").write_text(json.dumps({"sql": None}))
    assert await live_adapters.wait_for_adapters_file(str(path)) == {}
    files = ModelFiles(Settings(), "base", tmp_path, "base", tmp_path, {})
    model = ServedModel(files, *[None] * 7, sampling_defaults={})
    watcher = live_adapters.AdapterWatcher(model, str(path), AsyncMock(), Mock())
    for _ in range(2):
        await watcher.poll()
        with pytest.raises(UnavailableError, match="not loaded yet"):
            watcher.model.resolve_name("sql")


async def test_restart_waits_for_its_group_and_is_cancelled_by_a_removal(tmp_path):
    (path := tmp_path / "adapters").write_text(json.dumps({"sql": str(tmp_path / "sql")}))
    files = ModelFiles(Settings(), "base", tmp_path, "base", tmp_path, {})
    engines = AsyncMock(needs_restart=AsyncMock(side_effect=bool))
    engines.read_restart_delay.return_value = 3600
    model = ServedModel(files, *[None] * 7, sampling_defaults={})
    watcher = live_adapters.AdapterWatcher(model, str(path), engines, Mock())
    for _ in range(2):
        await watcher.poll()
    with pytest.raises(UnavailableError):
        watcher.model.resolve_name("sql")
    path.write_text("{}")
    for _ in range(2):
        await watcher.poll()
    with pytest.raises(ModelNotFoundError):
        watcher.model.resolve_name("sql")
    engines.prepare_restart.assert_not_called()
