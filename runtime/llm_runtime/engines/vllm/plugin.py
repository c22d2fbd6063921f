"""The vLLM plugin, which adds the project's flags, quantization modes and model families."""

import argparse
import sys
from typing import Any

from llm_core.errors import LLMServiceError, SettingError
from llm_core.settings import read_settings
from llm_runtime.engines.vllm import mapped_families, quantization
from llm_runtime.engines.vllm.backend import get_backend
from llm_runtime.engines.vllm.environment import is_environment_prepared
from llm_runtime.engines.vllm.legacy_flags import add_legacy_flags, parse_legacy_flags


def register() -> None:
    """Register the project's extensions. vLLM calls this entry point in each of its processes."""
    mapped_families.register_families()
    quantization.register_modes()
    if is_environment_prepared():  # a rank of the project's engine
        from llm_runtime.engines.vllm.loader import register_loader
        from llm_runtime.engines.vllm.tasks import register_whisper

        register_loader()
        register_whisper()
    _patch_engine_args_cli()


def _patch_engine_args_cli() -> None:
    """Wrap the `EngineArgs` methods that add and parse flags, since a plugin gets no parser."""
    from vllm import EngineArgs

    patched_class: Any = EngineArgs
    upstream_add_cli_args = patched_class.add_cli_args
    upstream_from_cli_args = patched_class.from_cli_args.__func__

    def add_cli_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        upstream_add_cli_args(parser)
        parser.add_argument(
            "--use-lookahead",
            action="store_true",
            help="Draft tokens from the prompt and from earlier completions.",
        )
        add_legacy_flags(parser)
        return parser

    def from_cli_args(cls: type, namespace: argparse.Namespace) -> Any:
        args = upstream_from_cli_args(cls, namespace)
        try:
            mapped_families.configure_engine_args(args)
            if adapters := getattr(namespace, "lora_modules", None):
                _reserve_lora_slots(args, len(adapters))
            if args.quantization in quantization.CUSTOM_MODES:
                quantization.configure_engine_args(args.quantization, args)
            _configure_speculative_decoding(
                args, parse_legacy_flags(namespace), getattr(namespace, "use_lookahead", False)
            )
        except LLMServiceError as error:
            sys.exit(f"error: {error}")
        return args

    patched_class.add_cli_args = staticmethod(add_cli_args)
    patched_class.from_cli_args = classmethod(from_cli_args)


def _reserve_lora_slots(args: Any, adapter_count: int) -> None:
    args.max_loras = max(args.max_loras, get_backend().get_min_lora_slots(adapter_count))
    if args.max_cpu_loras:
        args.max_cpu_loras = max(args.max_cpu_loras, args.max_loras)


def _configure_speculative_decoding(
    args: Any, options: dict[str, Any], use_lookahead: bool
) -> None:
    if "model" in options:
        if options["model"] == "[ngram]":
            options |= {"model": "ngram", "method": "ngram"}
        args.speculative_config = options
    if use_lookahead:
        from llm_runtime.engines.vllm.configuration import enable_lookahead

        environment = {"NUM_SPECULATIVE_TOKENS": str(options.get("num_speculative_tokens", ""))}
        enable_lookahead(args, read_settings([], environment).num_speculative_tokens)
    elif options and "model" not in options:
        raise SettingError(
            "the speculative decoding flags need --use-lookahead or --speculative-model"
        )
