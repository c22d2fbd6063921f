"""Implements the engine interface by driving vLLM's scheduler and model runner directly."""

import logging
import os
import time
from typing import Any, NoReturn

from msgspec import UNSET
from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.inputs import EngineInput, TokensPrompt, tokens_input
from vllm.platforms import current_platform
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.engine import EngineCoreOutput
from vllm.v1.executor.multiproc_executor import MultiprocExecutor
from vllm.v1.outputs import LogprobsLists, LogprobsTensors
from vllm.v1.request import Request as VllmRequest

from llm_core.contracts.cache_scope import combine_scopes
from llm_core.errors import EngineError, LLMServiceError, ModelError, RequestError
from llm_core.model_files.architectures import build_remote_code_error
from llm_runtime import hardware
from llm_runtime.engines.adapter_cache import AdapterCache
from llm_runtime.engines.images import decode_images
from llm_runtime.engines.interface import (
    NON_FINITE_FAILURE,
    AdapterRef,
    AudioRequest,
    EngineConfig,
    EngineInfo,
    EngineOutput,
    EngineRequest,
    Grammar,
    RequestFailure,
    SamplingOptions,
    StepOutput,
    SwapResult,
    TokenFilter,
    TokenLogprobs,
)
from llm_runtime.engines.memory import is_oom_error
from llm_runtime.engines.vllm import memory
from llm_runtime.engines.vllm.adapters import VllmAdapterStore
from llm_runtime.engines.vllm.backend import get_backend
from llm_runtime.engines.vllm.configuration import build_vllm_config, start_store_server
from llm_runtime.engines.vllm.resumed_output import restore_output
from llm_runtime.engines.vllm.schema_support import describe_unsupported_keywords
from llm_runtime.engines.vllm.swapping.swapper import WeightSwapper, can_swap_weights
from llm_runtime.engines.vllm.tasks import build_audio_input, build_pooling_params, select_task
from llm_runtime.engines.vllm.tokenizer_state import TokenizerStateCache

log = logging.getLogger(__name__)

_GRAMMAR_FAILURE = RequestFailure(
    "the schema cannot be enforced", is_bad_request=True, param="response_format"
)

# Resolved at import time, so that the backend's imports overlap with the server's startup.
_backend = get_backend()


def load_engine(engine_config: EngineConfig) -> "VllmEngine":
    """Load the model, or raise a one-line error. On a follower node this never returns."""
    os.environ["HF_HUB_OFFLINE"] = "1"  # the server has already downloaded any Hub files
    try:
        if engine_config.settings.get("node_rank"):
            run_follower(engine_config)
        return VllmEngine(engine_config)
    except LLMServiceError:
        raise
    except Exception as error:
        log.debug("vLLM could not load the model", exc_info=True)
        raise ModelError(_describe_load_error(error, engine_config)) from None


def run_follower(engine_config: EngineConfig) -> NoReturn:
    """Run this node's ranks, which execute the steps that node 0's scheduler sends."""
    executor = MultiprocExecutor(build_vllm_config(engine_config), monitor_workers=False)
    executor.start_worker_monitor(inline=True)  # returns when a rank exits
    raise EngineError("a tensor-parallel rank has died")


def _describe_load_error(error: Exception, engine_config: EngineConfig) -> str:
    # vLLM's config classes raise pydantic errors, whose str() obscures the cause.
    text = error.errors()[0]["msg"] if hasattr(error, "errors") else str(error) or repr(error)
    text = text.removeprefix("Value error, ").partition(" Supported architectures:")[0]
    directory = engine_config.model_directory
    if "trust_remote_code" in text:
        return str(build_remote_code_error(directory))
    if "greater than the derived max_model_len" in text:
        return f"MAX_MODEL_LEN is more than the model's context: {text.partition('. ')[0]}"
    if "torchvision" in text:
        return f"{directory} needs torchvision; install the build that matches torch's"
    if "WorkerProc initialization failed" in text:  # vLLM does not propagate the rank's error
        return (
            f"a rank failed to load {directory}, and its error is in the log above; if it ran "
            "out of memory, use more or larger devices, or QUANTIZATION"
        )
    if is_oom_error(text):
        return memory.format_oom_message(text, engine_config)
    return f"vLLM cannot load {directory}: {text}"


def _exit_on_rank_failure() -> None:
    """Exit the process. An idle engine would otherwise look healthy until the next request."""
    log.error("A tensor-parallel rank has died")
    os._exit(1)


class VllmEngine:
    def __init__(self, engine_config: EngineConfig) -> None:
        config = build_vllm_config(engine_config)
        if (parallel := config.parallel_config).nnodes > 1:
            self._store_server = start_store_server(parallel.master_addr, parallel.master_port)
        self._core = _backend.create_engine_core(config, _exit_on_rank_failure)
        self._engine_config = engine_config
        self._tokenizer_states = TokenizerStateCache(self._core, engine_config)
        self._swapper = WeightSwapper(self._core, engine_config.weights_key)
        self._tasks = self._core.get_supported_tasks()
        task = select_task(self._tasks, config.model_config)
        self._adapter_store = VllmAdapterStore(self._core, config)
        self._adapter_cache = AdapterCache(self._adapter_store)
        self._adapter_cache.preload(engine_config)
        self._prompt_lengths: dict[str, int] = {}  # of requests that have had no output yet
        # vLLM pads each row of logprobs to the widest in its batch.
        self._logprob_counts: dict[str, int] = {}

        model_config = config.model_config
        self.info = EngineInfo(
            task=task,
            device=current_platform.device_type,
            context_length=model_config.max_model_len,
            vocabulary_size=model_config.get_vocab_size(),
            supports_images=model_config.supports_multimodal_inputs and task != "transcribe",
            can_swap=can_swap_weights(self._core),
            supports_thinking_budget=bool(
                config.reasoning_config and config.reasoning_config.enabled
            ),
        )
        log.info(memory.format_memory_usage(self._core, engine_config))

    def prepare(self, request: EngineRequest) -> VllmRequest:
        input_processor = self._tokenizer_states.active.input_processor
        if model_key := self._engine_config.model_key:
            # KV blocks, encoder outputs and draft history outlive a swap, and are found by salt.
            request.cache_salt = combine_scopes(model_key, request.cache_salt)
        if request.grammar:
            self._validate_grammar(request.grammar, request.cache_salt)
        params = (
            _build_sampling_params(
                request.sampling,
                request.grammar,
                self._tokenizer_states.resolve_thinking_budget(request.sampling),
            )
            if request.sampling
            else build_pooling_params(request, self.info.task)
        )
        prompt: EngineInput = tokens_input(request.token_ids, cache_salt=request.cache_salt or None)
        if isinstance(request, AudioRequest):
            prompt = build_audio_input(request, input_processor.renderer)
        elif request.images:
            images = {"image": decode_images(request.images)}
            tokens_prompt = TokensPrompt(
                prompt_token_ids=request.token_ids, multi_modal_data=images
            )
            if salt := request.cache_salt:
                tokens_prompt["cache_salt"] = salt
                # vLLM's encoder cache ignores the salt, and is keyed by these ids.
                image_ids = [combine_scopes(salt, image) for image in request.images]
                tokens_prompt["multi_modal_uuids"] = {"image": image_ids}
            (prompt,) = input_processor.renderer.render_cmpl([tokens_prompt])
        adapter = self._adapter_store.build_request(request.adapter) if request.adapter else None
        try:
            core_request = input_processor.process_inputs(
                str(request.id), prompt, params, self._tasks, lora_request=adapter
            )
        except VLLMValidationError as error:
            message = request.grammar and describe_unsupported_keywords(request.grammar)
            param = _get_error_param(request, error)
            raise RequestError(message or str(error), param=param) from None
        if (
            core_request.sampling_params
            and request.sampling
            and not request.sampling.stop_token_ids
        ):
            core_request.sampling_params.stop_token_ids = []
        if request.grammar:
            core_request.reasoning_ended = not request.grammar.after_reasoning
        vllm_request = self._core.preprocess_add_request(core_request)[0]
        restore_output(self._core, vllm_request, request.resumed_token_ids or [])
        return vllm_request

    def load_adapter(self, adapter: AdapterRef) -> None:
        if not self._adapter_cache.touch(adapter):
            scheduler: Any = self._core.scheduler
            lora_requests = filter(
                None, (item.lora_request for item in scheduler.requests.values())
            )
            self._adapter_cache.load(adapter, {item.lora_name for item in lora_requests})

    def add(self, prepared: VllmRequest) -> None:
        self._core.add_request(prepared)
        self._prompt_lengths[prepared.request_id] = prepared.num_prompt_tokens
        if (params := prepared.sampling_params) and params.num_logprobs is not None:
            self._logprob_counts[prepared.request_id] = params.num_logprobs

    def abort(self, request_id: int) -> None:
        self._prompt_lengths.pop(str(request_id), None)
        self._logprob_counts.pop(str(request_id), None)
        self._core.abort_requests([str(request_id)])

    def has_work(self) -> bool:
        return bool(self._core.scheduler.has_requests() or self._core.batch_queue)

    def step(self) -> StepOutput:
        batches_by_client, model_executed = self._core.step_fn()
        self._core.post_step(model_executed)
        batches = (batches_by_client or {}).values()
        outputs = [
            self._convert_output(core_output, _backend.get_logprobs(batch, index))
            for batch in batches
            for index, core_output in enumerate(batch.outputs)
        ]
        has_progressed = bool(model_executed or outputs)
        if not has_progressed:
            time.sleep(0.001)  # release the GIL for the thread that is compiling a grammar
        drafted_count, accepted_count = _backend.take_draft_counts(self._core, batches)
        return StepOutput(
            outputs,
            self._core.scheduler.get_kv_cache_usage(),
            drafted_count,
            accepted_count,
            has_progressed,
        )

    def swap_model(self, engine_config: EngineConfig, *, keep_weights: bool) -> SwapResult:
        while self.has_work():  # steps of aborted requests
            self.step()
        self._adapter_cache.clear()
        if not keep_weights:
            self._tokenizer_states.drop(self._engine_config.weights_key)
        result = self._swapper.swap(engine_config, keep_active=keep_weights)
        if result.error:
            return result
        self._engine_config = engine_config
        try:
            initial_bytes = hardware.get_anonymous_memory()
            self._tokenizer_states.activate(engine_config)
            tokenizer_bytes = hardware.get_anonymous_memory() - initial_bytes
            self._adapter_cache.preload(engine_config)
        except Exception as error:
            return SwapResult(_describe_load_error(error, engine_config))
        return SwapResult(host_bytes=result.host_bytes, tokenizer_bytes=tokenizer_bytes)

    def drop_weights(self, weights_key: str) -> None:
        self._swapper.drop(weights_key)
        self._tokenizer_states.drop(weights_key)

    def drop_tokenizer(self, model_key: str) -> None:
        self._tokenizer_states.drop(model_key)

    def _validate_grammar(self, grammar: Grammar, cache_salt: str) -> None:
        validator = self._tokenizer_states.active.grammar_validator
        if not validator.is_within_limits(grammar, cache_salt):
            message = "the schema or grammar takes too much time or memory to compile; simplify it"
            raise RequestError(message, param=grammar.param)

    def _convert_output(
        self, core_output: EngineCoreOutput, logprobs: LogprobsLists | None
    ) -> EngineOutput:
        output = EngineOutput(int(core_output.request_id), core_output.new_token_ids)
        output.prompt_tokens = self._prompt_lengths.pop(core_output.request_id, None)
        finish_reason = (
            None if core_output.finish_reason is None else str(core_output.finish_reason)
        )
        logprob_count = self._logprob_counts.get(core_output.request_id)
        if finish_reason:
            self._logprob_counts.pop(core_output.request_id, None)
        pooling_output = core_output.pooling_output
        if core_output.num_nans_in_logits or (
            pooling_output is not None and not pooling_output.isfinite().all()
        ):
            self.abort(output.id)
            return EngineOutput(output.id, finish_reason="error", failure=NON_FINITE_FAILURE)
        if finish_reason == "error":
            return EngineOutput(output.id, finish_reason="error", failure=_GRAMMAR_FAILURE)
        if finish_reason:
            output.finish_reason = "length" if finish_reason == "length" else "stop"
        if core_output.prefill_stats:
            output.cached_tokens = core_output.prefill_stats.num_cached_tokens
        if logprobs:
            output.logprobs = _convert_logprobs(logprobs, logprob_count) or None
        if core_output.new_prompt_logprobs_tensors:
            output.prompt_logprobs = _convert_prompt_logprobs(
                core_output.new_prompt_logprobs_tensors
            )
        if pooling_output is not None:
            output.embedding = pooling_output.float().cpu().numpy().astype("<f4").tobytes()
        return output


def _build_sampling_params(
    sampling: SamplingOptions, grammar: Grammar | None, thinking_budget: int | None
) -> SamplingParams:
    constraint: dict[str, Any] = {grammar.kind: grammar.source} if grammar else {}
    token_filter = sampling.token_filter or TokenFilter([], [])
    return SamplingParams(
        max_tokens=sampling.max_tokens,
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        top_k=sampling.top_k,
        min_p=sampling.min_p,
        min_tokens=sampling.min_tokens,
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
        repetition_penalty=sampling.repetition_penalty,
        seed=sampling.seed,
        logit_bias=sampling.logit_bias,
        allowed_token_ids=token_filter.allowed_ids or None,
        _bad_words_token_ids=token_filter.banned_sequences or None,
        stop_token_ids=list(sampling.stop_token_ids),
        ignore_eos=grammar is None,  # vLLM would add the EOS token to stop_token_ids
        logprobs=None if sampling.logprob_token_ids else sampling.logprobs,
        logprob_token_ids=sampling.logprob_token_ids or None,
        prompt_logprobs=sampling.logprobs if sampling.score_prompt else None,
        structured_outputs=StructuredOutputsParams(**constraint) if grammar else None,
        thinking_token_budget=thinking_budget,
        watermarking=None if sampling.watermarking is UNSET else sampling.watermarking,
        detokenize=False,
        skip_clone=True,
    )


def _get_error_param(request: EngineRequest, error: Any) -> str | None:
    if "logit_bias" in str(error):
        return "logit_bias"
    if request.grammar and not request.images:
        return request.grammar.param
    return "messages" if request.images else None


def _convert_prompt_logprobs(tensors: LogprobsTensors) -> list[TokenLogprobs]:
    entries = _convert_logprobs(tensors)
    for entry, rank in zip(entries, tensors.selected_token_ranks.tolist(), strict=True):
        entry.rank = rank
    return entries


def _convert_logprobs(
    vllm_logprobs: LogprobsLists | LogprobsTensors, top_count: int | None = None
) -> list[TokenLogprobs]:
    """Convert vLLM's rows, each of which holds the sampled token and then the top tokens."""
    rows = zip(
        vllm_logprobs.logprob_token_ids.tolist(), vllm_logprobs.logprobs.tolist(), strict=True
    )
    return [
        TokenLogprobs(values[0], list(zip(ids[1:], values[1:], strict=True))[:top_count])
        for ids, values in rows
    ]
