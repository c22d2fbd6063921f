"""Transcribes the windows of one file. They do not depend on each other, so they run as a batch."""

import math
import statistics
import zlib
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, field
from itertools import batched

from msgspec import Struct
from msgspec.structs import replace

from llm_core.openai.protocol import AUDIO_TOKENS_PER_SECOND
from llm_core.telemetry.record import get_request_record
from llm_runtime.engines.beam_search import BeamSearch, BeamSearchOptions
from llm_runtime.engines.interface import (
    AdapterRef,
    AudioRequest,
    EngineOutput,
    SamplingOptions,
    TokenLogprobs,
)
from llm_runtime.model.served_model import ServedModel
from llm_runtime.transcription.audio import AudioWindow, Samples, split_into_windows
from llm_runtime.transcription.whisper import WhisperTokens

_WINDOWS_PER_BATCH = 16  # so that a long file does not hold up all other requests
# Greedy decoding can loop. As in Whisper's reference code, a window whose text compresses this well
# is sampled again.
_MAX_COMPRESSION_RATIO = 2.4
_FALLBACK_TEMPERATURES = (0.4, 0.8)
_MIN_REMAINDER_SECONDS = 0.5
_MIN_SEEK_SECONDS = 5  # bounds the passes over one window
_TOP_LOGPROB_COUNT = 5


class Segment(Struct):
    """A span of speech, with the fields of OpenAI's `verbose_json`."""

    seek: int  # the start of its window, in hundredths of a second
    start: float
    end: float
    text: str
    tokens: list[int]
    temperature: float
    compression_ratio: float
    avg_logprob: float | None
    no_speech_prob: float | None


@dataclass(frozen=True)
class TranscriptionOptions:
    sampling: SamplingOptions
    language: str | None
    previous_token_ids: list[int]
    with_timestamps: bool
    with_probabilities: bool
    adapter: AdapterRef | None
    cache_salt: str
    beam_search: BeamSearchOptions | None = None


@dataclass
class _WindowOutput:
    window: AudioWindow
    temperature: float
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)

    def extend(self, engine_output: EngineOutput) -> None:
        self.token_ids += engine_output.token_ids
        self.logprobs += engine_output.logprobs or ()
        self.prompt_logprobs += engine_output.prompt_logprobs or ()


class Transcriber:
    def __init__(
        self, model: ServedModel, tokens: WhisperTokens, options: TranscriptionOptions
    ) -> None:
        self._model, self._tokens, self._options = model, tokens, options
        self.language = options.language
        self.prompt_token_count = self.completion_token_count = 0

    async def transcribe(self, samples: Samples) -> AsyncGenerator[list[Segment], None]:
        """Yield the segments in order, some minutes of audio at a time."""
        for batch in batched(split_into_windows(samples), _WINDOWS_PER_BATCH):
            seconds = sum(window.duration_seconds for window in batch)
            self._count_usage(math.ceil(seconds * AUDIO_TOKENS_PER_SECOND), 0)
            segments: list[Segment] = []
            pending: Sequence[AudioWindow] = batch
            # Whisper invents words for silence.
            while windows := [window for window in pending if not window.is_silent]:
                pending = []
                for output in await self._decode_windows(windows):
                    window_segments, remainder = self._build_segments(output)
                    segments += window_segments
                    pending += [remainder] if remainder else []
            yield sorted(segments, key=lambda segment: segment.start)

    async def _decode_windows(self, windows: list[AudioWindow]) -> list[_WindowOutput]:
        options, tokens = self._options, self._tokens
        self.language = self.language or await self._detect_language(windows[0])
        prompt = options.previous_token_ids + tokens.build_prompt(
            self.language, with_timestamps=options.with_timestamps
        )
        remaining_tokens = self._model.engine_info.context_length - len(prompt)
        sampling = replace(
            options.sampling,
            max_tokens=min(options.sampling.max_tokens, remaining_tokens),
            logit_bias=tokens.transcription_bias,
            logprobs=_TOP_LOGPROB_COUNT if options.with_probabilities else None,
            score_prompt=options.with_probabilities,
        )
        if options.beam_search:
            return [
                await self._search_beams(window, prompt, sampling, options.beam_search)
                for window in windows
            ]
        outputs = await self._run_requests(windows, prompt, sampling)
        for temperature in _FALLBACK_TEMPERATURES if sampling.temperature == 0 else ():
            indices = [index for index, output in enumerate(outputs) if self._is_looping(output)]
            if not indices:
                break
            resampling = replace(sampling, temperature=temperature, seed=sampling.seed or 0)
            retries = await self._run_requests([windows[i] for i in indices], prompt, resampling)
            for index, retry in zip(indices, retries, strict=True):
                if not self._is_looping(retry):  # otherwise the speech itself may be repetitive
                    outputs[index] = retry
        self._count_usage(
            len(prompt) * len(windows), sum(len(output.token_ids) for output in outputs)
        )
        return outputs

    async def _detect_language(self, window: AudioWindow) -> str:
        sampling = SamplingOptions(max_tokens=1, logit_bias=self._tokens.language_detection_bias)
        (output,) = await self._run_requests([window], [self._tokens.start_id], sampling)
        return self._tokens.get_language_code(output.token_ids[0])

    async def _run_requests(
        self, windows: list[AudioWindow], prompt: list[int], sampling: SamplingOptions
    ) -> list[_WindowOutput]:
        requests = [self._build_request(window, prompt, sampling) for window in windows]
        outputs = [_WindowOutput(window, sampling.temperature) for window in windows]
        running_count, request_group = len(requests), self._model.pool.submit(requests)
        try:
            while running_count:
                for index, engine_output in await request_group.wait_for_outputs():
                    outputs[index].extend(engine_output)
                    running_count -= bool(engine_output.finish_reason)
        finally:
            self._model.pool.close(request_group)
        return outputs

    async def _search_beams(
        self,
        window: AudioWindow,
        prompt: list[int],
        sampling: SamplingOptions,
        options: BeamSearchOptions,
    ) -> _WindowOutput:
        search = BeamSearch(self._model.pool, options, self._model.engine_info.context_length)
        try:
            best_beam, *_ = await search.run(self._build_request(window, prompt, sampling))
        finally:
            # The engine encodes the audio again for each beam in each step.
            repeated_seconds = window.duration_seconds * max(search.generated_token_count - 1, 0)
            audio_token_count = math.ceil(repeated_seconds * AUDIO_TOKENS_PER_SECOND)
            self._count_usage(len(prompt) + audio_token_count, search.generated_token_count)
        output = _WindowOutput(window, temperature=0)
        output.extend(best_beam)
        return output

    def _build_request(
        self, window: AudioWindow, prompt: list[int], sampling: SamplingOptions
    ) -> AudioRequest:
        return AudioRequest(
            prompt,
            sampling,
            audio=window.samples.tobytes(),
            adapter=self._options.adapter,
            cache_salt=self._options.cache_salt,
        )

    def _is_looping(self, output: _WindowOutput) -> bool:
        return self._compute_compression_ratio(output) > _MAX_COMPRESSION_RATIO

    def _compute_compression_ratio(self, output: _WindowOutput) -> float:
        text = self._tokens.decode_text(output.token_ids).encode()
        return len(text) / len(zlib.compress(text))

    def _build_segments(self, output: _WindowOutput) -> tuple[list[Segment], AudioWindow | None]:
        """Return the output's segments, and the rest of its window if the model stopped early."""
        window, runs = output.window, self._tokens.split_at_timestamps(output.token_ids)
        duration, remainder = window.duration_seconds, None
        if runs and not runs[-1].token_ids:
            resume_seconds = runs.pop().start_seconds
            if _MIN_SEEK_SECONDS <= resume_seconds <= duration - _MIN_REMAINDER_SECONDS:
                remainder = window.skip_seconds(resume_seconds)
        logprobs = [item.logprob for item in output.logprobs]
        average_logprob = statistics.fmean(logprobs) if logprobs else None
        compression_ratio = self._compute_compression_ratio(output)
        segments = [
            Segment(
                seek=round(window.start_seconds * 100),
                start=round(window.start_seconds + min(run.start_seconds, duration), 2),
                end=round(window.start_seconds + min(run.end_seconds or duration, duration), 2),
                text=text,
                tokens=run.token_ids,
                temperature=output.temperature,
                compression_ratio=compression_ratio,
                avg_logprob=average_logprob,
                no_speech_prob=self._get_no_speech_probability(output),
            )
            for run in runs
            if (text := self._tokens.decode_text(run.token_ids)).strip()
        ]
        return segments, remainder

    def _get_no_speech_probability(self, output: _WindowOutput) -> float | None:
        """Return that token's probability after the start token; 0 unless it is in the top 5."""
        if not output.prompt_logprobs:
            return None
        after_start = output.prompt_logprobs[len(self._options.previous_token_ids)]
        return math.exp(dict(after_start.top_logprobs).get(self._tokens.no_speech_id, -math.inf))

    def _count_usage(self, prompt_token_count: int, completion_token_count: int) -> None:
        self.prompt_token_count += prompt_token_count
        self.completion_token_count += completion_token_count
        record = get_request_record()
        record.prompt_tokens = self.prompt_token_count
        record.completion_tokens = self.completion_token_count
        self._model.metrics.prompt_tokens.inc(prompt_token_count)
        self._model.metrics.generated_tokens.inc(completion_token_count)
