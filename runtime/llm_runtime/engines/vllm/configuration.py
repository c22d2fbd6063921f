"""Builds vLLM's configuration from the settings: engine args, lookahead and listen addresses."""

import os
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import psutil
from torch.distributed import TCPStore
from vllm import EngineArgs, ModelRegistry
from vllm.config import StructuredOutputsConfig, VllmConfig
from vllm.model_executor.models.registry import _LazyRegisteredModel
from vllm.utils.argparse_utils import FlexibleArgumentParser

from llm_core.errors import SettingError
from llm_core.http.listener import open_listener
from llm_core.model_files import lora, model_directory
from llm_core.model_files.architectures import is_cross_encoder, is_whisper
from llm_core.settings import Settings
from llm_core.sizing.footprint import get_default_batched_tokens
from llm_runtime.engines.interface import EngineConfig
from llm_runtime.engines.vllm import loader, mapped_families, quantization
from llm_runtime.engines.vllm.backend import JsonConfig, get_backend
from llm_runtime.engines.vllm.parser_selection import choose_parsers
from llm_runtime.engines.vllm.tasks import configure_task_args

_LOOPBACK = "127.0.0.1"
_ANY_PORT = 1
_AUTO_MAX_MODEL_LEN = -1
_MIN_ADAPTERS_PER_STEP = 4  # for an engine that gets more adapters later
_UNBOUNDED_LORA_COUNT = 2**20  # `AdapterCache` evicts; vLLM would reread files that have changed
# The server assigns GPUs, loads the tokenizer and names the model, so these must come from its
# settings. Maps each `EngineArgs` field to the variable to use instead.
_RESERVED_ENGINE_ARGS = {
    "model": "MODEL_PATH",
    "tokenizer": "MODEL_PATH",
    "served_model_name": "MODEL_ID",
    "tensor_parallel_size": "TP",
    "data_parallel_size": "WORKER_NUM",
    "nnodes": "NUM_NODES",
    "node_rank": "NODE_RANK",
    "master_addr": "LEADER_HOST",
    "master_port": "LEADER_PORT",
}


def configure_listen_address(leader_address: str | None) -> None:
    """Make vLLM's ranks listen on the interface that routes to `leader_address`.

    With None, all ranks are on one machine and listen on loopback only.
    """
    address = _get_source_address(leader_address) if leader_address else _LOOPBACK
    os.environ.setdefault("VLLM_HOST_IP", address)
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")  # "=": exact match


def start_store_server(address: str, port: int) -> TCPStore:
    """Serve the ranks' TCPStore on `address` only, for as long as the result is referenced.

    The store that torch would start listens on every address. The environment variables make the
    ranks that this process spawns connect as clients, as they do under torchrun.
    """
    listener = open_listener(address, port, "LEADER_PORT")
    os.environ.update(
        TORCHELASTIC_USE_AGENT_STORE="True", MASTER_ADDR=address, MASTER_PORT=str(port)
    )
    return TCPStore(
        address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def _get_source_address(address: str) -> str:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((address, _ANY_PORT))  # only looks up the route; nothing is sent
        return str(probe.getsockname()[0])


def enable_lookahead(args: EngineArgs, max_draft_length: int) -> None:
    """Enable lookahead in `args`, for the engine or for vLLM's own server."""
    if args.speculative_config:
        raise SettingError(
            "lookahead conflicts with --speculative-config and --speculative-model; "
            "remove one of them"
        )
    get_backend().enable_lookahead(args, max_draft_length)


def build_vllm_config(engine_config: EngineConfig) -> VllmConfig:
    """Build vLLM's config from the settings, the backend's defaults and the user's vLLM flags."""
    backend = get_backend()
    settings = Settings.model_validate(engine_config.settings)
    configure_listen_address(settings.leader_host if settings.num_nodes > 1 else None)
    config = model_directory.read_config(Path(engine_config.model_directory))
    parser_names = choose_parsers(engine_config.chat_template, settings.engine_args)
    adapter_configs = [
        model_directory.check_adapter(Path(path)) for path in engine_config.adapters.values()
    ]
    values = {
        "model": engine_config.model_directory,
        "tokenizer": engine_config.tokenizer_directory,
        "tensor_parallel_size": engine_config.tensor_parallel_size,
        "max_model_len": settings.max_model_len or _AUTO_MAX_MODEL_LEN,
        "max_num_seqs": settings.max_num_seqs,
        "max_num_batched_tokens": settings.max_num_batched_tokens,
        "gpu_memory_utilization": settings.gpu_memory_utilization,
        "trust_remote_code": settings.trust_remote_code,
        "seed": engine_config.seed,
        # The API layer supplies every sampling parameter and stop token.
        "generation_config": "vllm",
        "reasoning_parser": parser_names.reasoning_parser or "",
        # Given unrestricted whitespace, a small model often generates nothing else.
        "structured_outputs_config": StructuredOutputsConfig(
            backend="xgrammar", disable_any_whitespace=True
        ),
        # The cache's sender and receiver must see the same requests, and an abort between them
        # desynchronizes the two.
        "mm_processor_cache_gb": 0,
        "use_tqdm_on_load": False,
        **_get_multi_node_args(settings),
        **backend.get_default_engine_args(settings, config),
        **_get_lora_args(settings, adapter_configs),
    }
    args = _build_engine_args(values, parser_names.other_args)
    mapped_families.configure_engine_args(args)
    configure_task_args(args, config)
    quantization.configure_engine_args(settings.quantization, args)
    if loader.has_default_loading(args):
        loader.register_loader()
        args.load_format = loader.LOAD_FORMAT
    _import_architectures(config.get("architectures") or [])
    backend.complete_engine_args(args, settings, engine_config)
    if settings.use_lookahead and not (is_whisper(config) or is_cross_encoder(config)):
        enable_lookahead(args, settings.num_speculative_tokens)
    speculative_config = args.speculative_config
    if (
        speculative_config
        and speculative_config.get("method") == "suffix"
        and (args.enable_lora or settings.model_repository or not settings.share_cache_across_keys)
    ):
        # vLLM's global corpus of earlier completions ignores cache_salt and adapters, so disable
        # it. This applies without API keys too: a gateway may send cache scopes at any time.
        speculative_config.setdefault("suffix_decoding_max_cached_requests", 0)
        if settings.model_repository:  # no flag may share it between models
            speculative_config["suffix_decoding_max_cached_requests"] = 0
    if args.max_num_batched_tokens is None:
        context_length = args.create_model_config().max_model_len
        # With adapters, vLLM requires a step to hold a whole draft for every sequence.
        has_drafts = args.enable_lora and settings.use_lookahead
        tokens_per_sequence = 1 + (settings.num_speculative_tokens if has_drafts else 0)
        min_token_count = (args.max_num_seqs or 1) * tokens_per_sequence
        args.max_num_batched_tokens = get_default_batched_tokens(
            config, context_length, min_token_count
        )
    return args.create_engine_config()


def _get_lora_args(settings: Settings, adapter_configs: Sequence[JsonConfig]) -> dict[str, Any]:
    accepts_more = bool(settings.max_lora_rank)
    if not (adapter_configs or accepts_more):
        return {}
    rank = max([settings.max_lora_rank or 0, *map(lora.get_rank, adapter_configs)])
    adapter_count = max(len(adapter_configs), _MIN_ADAPTERS_PER_STEP if accepts_more else 1)
    return {
        "enable_lora": True,
        "max_lora_rank": lora.round_up_vllm_rank(rank),
        "max_cpu_loras": _UNBOUNDED_LORA_COUNT,
        **get_backend().get_lora_args(adapter_count, adapter_configs),
    }


def _get_multi_node_args(settings: Settings) -> dict[str, Any]:
    if settings.num_nodes == 1:
        return {}
    return {
        "distributed_executor_backend": "mp",
        "nnodes": settings.num_nodes,
        "node_rank": settings.node_rank,
        "master_addr": settings.leader_host,
        "master_port": settings.leader_port + 1,
    }


def _build_engine_args(values: dict[str, Any], flags: list[str]) -> EngineArgs:
    """Apply the user's `flags` for vLLM over `values`."""
    args = EngineArgs(**values)
    if not flags:
        return args  # building vLLM's argument parser is slow

    def raise_flag_error(message: str) -> NoReturn:
        raise SettingError(f"vLLM rejected the flags after --: {message}")

    parser: Any = EngineArgs.add_cli_args(FlexibleArgumentParser())
    parser.error = raise_flag_error
    parser.set_defaults(**{name: getattr(args, name) for name in values} | {"max_model_len": None})
    parsed_args = EngineArgs.from_cli_args(parser.parse_args(flags))
    parsed_args.max_model_len = parsed_args.max_model_len or args.max_model_len
    for name, variable in _RESERVED_ENGINE_ARGS.items():
        if getattr(parsed_args, name) != getattr(args, name):
            raise SettingError(f"--{name.replace('_', '-')} cannot follow --; use {variable}")
    return parsed_args


def _import_architectures(architectures: list[str]) -> None:
    """Import the model classes now. Otherwise vLLM inspects each one in a slow subprocess."""
    for name in architectures:
        entry = ModelRegistry.models.get(name)
        if isinstance(entry, _LazyRegisteredModel):
            del ModelRegistry.models[name]
            ModelRegistry.register_model(name, entry.load_model_cls())
