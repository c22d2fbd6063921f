import io
import wave

import numpy as np
import pytest

from benchmarks.speech import SAMPLE_RATE, encode_audio
from llm_core.errors import RequestError, TooManyRequestsError
from llm_runtime.transcription.audio import decode_audio, split_into_windows
from llm_runtime.transcription.uploads import UploadDecoder

RATE = 16_000
TONE_HERTZ = 440


def create_tone(seconds, rate=SAMPLE_RATE):
    phases = np.arange(seconds * rate) * 2 * np.pi * TONE_HERTZ / rate
    return (8000 * np.sin(phases)).astype(np.int16)


def assert_is_tone(samples, seconds):
    assert len(samples) / RATE == pytest.approx(seconds, abs=0.15)
    peak_hertz = np.abs(np.fft.rfft(samples)).argmax() * RATE / len(samples)
    assert peak_hertz == pytest.approx(TONE_HERTZ, abs=2)
    assert samples.std() == pytest.approx(8000 / 2**0.5, rel=0.35)


@pytest.mark.parametrize(
    ("container_format", "codec", "rate", "layout"),
    [
        ("wav", "pcm_s16le", 16_000, "mono"),
        ("wav", "pcm_f32le", 44_100, "stereo"),
        ("wav", "pcm_mulaw", 8000, "mono"),  # telephony
        ("flac", "flac", 96_000, "stereo"),
        ("mp3", "libmp3lame", 44_100, "stereo"),
        ("ipod", "aac", 44_100, "mono"),  # M4A
        ("mp4", "aac", 48_000, "stereo"),
        ("adts", "aac", 44_100, "mono"),
        ("mpeg", "mp2", 44_100, "stereo"),
        ("ogg", "libopus", 48_000, "mono"),
        ("webm", "libopus", 48_000, "stereo"),  # a browser's MediaRecorder
        ("asf", "wmav2", 44_100, "mono"),
        ("aiff", "pcm_s16be", 22_050, "mono"),
        ("caf", "alac", 44_100, "mono"),
    ],
)
def test_format_is_decoded_to_16_khz_mono(container_format, codec, rate, layout):
    upload = encode_audio(create_tone(2), container_format, codec, rate, layout)
    assert_is_tone(decode_audio(upload), 2)


def test_joined_recordings_with_different_rates_are_decoded():
    parts = [encode_audio(create_tone(1), "adts", "aac", rate) for rate in (44_100, 44_100 // 2)]
    assert len(decode_audio(b"".join(parts))) / RATE == pytest.approx(2, abs=0.25)


@pytest.mark.parametrize(("container_format", "codec"), [("webm", "libopus"), ("flac", "flac")])
def test_interrupted_recording_is_decoded_up_to_its_end(container_format, codec):
    upload = encode_audio(create_tone(4), container_format, codec, 48_000)
    assert 1.5 < len(decode_audio(upload[: len(upload) // 2])) / RATE < 2.5


def test_file_name_in_another_encoding_is_ignored():
    upload = encode_audio(create_tone(1), "mp3", "libmp3lame", 44_100)
    assert_is_tone(decode_audio(upload + b"TAG" + "潮汐".encode("gbk").ljust(125, b"\0")), 1)


@pytest.mark.parametrize("upload", [b"not audio" * 100, encode_audio(create_tone(1))[:44]])
def test_file_without_audio_is_rejected(upload):
    with pytest.raises(RequestError, match="no audio that can be decoded"):
        decode_audio(upload)


def test_playlist_cannot_read_a_local_file(tmp_path, monkeypatch):
    (tmp_path / "private.wav").write_bytes(encode_audio(create_tone(1)))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(RequestError, match="no audio that can be decoded"):
        decode_audio(b"ffconcat version 1.0\nfile private.wav\n")


def test_declared_duration_over_the_limit_is_rejected():
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, 10, 0, "NONE", ""))
        writer.writeframes(bytes(2 * 10 * 3601))
    with pytest.raises(RequestError, match="longer than 3600 s"):
        decode_audio(file.getvalue())


@pytest.mark.parametrize(
    ("limit", "value", "expected"),
    [("MAX_DURATION_SECONDS", 1, "longer than 1 s"), ("_MAX_SOURCE_SAMPLES", 9999, "9999 samples")],
)
def test_limits_apply_while_decoding(monkeypatch, limit, value, expected):
    monkeypatch.setattr(f"llm_runtime.transcription.audio.{limit}", value)
    with pytest.raises(RequestError, match=expected):
        decode_audio(encode_audio(create_tone(3), "mp3", "libmp3lame", 44_100))


def test_windows_cover_the_audio_and_end_in_pauses():
    samples = create_tone(70, RATE)
    for pause_start in (10, 27, 53):
        samples[pause_start * RATE : pause_start * RATE + RATE // 5] = 0
    windows = list(split_into_windows(samples))
    assert [window.start_seconds for window in windows] == pytest.approx([0, 27.1, 53.1], abs=0.01)
    assert np.array_equal(np.concatenate([window.samples for window in windows]), samples)


async def test_decoded_audio_in_use_is_bounded():
    upload = memoryview(encode_audio(create_tone(1), "flac", "flac"))
    decoder = UploadDecoder(capacity_bytes=3 * RATE + 2 * len(upload))
    for _ in range(2):  # the second pass shows that everything was released
        async with decoder.decode(upload) as samples:
            assert_is_tone(samples, 1)
            with pytest.raises(TooManyRequestsError, match="too much audio"):
                await decoder.decode(upload).__aenter__()
