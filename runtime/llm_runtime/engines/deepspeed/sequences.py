"""The state of each request: its next chunk of tokens, and the processing of the results."""

import time
from abc import ABC, abstractmethod

import torch

from llm_runtime.engines.deepspeed.block_pool import BlockTable
from llm_runtime.engines.deepspeed.runners.interface import RunnerCapabilities, ScheduledChunk
from llm_runtime.engines.deepspeed.sampler import Sampler, compute_logprobs, is_finite
from llm_runtime.engines.interface import (
    NON_FINITE_FAILURE,
    EngineOutput,
    EngineRequest,
    SamplingOptions,
    TokenLogprobs,
)
from llm_runtime.quantization.int8 import Tensor


class SequenceState(ABC):
    def __init__(self, request: EngineRequest, capabilities: RunnerCapabilities) -> None:
        self.id = request.id
        self.adapter = request.adapter.key if request.adapter else None
        self.cache_salt = request.cache_salt
        self.arrived_at = time.monotonic()
        # The encoder takes the whole prompt, and the decoder starts from its start token.
        decoder_start_token_id = capabilities.decoder_start_token_id
        self.encoder_token_ids = [] if decoder_start_token_id is None else request.token_ids
        self.token_ids = (
            list(request.token_ids) if decoder_start_token_id is None else [decoder_start_token_id]
        )
        self.prompt_length = len(self.token_ids)
        self.computed_token_count = 0
        self.draft: list[int] = []
        self.block_table = BlockTable(b"")

    @property
    def uncomputed_token_count(self) -> int:
        return len(self.token_ids) - self.computed_token_count

    @property
    def cacheable_token_ids(self) -> list[int]:
        """The tokens that may come from the prefix cache. The last one must produce logits."""
        return self.token_ids[:-1]

    def assign_blocks(self, block_table: BlockTable, cached_token_count: int) -> None:
        self.block_table, self.computed_token_count = block_table, cached_token_count

    def build_chunk(self, max_tokens: int) -> ScheduledChunk:
        """Return a chunk of up to `max_tokens` uncomputed tokens, followed by the draft."""
        chunk_token_ids = (
            self.token_ids[self.computed_token_count : self.computed_token_count + max_tokens]
            + self.draft
        )
        return ScheduledChunk(
            id=self.id,
            token_ids=chunk_token_ids,
            start=self.computed_token_count,
            blocks=self.block_table.blocks,
            encoder_token_ids=self.encoder_token_ids,
            logits_to_keep=self._get_logits_to_keep(len(chunk_token_ids)),
            adapter=self.adapter,
            prompt_length=self.prompt_length,
        )

    @abstractmethod
    def process_result(self, chunk: ScheduledChunk, result: Tensor) -> EngineOutput | None:
        """Apply the model's `result` for `chunk`. Return None until prefill is complete."""

    def _get_logits_to_keep(self, token_count: int) -> int:
        return 1 + len(self.draft)


class EmbeddingSequence(SequenceState):
    def __init__(self, request: EngineRequest, capabilities: RunnerCapabilities) -> None:
        super().__init__(request, capabilities)
        self._dimensions = request.pooling.dimensions if request.pooling else None
        self._should_normalize = capabilities.should_normalize
        self._second_segment_start = (
            request.pooling.second_segment_start if request.pooling else None
        )

    def build_chunk(self, max_tokens: int) -> ScheduledChunk:
        chunk = super().build_chunk(max_tokens)
        return chunk._replace(second_segment_start=self._second_segment_start)

    def process_result(self, chunk: ScheduledChunk, result: Tensor) -> EngineOutput:
        vector = result[: self._dimensions].float()
        if self._should_normalize:
            vector = torch.nn.functional.normalize(vector, dim=0)
        if not vector.isfinite().all():
            return EngineOutput(self.id, finish_reason="error", failure=NON_FINITE_FAILURE)
        embedding = vector.cpu().numpy().astype("<f4").tobytes()
        return EngineOutput(
            self.id, finish_reason="stop", prompt_tokens=self.prompt_length, embedding=embedding
        )


class GenerationSequence(SequenceState):
    def __init__(
        self, request: EngineRequest, capabilities: RunnerCapabilities, sampling: SamplingOptions
    ) -> None:
        super().__init__(request, capabilities)
        self._sampling = sampling
        self._sampler = Sampler(sampling, self.token_ids, capabilities.device)
        if request.resumed_token_ids:
            self._sampler.restore_output(request.resumed_token_ids)
            self.token_ids += request.resumed_token_ids
        self._initial_length = len(self.token_ids)
        self._prompt_logprobs: list[TokenLogprobs] = []
        self._cached_token_count = 0

    @property
    def remaining_token_count(self) -> int:
        return self._sampling.max_tokens - (len(self.token_ids) - self.prompt_length)

    @property
    def cacheable_token_ids(self) -> list[int]:
        return [] if self._needs_prompt_logprobs else super().cacheable_token_ids

    def assign_blocks(self, block_table: BlockTable, cached_token_count: int) -> None:
        super().assign_blocks(block_table, cached_token_count)
        self._cached_token_count, self._prompt_logprobs = cached_token_count, []

    def process_result(self, chunk: ScheduledChunk, result: Tensor) -> EngineOutput | None:
        if not is_finite(result):
            return EngineOutput(self.id, finish_reason="error", failure=NON_FINITE_FAILURE)
        end = chunk.start + len(chunk.token_ids)
        if self._needs_prompt_logprobs:
            next_token_ids = self.token_ids[chunk.start + 1 : end + 1]
            self._prompt_logprobs += compute_logprobs(
                result, next_token_ids, self._sampling.logprobs or 0
            )
        if end < len(self.token_ids):
            self.computed_token_count = end
            return None

        output = EngineOutput(self.id)
        if len(self.token_ids) == self._initial_length:
            output.prompt_tokens = len(self.encoder_token_ids) or self.prompt_length
            output.cached_tokens = self._cached_token_count
            output.prompt_logprobs = self._prompt_logprobs if self._needs_prompt_logprobs else None
        self._sample_tokens(result[-1 - len(self.draft) :], output)
        self.computed_token_count, self.draft = len(self.token_ids) - 1, []
        return output

    @property
    def _needs_prompt_logprobs(self) -> bool:
        return self._sampling.score_prompt and len(self.token_ids) == self.prompt_length

    def _get_logits_to_keep(self, token_count: int) -> int:
        return (
            token_count if self._needs_prompt_logprobs else super()._get_logits_to_keep(token_count)
        )

    def _sample_tokens(self, logits: Tensor, output: EngineOutput) -> None:
        """Sample one token per row of `logits`, until a token differs from the draft."""
        sampled_token_ids = output.token_ids = []
        for row, draft_token in zip(logits, [*self.draft, None], strict=True):
            token = self._sampler.sample_token(row)
            sampled_token_ids.append(token)
            self.token_ids.append(token)
            if token in self._sampling.stop_token_ids:
                output.finish_reason = "stop"
            elif self.remaining_token_count <= 0:
                output.finish_reason = "length"
            if output.finish_reason or token != draft_token:
                break
        if self._sampling.logprobs is not None:
            output.logprobs = compute_logprobs(
                logits,
                sampled_token_ids,
                self._sampling.logprobs,
                self._sampling.logprob_token_ids or (),
            )
