"""Corrupt, changing and evicted models: the real manager and files, with fake workers."""

import asyncio
import gc
import json
import shutil
import weakref
from unittest.mock import Mock

import pytest
from safetensors import SafetensorError, safe_open

from llm_core.contracts.model_pool import (
    FilesPin,
    ModelDescriptor,
    ModelLoadError,
    encode_descriptor,
)
from llm_core.errors import EngineError, ModelError
from llm_core.model_files.fingerprint import compute_fingerprint, parse_mismatch
from llm_core.settings import Settings
from llm_core.sizing.quantization import DeviceInfo
from llm_core.units import GIB
from llm_runtime.model.provider import ModelSelector
from llm_runtime.repository import catalog
from llm_runtime.repository import manager as manager_module
from llm_runtime.repository.device_memory import DeviceMemory
from llm_runtime.repository.weight_validation import validate_weight_files
from tests.runtime.repository.fake_workers import FakeSupply
from tests.support.generated_task_models import write_cross_encoder
from tests.support.model_repository import write_fine_tune

CACHE_BYTES = 20 * 2**20


@pytest.fixture(scope="module")
def source_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    write_fine_tune(root / "chat")
    write_cross_encoder(root / "reranker")
    return root


@pytest.fixture
async def pool(source_root, tmp_path, monkeypatch):
    monkeypatch.setattr(catalog, "SETTLE_SECONDS", 0)
    pool = FakeSupply()
    pool.root = shutil.copytree(source_root, tmp_path / "models")
    pool.weights_path = pool.root / "reranker/model.safetensors"
    memory = DeviceMemory(DeviceInfo("cpu"), 1, 8 * GIB, 8 * GIB, 1, CACHE_BYTES)
    settings = Settings(model_repository=str(pool.root), model_time_slice=0)
    pool.manager = manager_module.RepositoryManager(settings, Mock(), memory, pool)
    task = asyncio.create_task(pool.manager.run())
    yield pool
    assert not task.done()
    task.cancel()


async def request_model(pool, directory, name=None, **fields):
    descriptor = ModelDescriptor(name or directory, directory, **fields)
    async with pool.manager.acquire_model(ModelSelector(encode_descriptor(descriptor))) as model:
        return model


@pytest.mark.parametrize(
    ("changes", "data_size"),
    [
        ({}, 17),
        ({"shape": [3]}, 16),
        ({"shape": "2"}, 16),
        ({"dtype": "F16"}, 16),
        ({"dtype": "float32"}, 16),
        ({"data_offsets": [4, 12]}, 12),
        ({"data_offsets": [12, 20]}, 20),
    ],
)
def test_header_that_the_library_rejects_is_rejected(tmp_path, changes, data_size):
    def write_file(changes, data_size):
        first = {"dtype": "BOOL", "shape": [2, 4], "data_offsets": [0, 8]}
        second = {"dtype": "F32", "shape": [2], "data_offsets": [8, 16]} | changes
        header = json.dumps({"second": second, "first": first}).encode()
        path.write_bytes(len(header).to_bytes(8, "little") + header + bytes(data_size))

    path = tmp_path / "model.safetensors"
    write_file({}, 16)
    validate_weight_files(tmp_path)
    write_file(changes, data_size)
    with pytest.raises(SafetensorError):
        safe_open(path, framework="numpy")
    with pytest.raises(ModelError, match=r"model\.safetensors is corrupt"):
        validate_weight_files(tmp_path)


async def test_corrupt_file_stops_no_engine(pool):
    await request_model(pool, "chat")
    pool.weights_path.write_bytes(pool.weights_path.read_bytes() + b"trailing bytes")
    with pytest.raises(ModelLoadError, match="is corrupt: it has"):
        await request_model(pool, "reranker")
    assert len(pool.operations) == 1


async def test_trial_load_retries_unchanged_files(pool, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(pool, "run_operation", Mock(side_effect=EngineError("I/O error")))
        with pytest.raises(ModelLoadError, match="I/O error"):
            await request_model(pool, "reranker")
    await request_model(pool, "chat")
    descriptor = encode_descriptor(ModelDescriptor("reranker", "reranker"))
    assert (await pool.manager.load_model(descriptor)).state == "loaded"


async def test_request_waits_until_a_copy_is_complete(pool, monkeypatch):
    def continue_copy(_):
        size = pool.weights_path.stat().st_size
        if chunk := content[size : size + len(content) // 8]:
            with pool.weights_path.open("ab") as file:
                file.write(chunk)
        return 0.001 if chunk else 0

    content = pool.weights_path.read_bytes()
    pool.weights_path.write_bytes(b"")
    monkeypatch.setattr(catalog.FileStamps, "get_settle_delay", continue_copy)
    assert (await request_model(pool, "reranker")).files.name == "reranker"
    assert len(pool.operations) == 1


async def test_copy_that_begins_during_the_preparation_is_no_failure(pool, monkeypatch):
    def prepare_during_copy(*args):
        monkeypatch.setattr(manager_module, "prepare_version", prepare_version)
        pool.weights_path.write_bytes(content[:100])
        try:
            return prepare_version(*args)
        finally:
            pool.weights_path.unlink()
            pool.weights_path.write_bytes(content)
            (pool.root / "reranker/generation_config.json").write_text("{}")

    content, prepare_version = pool.weights_path.read_bytes(), manager_module.prepare_version
    monkeypatch.setattr(manager_module, "prepare_version", prepare_during_copy)
    assert (await request_model(pool, "reranker")).files.name == "reranker"


async def test_incomplete_copy_over_pinned_files_is_a_mismatch(pool):
    """Only that error makes the router queue the request, and the operator check the files."""
    directory = pool.weights_path.parent
    pins = (FilesPin(("reranker",), compute_fingerprint([directory])),)
    pool.weights_path.write_bytes(b"")
    with pytest.raises(ModelLoadError) as caught:
        await request_model(pool, "reranker", pins=pins)
    assert parse_mismatch(str(caught.value)) == compute_fingerprint([directory])


async def test_tokenizers_beyond_the_cache_limit_are_freed(pool):
    """The versions share their weights, so only their tokenizers fill the cache."""
    references = []
    for index in range(10):
        model = await request_model(pool, "chat", f"chat-{index}")
        references.append(weakref.ref(model.prompt_builder.tokenizer))
    gc.collect()
    live_indices = [index for index, reference in enumerate(references) if reference()]
    assert 1 < len(live_indices) < 10
    assert live_indices == list(range(10))[-len(live_indices) :]
    assert pool.manager.metrics.registry.get_sample_value("llmservice_weight_cache_bytes") <= (
        CACHE_BYTES
    )
    assert (await request_model(pool, "chat", "chat-0")).files.name == "chat-0"
