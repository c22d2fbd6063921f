"""The `/v1/audio/transcriptions` endpoint."""

import math
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from llm_core.errors import RequestError
from llm_core.http import asgi
from llm_core.openai import protocol
from llm_core.openai.multipart import MultipartForm
from llm_runtime.api import unsupported_fields
from llm_runtime.api.beam_search_fields import reject_penalties
from llm_runtime.api.protocol import Int64, JsonObject, LengthPenalty
from llm_runtime.api.request_handler import EncodedResponse, ResponseGenerator
from llm_runtime.engines.beam_search import MAX_BEAM_WIDTH, BeamSearchOptions
from llm_runtime.engines.interface import AUDIO_SAMPLE_RATE, SamplingOptions
from llm_runtime.model import sampling_defaults as ranges
from llm_runtime.model.served_model import ServedModel
from llm_runtime.transcription.subtitles import format_srt, format_vtt
from llm_runtime.transcription.transcriber import Segment, Transcriber, TranscriptionOptions
from llm_runtime.transcription.uploads import UploadDecoder
from llm_runtime.transcription.whisper import WhisperTokens, get_language_name

type ResponseFormat = Literal["json", "text", "srt", "verbose_json", "vtt"]

_UNTIMED_FORMATS = ("json", "text")
_upload_decoder = UploadDecoder()  # its memory limit is for the whole process


class TranscriptionRequest(Struct):
    model: str | None = None
    language: str | None = None
    prompt: str | None = None
    response_format: ResponseFormat = "json"
    stream: bool = False
    temperature: ranges.Temperature = 0.0
    # vLLM's additions.
    top_p: ranges.TopP = 1.0
    top_k: ranges.TopK = 0
    min_p: ranges.MinP = 0.0
    presence_penalty: ranges.Penalty = 0.0
    frequency_penalty: ranges.Penalty = 0.0
    repetition_penalty: ranges.RepetitionPenalty = 1.0
    seed: Int64 | None = None
    max_completion_tokens: ranges.TokenCount | None = None
    ignore_eos: bool = False
    use_beam_search: bool = False
    n: Annotated[int, Meta(ge=1, le=MAX_BEAM_WIDTH)] = 1  # the beam width
    length_penalty: LengthPenalty = 1.0


def prepare_transcription(model: ServedModel, data: bytes, cache_scope: str) -> ResponseGenerator:
    form = MultipartForm(data)
    body = _parse_fields(form)
    if not (upload := form.get_file("file")):
        raise RequestError("file is missing or empty", param="file")
    context_length = model.engine_info.context_length
    tokens = WhisperTokens(model.prompt_builder, context_length)
    options = TranscriptionOptions(
        sampling=SamplingOptions(
            max_tokens=body.max_completion_tokens or context_length,
            temperature=body.temperature,
            top_p=body.top_p,
            top_k=max(0, body.top_k),
            min_p=body.min_p,
            presence_penalty=body.presence_penalty,
            frequency_penalty=body.frequency_penalty,
            repetition_penalty=body.repetition_penalty,
            seed=body.seed,
            stop_token_ids=() if body.ignore_eos else (tokens.end_id,),
        ),
        # Each step runs the encoder again, so an exhaustive search would take too long.
        beam_search=BeamSearchOptions(body.n, body.length_penalty, stops_early=True)
        if body.use_beam_search
        else None,
        language=tokens.resolve_language(body.language),
        previous_token_ids=tokens.encode_previous_text(body.prompt),
        with_timestamps=body.response_format not in _UNTIMED_FORMATS,
        with_probabilities=body.response_format == "verbose_json",
        adapter=model.resolve_name(body.model)[1],
        cache_salt=cache_scope,
    )
    return _generate_response(Transcriber(model, tokens, options), upload, body)


def _parse_fields(form: MultipartForm) -> TranscriptionRequest:
    unsupported = unsupported_fields.TRANSCRIPTIONS
    names = form.names & {*TranscriptionRequest.__struct_fields__, *unsupported.fields}
    data = protocol.encode_json({name: text for name in names if (text := form.get_text(name))})
    body = unsupported.parse_body(data, TranscriptionRequest)
    if body.use_beam_search:
        reject_penalties(body.presence_penalty, body.frequency_penalty, body.repetition_penalty)
    param = "timestamp_granularities"
    if {*form.get_texts(param), *form.get_texts(f"{param}[]")} - {"segment"}:
        raise RequestError(f"{param} supports only segment", param=param)
    if body.stream and body.response_format not in _UNTIMED_FORMATS:
        message = f"response_format {body.response_format} cannot be streamed; use json"
        raise RequestError(message, param="stream")
    return body


async def _generate_response(
    transcriber: Transcriber, upload: memoryview, body: TranscriptionRequest
) -> ResponseGenerator:
    async with (
        _upload_decoder.decode(upload) as samples,
        aclosing(transcriber.transcribe(samples)) as batches,
    ):
        if body.stream:
            async for event in _generate_events(transcriber, batches):
                yield event
            return
        segments = [segment async for batch in batches for segment in batch]
        duration = len(samples) / AUDIO_SAMPLE_RATE
    result = _format_result(body.response_format, segments, transcriber.language, duration)
    # Only some formats can carry a usage, and theirs is in seconds. Routers count tokens.
    usage_header = protocol.USAGE_HEADER, protocol.encode_json(_build_token_usage(transcriber))
    if isinstance(result, str):
        yield EncodedResponse(result.encode(), [asgi.TEXT_CONTENT_TYPE, usage_header])
    else:
        yield EncodedResponse(protocol.encode_json(result), [asgi.JSON_CONTENT_TYPE, usage_header])


async def _generate_events(
    transcriber: Transcriber, batches: AsyncGenerator[list[Segment], None]
) -> AsyncGenerator[bytes, None]:
    text = ""
    async for segments in batches:
        delta = _join_text(segments)
        if delta := delta if text else delta.lstrip():
            text += delta
            yield protocol.encode_event({"type": "transcript.text.delta", "delta": delta})
    usage = _build_token_usage(transcriber) | {
        "type": "tokens",
        "input_tokens": transcriber.prompt_token_count,
        "output_tokens": transcriber.completion_token_count,
    }
    done_event = {"type": "transcript.text.done", "text": text, "usage": usage}
    yield protocol.encode_event(done_event) + protocol.DONE_EVENT


def _format_result(
    response_format: ResponseFormat, segments: list[Segment], language: str | None, duration: float
) -> str | JsonObject:
    text = _join_text(segments).lstrip()
    usage = {"type": "duration", "seconds": math.ceil(duration)}
    match response_format:
        case "text":
            return f"{text}\n"
        case "srt":
            return format_srt(segments)
        case "vtt":
            return format_vtt(segments)
        case "json":
            return {"text": text, "usage": usage}
        case "verbose_json":
            return {
                "task": "transcribe",
                "language": get_language_name(language) if language else "",
                "duration": duration,
                "text": text,
                "segments": [
                    {"id": index, **msgspec.structs.asdict(segment)}
                    for index, segment in enumerate(segments)
                ],
                "usage": usage,
            }


def _join_text(segments: list[Segment]) -> str:
    """Join the texts. Each starts with a space, in the languages that are written with spaces."""
    return "".join(segment.text.rstrip() for segment in segments)


def _build_token_usage(transcriber: Transcriber) -> JsonObject:
    return protocol.build_usage(
        transcriber.prompt_token_count, transcriber.completion_token_count, None
    )
