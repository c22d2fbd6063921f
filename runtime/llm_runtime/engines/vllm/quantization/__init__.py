"""The project's quantization modes, as vLLM quantization methods.

`configs` registers one vLLM config per mode, which asks the backend for each layer's method.
`methods` has the base classes that load the weights. The kernels are in `cpu/` and `gpu/`.
"""

import logging
import os
from pathlib import Path
from typing import Any

from llm_core.errors import SettingError
from llm_core.model_files.model_directory import SMOOTHQUANT_FILE
from llm_core.sizing.quantization import CheckpointInfo, resolve_quantization_mode
from llm_runtime.engines.vllm.backend import get_backend
from llm_runtime.quantization import checkpoint

log = logging.getLogger(__name__)

CUSTOM_MODES = ("ifq", "ifq_nf4", "smoothquant", "auto")
# vLLM implements FP8 itself. This variant has per-channel weight scales and per-token activation
# scales.
_VLLM_METHOD_NAMES = {"none": None, "fp8": "fp8_per_channel"}
# Inherited by the processes that vLLM spawns. Without it they skip the imports and registration.
_ENABLED_VARIABLE = "LLMSERVICE_QUANTIZES"


def register_modes() -> None:
    """Register the modes with vLLM in this process, if `configure_engine_args` enabled them."""
    if _ENABLED_VARIABLE not in os.environ:
        return
    from llm_runtime.engines.vllm.loader import register_loader
    from llm_runtime.engines.vllm.quantization.configs import register_configs

    register_configs()
    register_loader()


def configure_engine_args(requested_mode: str, args: Any) -> None:
    """Set vLLM's `EngineArgs` for `requested_mode`, or raise if the mode is unsupported."""
    directory = Path(args.model)
    mode = resolve_quantization_mode(
        requested_mode, CheckpointInfo.from_directory(directory), get_backend().get_device()
    )
    if requested_mode == "auto":
        log.info("QUANTIZATION=auto chose %s", mode)
    if mode == "smoothquant":
        checkpoint.validate_checkpoint(directory)
    if requested_mode != "none":
        if args.quantization not in (None, requested_mode):
            raise SettingError(
                f"QUANTIZATION={requested_mode} conflicts with vLLM's "
                f"--quantization={args.quantization}; remove one of them"
            )
        args.quantization = _VLLM_METHOD_NAMES.get(mode, mode)

    from llm_runtime.engines.vllm.loader import LOAD_FORMAT

    has_smoothquant_file = (directory / SMOOTHQUANT_FILE).exists()
    if has_smoothquant_file and args.load_format in ("auto", "hf", "safetensors"):
        args.load_format = LOAD_FORMAT
    elif mode == "smoothquant":
        raise SettingError("QUANTIZATION=smoothquant reads its own file; leave out --load-format")
    get_backend().prepare_quantization(mode)
    if has_smoothquant_file or mode in CUSTOM_MODES:
        os.environ[_ENABLED_VARIABLE] = "1"
        register_modes()
