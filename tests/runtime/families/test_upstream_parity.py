"""Parity with outputs recorded from upstream code, and on the families' real vocabularies."""

import random
from functools import cache

import pytest
import sentencepiece

from llm_runtime.families import find_family_mapping
from llm_runtime.output_processing.detokenizer import IncrementalDetokenizer, Vocabulary
from llm_runtime.prompts.prompt_builder import load_prompt_builder
from tests.runtime.families import reference
from tests.runtime.families.source_checkpoints import TOKEN_IDS
from tests.support.oracles import ORACLES_DIRECTORY, load_oracle
from tests.support.servers import create_symlink_copy

RECORDED = load_oracle("families")
FAMILIES_DIRECTORY = ORACLES_DIRECTORY / "families"


@pytest.fixture(scope="module")
def load_builder(tmp_path_factory):
    """Return a loader that uses a generic model name, so only the files select the template."""

    @cache
    def load_cached(name):
        directory = create_symlink_copy(FAMILIES_DIRECTORY / name, tmp_path_factory.mktemp("model"))
        return load_prompt_builder(
            directory, model_id="model", template=None, trust_remote_code=False, model_path="model"
        )

    return load_cached


@pytest.mark.parametrize("name", RECORDED["scores"])
def test_reference_matches_upstream_logprobs(name):
    for length, logprobs in RECORDED["scores"][name].items():
        assert reference.compute_logprobs(name, TOKEN_IDS, int(length)) == pytest.approx(
            logprobs, abs=1e-4
        )


@pytest.mark.parametrize(
    ("name", "intermediate_size", "context_length", "alibi", "normalizes_head"),
    [
        ("baichuan-7b", 11008, 4096, False, False),
        ("baichuan-13b", 13696, 4096, True, False),
        ("baichuan2-13b", 13696, 4096, True, True),
        ("qwen", 11008, 8192, False, False),
        ("qwen-first-release", 11008, 2048, False, False),
        ("chatglm2-32k", 13696, 32768, False, False),
        ("chatglm3", 13696, 8192, False, False),
        ("internlm", 13824, 4096, False, False),
        ("aquila", 24576, 4096, False, False),
    ],
)
def test_mapping_detects_variant_from_published_config(
    name, intermediate_size, context_length, alibi, normalizes_head, tmp_path
):
    mapping = find_family_mapping(FAMILIES_DIRECTORY / name)
    config = mapping.config
    assert (config["intermediate_size"], config["max_position_embeddings"]) == (
        intermediate_size,
        context_length,
    )
    assert (config.get("alibi", False), mapping.should_normalize_lm_head) == (
        alibi,
        normalizes_head,
    )
    # Users may delete the remote code, so config.json alone must identify the variant.
    (tmp_path / "config.json").symlink_to(FAMILIES_DIRECTORY / name / "config.json")
    config_only_mapping = find_family_mapping(tmp_path)
    assert (config_only_mapping.config, config_only_mapping.should_normalize_lm_head) == (
        config,
        normalizes_head,
    )


@pytest.mark.parametrize("name", RECORDED["tokens"])
def test_texts_and_chats_encode_to_upstream_ids(load_builder, name):
    builder, recorded = load_builder(name), RECORDED["tokens"][name]
    assert {text: builder.encode(text) for text in recorded["texts"]} == recorded["texts"]
    if chat := recorded.get("chat"):
        assert builder.build_chat_prompt(chat["messages"]).token_ids == chat["ids"]


@pytest.mark.parametrize(
    ("name", "stop_token_ids"),
    [("qwen", {151643, 151645}), ("chatglm3", {2, 64795, 64797}), ("internlm", {2, 103028})],
)
def test_stop_token_ids_include_upstream_ids(load_builder, name, stop_token_ids):
    assert load_builder(name).stop_token_ids >= stop_token_ids


def test_chatglm3_stop_ids_and_template_are_detected_from_files(tmp_path):
    directory = create_symlink_copy(FAMILIES_DIRECTORY / "chatglm3", tmp_path)
    (directory / "chat_template.jinja").write_text("<|user|>{{ messages[0].content }}<|assistant|>")
    options = {"model_id": "chatglm", "template": None, "trust_remote_code": False}
    builder = load_prompt_builder(directory, **options, model_path="")
    assert builder.stop_token_ids == {2, 64795, 64797}
    for file in ("chat_template.jinja", "tokenizer_config.json"):
        (directory / file).unlink()
    assert load_prompt_builder(directory, **options, model_path="").template_name == "chatglm3"


@pytest.mark.parametrize("name", ["baichuan-7b", "baichuan2-13b", "chatglm3", "internlm"])
def test_random_text_encodes_and_decodes_like_sentencepiece(load_builder, name):
    processor = sentencepiece.SentencePieceProcessor(
        str(FAMILIES_DIRECTORY / name / "tokenizer.model")
    )
    builder, rng = load_builder(name), random.Random(0)
    vocabulary = Vocabulary(builder.tokenizer)
    ordinary_ids = [n for n in range(len(processor)) if n not in vocabulary.special_ids]
    for _ in range(2000):
        words = [processor.decode(rng.choice(ordinary_ids)) for _ in range(rng.randint(1, 6))]
        text = "".join(
            word + rng.choice(["", "", " ", "\n", " " * rng.randint(2, 20)]) for word in words
        )
        token_ids = builder.encode(text, add_special_tokens=False)
        assert token_ids == processor.encode(text), text
        decoder = IncrementalDetokenizer(vocabulary, continues_text=False)
        assert "".join(map(decoder.feed, token_ids)) == processor.decode(token_ids)
