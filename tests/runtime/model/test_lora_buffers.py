"""Which LoRA buffers an engine starts with, and how requests wait for its restart."""

import asyncio
import json
from types import SimpleNamespace

import pytest

from llm_core.errors import EngineError, ModelError, TooManyRequestsError
from llm_core.settings import Settings
from llm_runtime import hardware
from llm_runtime.model.lora_buffers import LoraBuffers, LoraPlanner
from llm_runtime.model.model_files import ModelFiles
from llm_runtime.model.request_gate import RequestGate
from tests.core.stores.test_s3 import write_adapter

ADAPTER_CONFIGS = {
    "small": {"r": 4},
    "wide": {"r": 100},
    "head": {"r": 4, "target_modules": ["lm_head"]},
}


@pytest.fixture
def get_directories(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "is_cpu_installation", lambda: False)
    (tmp_path / "config.json").write_text("{}")
    for name, config in ADAPTER_CONFIGS.items():
        (write_adapter(tmp_path / name) / "adapter_config.json").write_text(json.dumps(config))
    return lambda *names: {name: str(tmp_path / name) for name in names}


def create_planner(directory, *, can_restart=True, **fields):
    settings = Settings(**{"engine": "vllm", "adapters_file": "adapters.json", **fields})
    files = ModelFiles(settings, "base", directory, "base", directory, {})
    return LoraPlanner(files, can_restart=can_restart)


@pytest.mark.parametrize(
    ("current", "names", "expected"),
    [
        ((0, False), [], False),
        ((0, False), ["small"], True),
        ((0, False), ["missing"], False),
        ((16, False), [], False),
        ((16, True), ["missing"], False),
        ((16, False), ["small", "wide"], True),
        ((128, False), ["small"], False),
        ((16, False), ["small", "head"], True),
        ((16, True), ["small"], True),
    ],
)
def test_restart_on_a_gpu(tmp_path, get_directories, current, names, expected):
    planner = create_planner(tmp_path)
    planner.current_buffers = LoraBuffers(*current)
    assert planner.needs_restart(get_directories(*names)) == expected


@pytest.mark.parametrize(
    "options", [{"max_lora_rank": 128}, {"engine": "deepspeed"}, {"can_restart": False}]
)
def test_no_restart(tmp_path, get_directories, options):
    planner = create_planner(tmp_path, **options)
    assert not planner.needs_restart(get_directories("wide"))
    assert not planner.needs_restart({})


def test_failed_buffers_keep_the_working_adapters_and_are_retried_after_removal(
    tmp_path, get_directories
):
    planner, directories = create_planner(tmp_path), get_directories("wide", "head")
    planner.current_buffers = LoraBuffers(16, has_embeddings=True)
    plans = planner.list_plans(directories)
    assert [list(plan.adapters) for plan in plans] == [["wide", "head"], ["head"], []]
    planner.record_failure(plans[0].buffers, EngineError("out of memory"))
    assert not planner.needs_restart(directories)
    with pytest.raises(ModelError, match=r"rank 128.*out of memory"):
        planner.validate_adapter(directories["wide"])
    assert not planner.needs_restart(get_directories("head"))
    assert planner.needs_restart(directories)


async def test_gate_drains_running_requests_and_holds_a_bounded_number_of_new_ones():
    gate, events = RequestGate(max_waiting=1), []

    async def restart_engine():
        async with gate.hold_requests(SimpleNamespace(load=1)):
            events.append("restarted")

    async def send_request():
        await gate.acquire_lease()
        events.append("admitted")

    await gate.acquire_lease()
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(restart_engine())
        tasks.create_task(send_request())
        await asyncio.sleep(0)
        with pytest.raises(TooManyRequestsError, match="restarting"):
            await gate.acquire_lease()
        events.append("finished")
        gate.release_lease()
    assert events == ["finished", "restarted", "admitted"]
