"""The vLLM engine. No other package imports vLLM.

`engine` drives vLLM's `EngineCore` in-process, with the config that `configuration` builds from the
settings. Code that depends on the device or on the vLLM release is in `cpu/` and `gpu/`, behind the
`Backend` protocol. `plugin` adds the project's quantization modes and model families to vLLM's own
server. This module implements `EnginePackage` and imports vLLM lazily, because the API server's
process imports it too.
"""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from llm_core.errors import EngineError
from llm_core.sizing.footprint import validate_cpu_kv_offload
from llm_core.sizing.quantization import CheckpointInfo, resolve_quantization_mode
from llm_runtime import hardware
from llm_runtime.engines.vllm.environment import (
    enlarge_thread_stacks,
    is_environment_prepared,
    prepare_environment,
)
from llm_runtime.engines.vllm.parser_selection import choose_parsers

if TYPE_CHECKING:
    from llm_core.settings import Settings
    from llm_runtime.engines.interface import Engine, EngineConfig, OutputParserFactory
    from llm_runtime.prompts.prompt_builder import PromptBuilder

# The ranks that vLLM spawns for the engine need the same preparation. vLLM's own server, which
# imports this package as a plugin, keeps its environment.
if is_environment_prepared():
    prepare_environment()


def validate_settings(settings: Settings) -> None:
    prepare_environment()  # the server imports transformers, which would import torchvision
    if importlib.util.find_spec("vllm") is None:
        raise EngineError("vLLM is not installed; install this package's vllm or cpu extra")
    if settings.kv_offload_gib and hardware.get_device().kind != "cuda":  # this runs nvidia-smi
        validate_cpu_kv_offload(settings)


def validate_model(settings: Settings, model: CheckpointInfo) -> None:
    resolve_quantization_mode(settings.quantization, model, hardware.get_device())


def import_engine() -> Callable[[EngineConfig], Engine[Any]]:
    prepare_environment()
    enlarge_thread_stacks()
    from llm_runtime.engines.vllm.lazy_compile import defer_compile_decorators

    with defer_compile_decorators():
        from llm_runtime.engines.vllm.engine import load_engine
    return load_engine


def get_engine_key(engine_config: EngineConfig) -> str:
    from llm_runtime.engines.vllm.swapping.engine_key import compute_engine_key

    return compute_engine_key(engine_config)


def create_parser_factory(
    settings: Settings, prompt_builder: PromptBuilder
) -> OutputParserFactory | None:
    parser_names = choose_parsers(prompt_builder.template_source, settings.engine_args)
    if not parser_names.tool_call_parser and not parser_names.reasoning_parser:
        return None  # the server process then never imports vLLM
    prepare_environment()
    from llm_runtime.engines.vllm.parsers import VllmParserFactory

    return VllmParserFactory(parser_names, prompt_builder.tokenizer)
