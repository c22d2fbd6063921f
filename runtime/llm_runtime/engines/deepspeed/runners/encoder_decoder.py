"""Runs T5-style models: each prompt is encoded once, and the decoders run as one batch."""

from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache, EncoderDecoderCache

from llm_runtime.engines.deepspeed.model.sharded_model import ShardedModel
from llm_runtime.engines.deepspeed.runners.interface import RunnerCapabilities, ScheduledChunk
from llm_runtime.engines.deepspeed.runners.paged import PagedRunner
from llm_runtime.engines.deepspeed.runners.paged_cache import PagedBatch, PagedCache
from llm_runtime.quantization.int8 import Tensor


class _EncoderOutput(NamedTuple):
    """One prompt's encoder output. The first dimension of each tensor is the token."""

    hidden_states: Tensor
    keys: list[Tensor]  # of each layer's cross-attention
    values: list[Tensor]


class _EncoderBatch(NamedTuple):
    sequence_ids: list[int]
    hidden_states: Tensor
    mask: Tensor
    cache: DynamicCache


class EncoderDecoderRunner(PagedRunner):
    def __init__(
        self, model: ShardedModel, capabilities: RunnerCapabilities, cache: PagedCache
    ) -> None:
        super().__init__(model, capabilities, cache)
        self._encoder_outputs: dict[int, _EncoderOutput] = {}
        self._encoder_batch: _EncoderBatch | None = None  # reused until the batch changes

    def free_sequence(self, sequence_id: int) -> None:
        self._encoder_outputs.pop(sequence_id, None)
        self._encoder_batch = None

    def _build_inputs(self, batch: PagedBatch, chunks: list[ScheduledChunk]) -> dict[str, Any]:
        sequence_ids = [chunk.id for chunk in chunks]
        if self._encoder_batch is None or self._encoder_batch.sequence_ids != sequence_ids:
            self._encoder_batch = None  # free the old batch before allocating the new one
            self._encoder_batch = self._build_encoder_batch(chunks)
        return {
            "encoder_outputs": (self._encoder_batch.hidden_states,),
            "attention_mask": self._encoder_batch.mask,
            "decoder_input_ids": batch.token_ids,
            "decoder_attention_mask": batch.mask,
            self._model.cache_parameter: EncoderDecoderCache(
                self._cache.bind_batch(batch), self._encoder_batch.cache
            ),
        }

    def _build_encoder_batch(self, chunks: list[ScheduledChunk]) -> _EncoderBatch:
        hidden_states, keys, values = zip(*map(self._encode, chunks), strict=True)
        mask = _pad_and_stack(
            [part.new_ones(len(part), dtype=torch.bool) for part in hidden_states]
        )
        cache = DynamicCache()
        for layer in range(len(keys[0])):
            parts = (
                _pad_and_stack([layer_tensors[layer] for layer_tensors in part])
                for part in (keys, values)
            )
            cache.update(*(part.transpose(1, 2) for part in parts), layer)
        return _EncoderBatch(
            [chunk.id for chunk in chunks], _pad_and_stack(list(hidden_states)), mask, cache
        )

    def _encode(self, chunk: ScheduledChunk) -> _EncoderOutput:
        if chunk.id not in self._encoder_outputs:
            # Only a decoder step computes the cross-attention keys and values.
            output = self._model(
                chunk.adapter,
                input_ids=self._model.create_tensor([chunk.encoder_token_ids]),
                decoder_input_ids=self._model.create_tensor([chunk.token_ids[:1]]),
                use_cache=True,
            )
            layers = output[self._model.cache_parameter].cross_attention_cache.layers
            self._encoder_outputs[chunk.id] = _EncoderOutput(
                output.encoder_last_hidden_state[0],
                [layer.keys[0].transpose(0, 1) for layer in layers],
                [layer.values[0].transpose(0, 1) for layer in layers],
            )
        return self._encoder_outputs[chunk.id]


def _pad_and_stack(rows: list[Tensor]) -> Tensor:
    return pad_sequence(rows, batch_first=True)
