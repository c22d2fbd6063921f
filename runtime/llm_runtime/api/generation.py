"""Runs a request's choices on the engines, and builds the streaming or full response."""

import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple, Self

from llm_core.contracts.cache_scope import combine_scopes
from llm_core.contracts.stream_resume import (
    ResumeState,
    StreamMetadata,
    build_checkpoint_entries,
    encode_token_checkpoint,
)
from llm_core.errors import RequestError
from llm_core.openai import protocol
from llm_core.telemetry.record import get_request_record
from llm_core.translation.writer import ResponseWriter, TokenUsage
from llm_runtime.api import stream_resume
from llm_runtime.api.beam_search_fields import validate_beam_search
from llm_runtime.api.choice_sources import BeamSearchChoices, ChoiceSource, SampledChoices
from llm_runtime.api.images import load_images
from llm_runtime.api.protocol import GenerationRequest, JsonObject, StreamOptions
from llm_runtime.api.request_handler import ResponseGenerator
from llm_runtime.api.sampling import get_stop_strings
from llm_runtime.engines.interface import EngineOutput, EngineRequest
from llm_runtime.model.served_model import ServedModel
from llm_runtime.output_processing.processor import OutputDelta, OutputProcessor, merge_deltas

_MAX_DEFERRED_CHECKPOINTS = 64  # a router buffers their events


@dataclass(frozen=True)
class ResponseFormatter:
    """The parts of the response format that differ between chat and text completions."""

    id_prefix: str
    response_object_type: str
    chunk_object_type: str
    format_full_choice: Callable[[int, OutputDelta], JsonObject]
    format_chunk_choice: Callable[[int, OutputDelta], JsonObject]
    # Top-level fields of the full response or the first chunk, from the first choice's delta.
    format_prompt_fields: Callable[[OutputDelta], JsonObject] = lambda _: {}


@dataclass(frozen=True)
class GenerationJob:
    """A validated request. Each prompt's `n` choices are adjacent in `requests`."""

    body: GenerationRequest
    model_name: str
    formatter: ResponseFormatter
    requests: list[EngineRequest]
    processors: list[OutputProcessor]
    image_urls: Sequence[str] = ()
    writer: ResponseWriter | None = None  # replaces `formatter` on a translated route


class _ChoiceDelta(NamedTuple):
    choice_index: int
    delta: OutputDelta
    token_ids: list[int]
    has_unsent_logprobs: bool


def create_response(model: ServedModel, job: GenerationJob, cache_scope: str) -> ResponseGenerator:
    """Return the response generator of `job`. Nothing is submitted until it is iterated."""
    for param in ("ignore_eos", "allowed_token_ids", "use_beam_search"):
        if getattr(job.body, param) and any(request.grammar for request in job.requests):
            message = f"{param} cannot be combined with structured output or a forced tool call"
            raise RequestError(message, param=param)
    if job.body.use_beam_search:
        validate_beam_search(model, job.body)
    options = job.body.stream_options or StreamOptions()
    first_choices = job.requests[:: job.body.n or 1]  # a prompt's others differ only in their seed
    metadata = StreamMetadata(
        id=f"{job.formatter.id_prefix}-{uuid.uuid4().hex}",
        created=int(time.time()),
        prompt_tokens=sum(len(request.token_ids) for request in first_choices),
        resume_digest=(
            stream_resume.compute_resume_digest(model, first_choices)
            # A resumed stream would lose the other beams.
            if (options.progress or options.resume) and not job.body.use_beam_search
            else None
        ),
    )
    if (resume := options.resume) and not job.writer:
        if not job.body.stream:
            raise RequestError("resume needs stream to be true", param="stream_options.resume")
        _restore_choices(model, job, resume, metadata.resume_digest)
        metadata = resume.metadata
    # Set after the resume digest, since a replica with another scope gives the same completion.
    cache_salt = combine_scopes(cache_scope, job.body.cache_salt)
    for request in job.requests:
        request.cache_salt = cache_salt
    if job.writer:
        return _write_translated_response(model, job, job.writer)
    if not job.body.stream:
        return _create_full_response(model, job, metadata)
    return _stream_response(model, job, metadata, options)


def _restore_choices(
    model: ServedModel, job: GenerationJob, resume: ResumeState, digest: str | None
) -> None:
    deltas = stream_resume.resume_generation(model, resume, digest, job.requests, job.processors)
    for index, delta in deltas.items():
        if delta or job.body.return_token_ids:
            # Marks the choice as started: only its first chunk has the role or the prompt.
            job.formatter.format_chunk_choice(index, delta)


def get_stop_reason(body: GenerationRequest, delta: OutputDelta) -> str | None:
    """Return vLLM's `stop_reason`, which omits the chat template's own stop strings."""
    if delta.finish_reason == "repetition":
        return "repetition_detected"
    return delta.stop_string if delta.stop_string in get_stop_strings(body) else None


async def _create_full_response(
    model: ServedModel, job: GenerationJob, metadata: StreamMetadata
) -> ResponseGenerator:
    deltas_by_choice: list[list[OutputDelta]] = [[] for _ in job.processors]
    with closing(await _RunningGeneration.start(model, job)) as generation:
        while generation.unfinished_count:
            for choice_delta in await generation.wait_for_deltas():
                deltas_by_choice[choice_delta.choice_index].append(choice_delta.delta)
        merged_deltas = list(map(merge_deltas, deltas_by_choice))
        choices = [
            job.formatter.format_full_choice(index, delta)
            for index, delta in enumerate(merged_deltas)
        ]
        envelope = _build_response_envelope(job, metadata, job.formatter.response_object_type)
        envelope |= job.formatter.format_prompt_fields(merged_deltas[0])
        yield {**envelope, "choices": choices, "usage": generation.build_usage()}


async def _stream_response(
    model: ServedModel, job: GenerationJob, metadata: StreamMetadata, options: StreamOptions
) -> ResponseGenerator:
    envelope = _build_response_envelope(job, metadata, job.formatter.chunk_object_type)
    format_chunk_choice = job.formatter.format_chunk_choice
    has_continuous_usage = options.include_usage and options.continuous_usage_stats
    opening_event = b""
    if prompt_fields := job.formatter.format_prompt_fields(OutputDelta()):
        choice = format_chunk_choice(0, OutputDelta())  # marks it as started, after a resume too
        if not (options.resume and options.resume.token_ids):
            opening_event = protocol.encode_event(
                {**envelope, **prompt_fields, "choices": [choice]}
            )
    checkpoint_encoder = _CheckpointEncoder(job.processors)
    with closing(await _RunningGeneration.start(model, job)) as generation:
        if options.progress:
            yield metadata
        while generation.unfinished_count:
            choice_deltas = await generation.wait_for_deltas()
            # Routers detect usage only if it follows the choices.
            usage_field = {"usage": generation.build_usage()} if has_continuous_usage else {}
            events = [
                protocol.encode_event(
                    {**envelope, "choices": [format_chunk_choice(index, delta)], **usage_field}
                )
                if delta
                else b""
                for index, delta, *_ in choice_deltas
            ]
            if not generation.unfinished_count:
                if options.include_usage:
                    usage = generation.build_usage()
                    events[-1] += protocol.encode_event_without_choices(
                        {**envelope, "choices": [], "usage": usage}
                    )
                events[-1] += protocol.DONE_EVENT
            if options.progress:
                events = [
                    encoded_event + checkpoint_encoder.encode_checkpoint(choice_delta)
                    for encoded_event, choice_delta in zip(events, choice_deltas, strict=True)
                ]
            if encoded_events := b"".join(events):
                yield opening_event + encoded_events
                opening_event = b""


async def _write_translated_response(
    model: ServedModel, job: GenerationJob, writer: ResponseWriter
) -> ResponseGenerator:
    is_stream = job.body.stream
    includes_reasoning = getattr(job.body, "include_reasoning", None) is not False
    with closing(await _RunningGeneration.start(model, job)) as generation:
        choice_deltas = await generation.wait_for_deltas()
        writer.model, writer.usage = job.model_name, generation.count_tokens()
        events = writer.start()
        yield writer
        while True:
            for _, delta, *_ in choice_deltas:
                if delta.reasoning and includes_reasoning:
                    events += writer.write_reasoning(delta.reasoning)
                if delta.content:
                    events += writer.write_text(delta.content)
                for call in delta.tool_calls:
                    events += writer.write_tool_call(call.index, call.id, call.name, call.arguments)
            if not generation.unfinished_count:
                break
            if is_stream and events:
                yield events
            events, choice_deltas = b"", await generation.wait_for_deltas()
        last_delta = choice_deltas[-1].delta
        writer.finish_reason, writer.usage = last_delta.finish_reason, generation.count_tokens()
        if last_delta.stop_string in get_stop_strings(job.body):
            writer.stop_string = last_delta.stop_string
        events += writer.finish()
        yield events if is_stream else writer.build_response()


def _build_response_envelope(
    job: GenerationJob, metadata: StreamMetadata, object_type: str
) -> JsonObject:
    return protocol.build_response_envelope(
        metadata.id, object_type, metadata.created, job.model_name
    )


class _CheckpointEncoder:
    """Encodes a checkpoint wherever token ids alone can restore the stream.

    They cannot restore buffered logprobs, so the checkpoint is deferred until those are sent.
    """

    def __init__(self, processors: Sequence[OutputProcessor]) -> None:
        self._unfinished_count = sum(not processor.is_finished for processor in processors)
        self._entries: list[int] = []
        self._buffering_choices: set[int] = set()
        self._deferred_count = 0

    def encode_checkpoint(self, choice_delta: _ChoiceDelta) -> bytes:
        index, delta, token_ids, has_unsent_logprobs = choice_delta
        self._unfinished_count -= bool(delta.finish_reason)
        self._entries += build_checkpoint_entries(
            index, token_ids, is_finished=bool(delta.finish_reason and self._unfinished_count)
        )
        if has_unsent_logprobs:
            self._buffering_choices.add(index)
        else:
            self._buffering_choices.discard(index)
        if self._buffering_choices and self._deferred_count < _MAX_DEFERRED_CHECKPOINTS:
            self._deferred_count += 1
            return b""
        entries, self._entries, self._deferred_count = self._entries, [], 0
        return encode_token_checkpoint(entries)


class _RunningGeneration:
    """A job in the worker pool: converts its outputs to deltas, and records usage and metrics."""

    @classmethod
    async def start(cls, model: ServedModel, job: GenerationJob) -> Self:
        hosts = model.files.settings.allowed_image_hosts
        images = await load_images(job.image_urls, hosts, len(job.requests))
        for request in job.requests:
            request.images = images
        return cls(model, job)

    def __init__(self, model: ServedModel, job: GenerationJob) -> None:
        self._metrics, self._record = model.metrics, get_request_record()
        self._processors = job.processors
        self._has_token_details = job.body.return_token_ids or job.body.returns_prompt_logprobs
        self._arrived_at = time.monotonic()
        self._source: ChoiceSource = (
            BeamSearchChoices(model, job.body, job.requests)
            if job.body.use_beam_search
            else SampledChoices(model, job.requests, job.processors)
        )
        choices_per_prompt = job.body.n or 1
        running_choices = [
            index for index, processor in enumerate(job.processors) if not processor.is_finished
        ]
        # Each prompt is counted once: by its first running choice, or here if it has none.
        choice_by_prompt = {
            index // choices_per_prompt: index for index in reversed(running_choices)
        }
        self._usage_choices = set(choice_by_prompt.values())
        self._prompt_tokens = sum(
            len(request.token_ids)
            for prompt_index, request in enumerate(job.requests[::choices_per_prompt])
            if prompt_index not in choice_by_prompt
        )
        self._cached_tokens = 0
        self._has_first_token = False
        self.unfinished_count = len(running_choices)

    async def wait_for_deltas(self) -> list[_ChoiceDelta]:
        choice_deltas = []
        for index, output in await self._source.wait_for_outputs():
            processor = self._processors[index]
            if processor.is_finished:
                continue  # generated after a stop string, before the engine received the abort
            if output.prompt_tokens and index in self._usage_choices:
                self._record_prompt_usage(output)
            previous_token_count = processor.token_count
            delta = processor.feed(output)
            new_token_count = processor.token_count - previous_token_count
            token_ids = output.token_ids[:new_token_count]
            if self._has_token_details:
                delta.token_ids, delta.prompt_logprobs = token_ids, output.prompt_logprobs
            choice_deltas.append(
                _ChoiceDelta(index, delta, token_ids, processor.has_unsent_logprobs)
            )
            self._source.record_tokens(new_token_count)
            if processor.is_finished:
                self.unfinished_count -= 1
                self._source.abort(index)
        return choice_deltas

    def count_tokens(self) -> TokenUsage:
        return TokenUsage(
            self._prompt_tokens,
            self._source.count_generated_tokens(),
            self._cached_tokens,
            sum(processor.reasoning_token_count for processor in self._processors),
        )

    def build_usage(self) -> JsonObject:
        return protocol.build_usage(*self.count_tokens())

    def close(self) -> None:
        self._source.close()
        record = self._record
        record.prompt_tokens, record.cached_tokens = self._prompt_tokens, self._cached_tokens
        record.completion_tokens = self._source.count_generated_tokens()
        if not self.unfinished_count:
            self._metrics.response_time.observe(time.monotonic() - self._arrived_at)

    def _record_prompt_usage(self, first_output: EngineOutput) -> None:
        if not self._has_first_token:
            self._has_first_token = True
            self._metrics.first_token_time.observe(time.monotonic() - self._arrived_at)
        prompt_tokens = first_output.prompt_tokens or 0
        cached_tokens = min(first_output.cached_tokens, prompt_tokens)  # omits resumed tokens
        self._prompt_tokens += prompt_tokens
        self._cached_tokens += cached_tokens
        self._metrics.prompt_tokens.inc(prompt_tokens)
        self._metrics.cached_tokens.inc(cached_tokens)
