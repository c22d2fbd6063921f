"""Fast tokenizers for the families that ship their tokenizer as remote Python code.

The implementation is selected by tokenizer class, because a LoRA adapter's directory has no
`config.json`, and because many checkpoints were converted to Llama but kept their tokenizer.
"""

from collections.abc import Callable, Sequence
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import AddedToken, Tokenizer, normalizers, processors

from llm_core.model_files import architectures, model_directory
from llm_core.model_files.file_io import read_optional_json

_SENTENCEPIECE_FILE, _TIKTOKEN_FILE = "tokenizer.model", "qwen.tiktoken"
_SENTENCEPIECE_SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_BAICHUAN_ROLE_TOKEN_IDS = {"user_token_id": 195, "assistant_token_id": 196}
_QWEN_SPLIT_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN_CONTROL_TOKENS = (
    "<|endoftext|>",
    "<|im_start|>",
    "<|im_end|>",
    *(f"<|extra_{n}|>" for n in range(205)),
)
# ChatGLM names two of these "sop" and "eop", which would match inside "philosophy" and "people".
_CHATGLM_CONTROL_TOKENS = (
    *("[MASK]", "[gMASK]", "[sMASK]", "<sop>", "<eop>"),
    *("<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"),
)


class _TokenizerSpec(NamedTuple):
    backend: Tokenizer
    control_tokens: Sequence[str]
    special_tokens: dict[str, str]
    prefix_tokens: Sequence[str] = ()


def has_family_tokenizer(directory: Path) -> bool:
    return _find_spec_builder(directory) is not None


def load_tokenizer(directory: Path, **options: Any) -> Any:
    """Load any model's tokenizer. `options` are those of `AutoTokenizer.from_pretrained`."""
    import transformers

    if not (build_spec := _find_spec_builder(directory)):
        if architectures.is_built_in_family(
            read_optional_json(directory / model_directory.CONFIG_FILE)
        ):
            options["trust_remote_code"] = False
        return transformers.AutoTokenizer.from_pretrained(directory, **options)
    tokenizer_config = read_optional_json(directory / "tokenizer_config.json")
    backend, control_tokens, special_tokens, prefix = build_spec(directory, tokenizer_config)
    backend.add_special_tokens([AddedToken(token, normalized=False) for token in control_tokens])
    _register_added_tokens(backend, directory, tokenizer_config)
    backend.post_processor = processors.TemplateProcessing(
        [*prefix, "$A"], special_tokens=[(token, backend.token_to_id(token)) for token in prefix]
    )
    for name in ("eos_token", "pad_token"):  # fine-tunes may override these
        token = tokenizer_config.get(name)
        token = token.get("content") if isinstance(token, dict) else token
        if token and backend.token_to_id(token) is not None:
            special_tokens = special_tokens | {name: token}
    return transformers.TokenizersBackend(
        tokenizer_object=backend,
        chat_template=_read_chat_template(directory, tokenizer_config),
        truncation_side=options.get("truncation_side", "right"),
        **special_tokens,
    )


def _find_spec_builder(directory: Path) -> Callable[[Path, dict[str, Any]], _TokenizerSpec] | None:
    config = read_optional_json(directory / model_directory.CONFIG_FILE)
    tokenizer_config = config | read_optional_json(directory / "tokenizer_config.json")
    name = str(tokenizer_config.get("tokenizer_class") or tokenizer_config.get("model_type"))
    file, build_spec = _SPEC_BUILDERS.get(name.lower().removesuffix("tokenizer"), ("", None))
    return (
        build_spec
        if architectures.is_mapped_family(config) or (directory / file).exists()
        else None
    )


def _build_baichuan_spec(directory: Path, tokenizer_config: dict[str, Any]) -> _TokenizerSpec:
    from llm_runtime.families import sentencepiece_bpe

    model = sentencepiece_bpe.read_model(directory / _SENTENCEPIECE_FILE)
    generation_config = read_optional_json(directory / "generation_config.json")
    ids = [
        generation_config.get(key, default_id)
        for key, default_id in _BAICHUAN_ROLE_TOKEN_IDS.items()
    ]
    roles = [piece.piece for token_id, piece in enumerate(model.pieces) if token_id in ids]
    roles = [role for role in roles if role.startswith("<reserved_")]
    backend = sentencepiece_bpe.build_tokenizer(model, {}, roles)
    return _TokenizerSpec(
        backend, roles, _SENTENCEPIECE_SPECIAL_TOKENS, _get_bos_prefix(tokenizer_config)
    )


def _build_internlm_spec(directory: Path, tokenizer_config: dict[str, Any]) -> _TokenizerSpec:
    from llm_runtime.families import sentencepiece_bpe

    model = sentencepiece_bpe.read_model(directory / _SENTENCEPIECE_FILE)
    end_of_turn_tokens = [
        piece.piece for piece in model.pieces if piece.piece in ("<eoh>", "<eoa>")
    ]
    backend = sentencepiece_bpe.build_tokenizer(model, {}, end_of_turn_tokens)
    return _TokenizerSpec(
        backend,
        end_of_turn_tokens,
        _SENTENCEPIECE_SPECIAL_TOKENS,
        _get_bos_prefix(tokenizer_config),
    )


def _build_chatglm_spec(directory: Path, _tokenizer_config: dict[str, Any]) -> _TokenizerSpec:
    from llm_runtime.families import sentencepiece_bpe

    model = sentencepiece_bpe.read_model(directory / _SENTENCEPIECE_FILE)
    added_tokens = dict(zip(_CHATGLM_CONTROL_TOKENS, count(len(model.pieces))))
    backend = sentencepiece_bpe.build_tokenizer(model, added_tokens, ())
    return _TokenizerSpec(
        backend, _CHATGLM_CONTROL_TOKENS, _SENTENCEPIECE_SPECIAL_TOKENS, ["[gMASK]", "<sop>"]
    )


def _build_qwen_spec(directory: Path, _tokenizer_config: dict[str, Any]) -> _TokenizerSpec:
    from llm_runtime.families import tiktoken_bpe

    ranks = tiktoken_bpe.read_ranks(directory / _TIKTOKEN_FILE)
    used_ids = set(ranks.values())  # an extended vocabulary continues after the control tokens
    first_unused_id = next(token_id for token_id in count() if token_id not in used_ids)
    added_tokens = dict(zip(_QWEN_CONTROL_TOKENS, count(first_unused_id)))
    backend = tiktoken_bpe.build_tokenizer(ranks, added_tokens, _QWEN_SPLIT_PATTERN)
    backend.normalizer = normalizers.NFC()
    return _TokenizerSpec(backend, _QWEN_CONTROL_TOKENS, {"eos_token": "<|endoftext|>"})


def _get_bos_prefix(tokenizer_config: dict[str, Any]) -> list[str]:
    return ["<s>"] if tokenizer_config.get("add_bos_token", True) else []


def _register_added_tokens(
    backend: Tokenizer, directory: Path, tokenizer_config: dict[str, Any]
) -> None:
    """Add the tokens that a fine-tune appended to the vocabulary."""
    added_token_ids = read_optional_json(directory / "added_tokens.json")
    tokens = {token_id: {"content": text} for text, token_id in added_token_ids.items()}
    tokens |= {
        int(n): token for n, token in tokenizer_config.get("added_tokens_decoder", {}).items()
    }
    additional_special_tokens = tokenizer_config.get("additional_special_tokens") or ()
    for token_id, token in sorted(tokens.items()):
        if backend.id_to_token(token_id) is None:
            text = token["content"]
            special = token.get("special", text in additional_special_tokens)
            backend.add_tokens([AddedToken(text, normalized=False, special=special)])
            if backend.token_to_id(text) != token_id:
                raise ValueError(
                    f"the added token {text} has the id {token_id}, which leaves a gap in the ids"
                )


def _read_chat_template(directory: Path, tokenizer_config: dict[str, Any]) -> Any:
    path = directory / "chat_template.jinja"
    source = path.read_text("utf-8-sig") if path.exists() else tokenizer_config.get("chat_template")
    return source.replace("[gMASK]sop", "[gMASK]<sop>") if isinstance(source, str) else source


_SPEC_BUILDERS = {
    "baichuan": (_SENTENCEPIECE_FILE, _build_baichuan_spec),
    "chatglm": (_SENTENCEPIECE_FILE, _build_chatglm_spec),
    "internlm": (_SENTENCEPIECE_FILE, _build_internlm_spec),
    "qwen": (_TIKTOKEN_FILE, _build_qwen_spec),
}
