"""Downloads in parallel ranges, and the node cache."""

import hashlib
import os
import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from llm_core.errors import ModelError, ModelUnavailableError
from llm_core.model_files import fingerprint
from llm_core.model_files.stores.interface import Listing, RangesUnsupportedError, RemoteFile
from llm_core.model_files.transfer import downloader, fetcher, journal
from llm_core.model_files.transfer.downloader import ModelDownload
from llm_core.model_files.transfer.node_cache import NodeCache
from llm_core.model_files.transfer.pod_directory import hold_pod_directory

RANGE_BYTES, CHUNK_BYTES = 1000, 250
WEIGHTS, WEIGHT_BYTES = "model.safetensors", 20 * RANGE_BYTES
with_each_content_id = pytest.mark.parametrize("algorithm", ["sha256", "etag"])


class MemoryStore:
    """A store with one model. `before_chunk` is called with each chunk's offset, and may raise."""

    def __init__(self, seed=0, algorithm="sha256"):
        self.origin = f"https://endpoint-{seed}/models"
        self.supports_ranges = True
        self.content = random.Random(seed).randbytes(WEIGHT_BYTES)
        self.content_id = f"{algorithm}:{hashlib.sha256(self.content).hexdigest()}"
        self.chunk_sizes = []
        self.before_chunk = lambda offset: None

    def list_files(self, directories, revision=None):
        empty_file = RemoteFile("1_Pooling/empty.json", 0, f"sha256:{hashlib.sha256().hexdigest()}")
        return Listing("v1", [RemoteFile(WEIGHTS, WEIGHT_BYTES, self.content_id), empty_file])

    def read_range(self, file, start, stop):
        if not self.supports_ranges and (start, stop) != (0, file.size):
            raise RangesUnsupportedError("no ranges")
        for offset in range(start, stop, CHUNK_BYTES):
            self.before_chunk(offset)
            chunk = self.content[offset : min(offset + CHUNK_BYTES, stop)]
            self.chunk_sizes.append(len(chunk))
            yield chunk

    def pop_sent_bytes(self):
        """Return the bytes sent since the last call, apart from one-byte access checks."""
        sizes, self.chunk_sizes = self.chunk_sizes, []
        return sum(size for size in sizes if size > 1)

    def create_download(self):
        return ModelDownload(self, "test://models", [""])


class Node:
    """A cache directory, and the pods that use it."""

    def __init__(self, directory):
        self.directory, self.cache_directory = directory, directory / "cache"
        self.cache_directory.mkdir()

    def get_pod_directory(self, pod):
        return self.cache_directory / f"pod-{pod}"

    def start_pod(self, pod, store, *, max_models=2):
        cache = NodeCache(self.get_pod_directory(pod), max_models * WEIGHT_BYTES, 20)
        store.create_download().link_from_cache(cache, self.directory / pod)

    def is_cached(self, pod):
        return (self.directory / pod / WEIGHTS).is_symlink()

    def read_weights(self, pod):
        """Read the weights as the model's container does, which mounts the pod's directory."""
        path = self.directory / pod / WEIGHTS
        if path.is_symlink():
            relative_path = path.readlink().relative_to(downloader.POD_FILES_PATH)
            path = self.get_pod_directory(pod) / relative_path
        return path.read_bytes()

    def end_grace_periods(self):
        for directory in self.cache_directory.glob("pod-*"):
            os.utime(directory, (0, 0))

    def count_blob_bytes(self):
        return sum(path.stat().st_size for path in self.cache_directory.glob("blobs/*"))


def set_disk_usage(monkeypatch, *, total, free):
    usage = shutil.disk_usage("/")._replace(used=total - free, free=free)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)


@pytest.fixture(autouse=True)
def _use_small_limits(monkeypatch):
    monkeypatch.setattr(journal, "_MIN_RANGE_BYTES", RANGE_BYTES)
    monkeypatch.setattr(fetcher, "RETRY_DELAYS_SECONDS", (0, 0))
    set_disk_usage(monkeypatch, total=10**9, free=10**9)


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path)


@pytest.mark.parametrize("size", [0, 1, RANGE_BYTES, RANGE_BYTES + 1, 10**12 + 7])
def test_ranges_cover_file_exactly(size):
    ranges = journal.split_into_ranges(size)
    assert [0, *(span.stop for span in ranges)] == [*(span.start for span in ranges), size]


def test_ranges_of_one_file_are_read_concurrently(tmp_path):
    store, barrier = MemoryStore(), threading.Barrier(fetcher.CONNECTION_COUNT, timeout=30)
    first_offsets = range(0, barrier.parties * RANGE_BYTES, RANGE_BYTES)
    store.before_chunk = lambda offset: offset in first_offsets and barrier.wait()
    download = store.create_download()
    download.save_to_directory(tmp_path)
    assert (tmp_path / WEIGHTS).read_bytes() == store.content
    assert (tmp_path / "1_Pooling/empty.json").read_bytes() == b""
    assert download.count_downloaded_bytes() == download.total_bytes == WEIGHT_BYTES


def test_broken_connections_continue_at_next_byte(tmp_path):
    store, failed_offsets = MemoryStore(), set()

    def fail_once(offset):
        if offset not in failed_offsets:
            failed_offsets.add(offset)
            raise ModelUnavailableError("connection reset")

    store.before_chunk = fail_once
    store.create_download().save_to_directory(tmp_path)
    assert (tmp_path / WEIGHTS).read_bytes() == store.content
    assert store.pop_sent_bytes() == WEIGHT_BYTES


@with_each_content_id
def test_store_without_ranges_is_read_as_one_stream_and_cached(node, algorithm):
    store, failing_offsets = MemoryStore(algorithm=algorithm), {5 * RANGE_BYTES}

    def fail_once(offset):
        if offset in failing_offsets:
            failing_offsets.remove(offset)
            raise ModelUnavailableError("connection reset")

    store.supports_ranges, store.before_chunk = False, fail_once
    node.start_pod("first", store)
    assert store.pop_sent_bytes() == 5 * RANGE_BYTES + WEIGHT_BYTES
    node.start_pod("second", store)
    assert store.pop_sent_bytes() == 0
    assert (node.is_cached("second"), node.read_weights("second")) == (True, store.content)


@with_each_content_id
def test_next_pod_resumes_interrupted_download(node, algorithm, monkeypatch):
    monkeypatch.setattr(fetcher, "CONNECTION_COUNT", 1)
    store = MemoryStore(algorithm=algorithm)

    def fail_in_sixth_range(offset):
        if offset > 5 * RANGE_BYTES:
            raise ModelUnavailableError("connection reset")

    store.before_chunk = fail_in_sixth_range
    with pytest.raises(ModelUnavailableError, match="connection reset"):
        node.start_pod("first", store)
    store.before_chunk = lambda offset: None
    store.pop_sent_bytes()
    node.start_pod("second", store)
    assert store.pop_sent_bytes() == WEIGHT_BYTES - 5 * RANGE_BYTES
    assert node.read_weights("second") == store.content


@with_each_content_id
def test_concurrent_restarted_and_later_pods_share_one_download(node, algorithm):
    store = MemoryStore(algorithm=algorithm)
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda pod: node.start_pod(pod, store), "abc"))
    for pod in "ad":
        node.start_pod(pod, store)
    assert store.pop_sent_bytes() == node.count_blob_bytes() == WEIGHT_BYTES
    assert all(node.is_cached(pod) and node.read_weights(pod) == store.content for pod in "abcd")


@with_each_content_id
def test_corrupt_range_is_downloaded_again(node, algorithm):
    store = MemoryStore(algorithm=algorithm)
    node.start_pod("first", store)
    with (node.get_pod_directory("first") / WEIGHTS).open("r+b") as file:
        os.pwrite(file.fileno(), bytes([store.content[4321] ^ 1]), 4321)
    store.pop_sent_bytes()
    node.start_pod("second", store)
    assert store.pop_sent_bytes() == RANGE_BYTES
    assert node.read_weights("second") == store.content


def test_content_with_wrong_digest_is_rejected_and_not_reused(node):
    store = MemoryStore()
    content, store.content = store.content, bytes(WEIGHT_BYTES)
    with pytest.raises(ModelError, match=f"{WEIGHTS} does not match its digest"):
        node.start_pod("first", store)
    assert not node.is_cached("first")
    store.content = content
    node.start_pod("second", store)
    assert node.read_weights("second") == content


def test_pod_that_cannot_read_source_gets_no_cached_file(node):
    store = MemoryStore()
    node.start_pod("first", store)

    def deny_access(offset):
        raise ModelError("access denied")

    store.before_chunk = deny_access
    with pytest.raises(ModelError, match="access denied"):
        node.start_pod("second", store)
    assert not node.get_pod_directory("second").exists()


def test_store_that_lists_digest_of_another_store_gets_no_cached_file(node):
    private_store, other_store = MemoryStore(1), MemoryStore(2)
    node.start_pod("first", private_store)
    other_store.content_id = private_store.content_id
    with pytest.raises(ModelError, match="does not match its digest"):
        node.start_pod("second", other_store)
    assert node.read_weights("first") == private_store.content


def test_buckets_of_same_name_and_etag_at_two_endpoints_share_no_file(node):
    first, second = MemoryStore(1, "etag"), MemoryStore(2, "etag")
    second.content_id = first.content_id
    node.start_pod("first", first)
    node.start_pod("second", second)
    assert node.read_weights("first") == first.content
    assert node.read_weights("second") == second.content


def test_least_recently_used_model_is_evicted(node):
    first, second, third = map(MemoryStore, range(3))
    for pod, store in zip("abc", (first, second, first), strict=True):
        for path in node.cache_directory.glob("journals/*"):  # the file system's clock is coarse
            os.utime(path, (0, path.stat().st_mtime - 1))
        node.start_pod(pod, store)
    node.end_grace_periods()
    node.start_pod("d", third)
    assert node.count_blob_bytes() == 2 * WEIGHT_BYTES
    assert [path.name for path in node.cache_directory.glob("pod-*")] == ["pod-d"]
    first.pop_sent_bytes()
    node.start_pod("e", first)
    assert (first.pop_sent_bytes(), node.is_cached("e")) == (0, True)


def test_files_of_running_pod_are_not_evicted(node):
    first, second = MemoryStore(1), MemoryStore(2)
    with hold_pod_directory(node.get_pod_directory("running")):
        node.start_pod("running", first, max_models=1)
        node.end_grace_periods()
        node.start_pod("new", second, max_models=1)
        assert node.read_weights("running") == first.content
        assert (node.is_cached("new"), node.read_weights("new")) == (False, second.content)
        assert node.count_blob_bytes() == WEIGHT_BYTES
    node.start_pod("new", second, max_models=1)
    assert (node.is_cached("new"), node.read_weights("new")) == (True, second.content)


def test_cache_leaves_part_of_disk_available(node, monkeypatch, caplog):
    store = MemoryStore()
    set_disk_usage(monkeypatch, total=10 * WEIGHT_BYTES, free=3 * WEIGHT_BYTES - 1)
    node.start_pod("first", store)
    assert (node.is_cached("first"), node.read_weights("first")) == (False, store.content)
    assert "less than 20% of the disk" in caplog.text


def test_unusable_cache_replaces_links_with_files(node):
    store = MemoryStore()
    node.start_pod("first", store)
    shutil.rmtree(node.cache_directory)
    node.start_pod("first", store)
    assert (node.is_cached("first"), node.read_weights("first")) == (False, store.content)


def test_cached_files_have_fingerprint_of_downloaded_files(node, monkeypatch):
    for module in (downloader, fingerprint):
        monkeypatch.setattr(module, "POD_FILES_PATH", node.get_pod_directory("cached"))
    node.start_pod("cached", MemoryStore())
    MemoryStore().create_download().save_to_directory(node.directory / "uncached")
    assert node.is_cached("cached")
    cached, uncached = ([node.directory / pod] for pod in ("cached", "uncached"))
    assert fingerprint.compute_fingerprint(cached) == fingerprint.compute_fingerprint(uncached)
