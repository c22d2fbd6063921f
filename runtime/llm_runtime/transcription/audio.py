"""Decodes an uploaded file to 16 kHz mono samples with FFmpeg, and splits it at pauses."""

import contextlib
import io
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from llm_core.errors import RequestError
from llm_runtime.engines.interface import AUDIO_SAMPLE_RATE

type Samples = NDArray[np.int16]

MAX_DURATION_SECONDS = 3600
WINDOW_SECONDS = 30
# Compressed silence is tiny at any rate and channel count, and decoding costs time for each sample.
_MAX_SOURCE_SAMPLES = MAX_DURATION_SECONDS * 96_000 * 2
# Playlist formats, which make FFmpeg open other files and URLs, are deliberately absent.
_CONTAINER_FORMATS = "aac,aiff,amr,asf,caf,flac,matroska,mov,mp3,mpeg,ogg,wav"
# These do not store a duration, and FFmpeg estimates one from the first bit rate.
_ESTIMATED_DURATION_FORMATS = ("aac", "amr", "mp3", "mpeg")
_PAUSE_SEARCH_SAMPLES = 5 * AUDIO_SAMPLE_RATE
_PAUSE_SAMPLES = AUDIO_SAMPLE_RATE // 5  # longer than the gaps within a word
_MAX_SILENT_AMPLITUDE = 16  # -66 dBFS


class AudioWindow(NamedTuple):
    offset: int  # in samples, from the start of the file
    samples: Samples

    @property
    def start_seconds(self) -> float:
        return self.offset / AUDIO_SAMPLE_RATE

    @property
    def duration_seconds(self) -> float:
        return len(self.samples) / AUDIO_SAMPLE_RATE

    @property
    def is_silent(self) -> bool:
        peak = max(int(self.samples.max(initial=0)), -int(self.samples.min(initial=0)))
        return peak <= _MAX_SILENT_AMPLITUDE

    def skip_seconds(self, seconds: float) -> "AudioWindow":
        sample_count = round(seconds * AUDIO_SAMPLE_RATE)
        return AudioWindow(self.offset + sample_count, self.samples[sample_count:])


def decode_audio(data: bytes | memoryview) -> Samples:
    """Decode the first audio stream of `data`, or raise `RequestError`."""
    options = {"format_whitelist": _CONTAINER_FORMATS, "protocol_whitelist": "none"}
    pcm = bytearray()
    try:
        with av.open(io.BytesIO(data), "r", options=options) as container:
            # The format changes within a file that was joined from several recordings.
            for _, frames in groupby(_iter_frames(container), _get_frame_format):
                resampler = av.AudioResampler("s16", "mono", AUDIO_SAMPLE_RATE)
                for frame in frames:
                    pcm += _resample(resampler, frame)
                pcm += _resample(resampler, None)
    except (av.FFmpegError, ValueError):
        pcm.clear()
    if not pcm:
        raise RequestError(
            "file has no audio that can be decoded; send WAV, MP3, M4A, MP4, FLAC, Ogg or WebM",
            param="file",
        )
    return np.frombuffer(pcm, np.int16)


def _iter_frames(container: InputContainer) -> Iterator[av.AudioFrame]:
    if not container.streams.audio:
        return
    if container.format.name not in _ESTIMATED_DURATION_FORMATS:
        _validate_length((container.duration or 0) / av.time_base, 0)
    duration_seconds, sample_count = 0.0, 0
    for packet in container.demux(container.streams.audio[0]):
        # As players do, skip a damaged packet, such as the last one of an interrupted recording.
        with contextlib.suppress(av.InvalidDataError):
            for frame in packet.decode():
                duration_seconds += frame.samples / frame.sample_rate
                sample_count += frame.samples * frame.layout.nb_channels
                _validate_length(duration_seconds, sample_count)
                yield frame


def _validate_length(duration_seconds: float, sample_count: int) -> None:
    if int(duration_seconds) > MAX_DURATION_SECONDS:  # encoders pad by a fraction of a second
        message = f"file is longer than {MAX_DURATION_SECONDS} s; split it"
        raise RequestError(message, param="file")
    if sample_count > _MAX_SOURCE_SAMPLES:
        message = f"file has more than {_MAX_SOURCE_SAMPLES} samples; convert it to 16 kHz mono"
        raise RequestError(message, param="file")


def _get_frame_format(frame: av.AudioFrame) -> tuple[str, str, int]:
    return frame.format.name, frame.layout.name, frame.sample_rate


def _resample(resampler: av.AudioResampler, frame: av.AudioFrame | None) -> bytes:
    """Return the 16-bit samples that are ready after `frame`. None flushes the resampler."""
    return b"".join(
        memoryview(output.planes[0])[: 2 * output.samples] for output in resampler.resample(frame)
    )


def split_into_windows(samples: Samples) -> Iterator[AudioWindow]:
    """End each window at the quietest moment of its last seconds, so that no word is cut."""
    start, window_length = 0, WINDOW_SECONDS * AUDIO_SAMPLE_RATE
    while len(samples) - start > window_length:
        search_start = start + window_length - _PAUSE_SEARCH_SAMPLES
        end = search_start + _find_pause(samples[search_start : start + window_length])
        yield AudioWindow(start, samples[start:end])
        start = end
    yield AudioWindow(start, samples[start:])


def _find_pause(samples: Samples) -> int:
    """Return the index of the middle of the interval with the least energy."""
    cumulative_energy = np.square(samples, dtype=np.int64).cumsum()
    energies = cumulative_energy[_PAUSE_SAMPLES:] - cumulative_energy[:-_PAUSE_SAMPLES]
    return int(energies.argmin()) + _PAUSE_SAMPLES // 2
