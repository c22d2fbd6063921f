"""Runs batches of a decoder whose only state is its KV cache."""

from typing import Any

from llm_runtime.engines.adapter_cache import AdapterStore
from llm_runtime.engines.deepspeed.model.sharded_model import ShardedModel
from llm_runtime.engines.deepspeed.runners.cuda_graphs import CudaGraphCache
from llm_runtime.engines.deepspeed.runners.interface import RunnerCapabilities, ScheduledChunk
from llm_runtime.engines.deepspeed.runners.micro_batches import BatchShape, split_into_micro_batches
from llm_runtime.engines.deepspeed.runners.paged_cache import PagedBatch, PagedCache
from llm_runtime.quantization.int8 import Tensor
from llm_runtime.speculative import get_step_cost_in_tokens


class PagedRunner:
    def __init__(
        self,
        model: ShardedModel,
        capabilities: RunnerCapabilities,
        cache: PagedCache,
        graphs: CudaGraphCache | None = None,
    ) -> None:
        self.capabilities = capabilities
        self.adapters: AdapterStore = model.adapters
        self._model = model
        self._cache = cache
        self._graphs = graphs
        if graphs:
            model.adapters.unload_callbacks.append(graphs.discard_adapter)

    def split_batch(self, chunks: list[ScheduledChunk]) -> list[list[ScheduledChunk]]:
        step_cost = get_step_cost_in_tokens(self.capabilities.device)
        return split_into_micro_batches(
            chunks, context_length=self.capabilities.context_length, forward_pass_cost=step_cost
        )

    def run(self, chunks: list[ScheduledChunk]) -> list[Tensor]:
        shape = BatchShape.from_chunks(chunks)
        logit_ranges = [
            (len(chunk.token_ids) - chunk.logits_to_keep, len(chunk.token_ids)) for chunk in chunks
        ]
        logits = self._graphs.run(self._forward, chunks) if self._graphs else None
        if logits is None:
            # Prefill needs only the last token's logits, and the LM head is the largest layer.
            skipped_columns = min(start for start, _ in logit_ranges)
            batch = PagedBatch.from_chunks(chunks, shape).to(self.capabilities.device)
            logits = self._forward(
                batch, chunks, logits_to_keep=shape.query_length - skipped_columns
            )
            logit_ranges = [
                (start - skipped_columns, end - skipped_columns) for start, end in logit_ranges
            ]
        return [logits[row, start:end] for row, (start, end) in enumerate(logit_ranges)]

    def free_sequence(self, sequence_id: int) -> None:
        pass

    def _forward(
        self, batch: PagedBatch, chunks: list[ScheduledChunk], logits_to_keep: int
    ) -> Tensor:
        """Run the model, and return the logits of the last `logits_to_keep` columns."""
        inputs = self._build_inputs(batch, chunks)
        output = self._model(
            chunks[0].adapter, **inputs, use_cache=True, logits_to_keep=logits_to_keep
        )
        return output.logits[:, -logits_to_keep:]

    def _build_inputs(self, batch: PagedBatch, chunks: list[ScheduledChunk]) -> dict[str, Any]:
        return {
            "input_ids": batch.token_ids,
            "attention_mask": batch.mask,
            "position_ids": batch.positions,
            "prompt_lengths": batch.prompt_lengths,
            self._model.cache_parameter: self._cache.bind_batch(batch),
        }
