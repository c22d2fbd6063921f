"""Schedules sequences for continuous batching, with chunked prefill and preemption."""

import time
from collections import OrderedDict
from itertools import islice

from llm_runtime.engines.deepspeed.block_pool import BLOCK_SIZE, BlockPool
from llm_runtime.engines.deepspeed.runners.interface import (
    MAX_PREFILL_TOKENS_PER_STEP,
    RunnerCapabilities,
    ScheduledChunk,
)
from llm_runtime.engines.deepspeed.sequences import SequenceState


class Scheduler:
    def __init__(
        self, capabilities: RunnerCapabilities, *, max_batch_size: int, wait_timeout: float
    ) -> None:
        self.running: dict[int, SequenceState] = {}  # oldest first
        self._waiting: OrderedDict[int, SequenceState] = OrderedDict()
        self._block_pool = BlockPool(capabilities.block_count)
        self._capabilities = capabilities
        self._max_batch_size = max_batch_size
        self._wait_timeout = wait_timeout

    @property
    def has_work(self) -> bool:
        return bool(self.running or self._waiting)

    @property
    def cache_usage(self) -> float:
        return self._block_pool.usage

    def get_adapter_keys(self) -> set[str | None]:
        return {sequence.adapter for sequence in (*self.running.values(), *self._waiting.values())}

    def add(self, sequence: SequenceState) -> None:
        self._waiting[sequence.id] = sequence

    def remove(self, sequence_id: int) -> SequenceState | None:
        if sequence := self.running.pop(sequence_id, None):
            self._block_pool.free_blocks(sequence.block_table)
        return sequence or self._waiting.pop(sequence_id, None)

    def cache_prefix(self, sequence: SequenceState) -> None:
        """Add the sequence's full blocks to the prefix cache, if the model supports that."""
        if self._capabilities.supports_prefix_caching:
            self._block_pool.cache_full_blocks(
                sequence.block_table, sequence.token_ids, sequence.computed_token_count
            )

    def schedule_chunks(self) -> list[ScheduledChunk]:
        """Allocate blocks, admit waiting sequences, and return the chunks of the next step."""
        for sequence in list(self.running.values()):
            self._preempt_until_allocated(sequence)
        if self._waiting and not self._should_delay_prefill():
            self._admit_waiting()

        # Chunked prefill: a long prompt takes several steps, so that it does not stall decoding.
        chunks, token_budget = [], MAX_PREFILL_TOKENS_PER_STEP
        for sequence in self.running.values():
            if sequence.uncomputed_token_count == 1 or not self._capabilities.is_paged:
                chunks.append(sequence.build_chunk(sequence.uncomputed_token_count))
            elif token_budget:
                chunks.append(sequence.build_chunk(token_budget))
                token_budget -= len(chunks[-1].token_ids)
        return chunks

    def _preempt_until_allocated(self, sequence: SequenceState) -> None:
        """Allocate blocks for `sequence`, preempting the newest sequences for recomputation."""
        while sequence.id in self.running and not self._allocate_blocks(sequence):
            _, preempted = self.running.popitem()
            self._block_pool.free_blocks(preempted.block_table)
            preempted.draft = []
            self.add(preempted)
            self._waiting.move_to_end(preempted.id, last=False)

    def _allocate_blocks(self, sequence: SequenceState) -> bool:
        return self._block_pool.allocate_blocks(
            sequence.block_table, len(sequence.token_ids) + len(sequence.draft)
        )

    def _should_delay_prefill(self) -> bool:
        """Return whether to wait for more prompts: one batched prefill stalls decoding less."""
        free_slot_count = self._max_batch_size - len(self.running)
        if not self.running or len(self._waiting) >= free_slot_count:
            return False
        oldest = next(iter(self._waiting.values()))
        waiting_token_count = sum(len(sequence.token_ids) for sequence in self._waiting.values())
        is_overdue = time.monotonic() - oldest.arrived_at >= self._wait_timeout
        return waiting_token_count < MAX_PREFILL_TOKENS_PER_STEP and not is_overdue

    def _admit_waiting(self) -> None:
        free_slot_count = self._max_batch_size - len(self.running)
        for sequence in list(islice(self._waiting.values(), free_slot_count)):
            block_table = self._block_pool.get_cached_blocks(
                sequence.adapter, sequence.cacheable_token_ids, sequence.cache_salt
            )
            sequence.assign_blocks(
                block_table, cached_token_count=len(block_table.blocks) * BLOCK_SIZE
            )
            if not self._allocate_blocks(sequence):
                self._block_pool.free_blocks(block_table)
                return
            self.running[sequence.id] = self._waiting.pop(sequence.id)
