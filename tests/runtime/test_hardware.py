import pytest

from llm_core.errors import SettingError
from llm_core.settings import Settings
from llm_runtime import hardware
from llm_runtime.engines.worker import assign_devices


def write_cgroup_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text(text + "\n")
    return directory


@pytest.mark.parametrize(
    "files",
    [
        {"cpu.max": "150000 100000", "memory.max": "4096"},
        {
            "cpu/cpu.cfs_quota_us": "50000",
            "cpu/cpu.cfs_period_us": "100000",
            "memory/memory.limit_in_bytes": "4096",
        },
    ],
)
def test_limits_are_read_from_cgroup_v1_and_v2(tmp_path, files):
    assert hardware.get_cpu_count(write_cgroup_files(tmp_path, files)) == 1
    assert hardware.get_memory_limit(tmp_path) == 4096


@pytest.mark.parametrize(
    "files",
    [
        {"cpu.max": "max 100000", "memory.max": "max"},
        {"cpu/cpu.cfs_quota_us": "-1", "memory/memory.limit_in_bytes": "9223372036854771712"},
    ],
)
def test_unlimited_cgroup_sets_no_limits(tmp_path, files):
    assert hardware.get_cpu_count(write_cgroup_files(tmp_path, files)) == hardware.get_cpu_count(
        tmp_path / "absent"
    )
    assert hardware.get_memory_limit(tmp_path) is None


@pytest.mark.parametrize(
    "files",
    [
        {
            "memory.max": "1000",
            "memory.stat": "anon 300\nfile 500\nshmem 100\nanon_thp 200\nactive_anon 50\n",
        },
        {
            "memory/memory.limit_in_bytes": "1000",
            "memory/memory.stat": "shmem 9\ntotal_cache 500\ntotal_rss 300\ntotal_shmem 100\n",
        },
    ],
)
def test_free_memory_includes_page_cache_in_cgroup_v1_and_v2(tmp_path, files):
    assert hardware.get_free_memory(0.9, write_cgroup_files(tmp_path, files)) == 500
    assert hardware.get_free_memory(0.3, tmp_path) == 0


def test_assign_devices_splits_gpus_between_workers():
    tensor_parallel_size, environments = assign_devices(
        Settings(worker_num=2), ["4", "5", "6", "7"], cpu_count=8
    )
    assert tensor_parallel_size == 2
    assert [e["CUDA_VISIBLE_DEVICES"] for e in environments] == ["4,5", "6,7"]
    with pytest.raises(SettingError, match="TP=2 with WORKER_NUM=2 needs 4 GPUs, and there are 3"):
        assign_devices(Settings(worker_num=2, num_gpus=2), ["0", "1", "2"], cpu_count=8)


def test_assign_devices_uses_gpus_of_all_nodes():
    tensor_parallel_size, environments = assign_devices(
        Settings(num_nodes=2), ["0", "1"], cpu_count=8
    )
    assert (tensor_parallel_size, environments) == (4, [{"CUDA_VISIBLE_DEVICES": "0,1"}])
    with pytest.raises(SettingError, match="needs 8 GPUs, and there are 4"):
        assign_devices(Settings(num_nodes=2, num_gpus=8), ["0", "1"], cpu_count=8)


def test_assign_devices_defaults_to_one_gpu_for_deepspeed():
    assignment = assign_devices(Settings(engine="deepspeed"), ["0", "1"], cpu_count=8)
    assert assignment == (1, [{"CUDA_VISIBLE_DEVICES": "0"}])


@pytest.mark.parametrize(
    ("settings", "tensor_parallel_size", "thread_counts"),
    [
        (Settings(worker_num=2), 1, ["4", "4"]),
        (Settings(num_gpus=16), 16, ["1"]),
        (Settings(num_nodes=2), 2, ["8"]),
        (Settings(num_nodes=2, num_gpus=4), 4, ["4"]),
    ],
)
def test_assign_devices_splits_cores_between_processes(
    monkeypatch, settings, tensor_parallel_size, thread_counts
):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assignment = assign_devices(settings, [], cpu_count=8)
    assert assignment.tensor_parallel_size == tensor_parallel_size
    assert [
        environment["OMP_NUM_THREADS"] for environment in assignment.environments
    ] == thread_counts
