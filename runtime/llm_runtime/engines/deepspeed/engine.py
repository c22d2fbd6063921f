"""Continuous batching of a transformers model, behind the engine interface."""

import contextlib
import logging

import torch

from llm_core.contracts.cache_scope import combine_scopes
from llm_core.errors import EngineError, RequestError, SettingError
from llm_core.settings import Settings
from llm_runtime.engines.adapter_cache import AdapterCache
from llm_runtime.engines.deepspeed.allocation_limit import AllocationLimit, is_allocation_failure
from llm_runtime.engines.deepspeed.runners.interface import ModelRunner, ScheduledChunk
from llm_runtime.engines.deepspeed.scheduler import Scheduler
from llm_runtime.engines.deepspeed.sequences import (
    EmbeddingSequence,
    GenerationSequence,
    SequenceState,
)
from llm_runtime.engines.interface import (
    AdapterRef,
    EngineInfo,
    EngineOutput,
    EngineRequest,
    RequestFailure,
    StepOutput,
)
from llm_runtime.speculative import Drafter, get_step_cost_in_tokens

log = logging.getLogger(__name__)

_OOM_FAILURE = RequestFailure(
    "the engine ran out of memory for this request; shorten it, or serve the model with more "
    "memory, DS_DTYPE=int8 or a smaller MAX_MODEL_LEN"
)


class DeepSpeedEngine:
    def __init__(
        self,
        runner: ModelRunner,
        settings: Settings,
        allocation_limit: AllocationLimit | None = None,
    ) -> None:
        self._runner = runner
        self.adapter_cache = AdapterCache(runner.adapters)
        self._limit_allocations = (
            allocation_limit.enforce if allocation_limit else contextlib.nullcontext
        )
        self._capabilities = capabilities = runner.capabilities
        self._scheduler = Scheduler(
            capabilities,
            max_batch_size=settings.max_batch_size,
            wait_timeout=settings.batch_wait_timeout,
        )
        self._reported_cache_usage = 0.0
        self._drafter = None
        if settings.use_lookahead and capabilities.task == "generate":
            if not capabilities.is_paged:
                raise SettingError(
                    "USE_LOOKAHEAD=1 needs to roll back rejected draft tokens, which this model's "
                    "state does not support; unset it"
                )
            step_cost = get_step_cost_in_tokens(capabilities.device)
            self._drafter = Drafter(settings.num_speculative_tokens, step_cost)
        self.info = EngineInfo(
            task=capabilities.task,
            device=capabilities.device,
            context_length=capabilities.context_length,
            vocabulary_size=capabilities.vocabulary_size,
            supports_images=False,
        )

    def prepare(self, request: EngineRequest) -> SequenceState:
        sampling, capabilities = request.sampling, self._capabilities
        if request.grammar:
            message = (
                "the DeepSpeed engine does not support structured output; use the angel-vllm image"
            )
            raise RequestError(message, param=request.grammar.param)
        if sampling is None:
            dimensions = request.pooling and request.pooling.dimensions
            if dimensions and dimensions not in capabilities.supported_dimensions:
                message = f"this model does not support embeddings of {dimensions} dimensions"
                raise RequestError(message, param="dimensions")
            return EmbeddingSequence(request, capabilities)
        if sampling.score_prompt and capabilities.decoder_start_token_id is not None:
            message = "an encoder-decoder model does not support prompt logprobs"
            raise RequestError(message, param="echo")
        return GenerationSequence(request, capabilities, sampling)

    def load_adapter(self, adapter: AdapterRef) -> None:
        if not self.adapter_cache.touch(adapter):
            self.adapter_cache.load(adapter, self._scheduler.get_adapter_keys())

    def add(self, prepared: SequenceState) -> None:
        self._scheduler.add(prepared)

    def abort(self, request_id: int) -> None:
        if sequence := self._scheduler.remove(request_id):
            self._runner.free_sequence(request_id)
            if self._drafter:
                self._drafter.finish(request_id, sequence.encoder_token_ids + sequence.token_ids)

    def has_work(self) -> bool:
        """Return whether to step. One step after the last abort reports the empty cache."""
        return self._scheduler.has_work or self._reported_cache_usage > 0

    def step(self) -> StepOutput:
        with torch.inference_mode():
            micro_batches = self._runner.split_batch(self._scheduler.schedule_chunks())
            outputs = [
                output for chunks in micro_batches for output in self._run_micro_batch(chunks)
            ]
        drafted_count, accepted_count = self._drafter.take_counts() if self._drafter else (0, 0)
        self._reported_cache_usage = self._scheduler.cache_usage
        return StepOutput(outputs, self._reported_cache_usage, drafted_count, accepted_count)

    def _run_micro_batch(self, chunks: list[ScheduledChunk]) -> list[EngineOutput]:
        """Run one forward pass. A failed pass changes no state, so retry each chunk alone."""
        try:
            with self._limit_allocations():
                results = self._runner.run(chunks)
        except EngineError:
            raise
        except Exception as error:
            failure = self._build_failure(error)
        else:
            return list(filter(None, map(self._process_result, chunks, results)))
        # Outside the except block, whose traceback references the failed pass's tensors.
        if len(chunks) > 1:
            return [output for chunk in chunks for output in self._run_micro_batch([chunk])]
        (chunk,) = chunks
        return [self._fail_sequence(chunk, failure)]

    def _build_failure(self, error: Exception) -> RequestFailure:
        if self._capabilities.device == "cuda":
            torch.cuda.synchronize()  # raises after an unrecoverable CUDA error, ending the engine
        if is_allocation_failure(error):
            return _OOM_FAILURE
        return RequestFailure(f"the model failed on this request: {type(error).__name__}: {error}")

    def _fail_sequence(self, chunk: ScheduledChunk, failure: RequestFailure) -> EngineOutput:
        log.warning(
            "Request failed at %d tokens: %s",
            chunk.end + len(chunk.encoder_token_ids),
            failure.message,
        )
        self.abort(chunk.id)
        return EngineOutput(chunk.id, finish_reason="error", failure=failure)

    def _process_result(self, chunk: ScheduledChunk, result: torch.Tensor) -> EngineOutput | None:
        sequence = self._scheduler.running[chunk.id]
        try:
            output = sequence.process_result(chunk, result)
        except Exception as error:  # sampling and logprobs can run out of memory too
            return self._fail_sequence(chunk, self._build_failure(error))
        if output is None:
            return None
        if not output.failure:  # never share blocks that hold non-finite values
            self._scheduler.cache_prefix(sequence)
        if output.finish_reason:
            self.abort(sequence.id)
        elif self._drafter and isinstance(sequence, GenerationSequence):
            sequence.draft = self._drafter.draft(
                sequence.id,
                sequence.encoder_token_ids + sequence.token_ids,
                prompt_length=len(sequence.encoder_token_ids) + sequence.prompt_length,
                batch_size=len(self._scheduler.running),
                cache_salt=combine_scopes(sequence.adapter, sequence.cache_salt),
            )[: sequence.remaining_token_count - 1]
        return output
