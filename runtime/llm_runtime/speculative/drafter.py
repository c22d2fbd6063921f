"""Proposes draft tokens by suffix matching, while the expected gain exceeds the cost."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

_NGRAM_SIZES = (4, 2)
_TOKENS_PER_GENERATION = 100_000

type _NgramTable = dict[str, tuple[str, int]]


class NgramIndex:
    """Earlier completions, indexed by cache salt and n-gram, in bounded memory."""

    def __init__(self, tokens_per_generation: int = _TOKENS_PER_GENERATION) -> None:
        self._capacity = tokens_per_generation
        # When the current generation is full the previous one is dropped, so no LRU is needed.
        self._current_generation: dict[str, _NgramTable] = {}
        self._previous_generation: dict[str, _NgramTable] = {}
        self._token_count = 0

    def add_completion(self, completion: str, cache_salt: str = "") -> None:
        completion = completion[: self._capacity]
        if self._token_count + len(completion) > self._capacity:
            self._previous_generation, self._current_generation = self._current_generation, {}
            self._token_count = 0
        self._token_count += len(completion)
        index = self._current_generation.setdefault(cache_salt, {})
        for length in _NGRAM_SIZES:
            ends = range(length, len(completion))
            index.update({completion[end - length : end]: (completion, end) for end in ends})

    def find_continuations(self, text: str, cache_salt: str = "") -> Iterator[tuple[str, int]]:
        """Yield each completion that contains a suffix of `text`, with the match's end offset."""
        current = self._current_generation.get(cache_salt, {})
        previous = self._previous_generation.get(cache_salt, {})
        for length in _NGRAM_SIZES:
            ngram = text[-length:]
            if entry := current.get(ngram) or previous.get(ngram):
                yield entry


# The probability that a match continues for one more token, by its length so far. Each request
# starts from these values, and updates them with its observed acceptance rates.
_ACCEPTANCE_PRIOR_BY_MATCH_LENGTH = (0.0, 0.15, 0.3, 0.45, 0.6, 0.7, 0.75, 0.8, 0.88)
_LONG_MATCH_LENGTH = len(_ACCEPTANCE_PRIOR_BY_MATCH_LENGTH) - 1
_LEARNING_RATE = 0.05
_MAX_COMPARED_LENGTH = 32
_SEARCH_WINDOW_TOKENS = 32_768
# Below this probability, a draft token does not offset the fixed cost of verification.
_MIN_ACCEPTANCE_PROBABILITY = 0.07


def get_step_cost_in_tokens(device_type: str) -> int:
    """Return how many extra tokens double the duration of a one-token step.

    A step is bound by memory bandwidth, which leaves far more idle compute on a GPU than on a CPU.
    """
    return 12 if device_type == "cpu" else 100


class _SuffixMatch(NamedTuple):
    """An earlier occurrence of the sequence's suffix."""

    length: int
    text: str | None  # None means the request's own text, which keeps growing
    end_offset: int


class _DraftState:
    def __init__(self, prompt_length: int, cache_salt: str) -> None:
        self.cache_salt = cache_salt
        self.prompt_length = prompt_length
        self.text = ""
        self.suffix_match: _SuffixMatch | None = None
        self.acceptance_rates = list(_ACCEPTANCE_PRIOR_BY_MATCH_LENGTH)
        self.unverified_count = 0


class Drafter:
    def __init__(self, max_draft_length: int, step_cost_in_tokens: float) -> None:
        """`step_cost_in_tokens` extra tokens double the duration of a one-token step."""
        self._max_draft_length = max_draft_length
        self._step_cost_in_tokens = step_cost_in_tokens
        self._ngram_index = NgramIndex()
        self._states: dict[Hashable, _DraftState] = {}
        self._drafted_count = self._accepted_count = 0

    def draft(
        self,
        request_id: Hashable,
        token_ids: Sequence[int],
        *,
        prompt_length: int,
        batch_size: int,
        cache_salt: str = "",
    ) -> list[int]:
        """Return the likely continuation of `token_ids`, the prompt and completion so far."""
        if request_id not in self._states:
            self._states[request_id] = _DraftState(prompt_length, cache_salt)
        state = self._states[request_id]
        self._record_new_tokens(state, token_ids)
        if state.suffix_match is None or state.suffix_match.length < _LONG_MATCH_LENGTH:
            state.suffix_match = self._find_best_match(state)
        if state.suffix_match is None:
            return []

        # A draft token's expected gain must exceed its cost to the other requests in the batch.
        other_request_count = batch_size - 1
        min_probability = max(
            _MIN_ACCEPTANCE_PROBABILITY,
            other_request_count / (other_request_count + self._step_cost_in_tokens),
        )
        match_length, text, offset = state.suffix_match
        draft: list[int] = []
        probability = 1.0
        for token in (text or state.text)[offset : offset + self._max_draft_length]:
            probability *= state.acceptance_rates[
                min(match_length + len(draft), _LONG_MATCH_LENGTH)
            ]
            if probability < min_probability:
                break
            draft.append(ord(token))
        state.unverified_count = len(draft)
        self._drafted_count += len(draft)
        return draft

    def finish(self, request_id: Hashable, token_ids: Sequence[int]) -> None:
        """Release the request's state, and index its completion for later requests."""
        if state := self._states.pop(request_id, None):
            self._record_new_tokens(state, token_ids)
            # Include the prompt's last tokens, so that the start of a completion can match too.
            self._ngram_index.add_completion(
                state.text[max(0, state.prompt_length - 2) :], state.cache_salt
            )

    def take_counts(self) -> tuple[int, int]:
        """Return and reset the counts of drafted and accepted tokens."""
        counts = self._drafted_count, self._accepted_count
        self._drafted_count = self._accepted_count = 0
        return counts

    def _record_new_tokens(self, state: _DraftState, token_ids: Sequence[int]) -> None:
        """Update the acceptance rates from the generated tokens, even if none was drafted."""
        new_tokens = _encode_as_string(token_ids[len(state.text) :])
        state.text += new_tokens
        for index, token in enumerate(new_tokens):
            if state.suffix_match is None:
                break
            match_length, text, offset = state.suffix_match
            is_accepted = (text or state.text)[offset : offset + 1] == token
            bucket = min(match_length, _LONG_MATCH_LENGTH)
            state.acceptance_rates[bucket] += _LEARNING_RATE * (
                is_accepted - state.acceptance_rates[bucket]
            )
            state.suffix_match = (
                _SuffixMatch(match_length + 1, text, offset + 1) if is_accepted else None
            )
            self._accepted_count += is_accepted and index < state.unverified_count
        state.unverified_count = 0

    def _find_best_match(self, state: _DraftState) -> _SuffixMatch | None:
        request_text = state.text
        candidates = [state.suffix_match, _find_longest_repeated_suffix(request_text)]
        candidates += [
            _SuffixMatch(_get_common_suffix_length(request_text, text, offset), text, offset)
            for text, offset in self._ngram_index.find_continuations(request_text, state.cache_salt)
        ]
        return max(filter(None, candidates), key=lambda candidate: candidate.length, default=None)


def _find_longest_repeated_suffix(text: str) -> _SuffixMatch | None:
    best, length, end = None, 1, len(text) - 1
    start = max(0, end - _SEARCH_WINDOW_TOKENS)
    while (
        length <= _MAX_COMPARED_LENGTH
        and (match_start := text.rfind(text[-length:], start, end)) >= 0
    ):
        end = match_start + length
        best = _SuffixMatch(_get_common_suffix_length(text, text, end), None, end)
        length = best.length + 1
    return best


def _get_common_suffix_length(text: str, other: str, end: int) -> int:
    """Return the length of the common suffix of `text` and `other[:end]`, up to a limit."""
    max_length = min(_MAX_COMPARED_LENGTH, end, len(text))
    return next((n for n in range(max_length) if text[-1 - n] != other[end - 1 - n]), max_length)


def _encode_as_string(token_ids: Iterable[int]) -> str:
    return "".join(map(chr, token_ids))
