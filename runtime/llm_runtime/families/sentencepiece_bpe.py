"""Converts a SentencePiece model to a fast tokenizer that produces the same ids.

The converter in transformers assumes Llama's options. These families differ in whether a space is
prepended, in normalization, and in having merge priorities that do not follow token id order.
"""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from sentencepiece import sentencepiece_model_pb2 as schema
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers.tokenization_utils_base import generate_merges

from llm_core.errors import ModelError
from llm_core.model_files.file_io import open_model_file

_Piece = schema.ModelProto.SentencePiece
_SPACE = "▁"
_PLACEHOLDER_CODE_POINT_START = 0x10F000  # the end of the last private-use plane


def read_model(path: Path) -> Any:
    with open_model_file(path) as file:
        try:
            model = schema.ModelProto.FromString(file.read())
        except DecodeError:
            raise ModelError(f"{path} is not a SentencePiece model; copy it again") from None
    is_bpe = model.trainer_spec.model_type == schema.TrainerSpec.BPE
    if not is_bpe or model.normalizer_spec.remove_extra_whitespaces:
        raise ModelError(
            f"{path} is not a SentencePiece BPE model with remove_extra_whitespaces=false, "
            "which this family requires"
        )
    return model


def build_tokenizer(
    model: Any, added_tokens: Mapping[str, int], control_tokens: Collection[str]
) -> Tokenizer:
    """Build the fast tokenizer for `model`.

    `added_tokens` have ids beyond the model's vocabulary. The caller must register `control_tokens`
    as special tokens.
    """
    ids = {piece.piece: token_id for token_id, piece in enumerate(model.pieces)}
    scores = {piece.piece: piece.score for piece in model.pieces if piece.type == _Piece.NORMAL}
    symbols = [piece.piece for piece in model.pieces if piece.type == _Piece.USER_DEFINED]
    symbols = [symbol for symbol in symbols if symbol not in control_tokens]
    tokenizer = Tokenizer(
        models.BPE(
            ids | dict(added_tokens),
            generate_merges({piece: ids[piece] for piece in scores}, scores),
            unk_token=model.trainer_spec.unk_piece,
            fuse_unk=True,
            byte_fallback=model.trainer_spec.byte_fallback,
            ignore_merges=bool(symbols) and _has_normalization(model.normalizer_spec),
        )
    )
    tokenizer.normalizer = _build_normalizer(model.normalizer_spec, symbols)
    tokenizer.decoder = _build_decoder(model.normalizer_spec)
    if tokenizer.model.ignore_merges:
        # Added tokens would be split off first, and the text after each would gain a space.
        longest_first = sorted(symbols, key=len, reverse=True)
        pattern = "|".join("".join(map(_escape_character, symbol)) for symbol in longest_first)
        tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(pattern), "isolated")
    else:
        tokenizer.add_tokens(symbols)
    return tokenizer


def _has_normalization(spec: Any) -> bool:
    return bool(spec.add_dummy_prefix or spec.precompiled_charsmap)


def _escape_character(character: str) -> str:
    return rf"\x{{{ord(character):x}}}"


def _build_normalizer(spec: Any, symbols: list[str]) -> Any:
    steps: list[Any] = []
    if spec.precompiled_charsmap:
        charsmap_normalizer = normalizers.Precompiled(spec.precompiled_charsmap)
        # SentencePiece does not normalize user-defined symbols, such as the full-width comma.
        protected_symbols = [
            symbol for symbol in symbols if charsmap_normalizer.normalize_str(symbol) != symbol
        ]
        placeholders = {
            symbol: chr(_PLACEHOLDER_CODE_POINT_START + n)
            for n, symbol in enumerate(protected_symbols)
        }
        steps += [
            normalizers.Replace(symbol, placeholder) for symbol, placeholder in placeholders.items()
        ]
        steps.append(charsmap_normalizer)
        steps += [
            normalizers.Replace(placeholder, symbol) for symbol, placeholder in placeholders.items()
        ]
    if spec.add_dummy_prefix:
        steps.append(normalizers.Prepend(_SPACE))
    return normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])


def _build_decoder(spec: Any) -> Any:
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if spec.add_dummy_prefix:
        steps.append(decoders.Strip(" ", left=1))
    return decoders.Sequence(steps)
