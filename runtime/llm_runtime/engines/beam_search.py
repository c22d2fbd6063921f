"""Beam search on any engine, with the candidates and scores of vLLM's server.

Each step submits one single-token request for each beam, and reads its top logprobs. The prefix
cache holds the tokens that the step shares with earlier ones.
"""

import heapq
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

from msgspec import UNSET
from msgspec.structs import replace

from llm_runtime.engines.interface import (
    MAX_TOP_LOGPROBS,
    EngineOutput,
    EngineRequest,
    SamplingOptions,
    TokenLogprobs,
)
from llm_runtime.engines.pool import WorkerPool

_CANDIDATES_PER_BEAM = 2  # times the width, so that enough remain if some are stop tokens
MAX_BEAM_WIDTH = MAX_TOP_LOGPROBS // _CANDIDATES_PER_BEAM


class BeamSearchOptions(NamedTuple):
    width: int
    length_penalty: float  # a beam's score is its logprob divided by its length to this power
    # Uses transformers' default rule, which assumes that a running beam's score will not improve.
    stops_early: bool = False


class _Beam(NamedTuple):
    token_ids: tuple[int, ...] = ()
    logprobs: tuple[TokenLogprobs, ...] = ()
    total_logprob: float = 0.0


class _Candidate(NamedTuple):
    """A beam and a next token. Few are selected, so the beam is not copied until then."""

    parent: _Beam
    token_id: int
    logprobs: TokenLogprobs

    @property
    def total_logprob(self) -> float:
        return self.parent.total_logprob + self.logprobs.logprob

    def build_beam(self) -> _Beam:
        return _Beam(
            (*self.parent.token_ids, self.token_id),
            (*self.parent.logprobs, self.logprobs),
            self.total_logprob,
        )


class BeamSearch:
    """The searches of one client request. Only their first step is subject to admission."""

    def __init__(self, pool: WorkerPool, options: BeamSearchOptions, context_length: int) -> None:
        self._pool, self._options, self._context_length = pool, options, context_length
        self.generated_token_count = 0  # includes the tokens of discarded beams

    async def run(self, request: EngineRequest) -> list[EngineOutput]:
        """Return one complete output for each beam, best first. Cancelling aborts the search.

        Sampling options and penalties have no effect, and the tokens in `logit_bias` are banned.
        """
        sampling, width = request.sampling, self._options.width
        assert sampling
        running, finished = [_Beam()], list[_Beam]()
        (prompt_output,) = outputs = await self._run_step(request, sampling, running)
        # Only the engine knows how many tokens the prompt's images take.
        remaining_tokens = self._context_length - (prompt_output.prompt_tokens or 0)
        max_tokens = min(sampling.max_tokens, remaining_tokens)
        while True:
            running, stopped = self._extend_beams(running, outputs, sampling)
            finished = self._select_best_beams([*finished, *stopped])
            if self._is_complete(running, finished, max_tokens):
                break
            outputs = await self._run_step(request, sampling, running)
        beams = self._select_best_beams([*finished, *running])
        beams += beams[-1:] * (width - len(beams))  # `allowed_ids` may permit fewer sequences
        return [_build_output(beam, sampling, prompt_output) for beam in beams]

    async def _run_step(
        self, request: EngineRequest, sampling: SamplingOptions, beams: Sequence[_Beam]
    ) -> list[EngineOutput]:
        step_sampling = self._build_step_sampling(sampling, len(beams[0].token_ids))
        requests = [
            replace(
                request, token_ids=[*request.token_ids, *beam.token_ids], sampling=step_sampling
            )
            for beam in beams
        ]
        submit = self._pool.submit_continuation if self.generated_token_count else self._pool.submit
        group, outputs = submit(requests), dict[int, EngineOutput]()
        try:
            while len(outputs) < len(requests):
                outputs.update(await group.wait_for_outputs())
        finally:
            self._pool.close(group)
        self.generated_token_count += self._options.width
        return [outputs[index] for index in range(len(requests))]

    def _build_step_sampling(self, sampling: SamplingOptions, length: int) -> SamplingOptions:
        """Return greedy options under which the engine's own token is a valid candidate."""
        token_filter = sampling.token_filter
        return SamplingOptions(
            max_tokens=1,
            min_tokens=int(length < sampling.min_tokens),
            logit_bias=sampling.logit_bias,
            stop_token_ids=sampling.stop_token_ids,
            logprobs=max(_CANDIDATES_PER_BEAM * self._options.width, sampling.logprobs or 0),
            score_prompt=sampling.score_prompt and not length,
            token_filter=token_filter,
            logprob_token_ids=sorted({*token_filter.allowed_ids}) if token_filter else UNSET,
            watermarking=False,
        )

    def _extend_beams(
        self, beams: Sequence[_Beam], outputs: Sequence[EngineOutput], sampling: SamplingOptions
    ) -> tuple[list[_Beam], list[_Beam]]:
        """Return the best beams that continue, and those that end with a stop token."""
        continuing, stopped = list[_Candidate](), list[_Candidate]()
        for beam, output in zip(beams, outputs, strict=True):
            for candidate in self._list_candidates(beam, output, sampling):
                if candidate.token_id not in sampling.stop_token_ids:
                    continuing.append(candidate)
                elif len(beam.token_ids) >= sampling.min_tokens:
                    stopped.append(candidate)
        return self._build_best_beams(continuing), self._build_best_beams(stopped)

    def _list_candidates(
        self, beam: _Beam, output: EngineOutput, sampling: SamplingOptions
    ) -> Iterator[_Candidate]:
        assert output.logprobs
        (greedy_id,), (entry,) = output.token_ids, output.logprobs
        top_logprobs = sorted(entry.top_logprobs, key=lambda pair: -pair[1])
        candidate_count = (
            None if sampling.token_filter else _CANDIDATES_PER_BEAM * self._options.width
        )
        logprobs_by_id = {greedy_id: entry.logprob} | {
            token_id: logprob
            for token_id, logprob in top_logprobs[:candidate_count]
            if token_id not in (sampling.logit_bias or ())
        }
        for token_id, logprob in logprobs_by_id.items():
            yield _Candidate(beam, token_id, TokenLogprobs(logprob, top_logprobs))

    def _build_best_beams(self, candidates: Sequence[_Candidate]) -> list[_Beam]:
        best = heapq.nlargest(self._options.width, candidates, key=attrgetter("total_logprob"))
        return [candidate.build_beam() for candidate in best]

    def _select_best_beams(self, beams: Sequence[_Beam]) -> list[_Beam]:
        return heapq.nlargest(self._options.width, beams, key=self._compute_score)

    def _is_complete(
        self, running: Sequence[_Beam], finished: Sequence[_Beam], max_tokens: int
    ) -> bool:
        """Return whether no running beam can continue, or outscore a finished one by doing so."""
        if not running or len(running[0].token_ids) >= max_tokens:
            return True
        if len(finished) < self._options.width:
            return False
        best_score = self._compute_score(running[0])
        if not self._options.stops_early:  # at best, all its remaining tokens have a logprob of 0
            best_score = max(best_score, self._compute_score(running[0], max_tokens))
        return best_score <= self._compute_score(finished[-1])

    def _compute_score(self, beam: _Beam, length: int | None = None) -> float:
        divisor: float = (length or len(beam.token_ids)) ** self._options.length_penalty
        return beam.total_logprob / divisor


def _build_output(
    beam: _Beam, sampling: SamplingOptions, prompt_output: EngineOutput
) -> EngineOutput:
    return replace(
        prompt_output,
        token_ids=list(beam.token_ids),
        finish_reason="stop" if beam.token_ids[-1] in sampling.stop_token_ids else "length",
        logprobs=None if sampling.logprobs is None else list(beam.logprobs),
    )
