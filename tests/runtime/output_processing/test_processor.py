import itertools

import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

from llm_runtime.engines.interface import EngineOutput, TokenLogprobs
from llm_runtime.output_processing.detokenizer import IncrementalDetokenizer, Vocabulary
from llm_runtime.output_processing.processor import OutputProcessor, merge_deltas
from llm_runtime.output_processing.stop_strings import StopStringFilter

LETTERS = "ab \n你好🙂"
SMALL_TEXTS = st.text(LETTERS, max_size=30)
STOPS = st.lists(st.text(LETTERS, min_size=1, max_size=4), max_size=3)
PHRASES = [
    "Hello",
    " world",
    " ,",
    "'s",
    "  ",
    "\n",
    "你好，世界",
    "👨‍👩‍👧",
    "🇨🇳",
    "é",
    "\ufffd",
    "𠮷",
]
TEXTS = st.lists(
    st.sampled_from(PHRASES) | st.text(st.characters(min_codepoint=160, codec="utf-8"))
)
SPLIT_OFFSETS = st.lists(st.integers(0, 80))


def create_sentencepiece_tokenizer():
    """Mimic Llama 2: spaces are ▁, the first is dropped, and rare characters are byte tokens."""
    names = ["<unk>", "</s>", "▁", "a", "b", "▁a", "你", *(f"<0x{n:02X}>" for n in range(256))]
    vocabulary = {name: index for index, name in enumerate(names)}
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE(vocabulary, [("▁", "a")], byte_fallback=True)
    )
    normalizers, decoders = tokenizers.normalizers, tokenizers.decoders
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def tokenizer_and_vocabulary(request, smollm):
    if request.param == "byte-level":
        tokenizer = transformers.AutoTokenizer.from_pretrained(smollm)
    else:
        tokenizer = create_sentencepiece_tokenizer()
    return tokenizer, Vocabulary(tokenizer)


def split_at_offsets(sequence, split_offsets):
    boundaries = [0, *sorted(min(offset, len(sequence)) for offset in split_offsets), len(sequence)]
    return [sequence[start:end] for start, end in itertools.pairwise(boundaries)]


def truncate_at_first_stop(text, stops):
    for end in range(len(text) + 1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            return text[: end - max(lengths)], True
    return text, False


def process_steps(vocabulary, steps, stops=(), stop_ids=()):
    processor = OutputProcessor(
        IncrementalDetokenizer(vocabulary, continues_text=False), stops, stop_ids
    )
    deltas = []
    for index, ids in enumerate(steps, 1):
        finish_reason = "length" if index == len(steps) else None
        deltas.append(
            processor.feed(
                EngineOutput(1, ids, finish_reason, [TokenLogprobs(-1.0, [])] * len(ids))
            )
        )
        if processor.is_finished:
            break
    return merge_deltas(deltas), processor.token_count


@given(SMALL_TEXTS, STOPS, SPLIT_OFFSETS)
def test_stop_filter_output_is_independent_of_chunking(text, stops, split_offsets):
    stop_filter, sent = StopStringFilter(stops), ""
    for chunk in split_at_offsets(text, split_offsets):
        sent += stop_filter.feed(chunk)
        if stop_filter.is_stopped:
            break
    assert (sent + stop_filter.flush(), stop_filter.is_stopped) == truncate_at_first_stop(
        text, stops
    )


def test_stop_filter_buffers_only_stop_string_prefixes():
    stop_filter = StopStringFilter(["</end>"])
    assert [stop_filter.feed(chunk) for chunk in ["a <", "/e", "m> <", "b"]] == [
        "a ",
        "",
        "</em> ",
        "<b",
    ]


@given(TEXTS.map("".join), SPLIT_OFFSETS)
def test_processor_text_matches_tokenizer_for_any_chunking(
    tokenizer_and_vocabulary, text, split_offsets
):
    tokenizer, vocabulary = tokenizer_and_vocabulary
    ids = tokenizer.encode(text, add_special_tokens=False)
    expected = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
    result, token_count = process_steps(vocabulary, split_at_offsets(ids, split_offsets))
    # SmolLM2 has no token for a few bytes, so its own decoding may hold broken characters.
    assert result.content.replace("\ufffd", "") == expected.replace("\ufffd", "")
    assert result.content.count("\ufffd") == text.count("\ufffd")
    assert (token_count, len(result.logprob_tokens), result.finish_reason) == (
        len(ids),
        len(ids),
        "length",
    )


@given(SMALL_TEXTS, STOPS, SPLIT_OFFSETS)
def test_processor_output_and_usage_are_independent_of_tokens_per_step(
    tokenizer_and_vocabulary, text, stops, split_offsets
):
    tokenizer, vocabulary = tokenizer_and_vocabulary
    ids = tokenizer.encode(text, add_special_tokens=False)
    result, token_count = process_steps(vocabulary, split_at_offsets(ids, split_offsets), stops)
    assert (result, token_count) == process_steps(
        vocabulary, [[token] for token in ids] or [[]], stops
    )
    assert (result.content, result.finish_reason == "stop") == truncate_at_first_stop(text, stops)
    if result.finish_reason == "stop":
        assert all(token.end <= len(result.content) for token in result.logprob_tokens)


def test_processor_drops_incomplete_final_character(tokenizer_and_vocabulary):
    tokenizer, vocabulary = tokenizer_and_vocabulary
    ids = tokenizer.encode("a𠮷", add_special_tokens=False)
    assert process_steps(vocabulary, [ids[:-1]])[0].content == "a"


def test_processor_counts_stop_token_and_omits_its_text(tokenizer_and_vocabulary):
    tokenizer, vocabulary = tokenizer_and_vocabulary
    *_, end = ids = tokenizer.encode("a b", add_special_tokens=False)
    processor = OutputProcessor(
        IncrementalDetokenizer(vocabulary, continues_text=False), stop_token_ids=[end]
    )
    assert processor.feed(EngineOutput(1, ids, "stop")).content.strip() == "a"
    assert processor.token_count == len(ids)


def test_detokenizer_keeps_leading_space_when_continuing_text():
    tokenizer = create_sentencepiece_tokenizer()
    detokenizer = IncrementalDetokenizer(Vocabulary(tokenizer), continues_text=True)
    assert detokenizer.feed(tokenizer.convert_tokens_to_ids("▁a")) == " a"


@pytest.mark.parametrize(
    ("join_special_tokens", "expected"), [(False, "a <x> <y> a <x>"), (True, "a <x><y> a <x>")]
)
def test_join_special_tokens_omits_only_spaces_between_them(join_special_tokens, expected):
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece({"a": 0}, unk_token="a"))
    backend.decoder = tokenizers.decoders.WordPiece()
    backend.add_special_tokens(["<x>", "<y>"])
    detokenizer = IncrementalDetokenizer(
        Vocabulary(transformers.PreTrainedTokenizerFast(tokenizer_object=backend)),
        continues_text=False,
        keep_special_tokens=True,
        join_special_tokens=join_special_tokens,
    )
    assert "".join(map(detokenizer.feed, [0, 1, 2, 0, 1])) == expected
