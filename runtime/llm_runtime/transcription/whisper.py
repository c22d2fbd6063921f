"""Whisper's special tokens: the prompts that select a language and timestamps, and its output."""

from itertools import groupby
from typing import NamedTuple

from tokenizers import Tokenizer
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from llm_core.errors import RequestError
from llm_runtime.prompts.prompt_builder import PromptBuilder

_MIN_MULTILINGUAL_VOCABULARY_SIZE = 51_865
_TIMESTAMPS_PER_SECOND = 50
_LOGIT_BIAS = 100.0


class TimedTokens(NamedTuple):
    start_seconds: float
    end_seconds: float | None  # None if no timestamp follows the text
    token_ids: list[int]


class WhisperTokens:
    def __init__(self, prompt_builder: PromptBuilder, context_length: int) -> None:
        self._tokenizer = tokenizer = prompt_builder.tokenizer.backend_tokenizer
        self._max_previous_text_tokens = context_length // 2 - 1
        self.end_id: int = tokenizer.token_to_id("<|endoftext|>")  # all text tokens precede it
        self.start_id: int = tokenizer.token_to_id("<|startoftranscript|>")
        self._no_timestamps_id: int = tokenizer.token_to_id("<|notimestamps|>")
        self.no_speech_id = self._no_timestamps_id - 1  # its name differs between releases
        self._first_timestamp_id: int = self._no_timestamps_id + 1

        files = prompt_builder.files
        config = files.config | files.generation_config
        self.is_multilingual = bool(
            config.get("is_multilingual", config["vocab_size"] >= _MIN_MULTILINGUAL_VOCABULARY_SIZE)
        )
        self._language_ids: dict[str, int] = {
            code: token_id
            for code in (LANGUAGES if self.is_multilingual else ["en"])
            if (token_id := tokenizer.token_to_id(f"<|{code}|>")) is not None
        }
        # The configuration lists the symbols that annotate sounds, such as brackets and notes.
        suppressed_ids = [
            *(config.get("suppress_tokens") or ()),
            *range(self.start_id, self._first_timestamp_id),
        ]
        self.transcription_bias = dict.fromkeys(suppressed_ids, -_LOGIT_BIAS)
        self.language_detection_bias = dict.fromkeys(self._language_ids.values(), _LOGIT_BIAS)

    def resolve_language(self, language: str | None) -> str | None:
        """Return the code of a code, locale or English name. None asks for detection."""
        if language is None or (name := language.lower()) == "auto":
            return None if self.is_multilingual else "en"
        code: str = TO_LANGUAGE_CODE.get(name) or name.replace("_", "-").partition("-")[0]
        if code not in self._language_ids:
            raise RequestError(
                f"language is {language[:40]!r}; the model knows {', '.join(self._language_ids)}",
                param="language",
            )
        return code

    def get_language_code(self, token_id: int) -> str:
        return next(code for code, id_ in self._language_ids.items() if id_ == token_id)

    def encode_previous_text(self, text: str | None) -> list[int]:
        """Encode a client's `prompt`. The model was trained with at most half a context of it."""
        if not text or text.isspace():
            return []
        # Without the added tokens, text that looks like a timestamp or a task stays text.
        plain_tokenizer = Tokenizer(self._tokenizer.model)
        plain_tokenizer.pre_tokenizer = self._tokenizer.pre_tokenizer
        token_ids = plain_tokenizer.encode(f" {text.strip()}").ids
        previous_id = self._tokenizer.token_to_id("<|startofprev|>")
        return [previous_id, *token_ids[-self._max_previous_text_tokens :]]

    def build_prompt(self, language: str, *, with_timestamps: bool) -> list[int]:
        token_ids = [self.start_id]
        if self.is_multilingual:
            token_ids += self._language_ids[language], self._tokenizer.token_to_id("<|transcribe|>")
        return [*token_ids, self._first_timestamp_id if with_timestamps else self._no_timestamps_id]

    def decode_text(self, token_ids: list[int]) -> str:
        text_ids = [token_id for token_id in token_ids if token_id < self.end_id]
        return str(self._tokenizer.decode(text_ids))

    def split_at_timestamps(self, token_ids: list[int]) -> list[TimedTokens]:
        """Split an output into its runs of text.

        If it ends with a start time, so does the result: a last run that has no tokens.
        """
        runs: list[TimedTokens] = []
        start_seconds = 0.0
        is_unfinished = False
        output_ids = (token_id for token_id in token_ids if token_id != self.end_id)
        for is_text, group in groupby(output_ids, lambda token_id: token_id < self.end_id):
            run_ids = list(group)
            is_unfinished = not is_text and len(run_ids) > 1
            if is_text:
                runs.append(TimedTokens(start_seconds, None, run_ids))
                continue
            # Sampling does not enforce increasing timestamps.
            times = [max(start_seconds, self._get_seconds(token_id)) for token_id in run_ids]
            if runs:
                runs[-1] = runs[-1]._replace(end_seconds=times[0])
            start_seconds = max(times)
        return [*runs, TimedTokens(start_seconds, None, [])] if is_unfinished else runs

    def _get_seconds(self, timestamp_id: int) -> float:
        return (timestamp_id - self._first_timestamp_id) / _TIMESTAMPS_PER_SECOND


def get_language_name(code: str) -> str:
    return str(LANGUAGES[code])
