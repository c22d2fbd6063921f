import json
import re

import pytest
import torch
import transformers
from openai.types.audio import TranscriptionVerbose

from benchmarks.speech import SAMPLE_RATE, SENTENCES, encode_audio, synthesize_speech
from llm_core.openai.protocol import USAGE_HEADER
from llm_runtime.transcription.audio import decode_audio
from tests.support.gateway import GatewayProcess
from tests.support.servers import download_model, start_runtime

MODEL = "openai/whisper-tiny"
PATH = "/v1/audio/transcriptions"
SENTENCE = "My brother works in a hospital near the river."


@pytest.fixture(scope="module")
def server():
    with start_runtime(download_model(MODEL), MODEL_ID="whisper", DTYPE="float32") as server:
        yield server


@pytest.fixture(scope="module")
def speech():
    return encode_audio(synthesize_speech(SENTENCE), "webm", "libopus", 48_000)


def transcribe(server, audio, **fields):
    # The SDK's strict mode cannot validate its own union of response types.
    sdk = server.sdk.with_options(_extra_kwargs={"_strict_response_validation": False})
    return sdk.audio.transcriptions.create(model="whisper-1", file=("audio", audio), **fields)


def test_speech_is_transcribed_with_its_duration(server, speech):
    result = transcribe(server, speech)
    assert result.text == SENTENCE
    assert result.usage.seconds == int(len(synthesize_speech(SENTENCE)) / SAMPLE_RATE) + 1


@torch.no_grad()
def test_prompted_text_equals_transformers(server):
    audio, prompt = (
        encode_audio(synthesize_speech("I spoke with Katherine Smith.")),
        "Kathryn Smyth",
    )
    processor = transformers.AutoProcessor.from_pretrained(MODEL)
    inputs = processor(decode_audio(audio) / 2**15, sampling_rate=16_000, return_tensors="pt")
    token_ids = transformers.WhisperForConditionalGeneration.from_pretrained(MODEL).generate(
        **inputs, language="en", prompt_ids=processor.get_prompt_ids(prompt, "pt")
    )
    expected = processor.decode(token_ids[0], skip_special_tokens=True).strip()
    assert prompt in expected
    text = transcribe(server, audio, language="en", prompt=prompt, response_format="text")
    assert text == f"{expected}\n"


def test_beam_search_transcribes_and_counts_every_beam(server):
    fields = {"use_beam_search": "true", "n": "2", "language": "en"}
    audio = encode_audio(synthesize_speech("Good morning."))
    response = server.post(PATH, files={"file": audio}, data=fields)
    assert response.json()["text"] == "Good morning."
    # The text and its end token are 4 tokens.
    assert json.loads(response.headers[USAGE_HEADER.decode()])["completion_tokens"] >= 2 * 4


def test_verbose_json_has_the_detected_language_and_valid_segments(server):
    audio = encode_audio(synthesize_speech("Buenos días, hoy hace buen tiempo en la ciudad.", "es"))
    fields = {"response_format": "verbose_json", "timestamp_granularities[]": "segment"}
    response = server.post(PATH, files={"file": audio}, data=fields)
    result = TranscriptionVerbose.model_validate(response.json())
    assert (result.language, result.text[:11]) == ("spanish", "Buenos días")
    last = result.segments[-1]
    assert result.duration - 1 < last.end <= result.duration + 0.01
    assert last.avg_logprob < 0 < last.no_speech_prob < 0.6


def test_long_audio_is_complete_and_its_subtitles_are_in_order(server):
    samples = synthesize_speech(" ".join(SENTENCES))
    duration = len(samples) / SAMPLE_RATE
    assert duration > 35
    subtitles = transcribe(server, encode_audio(samples), language="en", response_format="srt")
    words = "apples hospital station garden mountains computer breakfast morning world help"
    assert re.search(".*".join(words.split()), subtitles, re.DOTALL)
    times = [float(f"{s}.{ms}") for s, ms in re.findall(r"00:00:(\d\d),(\d{3})", subtitles)]
    assert times == sorted(times)
    assert len(times) == 2 * len(SENTENCES)  # one cue for each sentence
    assert duration - 2 < times[-1] <= duration + 0.01


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"language": "xx"}, "language"),
        ({"response_format": "diarized_json"}, "response_format"),
        ({"temperature": "warm"}, "temperature"),
        ({"timestamp_granularities[]": "word"}, "timestamp_granularities"),
        ({"stream": "true", "response_format": "srt"}, "stream"),
        ({"hotwords": "river"}, "hotwords"),
        ({"use_beam_search": "true", "n": "11"}, "n"),
        ({"use_beam_search": "true", "presence_penalty": "1"}, "presence_penalty"),
        ({"use_beam_search": "false"}, "file"),
    ],
)
def test_invalid_field_is_named(server, fields, param):
    response = server.post(PATH, files={"file": b"not audio"}, data=fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_model_lists_its_task_and_other_routes_name_its_route(server):
    assert server.get("/v1/models").json()["data"][0]["task"] == "transcribe"
    assert server.post_chat().json()["error"]["message"] == f"whisper cannot generate; use {PATH}"


async def test_gateway_streams_and_counts_the_usage_of_every_format(server, speech):
    async with GatewayProcess(f"--backend=main={server.url}", "--alias=whisper-1=main") as gateway:
        await gateway.wait_for_metric("replicas_ready", 1, service="main")
        tokens_before = server.get_metric("prompt_tokens_total")
        sdk = server.sdk.with_options(base_url=f"{gateway.url}/v1")
        fields = {"model": "whisper-1", "language": "en"}
        delta, done = sdk.audio.transcriptions.create(file=speech, stream=True, **fields)
        assert delta.delta == done.text == SENTENCE
        response = sdk.audio.transcriptions.with_raw_response.create(
            file=speech, response_format="vtt", **fields
        )
        assert response.headers["content-type"] == "text/plain; charset=utf-8"
        assert re.fullmatch(rf"WEBVTT\n\n00:00:00.000 --> \S+\n{SENTENCE}\n\n", response.text)
        token_count = server.get_metric("prompt_tokens_total") - tokens_before
        assert token_count == 2 * done.usage.input_tokens
        await gateway.wait_for_metric("prompt_tokens_total", token_count)
        assert f'"prompt_tokens":{done.usage.input_tokens},' in server.log
