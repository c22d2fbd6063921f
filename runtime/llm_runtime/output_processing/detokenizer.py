"""Incremental detokenization, in constant time per token and without partial characters."""

import codecs
import re
from typing import Any

_REPLACEMENT_CHARACTER = "\ufffd"
_BYTE_TOKEN_PATTERN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _build_byte_level_alphabet() -> dict[str, int]:
    """Map the characters of byte-level BPE to bytes.

    Printable bytes represent themselves, and the others are numbered from U+0100.
    """
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    unprintable = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {
        chr(256 + index): byte for index, byte in enumerate(unprintable)
    }


_BYTE_LEVEL_ALPHABET = _build_byte_level_alphabet()


class Vocabulary:
    """A lazily filled cache of the bytes that each token decodes to."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        # Decoders treat a text's first token differently, so tokens are decoded after this prefix.
        self._prefix_token_ids: list[int] = tokenizer.encode("a", add_special_tokens=False)
        self._prefix_text_length = len(self._decode(self._prefix_token_ids))
        self._bytes_by_token_id: dict[int, bytes] = {}
        added_tokens = tokenizer.added_tokens_decoder
        self.added_ids = frozenset(added_tokens)
        self.special_ids = frozenset(
            token_id for token_id, token in added_tokens.items() if token.special
        )

    def get_token_bytes(self, token_id: int) -> bytes:
        if token_id not in self._bytes_by_token_id:
            text = self._decode([*self._prefix_token_ids, token_id])[self._prefix_text_length :]
            self._bytes_by_token_id[token_id] = self._recover_token_bytes(token_id, text)
        return self._bytes_by_token_id[token_id]

    def get_first_token_bytes(self, token_id: int) -> bytes:
        """Return a token's bytes at the start of a text, where SentencePiece drops a space."""
        return self._recover_token_bytes(token_id, self._decode([token_id]))

    def _decode(self, token_ids: list[int]) -> str:
        return str(self._tokenizer.decode(token_ids, clean_up_tokenization_spaces=False))

    def _recover_token_bytes(self, token_id: int, text: str) -> bytes:
        # The bytes of a partial character can be recovered only from the token's name.
        if _REPLACEMENT_CHARACTER in text:
            name = self._tokenizer.convert_ids_to_tokens(token_id)
            if byte := _BYTE_TOKEN_PATTERN.fullmatch(name):
                return bytes.fromhex(byte[1])
            if all(character in _BYTE_LEVEL_ALPHABET for character in name):
                return bytes(_BYTE_LEVEL_ALPHABET[character] for character in name)
        return text.encode()


class IncrementalDetokenizer:
    """Decodes one completion. Bytes that never form a valid character are dropped."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        *,
        continues_text: bool,
        keep_special_tokens: bool = False,
        join_special_tokens: bool = False,
    ) -> None:
        """`join_special_tokens` omits the space that some decoders put between added tokens."""
        self._vocabulary = vocabulary
        self._skipped_token_ids = frozenset() if keep_special_tokens else vocabulary.special_ids
        self._is_first_token = not continues_text
        self._joined_token_ids = vocabulary.added_ids if join_special_tokens else frozenset()
        self._follows_joined_token = False
        self._incomplete_bytes = b""

    def feed(self, token_id: int) -> str:
        if token_id in self._skipped_token_ids:
            return ""
        is_joined_token = token_id in self._joined_token_ids
        if self._is_first_token or (is_joined_token and self._follows_joined_token):
            self._is_first_token = False
            data = self._vocabulary.get_first_token_bytes(token_id)
        else:
            data = self._incomplete_bytes + self._vocabulary.get_token_bytes(token_id)
        self._follows_joined_token = is_joined_token
        text, consumed_byte_count = codecs.utf_8_decode(data, "ignore", False)
        self._incomplete_bytes = data[consumed_byte_count:]
        return text
