import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from llm_runtime.prompts.text_pairs import PairTemplate, truncate_longest_first

VOCABULARY = {token: token_id for token_id, token in enumerate(["<s>", "</s>", *"abcd"])}
POST_PROCESSORS = {
    "BERT": processors.BertProcessing(("</s>", 1), ("<s>", 0)),
    "RoBERTa": processors.RobertaProcessing(("</s>", 1), ("<s>", 0)),
    "Llama": processors.TemplateProcessing(
        single="<s> $A", pair="<s> $A <s>:1 $B:1", special_tokens=[("<s>", 0)]
    ),
    "Qwen": processors.ByteLevel(),
}
texts = st.lists(st.sampled_from("abcd"), min_size=1, max_size=12)


@pytest.mark.parametrize("post_processor", POST_PROCESSORS.values(), ids=POST_PROCESSORS)
@given(
    first=texts,
    second=texts,
    max_length=st.integers(6, 30),
    side=st.sampled_from(["left", "right"]),
)
def test_truncated_pair_equals_the_tokenizers_own(post_processor, first, second, max_length, side):
    tokenizer = Tokenizer(models.WordLevel(VOCABULARY))
    tokenizer.pre_tokenizer, tokenizer.post_processor = pre_tokenizers.Whitespace(), post_processor
    template = PairTemplate.from_tokenizer(tokenizer, has_token_types=True)
    pair = [[VOCABULARY[word] for word in words] for words in (first, second)]
    text_length = max_length - template.special_token_count
    token_ids, start = template.join(*truncate_longest_first(*pair, text_length, side))

    tokenizer.enable_truncation(max_length, direction=side)
    expected = tokenizer.encode(" ".join(first), " ".join(second))
    assert token_ids == expected.ids
    assert start == (expected.type_ids.index(1) if 1 in expected.type_ids else None)
