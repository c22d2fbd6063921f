"""A paged KV cache that a transformers model sees as an ordinary left-padded batch.

Keys and values stay where they were first written, so changing the batch copies nothing. Their
addresses never change, as CUDA graphs require.
"""

from typing import Any, NamedTuple

import torch
from transformers import Cache, CacheLayerMixin

from llm_runtime.engines.deepspeed.block_pool import BLOCK_SIZE
from llm_runtime.engines.deepspeed.runners.interface import ScheduledChunk
from llm_runtime.engines.deepspeed.runners.micro_batches import BatchShape, pad_rows
from llm_runtime.quantization.int8 import Tensor

# Padding reads zeros, since a mask cannot hide another request's NaN, and writes to a slot that
# nothing reads.
_ZERO_SLOT, _DISCARD_SLOT, _FIRST_SLOT = 0, 1, 2


class PagedBatch(NamedTuple):
    token_ids: Tensor  # [batch_size, query_length]
    positions: Tensor
    write_slots: Tensor
    read_slots: Tensor  # [batch_size, kv_length]
    mask: Tensor
    prompt_lengths: Tensor  # [batch_size, 1]

    @classmethod
    def from_chunks(cls, chunks: list[ScheduledChunk], shape: BatchShape) -> "PagedBatch":
        chunk_bounds = [[chunk.start, chunk.end, chunk.prompt_length] for chunk in chunks]
        starts, ends, prompt_lengths = torch.tensor(
            pad_rows(chunk_bounds, (shape.batch_size, 3))
        ).split(1, 1)
        positions = torch.arange(-shape.past_length, shape.query_length) + starts
        mask = positions >= 0
        is_token = mask & (positions < ends)
        positions *= is_token

        block_tables = [chunk.blocks for chunk in chunks]
        blocks = torch.tensor(
            pad_rows(block_tables, (shape.batch_size, max(map(len, block_tables))))
        )
        slots = blocks.gather(1, positions // BLOCK_SIZE) * BLOCK_SIZE + positions % BLOCK_SIZE
        slots += _FIRST_SLOT
        token_ids = pad_rows(
            [chunk.token_ids for chunk in chunks], (shape.batch_size, shape.query_length)
        )
        return cls(
            token_ids=torch.tensor(token_ids),
            positions=positions[:, shape.past_length :],
            write_slots=slots.where(is_token, _DISCARD_SLOT)[:, shape.past_length :],
            read_slots=slots.where(is_token, _ZERO_SLOT),
            mask=mask,
            prompt_lengths=prompt_lengths,
        )

    def to(self, device: str) -> "PagedBatch":
        return PagedBatch(*(tensor.contiguous().to(device) for tensor in self))


def get_bytes_per_block(sample_cache: Cache) -> int:
    states = (part for layer in sample_cache.layers for part in (layer.keys, layer.values))
    return BLOCK_SIZE * sum(int(part[0, :, 0].nbytes) for part in states)


class PagedCache(Cache):  # type: ignore[misc]
    def __init__(self, sample_cache: Cache, block_count: int) -> None:
        """Allocate the blocks, with this rank's head shapes from the filled `sample_cache`."""
        slot_count = _FIRST_SLOT + block_count * BLOCK_SIZE
        super().__init__(layers=[_PagedLayer(layer, slot_count) for layer in sample_cache.layers])

    def bind_batch(self, batch: PagedBatch) -> "PagedCache":
        """Point every layer at the slots of `batch` for the next forward pass, and return self."""
        past_length = batch.read_slots.shape[1] - batch.write_slots.shape[1]
        slot_mapping = _SlotMapping(batch.write_slots, batch.read_slots.flatten(), past_length)
        for layer in self.layers:
            layer.slot_mapping = slot_mapping
        return self


class _SlotMapping(NamedTuple):
    write_slots: Tensor
    read_slots: Tensor
    past_length: int


class _PagedLayer(CacheLayerMixin):  # type: ignore[misc]
    is_compileable = True  # so transformers builds its masks without reading tensor values
    is_sliding = False  # all tokens are kept, and the model's own mask applies a window
    slot_mapping: _SlotMapping

    def __init__(self, sample_layer: CacheLayerMixin, slot_count: int) -> None:
        super().__init__()
        self._slot_count = slot_count
        self.lazy_initialization(sample_layer.keys, sample_layer.values)

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self.keys, self.values = (
            states.new_empty((self._slot_count, states.shape[1], states.shape[3]))
            for states in (key_states, value_states)
        )
        self.keys[_ZERO_SLOT] = self.values[_ZERO_SLOT] = 0
        self.is_initialized = True

    def update(
        self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        keys = self._write_and_gather(self.keys, key_states)
        return keys, self._write_and_gather(self.values, value_states)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.slot_mapping.past_length + query_length, 0

    def get_seq_length(self) -> int:
        return self.slot_mapping.past_length

    def get_max_length(self) -> int:
        return -1

    def _write_and_gather(self, storage: Tensor, states: Tensor) -> Tensor:
        batch_size, head_count, _, head_size = states.shape
        storage.index_put_((self.slot_mapping.write_slots,), states.transpose(1, 2))
        return (
            storage.index_select(0, self.slot_mapping.read_slots)
            .view(batch_size, -1, head_count, head_size)
            .transpose(1, 2)
        )
