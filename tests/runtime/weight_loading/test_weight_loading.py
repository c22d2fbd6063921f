import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from llm_core.errors import ModelError
from llm_runtime import hardware
from llm_runtime.weight_loading import prefetch, tensor_reader


@pytest.fixture
def shards(tmp_path, monkeypatch):
    """Two files and their tensors, which span several chunks and several read-ahead windows."""
    monkeypatch.setattr(tensor_reader, "CHUNK_BYTES", 1000)
    monkeypatch.setattr(tensor_reader, "_READ_AHEAD_BYTES", 5000)
    torch.manual_seed(0)
    tensors_by_path = {
        tmp_path / "1.safetensors": {
            "matrix": torch.randn(70, 33).bfloat16(),
            "scalar": torch.tensor(1.5),
            "empty": torch.empty(0, 3),
            "mask": torch.rand(7) > 0.5,
        },
        tmp_path / "2.safetensors": {
            "large": torch.randn(100, 100),
            "fp8": torch.randn(41).to(torch.float8_e4m3fn),
        },
    }
    for path, tensors in tensors_by_path.items():
        save_file(tensors, path)
    return tensors_by_path


@pytest.mark.parametrize("max_copied_bytes", [2**30, 10_000])
def test_read_tensors_returns_saved_tensors(shards, monkeypatch, max_copied_bytes):
    monkeypatch.setattr(tensor_reader, "_MAX_COPIED_BYTES", max_copied_bytes)
    expected = {name: tensor for tensors in shards.values() for name, tensor in tensors.items()}
    actual = dict(tensor_reader.read_tensors(list(shards)))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize(("keeps_tensors", "expected_count"), [(False, 20), (True, 10)])
def test_read_tensors_bounds_live_copies(tmp_path, monkeypatch, keeps_tensors, expected_count):
    monkeypatch.setattr(tensor_reader, "_READ_AHEAD_BYTES", 0)
    monkeypatch.setattr(tensor_reader, "_MAX_COPIED_BYTES", 10 * 400)
    path = tmp_path / "model.safetensors"
    save_file({str(index): torch.ones(100) for index in range(20)}, path)

    def is_mapped(tensor):
        lines = Path("/proc/self/maps").read_text().splitlines()
        spans = [line.split()[0].split("-") for line in lines if line.endswith(str(path))]
        return any(int(start, 16) <= tensor.data_ptr() < int(end, 16) for start, end in spans)

    kept_views, copy_count = [], 0
    for _, tensor in tensor_reader.read_tensors([path]):
        copy_count += not is_mapped(tensor)
        kept_views += [tensor[:1]] if keeps_tensors else []
    assert copy_count == expected_count


def test_read_tensors_reports_file_truncated_during_read(shards, monkeypatch):
    read_into = tensor_reader._read_into

    def truncate_and_read(buffer, path, offset):
        os.truncate(path, 2000)
        read_into(buffer, path, offset)

    monkeypatch.setattr(tensor_reader, "_read_into", truncate_and_read)
    with pytest.raises(ModelError, match=r"2\.safetensors ends at byte"):
        list(tensor_reader.read_tensors(list(shards)[1:]))


@pytest.mark.parametrize(("memory_limit", "expected_sizes"), [(None, [200, 300]), (320, [200, 64])])
def test_prefetch_reads_files_up_to_memory_limit(
    tmp_path, monkeypatch, memory_limit, expected_sizes
):
    paths = [tmp_path / "1", tmp_path / "2"]
    paths[0].write_bytes(bytes(200))
    paths[1].write_bytes(bytes(300))
    reads, preadv = [], os.preadv

    def record_read(descriptor, buffers, offset):
        byte_count = preadv(descriptor, buffers, offset)
        reads.append((os.fstat(descriptor).st_ino, range(offset, offset + byte_count)))
        return byte_count

    monkeypatch.setattr(os, "preadv", record_read)
    monkeypatch.setattr(prefetch, "CHUNK_BYTES", 64)
    monkeypatch.setattr(hardware, "get_memory_limit", lambda: memory_limit)
    prefetch.prefetch_files(paths)
    for path, size in zip(paths, expected_sizes, strict=True):
        offsets = [
            offset for inode, span in reads if inode == path.stat().st_ino for offset in span
        ]
        assert sorted(offsets) == list(range(size))
