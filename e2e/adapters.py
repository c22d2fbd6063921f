"""LoRA adapters for the scenarios, written without torch."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from llm_core.model_files.model_directory import read_config
from tests.support.shell import run_command

_MODULE_NAME = "base_model.model.model.layers.0.self_attn.q_proj"
_CONFIG = {"peft_type": "LORA", "r": 1, "lora_alpha": 1, "target_modules": ["q_proj"]}


def write_zero_adapter(model_directory: Path, name: str) -> Path:
    """Write an adapter that changes no output, beside the model, and return its directory."""
    hidden_size = read_config(model_directory)["hidden_size"]
    tensors = {
        f"{_MODULE_NAME}.lora_A.weight": np.zeros((1, hidden_size), np.float32),
        f"{_MODULE_NAME}.lora_B.weight": np.zeros((hidden_size, 1), np.float32),
    }
    directory = model_directory.with_name(name)
    directory.mkdir()
    save_file(tensors, directory / "adapter_model.safetensors")
    (directory / "adapter_config.json").write_text(json.dumps(_CONFIG))
    run_command("chmod", "-R", "a+rX", directory)  # pods run as another user
    return directory
