"""Which adapters an engine keeps loaded."""

import pytest

from llm_core.errors import ModelError
from llm_runtime.engines.adapter_cache import AdapterCache
from llm_runtime.engines.interface import AdapterRef


class RecordingStore:
    def __init__(self):
        self.loaded, self.load_count = set(), 0

    def load(self, adapter):
        self.loaded.add(adapter)
        self.load_count += 1
        if adapter.name == "bad":
            raise RuntimeError("size mismatch")

    def unload(self, adapter):
        self.loaded.discard(adapter)


def make_adapter(name, fingerprint="0"):
    return AdapterRef(name, f"/{name}", fingerprint)


def test_least_recently_used_idle_adapter_is_evicted():
    cache = AdapterCache(store := RecordingStore(), capacity=2)
    busy, touched, stale, *others = map(make_adapter, "abcde")
    for adapter in (busy, touched, stale, *others):
        cache.load(adapter, {busy.key})
        cache.touch(touched)
    assert store.loaded == {busy, touched, *others}
    assert not cache.touch(stale)


def test_old_versions_are_evicted_unless_previous_or_in_use():
    cache = AdapterCache(store := RecordingStore())
    versions = [make_adapter("sql", fingerprint) for fingerprint in "01234"]
    for adapter in versions:
        cache.load(adapter, {versions[0].key})
    assert store.loaded == {versions[0], *versions[3:]}


def test_failed_load_is_undone_and_not_repeated():
    cache = AdapterCache(store := RecordingStore(), capacity=1)
    cache.load(make_adapter("sql"), ())
    for _ in range(3):
        with pytest.raises(ModelError, match=r"bad cannot be loaded: .*size mismatch"):
            cache.load(make_adapter("bad"), ())
    assert (store.loaded, store.load_count) == ({make_adapter("sql")}, 2)
