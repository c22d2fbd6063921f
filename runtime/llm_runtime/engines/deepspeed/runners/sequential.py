"""Runs any generative model one sequence at a time, each with the model's own cache object.

It is for recurrent models and remote code, whose state cannot be padded or truncated externally.
"""

from typing import Any

from llm_runtime.engines.adapter_cache import AdapterStore
from llm_runtime.engines.deepspeed.model.sharded_model import ShardedModel
from llm_runtime.engines.deepspeed.runners.interface import RunnerCapabilities, ScheduledChunk
from llm_runtime.quantization.int8 import Tensor


class SequentialRunner:
    def __init__(self, model: ShardedModel, capabilities: RunnerCapabilities) -> None:
        self.capabilities = capabilities
        self.adapters: AdapterStore = model.adapters
        self._model = model
        self._states: dict[int, dict[str, Any]] = {}

    def split_batch(self, chunks: list[ScheduledChunk]) -> list[list[ScheduledChunk]]:
        return [[chunk] for chunk in chunks]

    def run(self, chunks: list[ScheduledChunk]) -> list[Tensor]:
        (chunk,) = chunks
        model = self._model
        inputs = self._states[chunk.id] if chunk.start else self._build_encoder_inputs(chunk)
        output = model(chunk.adapter, **inputs, **self._build_step_inputs(chunk), use_cache=True)
        state = {model.cache_parameter: output[model.cache_parameter]}
        if "encoder_last_hidden_state" in output:
            state["encoder_outputs"] = (output.encoder_last_hidden_state,)
        self._states[chunk.id] = state
        return [output.logits[0, -chunk.logits_to_keep :]]

    def free_sequence(self, sequence_id: int) -> None:
        self._states.pop(sequence_id, None)

    def _build_encoder_inputs(self, chunk: ScheduledChunk) -> dict[str, Any]:
        return (
            {"input_ids": self._model.create_tensor([chunk.encoder_token_ids])}
            if chunk.encoder_token_ids
            else {}
        )

    def _build_step_inputs(self, chunk: ScheduledChunk) -> dict[str, Any]:
        token_ids = self._model.create_tensor([chunk.token_ids])
        if chunk.encoder_token_ids:
            return {"decoder_input_ids": token_ids}
        positions = self._model.create_tensor([range(chunk.start, chunk.end)])
        return {
            "input_ids": token_ids,
            "position_ids": positions,
            "logits_to_keep": chunk.logits_to_keep,
        }
