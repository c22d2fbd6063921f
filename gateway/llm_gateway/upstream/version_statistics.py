"""Accumulates one version's outcomes and latencies for the operator's canary analysis."""

import heapq
import math
from collections import Counter, defaultdict
from enum import StrEnum
from typing import NamedTuple

from llm_core.contracts.canary import (
    FIRST_TOKEN,
    OUTPUT_TOKEN,
    RESPONSE,
    LogMoments,
    VersionStatistics,
)

_MAX_REPORTED_STRATA = 24  # all reports share the Lease's 256 KiB of annotations
_MIN_SECONDS = 1e-5  # ln(0) is undefined


class Outcome(StrEnum):
    SUCCESS = "success"
    ERROR = "error"
    UNAVAILABLE = "unavailable"
    REJECTED = "rejected"  # with a 4xx status, by every version that it was sent to


class LatencySample(NamedTuple):
    prompt_tokens: int
    completion_tokens: int
    first_token_seconds: float | None  # None unless the response is a stream
    total_seconds: float


class StatisticsRecorder:
    def __init__(self) -> None:
        self._outcome_counts = Counter[Outcome]()
        self._latency = defaultdict[str, LogMoments](LogMoments)

    def record_outcome(self, outcome: Outcome) -> None:
        if outcome is not Outcome.REJECTED:
            self._outcome_counts[outcome] += 1

    def record_latency(self, sample: LatencySample) -> None:
        """Add `sample` to the strata of its size.

        Prompts in a stratum differ in length by less than 4 times, and outputs by less than 2.
        """
        prompt_class = sample.prompt_tokens.bit_length() // 2
        token_count = sample.completion_tokens
        if sample.first_token_seconds is None:
            stratum = f"{RESPONSE}/{prompt_class}/{token_count.bit_length()}"
            self._add_seconds(stratum, sample.total_seconds / max(token_count, 1))
            return
        self._add_seconds(f"{FIRST_TOKEN}/{prompt_class}", sample.first_token_seconds)
        if token_count > 1:
            decode_seconds = sample.total_seconds - sample.first_token_seconds
            self._add_seconds(f"{OUTPUT_TOKEN}/{prompt_class}", decode_seconds / (token_count - 1))

    def build_snapshot(self) -> VersionStatistics:
        counts = self._outcome_counts
        largest_strata = heapq.nlargest(
            _MAX_REPORTED_STRATA, self._latency.items(), key=lambda item: item[1].count
        )
        latency = {
            stratum: LogMoments(item.count, round(item.total, 5), round(item.total_of_squares, 5))
            for stratum, item in largest_strata
        }
        return VersionStatistics(
            counts.total(), counts[Outcome.ERROR], counts[Outcome.UNAVAILABLE], latency
        )

    def _add_seconds(self, stratum: str, seconds: float) -> None:
        log_seconds = math.log(max(seconds, _MIN_SECONDS))
        self._latency[stratum] += LogMoments(1, log_seconds, log_seconds**2)
