"""Produces the engine outputs of a request's choices, by sampling or by beam search."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Protocol

from llm_runtime.api.protocol import GenerationRequest
from llm_runtime.engines.beam_search import BeamSearch, BeamSearchOptions
from llm_runtime.engines.interface import EngineOutput, EngineRequest
from llm_runtime.model.served_model import ServedModel
from llm_runtime.output_processing.processor import OutputProcessor


class ChoiceSource(Protocol):
    async def wait_for_outputs(self) -> list[tuple[int, EngineOutput]]:
        """Return the next outputs, each with the index of its choice."""

    def record_tokens(self, token_count: int) -> None:
        """Record that a choice has kept `token_count` tokens of an output."""

    def count_generated_tokens(self) -> int:
        """Return the usage's `completion_tokens`."""

    def abort(self, index: int) -> None:
        """End a choice, which may have finished already."""

    def close(self) -> None: ...


class SampledChoices:
    """Runs each choice as one sequence."""

    def __init__(
        self,
        model: ServedModel,
        requests: Sequence[EngineRequest],
        processors: Sequence[OutputProcessor],
    ) -> None:
        self._pool, self._processors = model.pool, processors
        self._token_metric = model.metrics.generated_tokens
        # A resumed stream may have choices that are finished already.
        self._choice_indices = [
            index for index, processor in enumerate(processors) if not processor.is_finished
        ]
        self._group = model.pool.submit([requests[index] for index in self._choice_indices])

    async def wait_for_outputs(self) -> list[tuple[int, EngineOutput]]:
        outputs = await self._group.wait_for_outputs()
        return [(self._choice_indices[request_index], output) for request_index, output in outputs]

    def record_tokens(self, token_count: int) -> None:
        self._token_metric.inc(token_count)

    def count_generated_tokens(self) -> int:
        return sum(processor.token_count for processor in self._processors)

    def abort(self, index: int) -> None:
        self._pool.abort(self._group, bisect_left(self._choice_indices, index))

    def close(self) -> None:
        self._pool.close(self._group)


class BeamSearchChoices:
    """Searches one prompt at a time, and returns its `n` best beams as its choices."""

    def __init__(
        self, model: ServedModel, body: GenerationRequest, requests: Sequence[EngineRequest]
    ) -> None:
        width = body.n or 1
        length_penalty = 1.0 if body.length_penalty is None else body.length_penalty
        self._search = BeamSearch(
            model.pool, BeamSearchOptions(width, length_penalty), model.engine_info.context_length
        )
        self._first_choices = iter(list(enumerate(requests))[::width])
        self._token_metric = model.metrics.generated_tokens

    async def wait_for_outputs(self) -> list[tuple[int, EngineOutput]]:
        first_index, request = next(self._first_choices)
        return list(enumerate(await self._search.run(request), first_index))

    def record_tokens(self, token_count: int) -> None:
        """Do nothing, since the search has counted them with those of the discarded beams."""

    def count_generated_tokens(self) -> int:
        return self._search.generated_token_count

    def abort(self, index: int) -> None:
        """Do nothing, since a search ends before it returns any output."""

    def close(self) -> None:
        self._token_metric.inc(self._search.generated_token_count)
