"""Converts `allowed_token_ids` and `bad_words` to the token filter that the engines apply."""

from collections.abc import Collection

from msgspec import UNSET, UnsetType

from llm_core.errors import RequestError
from llm_runtime.api.protocol import GenerationRequest
from llm_runtime.engines.interface import TokenFilter
from llm_runtime.model.served_model import ServedModel

_MAX_BANNED_TOKENS = 1024  # the size of vLLM's GPU buffer


def build_token_filter(
    model: ServedModel, body: GenerationRequest, masked_ids: Collection[int]
) -> TokenFilter | UnsetType:
    """Return the filter of `body`. `masked_ids` are the stop tokens that `min_tokens` masks."""
    if not (body.allowed_token_ids or body.bad_words):
        return UNSET
    allowed_ids = body.allowed_token_ids or []
    model.validate_token_ids(allowed_ids, "allowed_token_ids")
    banned_sequences = _encode_bad_words(model, body.bad_words or [])
    banned_ids = {*masked_ids, *(sequence[-1] for sequence in banned_sequences)}
    if allowed_ids and banned_ids.issuperset(allowed_ids):
        raise RequestError(
            "bad_words or min_tokens can exclude all of allowed_token_ids; allow another token",
            param="allowed_token_ids",
        )
    return TokenFilter(allowed_ids, banned_sequences)


def _encode_bad_words(model: ServedModel, words: list[str]) -> list[list[int]]:
    """Encode each word as it appears at the start of a text, and after a space."""
    texts = dict.fromkeys(prefix + word.lstrip(" ") for word in words for prefix in ("", " "))
    encoded = (model.prompt_builder.encode(text, add_special_tokens=False) for text in texts)
    sequences = list(filter(None, encoded))
    if (token_count := sum(map(len, sequences))) > _MAX_BANNED_TOKENS:
        raise RequestError(
            f"bad_words has {token_count} tokens, counting each word with and without a leading "
            f"space; the limit is {_MAX_BANNED_TOKENS}",
            param="bad_words",
        )
    for sequence in sequences:
        model.validate_token_ids(sequence, "bad_words")
    return sequences
