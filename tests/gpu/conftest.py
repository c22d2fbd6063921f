import contextlib

import pytest

from llm_runtime import hardware
from tests.support.generated_models import write_generated_model
from tests.support.servers import start_runtime

# Several servers share the GPU. A fixed cache size keeps them from measuring each other's memory.
_SHARED_GPU_FLAGS = ("--gpu-memory-utilization=0.05", "--kv-cache-memory-bytes=64M")


@pytest.fixture(scope="session", autouse=True)
def _require_gpu():
    if not hardware.list_visible_gpus():
        pytest.skip("no NVIDIA GPU is visible")


@pytest.fixture(scope="session")
def model_directory(tmp_path_factory):
    return write_generated_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def start_server():
    @contextlib.contextmanager
    def start(directory, *vllm_flags, **variables):
        is_vllm = variables.get("ENGINE", "vllm") == "vllm"
        flags = ["--", *_SHARED_GPU_FLAGS, *vllm_flags] if is_vllm else []
        if not is_vllm:
            variables["CUDA_HOME"] = "/nonexistent"  # angel-deepspeed has no CUDA toolkit
        with start_runtime(
            directory, *flags, cold_start=True, HF_HUB_OFFLINE="1", **variables
        ) as server:
            yield server

    return start
