"""Pools of small generated models, for the scenarios and the soak test."""

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from benchmarks.gpu.synthetic_model import write_tokenizer
from llm_operator.kube.kinds import KubeObject
from tests.support.llmservices import build_pool
from tests.support.paths import MODELS_DIRECTORY, NODE_MODELS_PATH
from tests.support.shell import run_command

_VOCABULARY_SIZE, _HIDDEN_SIZE, _INTERMEDIATE_SIZE, _LAYER_COUNT = 4096, 128, 256, 2
_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": _VOCABULARY_SIZE,
    "hidden_size": _HIDDEN_SIZE,
    "intermediate_size": _INTERMEDIATE_SIZE,
    "num_hidden_layers": _LAYER_COUNT,
    "num_attention_heads": 2,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": False,
    "dtype": "float32",
    "eos_token_id": 2,
}
_LAYER_SHAPES = {
    **{f"self_attn.{name}_proj": (_HIDDEN_SIZE, _HIDDEN_SIZE) for name in "qkvo"},
    "mlp.gate_proj": (_INTERMEDIATE_SIZE, _HIDDEN_SIZE),
    "mlp.up_proj": (_INTERMEDIATE_SIZE, _HIDDEN_SIZE),
    "mlp.down_proj": (_HIDDEN_SIZE, _INTERMEDIATE_SIZE),
    "input_layernorm": (_HIDDEN_SIZE,),
    "post_attention_layernorm": (_HIDDEN_SIZE,),
}
_TENSOR_SHAPES = {
    "model.embed_tokens": (_VOCABULARY_SIZE, _HIDDEN_SIZE),
    "lm_head": (_VOCABULARY_SIZE, _HIDDEN_SIZE),
    "model.norm": (_HIDDEN_SIZE,),
    **{
        f"model.layers.{index}.{name}": shape
        for index in range(_LAYER_COUNT)
        for name, shape in _LAYER_SHAPES.items()
    },
}


@contextmanager
def create_model_storage(storage_name: str, model_names: Sequence[str]) -> Iterator[Path]:
    """Yield a directory, visible on every node, with a Llama of other random weights per name."""
    storage = MODELS_DIRECTORY / storage_name
    try:
        for seed, name in enumerate(model_names):
            write_random_model(storage / name, seed)
        run_command("chmod", "-R", "a+rX", storage)  # pods run as another user
        yield storage
    finally:
        shutil.rmtree(storage)


def build_small_pool(name: str, storage: Path, /, **spec: object) -> KubeObject:
    """Return a CPU pool with low resource requests, which loads one model at a time."""
    # Busy-waiting OpenMP threads would starve other pods. In bfloat16, output depends on batching.
    variables = {"OMP_NUM_THREADS": "1", "DTYPE": "float32", "MAX_LOADED_MODELS": "1"}
    return build_pool(
        name,
        storage={"hostPath": {"path": f"{NODE_MODELS_PATH}/{storage.name}"}},
        env=[{"name": key, "value": value} for key, value in variables.items()],
        resources={"requests": {"cpu": "100m", "memory": "1Gi"}, "limits": {"memory": "4Gi"}},
        **spec,
    )


def write_random_model(directory: Path, seed: int) -> None:
    """Write the model without torch, whose import takes longer than a scenario's other setup."""
    generator = np.random.default_rng(seed)
    tensors = {
        f"{name}.weight": generator.normal(len(shape) == 1, 0.2, shape).astype(np.float32)
        for name, shape in _TENSOR_SHAPES.items()
    }
    directory.mkdir(parents=True)
    save_file(tensors, directory / "model.safetensors", {"format": "pt"})
    write_tokenizer(directory, _VOCABULARY_SIZE)
    (directory / "config.json").write_text(json.dumps(_CONFIG))
