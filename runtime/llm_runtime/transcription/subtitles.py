"""Formats segments as SubRip (SRT) or WebVTT subtitles."""

import html
from collections.abc import Sequence

from llm_runtime.transcription.transcriber import Segment


def format_srt(segments: Sequence[Segment]) -> str:
    return "".join(
        f"{number}\n{_format_interval(segment, ',')}\n{_get_line(segment).replace('-->', '→')}\n\n"
        for number, segment in enumerate(segments, 1)
    )


def format_vtt(segments: Sequence[Segment]) -> str:
    return "WEBVTT\n\n" + "".join(
        f"{_format_interval(segment, '.')}\n{html.escape(_get_line(segment), quote=False)}\n\n"
        for segment in segments
    )


def _get_line(segment: Segment) -> str:
    return " ".join(segment.text.split())  # an empty line would end the cue


def _format_interval(segment: Segment, decimal_mark: str) -> str:
    times = (_format_time(seconds, decimal_mark) for seconds in (segment.start, segment.end))
    return " --> ".join(times)


def _format_time(total_seconds: float, decimal_mark: str) -> str:
    seconds, milliseconds = divmod(round(total_seconds * 1000), 1000)
    minutes, seconds = divmod(seconds, 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours:02}:{minutes:02}:{seconds:02}{decimal_mark}{milliseconds:03}"
