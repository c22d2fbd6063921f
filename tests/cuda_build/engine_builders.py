"""Engines and configurations from `run`'s variables, with the fake executor."""

from llm_core.settings import read_settings
from llm_runtime.engines import import_engine_package
from llm_runtime.engines.interface import EngineConfig
from llm_runtime.engines.vllm.configuration import build_vllm_config
from tests.cuda_build.fake_executor import FakeExecutor

EXECUTOR_FLAG = f"--distributed-executor-backend={FakeExecutor.__module__}.FakeExecutor"


def build_engine_config(directory, *vllm_flags, adapters=None, rank_count=1, **variables):
    settings = read_settings(["--", EXECUTOR_FLAG, *vllm_flags], variables).model_dump(mode="json")
    config = EngineConfig(settings, str(directory), str(directory), "", adapters or {}, rank_count)
    if settings["model_repository"]:
        config.model_key = config.weights_key = directory.name
    return config


def load_fake_engine(*args, **options):
    return import_engine_package("vllm").import_engine()(build_engine_config(*args, **options))


def build_fake_vllm_config(*args, **options):
    return build_vllm_config(build_engine_config(*args, **options))
