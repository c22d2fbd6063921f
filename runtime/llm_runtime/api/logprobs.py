"""Formats logprobs for OpenAI's chat and text completion responses."""

from collections.abc import Iterable

from llm_runtime.api.protocol import JsonObject
from llm_runtime.engines.interface import TokenLogprobs
from llm_runtime.output_processing.detokenizer import Vocabulary
from llm_runtime.output_processing.processor import TokenWithLogprobs

_MIN_LOGPROB = -9999.0  # JSON has no minus infinity


def format_chat_logprobs(
    vocabulary: Vocabulary,
    tokens: list[TokenWithLogprobs],
    top_logprob_count: int | None,
    *,
    as_token_ids: bool = False,
) -> JsonObject:
    """A `top_logprob_count` of None lists the generated token, then all the engine's entries."""

    def select_candidates(token_id: int, entry: TokenLogprobs) -> Iterable[tuple[int, float]]:
        if top_logprob_count is None:
            return dict([(token_id, entry.logprob), *entry.top_logprobs]).items()
        return entry.top_logprobs[:top_logprob_count]

    def format_entry(token_id: int, logprob: float) -> JsonObject:
        return {
            "token": _format_token(vocabulary, token_id, as_token_ids),
            "logprob": max(logprob, _MIN_LOGPROB),
            "bytes": list(vocabulary.get_token_bytes(token_id)),
        }

    content = [
        format_entry(token.token_id, token_logprobs.logprob)
        | {
            "top_logprobs": [
                format_entry(*candidate)
                for candidate in select_candidates(token.token_id, token_logprobs)
            ]
        }
        for token in tokens
        if (token_logprobs := token.logprobs)
    ]
    return {"content": content, "refusal": None}


def format_completion_logprobs(
    vocabulary: Vocabulary,
    tokens: list[TokenWithLogprobs],
    top_logprob_count: int | None,
    *,
    as_token_ids: bool = False,
) -> JsonObject:
    def format_top_logprobs(token: TokenWithLogprobs) -> dict[str, float] | None:
        if token.logprobs is None:
            return None
        pairs = [
            *token.logprobs.top_logprobs[:top_logprob_count],
            (token.token_id, token.logprobs.logprob),
        ]
        return {
            _format_token(vocabulary, token_id, as_token_ids): max(logprob, _MIN_LOGPROB)
            for token_id, logprob in pairs
        }

    return {
        "tokens": [_format_token(vocabulary, token.token_id, as_token_ids) for token in tokens],
        "token_logprobs": [
            token.logprobs and max(token.logprobs.logprob, _MIN_LOGPROB) for token in tokens
        ],
        "top_logprobs": [format_top_logprobs(token) for token in tokens],
        "text_offset": [token.start for token in tokens],
    }


def format_prompt_logprobs(
    vocabulary: Vocabulary, prompt: list[int], entries: list[TokenLogprobs], top_logprob_count: int
) -> list[JsonObject | None]:
    """Return vLLM's format: at each position, the prompt's token and then the top tokens, by id."""

    def format_position(prompt_token_id: int, entry: TokenLogprobs) -> JsonObject:
        candidates = [
            (entry.rank, (prompt_token_id, entry.logprob)),
            *enumerate(entry.top_logprobs[:top_logprob_count], 1),
        ]
        return {
            str(token_id): {
                "logprob": max(logprob, _MIN_LOGPROB),
                "rank": rank,
                "decoded_token": _decode_token(vocabulary, token_id),
            }
            for rank, (token_id, logprob) in candidates
        }

    return [None, *(format_position(*pair) for pair in zip(prompt[1:], entries, strict=True))]


def _format_token(vocabulary: Vocabulary, token_id: int, as_token_id: bool) -> str:
    return f"token_id:{token_id}" if as_token_id else _decode_token(vocabulary, token_id)


def _decode_token(vocabulary: Vocabulary, token_id: int) -> str:
    return vocabulary.get_token_bytes(token_id).decode(errors="backslashreplace")
