"""The GPU benchmarks' command lines, which cannot run without a GPU."""

import pytest
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser

from benchmarks.gpu.testbed import GPU_MEMORY_UTILIZATION, KV_OFFLOAD_GIB, build_contenders
from llm_core.settings import read_settings
from llm_runtime.engines.interface import EngineConfig
from llm_runtime.engines.vllm.configuration import build_vllm_config


@pytest.mark.parametrize("name", ["default", "ifq", "lookahead", "offload"])
def test_runtime_accepts_benchmark_flags(model_directory, name):
    settings = read_settings(build_contenders(model_directory)[name].command[3:], {})
    path = str(model_directory)
    config = build_vllm_config(
        EngineConfig(settings.model_dump(mode="json"), path, path, "", {}, 1)
    )
    assert config.cache_config.gpu_memory_utilization == GPU_MEMORY_UTILIZATION
    if name == "offload":
        expected = {"async_init": False, "cpu_bytes_to_use": KV_OFFLOAD_GIB * 2**30}
        assert config.kv_transfer_config.kv_connector_extra_config == expected


def test_stock_server_accepts_benchmark_flags(model_directory):
    flags = list(build_contenders(model_directory)["stock"].command[4:])
    args = make_arg_parser(FlexibleArgumentParser()).parse_args(flags)
    assert (args.model_tag, args.served_model_name) == (str(model_directory), ["model"])
