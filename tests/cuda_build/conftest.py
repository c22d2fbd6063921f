"""These tests run in `.venv-cuda`: vLLM's CUDA build, on the oldest supported Python."""

import os
import shutil

import pytest

from llm_runtime.engines.vllm.environment import prepare_environment
from llm_runtime.quantization.quantize import quantize_model
from tests.cuda_build.fake_platform import install_fake_platform

prepare_environment()
install_fake_platform()


@pytest.fixture(scope="session")
def model_directory(tmp_path_factory):
    from tests.support.generated_models import write_generated_model

    return write_generated_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def smoothquant_directory(model_directory, tmp_path_factory):
    directory = shutil.copytree(model_directory, tmp_path_factory.mktemp("smoothquant") / "model")
    quantize_model(directory, None, lambda *_: None, trust_remote_code=False)
    return directory


@pytest.fixture(autouse=True)
def _restore_environment():
    from vllm.envs import disable_envs_cache

    environment = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(environment)
    disable_envs_cache()
