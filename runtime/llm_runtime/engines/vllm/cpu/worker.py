"""vLLM's CPU worker, with faster layers and a KV cache sized for the container's memory limit."""

import gc
import mmap
from typing import Any

import torch
from vllm.v1.core.kv_cache_utils import max_memory_usage_bytes
from vllm.v1.worker.cpu_worker import CPUWorker

from llm_core.sizing.footprint import estimate_sampling_bytes
from llm_core.units import GIB
from llm_runtime import hardware
from llm_runtime.engines.memory import get_available_host_memory
from llm_runtime.engines.vllm.cpu import float16_weights
from llm_runtime.engines.vllm.cpu.inlined_layers import inline_decoder_layers
from llm_runtime.engines.vllm.cpu.logprob_token_ids_patch import patch_logprob_token_ids
from llm_runtime.engines.vllm.cpu.prompt_logprobs_patch import patch_lora_prompt_logprobs
from llm_runtime.engines.vllm.cpu.resumed_output_patch import patch_resumed_output

_ACTIVATIONS_PER_TOKEN = 32  # times the hidden size: a layer's live tensors, plus a margin


class CpuWorker(CPUWorker):  # type: ignore[misc]
    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        cache_config = vllm_config.cache_config
        self._requested_kv_cache_bytes = cache_config.kv_cache_memory_bytes
        # Without a size, vLLM requires 90% of the host's memory before it loads anything.
        cache_config.kv_cache_memory_bytes = cache_config.kv_cache_memory_bytes or GIB
        super().__init__(vllm_config, *args, **kwargs)

    def load_model(self, **kwargs: Any) -> None:
        gc.freeze()  # vLLM runs the garbage collector several times while loading
        patch_logprob_token_ids(self.model_runner)
        if self.lora_config:
            patch_lora_prompt_logprobs(self.model_runner)
        if not self.model_config.enforce_eager:
            super().load_model(**kwargs)  # torch.compile needs vLLM's own layers
            return
        with float16_weights.pack_weights_as_float16():
            super().load_model(**kwargs)
        inline_decoder_layers(self.model_runner.get_model())

    def limit_active_loras(self, slot_count: int) -> None:
        """Use only the first `slot_count` slots. vLLM fills the lowest free one."""
        manager = self.model_runner.lora_manager._adapter_manager
        activate, active_adapters = manager.activate_adapter, manager._active_adapters

        def activate_within_limit(lora_id: int) -> Any:
            if lora_id not in active_adapters and len(active_adapters) >= slot_count:
                active_adapters.remove_oldest()
            return activate(lora_id)

        manager.activate_adapter = activate_within_limit

    def determine_available_memory(self) -> int:
        self.model_runner.warming_up_model()
        hardware.release_free_memory()  # packing weights fragments the heap
        if self._requested_kv_cache_bytes:
            return int(self._requested_kv_cache_bytes)
        specs = self.get_kv_cache_spec().values()
        # vLLM reserves one cache block.
        sequence_bytes = max_memory_usage_bytes(self.vllm_config, specs)
        sequence_bytes += sum(spec.page_size_bytes for spec in specs)
        max_needed_bytes = sequence_bytes * self.scheduler_config.max_num_seqs
        available_bytes = get_available_host_memory(
            sequence_bytes=sequence_bytes,
            activation_bytes=self._estimate_activation_bytes(),
            process_count=self.vllm_config.additional_config["processes"],
            utilization=self.cache_config.gpu_memory_utilization,
        )
        limit_bytes = self.vllm_config.additional_config.get("max_kv_cache_bytes", available_bytes)
        return int(min(max_needed_bytes, available_bytes, limit_bytes))

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        with _LazyZerosMode():
            super().initialize_from_config(kv_cache_config)
        patch_resumed_output(self.model_runner.input_batch)  # the call above may replace it

    def sample_tokens(self, grammar_output: Any) -> Any:
        """Sample tokens, without advancing the seeded generators of requests still in prefill.

        vLLM samples for them anyway and then rewinds each generator, which only a GPU supports.
        """
        generators = self.model_runner.input_batch.generators
        is_prefilling = self.model_runner.discard_request_mask.np
        suspended_generators = {
            row: generators.pop(row) for row in list(generators) if is_prefilling[row]
        }
        try:
            return super().sample_tokens(grammar_output)
        finally:
            generators.update(suspended_generators)

    def _estimate_activation_bytes(self) -> int:
        model_config, scheduler_config = self.model_config, self.scheduler_config
        bytes_per_token = (
            _ACTIVATIONS_PER_TOKEN * model_config.get_hidden_size() * model_config.dtype.itemsize
        )
        sampler_bytes = estimate_sampling_bytes(
            scheduler_config.max_num_seqs, model_config.get_vocab_size()
        )
        return max(int(bytes_per_token * scheduler_config.max_num_batched_tokens), sampler_bytes)


class _LazyZerosMode(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Allocates the KV cache with mmap, so that the OS zeroes each page on first use.

    Writing the zeros up front takes up to a second per GiB.
    """

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        match args:
            case (int(size),) if function is torch.zeros and kwargs.get("dtype") is torch.int8:
                pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
                return torch.frombuffer(pages, dtype=torch.int8)
        return function(*args, **kwargs)
