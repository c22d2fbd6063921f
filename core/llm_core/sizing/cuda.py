"""Which GPUs and drivers the project's images run on."""

from llm_core.settings import Settings
from llm_core.settings.table import SETTING_INFO, EngineName
from llm_core.sizing.gpus import find_capability

IMAGE_CUDA_MAJOR: dict[EngineName, int] = {"vllm": 13, "deepspeed": 12}

_MIN_VLLM_CAPABILITY = 75  # CUDA 13 compiles for no older GPU
# The operator sets these from spec.nodes, and DeepSpeed accepts any ENFORCE_EAGER.
_SETTINGS_KEPT_FOR_DEEPSPEED = {
    "enforce_eager",
    "num_nodes",
    "node_rank",
    "leader_host",
    "leader_port",
}


def is_too_old_for_vllm(gpu_name: str) -> bool:
    """`gpu_name` is a GPU type or a product label. An unknown one is assumed to be new enough."""
    return (find_capability(gpu_name) or _MIN_VLLM_CAPABILITY) < _MIN_VLLM_CAPABILITY


def describe_old_gpu(gpu_name: str, settings: Settings | None, gpu_count: int | None) -> str:
    """Say that angel-vllm cannot use the GPU, and list every change that DeepSpeed needs.

    `settings` is None for a custom command, which cannot be moved to another engine.
    """
    cause = (
        f"The angel-vllm image is built on CUDA {IMAGE_CUDA_MAJOR['vllm']}, "
        f"which does not run on a {gpu_name}."
    )
    if settings is None or settings.num_nodes > 1:  # DeepSpeed runs on one node
        return f"{cause} Use a GPU of compute capability {_MIN_VLLM_CAPABILITY / 10} or higher."
    changes = ["Change the image to angel-deepspeed (ENGINE=deepspeed outside a container)"]
    if removed := _list_vllm_only_settings(settings):
        changes.append(f"remove {', '.join(removed)}")
    if settings.quantization != "none":
        changes.append("set DS_DTYPE=int8")
    # vLLM uses every GPU by default, and DeepSpeed only one for each worker.
    if not settings.num_gpus and (rank_count := (gpu_count or 1) // settings.worker_num) > 1:
        changes.append(f"set TP={rank_count}")
    return f"{cause} {'; '.join(changes)}."


def _list_vllm_only_settings(settings: Settings) -> list[str]:
    variables = [
        info.env_var
        for name, info in SETTING_INFO.items()
        if info.only_engine == "vllm"
        and name not in _SETTINGS_KEPT_FOR_DEEPSPEED
        and getattr(settings, name) != Settings.model_fields[name].default
    ]
    return [*variables, *(["the flags after --"] if settings.engine_args else [])]
