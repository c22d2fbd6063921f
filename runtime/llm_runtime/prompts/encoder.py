"""Encodes text to token ids. It is thread-safe and releases the GIL."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, pairwise, takewhile

import regex
from tokenizers import Encoding, Tokenizer, pre_tokenizers

from llm_core.errors import RequestError
from llm_runtime.prompts.control_tokens import build_trie_pattern

# A noncharacter, which Unicode reserves for internal use.
_SPLIT_MARKER = "\ufdd0"
_BYTE_TOKEN_PATTERN = regex.compile("<0x[0-9A-F]{2}>")


class PromptEncoder:
    def __init__(
        self,
        backend: Tokenizer,
        markers: Mapping[str, Sequence[int]],
        control_token_ids: Mapping[str, int],
    ) -> None:
        """`markers` maps strings in a template's markup to the token ids that replace them."""
        backend.no_truncation()
        backend.no_padding()
        self._backend = backend
        self._splitting_tokenizer = _create_splitting_tokenizer(backend)
        added_tokens = sorted(backend.get_added_tokens_decoder().items())
        self._splitting_tokenizer.add_tokens([token for _, token in added_tokens])
        self._plain_text_tokenizer = _create_splitting_tokenizer(backend)
        self._guarded_tokens = _find_guarded_tokens(backend, control_token_ids)
        self._markers = markers
        self._marker_pattern = regex.compile(f"({build_trie_pattern(markers)})")

        sample = backend.encode("a")
        prefix_length = len(list(takewhile(bool, sample.special_tokens_mask)))
        suffix_length = len(list(takewhile(bool, sample.special_tokens_mask[::-1])))
        self.prefix_token_ids: list[int] = sample.ids[:prefix_length]
        self.suffix_token_ids: list[int] = sample.ids[len(sample.ids) - suffix_length :]

    def encode(self, text: str) -> list[int]:
        return next(_encode_batch(self._backend, [text]))

    def encode_prompt(self, text: str, split_offsets: Sequence[int]) -> list[int]:
        """Encode `text` with markers as ids, so that no token spans any of `split_offsets`."""
        tokenizer = self._backend
        if split_offsets:
            tokenizer = self._splitting_tokenizer
            text = _SPLIT_MARKER.join(
                text[start:end] for start, end in pairwise([0, *split_offsets, len(text)])
            )
        if not self._markers:
            return next(self._encode_segments(tokenizer, [text]))
        segments = self._marker_pattern.split(text)
        encoded_segments = self._encode_segments(tokenizer, segments[::2])
        token_ids = next(encoded_segments)
        for marker, segment_token_ids in zip(segments[1::2], encoded_segments, strict=True):
            token_ids += chain(self._markers[marker], segment_token_ids)
        return token_ids

    def add_prefix(self, token_ids: list[int]) -> list[int]:
        """Prepend the tokenizer's prefix (usually BOS) in place, unless it is already present."""
        if token_ids[: len(self.prefix_token_ids)] != self.prefix_token_ids:
            token_ids[:0] = self.prefix_token_ids
        return token_ids

    def _encode_segments(self, tokenizer: Tokenizer, texts: list[str]) -> Iterator[list[int]]:
        if not self._guarded_tokens:
            return _encode_batch(tokenizer, texts)
        encodings = _call_encoder(
            tokenizer.encode_batch, texts
        )  # unlike the fast call, has offsets
        return map(self._replace_normalized_control_tokens, texts, encodings)

    def _replace_normalized_control_tokens(self, text: str, encoding: Encoding) -> list[int]:
        """Return the ids of `encoding`, with control tokens that the normalizer created as text.

        A normalizer can fold or delete characters, for example full-width or zero-width ones, until
        client text equals a control token. A template writes its own control tokens literally.
        """
        token_ids: list[int] = encoding.ids
        created_indices = {
            index
            for index, token_id in enumerate(token_ids)
            if token_id in self._guarded_tokens
            and self._guarded_tokens[token_id] not in _get_source_text(text, encoding, index)
        }
        if not created_indices:
            return token_ids
        # Use the normalized text: the offsets are shifted if leading characters were deleted.
        tokens = encoding.tokens
        replacements = self._encode_as_plain_text({tokens[index] for index in created_indices})
        result = []
        for index, token_id in enumerate(token_ids):
            result += replacements[tokens[index]] if index in created_indices else [token_id]
        return result

    def _encode_as_plain_text(self, texts: Collection[str]) -> dict[str, list[int]]:
        """Encode each text one character at a time, without a prefix space or control tokens."""
        split_texts = [_SPLIT_MARKER + _SPLIT_MARKER.join(text) for text in texts]
        prefix, *encoded = _encode_batch(self._plain_text_tokenizer, [_SPLIT_MARKER, *split_texts])
        return {
            text: [
                token_id for token_id in ids[len(prefix) :] if token_id not in self._guarded_tokens
            ]
            for text, ids in zip(texts, encoded, strict=True)
        }


def _encode_batch(tokenizer: Tokenizer, texts: list[str]) -> Iterator[list[int]]:
    # Plain `encode` holds the GIL. The batch calls do not, and this one also skips the offsets.
    return (encoding.ids for encoding in _call_encoder(tokenizer.encode_batch_fast, texts))


def _call_encoder(encode: Callable[..., list[Encoding]], texts: list[str]) -> list[Encoding]:
    try:
        return encode(texts, add_special_tokens=False)
    except (TypeError, UnicodeError):
        raise RequestError(
            "the text contains a lone surrogate, which is not valid Unicode"
        ) from None


def _get_source_text(text: str, encoding: Encoding, token_index: int) -> str:
    start, end = encoding.token_to_chars(token_index) or (0, 0)
    return text[start:end]


def _find_guarded_tokens(
    backend: Tokenizer, control_token_ids: Mapping[str, int]
) -> dict[int, str]:
    """Find the control tokens, by id, that the normalizer must not create from other text."""
    if backend.normalizer is None:
        return {}
    # The unknown token and byte tokens may be flagged as special, but they encode ordinary text.
    unknown_ids = set()
    with suppress(Exception):  # tokenizers raises plain Exception if the model has no unknown token
        unknown_ids = {token.id for token in backend.model.tokenize(_SPLIT_MARKER)}
    return {
        token_id: text
        for text, token_id in control_token_ids.items()
        if len(text) > 1 and token_id not in unknown_ids and not _BYTE_TOKEN_PATTERN.fullmatch(text)
    }


def _create_splitting_tokenizer(backend: Tokenizer) -> Tokenizer:
    """Copy `backend` without its added tokens, adding a split that removes `_SPLIT_MARKER`.

    The two share their vocabulary. Segments cannot be encoded separately, because SentencePiece
    would prepend a space to each. For the same reason, the split is the last pre-tokenization step.
    """
    tokenizer = Tokenizer(backend.model)
    tokenizer.normalizer = backend.normalizer
    steps = [] if backend.pre_tokenizer is None else [backend.pre_tokenizer]
    [(byte_level_marker, _)] = pre_tokenizers.ByteLevel(add_prefix_space=False).pre_tokenize_str(
        _SPLIT_MARKER
    )
    is_byte_level = any(
        byte_level_marker in word
        for step in steps
        for word, _ in step.pre_tokenize_str(_SPLIT_MARKER)
    )
    split = pre_tokenizers.Split(byte_level_marker if is_byte_level else _SPLIT_MARKER, "removed")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, split])
    return tokenizer
