"""Outputs that a real model produces only rarely, from a scripted engine."""

from types import SimpleNamespace

import numpy as np
import pytest

from llm_core.errors import RequestError
from llm_runtime.engines.interface import EngineOutput, SamplingOptions
from llm_runtime.engines.pool import RequestGroup
from llm_runtime.metrics import RuntimeMetrics
from llm_runtime.prompts.prompt_builder import load_prompt_builder
from llm_runtime.transcription.subtitles import format_srt, format_vtt
from llm_runtime.transcription.transcriber import Transcriber, TranscriptionOptions
from llm_runtime.transcription.whisper import WhisperTokens
from tests.support.servers import download_model

RATE = 16_000
CONTEXT_LENGTH = 448


@pytest.fixture(scope="module")
def prompt_builder():
    directory = download_model("openai/whisper-tiny")
    return load_prompt_builder(
        directory, model_id="whisper", template=None, trust_remote_code=False, model_path="whisper"
    )


@pytest.fixture
def tokens(prompt_builder):
    return WhisperTokens(prompt_builder, CONTEXT_LENGTH)


@pytest.fixture
def transcribe(prompt_builder, tokens):
    async def transcribe(seconds, *outputs, amplitude=1000):
        """Return the segments and the engine's requests. Each request gets the next output."""
        requests = []

        def submit(batch):
            group = RequestGroup(batch)
            for index, request in enumerate(batch):
                text = outputs[len(requests)]
                token_ids = prompt_builder.encode(f"{text}<|endoftext|>", add_special_tokens=False)
                group.add_output(index, EngineOutput(0, token_ids, "stop"))
                requests.append(request)
            return group

        model = SimpleNamespace(
            pool=SimpleNamespace(submit=submit, close=lambda group: None),
            engine_info=SimpleNamespace(context_length=CONTEXT_LENGTH),
            metrics=RuntimeMetrics(),
        )
        options = TranscriptionOptions(
            SamplingOptions(CONTEXT_LENGTH), "en", [], True, False, None, ""
        )
        samples = np.full(seconds * RATE, amplitude, np.int16)
        batches = Transcriber(model, tokens, options).transcribe(samples)
        return [segment async for batch in batches for segment in batch], requests

    return transcribe


def summarize(segments):
    return [(segment.start, segment.end, segment.text) for segment in segments]


async def test_rest_of_a_window_is_transcribed_when_the_model_stops_early(transcribe):
    segments, requests = await transcribe(
        20, " One.<|4.00|><|5.00|> Two.<|11.00|><|12.00|>", " Three.<|7.00|>"
    )
    assert summarize(segments) == [(0, 4, " One."), (5, 11, " Two."), (12, 19, " Three.")]
    assert [len(request.audio) / 2 / RATE for request in requests] == [20, 8]


async def test_timestamps_increase_and_stay_within_the_audio(transcribe):
    segments, _ = await transcribe(10, " One.<|6.00|><|2.00|> Two.<|3.00|><|7.00|> Three.<|29.00|>")
    assert summarize(segments) == [(0, 6, " One."), (6, 6, " Two."), (7, 10, " Three.")]


async def test_looping_output_is_sampled_again(transcribe):
    segments, requests = await transcribe(10, " la" * 200, " Hello.")
    assert summarize(segments) == [(0, 10, " Hello.")]
    assert [request.sampling.temperature for request in requests] == [0, 0.4]


async def test_greedy_output_is_kept_if_every_sample_repeats(transcribe):
    segments, _ = await transcribe(10, " test" * 30, " best" * 30, " rest" * 30)
    assert segments[0].text == " test" * 30


async def test_silence_does_not_reach_the_model(transcribe):
    assert await transcribe(40, amplitude=3) == ([], [])


async def test_subtitles_keep_markup_as_text(transcribe):
    segments, _ = await transcribe(3, " a -->\n\n<b><|1.50|>")
    assert format_srt(segments) == "1\n00:00:00,000 --> 00:00:01,500\na → <b>\n\n"
    assert format_vtt(segments) == "WEBVTT\n\n00:00:00.000 --> 00:00:01.500\na --&gt; &lt;b&gt;\n\n"


def test_prompt_is_plain_text_and_at_most_half_the_context(tokens):
    _, *text_ids = tokens.encode_previous_text("word " * 500 + "<|translate|><|1.00|>")
    assert len(text_ids) == 223
    assert tokens.decode_text(text_ids).endswith("word <|translate|><|1.00|>")


def test_language_is_a_code_a_locale_or_a_name(tokens):
    languages = ["de", "de-AT", "German", "auto", None]
    assert list(map(tokens.resolve_language, languages)) == ["de", "de", "de", None, None]
    with pytest.raises(RequestError, match="the model knows en, zh"):
        tokens.resolve_language("tlh")
