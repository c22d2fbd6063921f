"""Converts a tiktoken vocabulary to a fast tokenizer that produces the same ids."""

import codecs
from base64 import b64decode
from collections.abc import Mapping
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.tokenization_utils_base import generate_merges

from llm_core.errors import ModelError
from llm_core.model_files.file_io import open_model_file


def read_ranks(path: Path) -> dict[str, int]:
    """Read each token's rank, with tokens encoded in the byte-level BPE alphabet.

    tiktoken's own reader is not used because it caches by path.
    """
    alphabet = bytes_to_unicode()
    with open_model_file(path) as file:
        words = file.read().removeprefix(codecs.BOM_UTF8).split()
    try:
        tokens = [b64decode(word, validate=True).decode("latin-1") for word in words[::2]]
        ranks = dict(zip(tokens, map(int, words[1::2]), strict=True))
    except ValueError:
        ranks = {}
    if len(ranks) < len(alphabet):
        raise ModelError(f"{path} is not a tiktoken vocabulary; copy it again")
    return {token.translate(alphabet): rank for token, rank in ranks.items()}


def build_tokenizer(
    ranks: Mapping[str, int], added_tokens: Mapping[str, int], split_pattern: str
) -> Tokenizer:
    """Build the fast tokenizer. No token spans two matches of `split_pattern`."""
    merges = generate_merges(ranks)
    tokenizer = Tokenizer(models.BPE({**ranks, **added_tokens}, merges, ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(split_pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer
