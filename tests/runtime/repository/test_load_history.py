from types import SimpleNamespace

from llm_core.errors import ModelError
from llm_runtime.repository import load_history
from llm_runtime.repository.placement import Placement


def test_retry_that_stops_an_engine_waits_longer_after_each_failure(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(load_history, "time", clock)
    history, eviction = load_history.LoadHistory(), Placement([object()], memory_bytes=1)
    for delay in (60, 3600, 86_400, 86_400):
        history.record_failure("v1", ModelError("read error"), has_crashed_swap=False)
        clock.now += delay - 1
        assert "waits for 1 s" in str(history.find_rejection("v1", eviction))
        clock.now += 1
        assert history.find_rejection("v1", eviction) is None
