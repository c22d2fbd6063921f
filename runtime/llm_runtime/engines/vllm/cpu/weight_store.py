"""The `WeightStore` of a CPU rank.

Its packed weights are opaque to torch, and nothing holds their addresses. So each model stays a
complete instance, and a swap copies nothing: it binds the KV cache to another instance.
"""

from typing import Any, NamedTuple

from llm_runtime import hardware
from llm_runtime.engines.vllm.cpu.float16_weights import pack_weights_as_float16
from llm_runtime.engines.vllm.cpu.inlined_layers import inline_decoder_layers
from llm_runtime.engines.vllm.swapping.staging import build_model, release_modules

_ENGINE_ATTRIBUTES = ("kv_cache", "isa")  # what vLLM sets on a layer when it creates the KV cache


class _ModelInstance(NamedTuple):
    model: Any
    layers: dict[str, Any]  # those that vLLM's operators look up by name
    lora_manager: Any


class CpuWeightStore:
    def __init__(self, worker: Any) -> None:
        self._worker, self._runner = worker, worker.model_runner
        self._layers = worker.vllm_config.compilation_config.static_forward_context
        self._engine_state = {
            name: {key: value for key, value in vars(layer).items() if key in _ENGINE_ATTRIBUTES}
            for name, layer in self._layers.items()
        }
        self._instances: dict[str, _ModelInstance] = {}
        self._unsaved_instance: _ModelInstance | None = self._create_instance(
            self._runner.get_model(), self._layers
        )

    def save_active(self, key: str) -> None:
        assert self._unsaved_instance
        self._instances[key], self._unsaved_instance = self._unsaved_instance, None

    def load(self, key: str, config: Any) -> None:
        if self._unsaved_instance:
            release_modules(self._unsaved_instance.model.modules())
            self._unsaved_instance = None
        with pack_weights_as_float16():
            model = build_model(config)
            if config.lora_config:
                model = self._runner.load_lora_model(model, config, self._runner.device)
                self._worker.limit_active_loras(config.lora_config.max_loras - 1)
        inline_decoder_layers(model)
        layers = config.compilation_config.static_forward_context
        for name, layer in layers.items():
            vars(layer).update(self._engine_state[name])
        self._instances[key] = self._create_instance(model, layers)
        hardware.release_free_memory()

    def activate(self, key: str) -> None:
        self._runner.model, layers, lora_manager = self._instances[key]
        self._layers.update(layers)
        if lora_manager:
            self._runner.lora_manager = lora_manager

    def drop(self, key: str) -> None:
        if instance := self._instances.pop(key, None):
            release_modules(instance.model.modules())
            hardware.release_free_memory()

    def _create_instance(self, model: Any, layers: dict[str, Any]) -> _ModelInstance:
        return _ModelInstance(model, dict(layers), getattr(self._runner, "lora_manager", None))
