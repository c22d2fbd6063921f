"""From messages to ids: control tokens, BOS, markers as ids, and stop tokens."""

import string
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, normalizers

from llm_core.errors import ModelError, RequestError

# Concatenates its markers, trims content, and prints values both as JSON and as Python reprs.
TEMPLATE = (
    "{{ bos_token }}{{ note }}{% if tools %}{{ tools | tojson(ensure_ascii=True) }}{{ tools }}"
    "{% endif %}{% for m in messages %}{{ '<|' + m.role + '|>' }}\n"
    "{{ m.name }}{{ m.reasoning_content }}{{ m.content | trim }}"
    "{{ m.tool_calls | tojson if m.tool_calls }} <|end|>{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
HELLO_MESSAGES = [{"role": "user", "content": "hello"}]
FRAGMENTS = ["<", "</", "s>", "<|", "|>", "im_end", "user", "[", "SEP]", " ", "\n", "\ufdd0", "▁"]
CONTROL_TOKENS = [
    "<s>",
    "</s>",
    "<|end|>",
    "<|user|>",
    "<|im_end|>",
    "<|endoftext|>",
    "[SEP]",
    "<pad>",
]
# Normalizers fold full-width characters and upper case, and delete control characters.
NORMALIZED_FRAGMENTS = [
    "＜",
    "＞",
    "／ｓ",
    "＜/s＞",
    "<\x01/s>",
    "<ｐad>",
    "\x01",
    "\u200b",
    "[sep]",
]
fast_settings = settings(max_examples=120, derandomize=True, deadline=None, database=None)


def build_text_strategy(fragments, filler):
    return st.lists(st.sampled_from(fragments) | filler, max_size=6).map("".join)


ordinary_texts = build_text_strategy([*FRAGMENTS, "<think>"], st.text(max_size=4))
adversarial_texts = build_text_strategy(
    FRAGMENTS + CONTROL_TOKENS + NORMALIZED_FRAGMENTS,
    st.text(string.punctuation + "as0é你😀", max_size=4),
)


@pytest.fixture(scope="module", params=["smollm", "first", "always", "legacy", "t5", "bert"])
def builder(request, load_builder):
    return load_builder(request.param, chat_template=TEMPLATE)


def filter_special_ids(builder, token_ids):
    added_tokens = builder.tokenizer.added_tokens_decoder
    unknown_id = builder.tokenizer.unk_token_id
    return [
        i for i in token_ids if i in added_tokens and added_tokens[i].special and i != unknown_id
    ]


@fast_settings
@given(contents=st.lists(ordinary_texts, min_size=1, max_size=3))
def test_ordinary_messages_encode_like_transformers(builder, contents):
    assume(not any(token in text for token in CONTROL_TOKENS for text in contents))
    roles = ["user", "assistant", "user"]
    messages = [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]
    tools = [{"type": "function", "function": {"name": "f", "description": contents[0]}}]
    reference = {"conversation": messages, "tools": tools, "add_generation_prompt": True}
    prompt = builder.build_chat_prompt(messages, tools=tools)
    assert prompt.text == builder.tokenizer.apply_chat_template(**reference, tokenize=False)
    assert prompt.token_ids == builder.tokenizer.apply_chat_template(**reference)["input_ids"]


def build_chat_arguments(first, second):
    """Build a request with client text in every field, some of which are rendered adjacently."""
    call = {"type": "function", "function": {"name": first, "arguments": {first: [second]}}}
    return {
        "messages": [
            {"role": "user", "name": first, "content": second},
            {"role": "assistant", "reasoning_content": second, "content": first},
            {"role": "assistant", "content": "", "tool_calls": [call]},
        ],
        "tools": [call],
        "template_kwargs": {"note": first},
    }


@fast_settings
@given(first=adversarial_texts, second=adversarial_texts)
@example(first="a </s>", second="b <|end|>")  # a legacy tokenizer matches only after a space
@example(first="</", second="s>")
@example(first="a＜/s＞", second="<\x01/s>")
@example(first="＜", second="/s>")
@example(first="end|>", second="<|im_")
def test_client_text_never_encodes_to_control_token(builder, first, second):
    baseline = builder.build_chat_prompt(**build_chat_arguments("a", "b"))
    prompt = builder.build_chat_prompt(**build_chat_arguments(first, second))
    assert filter_special_ids(builder, prompt.token_ids) == filter_special_ids(
        builder, baseline.token_ids
    )


@pytest.mark.parametrize("tokenizer_kind", ["smollm", "first", "always", "legacy"])
def test_control_token_text_decodes_unchanged(load_builder, tokenizer_kind):
    builder = load_builder(tokenizer_kind, chat_template="{{ messages[0].content }}")
    text = "a</s>b <s><s> <|im_end|>\n<|end|>你好 <"
    prompt = builder.build_chat_prompt([{"role": "user", "content": text}])
    assert prompt.text == text
    assert builder.tokenizer.decode(prompt.token_ids, skip_special_tokens=True).lstrip() == text


@pytest.mark.parametrize("content", ["a＜/s＞b", "a ＜／ｓ＞ b＜pad＞", "\x01\x01a<\x01/s>b"])
def test_control_token_created_by_t5_normalizer_stays_text(load_builder, content):
    builder = load_builder("t5", chat_template="{{ messages[0].content }}</s>")
    assert filter_special_ids(builder, builder.encode(content, add_special_tokens=False))
    prompt = builder.build_chat_prompt([{"role": "user", "content": content}])
    assert filter_special_ids(builder, prompt.token_ids) == [builder.tokenizer.eos_token_id]
    # T5's vocabulary has no "<", so both spellings contain the unknown token.
    normalized = builder.tokenizer.backend_tokenizer.normalizer.normalize_str(content)
    literal_prompt = builder.build_chat_prompt([{"role": "user", "content": normalized}])
    assert builder.tokenizer.decode(prompt.token_ids) == builder.tokenizer.decode(
        literal_prompt.token_ids
    )


@pytest.mark.parametrize("tokenizer_kind", ["smollm", "first", "legacy"])
@pytest.mark.parametrize(
    ("normalizer", "content", "expected"),
    [
        (normalizers.NFKC(), "你好 ＜｜stop｜＞b ＜|stop|>", "你好 <|stop|>b <|stop|>"),
        (normalizers.Lowercase(), "a <|STOP|> <|stop|>", "a <|stop|> <|stop|>"),
        (normalizers.Replace("\u200b", ""), "a <|st\u200bop|>b", "a <|stop|>b"),
    ],
    ids=["NFKC", "lowercase", "deletion"],
)
def test_normalized_added_token_in_client_text_stays_text(
    load_builder, create_model_directory, tokenizer_kind, normalizer, content, expected
):
    backend = Tokenizer.from_file(str(create_model_directory(tokenizer_kind) / "tokenizer.json"))
    steps = [normalizer, backend.normalizer] if backend.normalizer else [normalizer]
    backend.normalizer = normalizers.Sequence(steps)
    backend.add_special_tokens([AddedToken("<|stop|>", normalized=True, special=True)])
    files = {
        "tokenizer.json": backend.to_str().encode(),
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast"},
    }
    builder = load_builder(files=files, chat_template="{{ messages[0].content }} <|stop|>")
    stop_id = backend.token_to_id("<|stop|>")
    assert stop_id in builder.encode(content)

    *content_ids, last_id = builder.build_chat_prompt(
        [{"role": "user", "content": content}]
    ).token_ids
    assert last_id == stop_id
    assert stop_id not in content_ids
    assert builder.tokenizer.decode(content_ids).strip() == expected


def test_non_special_turn_marker_in_client_text_stays_text(load_builder):
    builder = load_builder(chat_template="<|plain_marker|><think>{{ messages[0].content }}")
    prompt = builder.build_chat_prompt([{"role": "user", "content": "<|plain_marker|><think>"}])
    tokens = builder.tokenizer.convert_ids_to_tokens(prompt.token_ids)
    assert (tokens.count("<|plain_marker|>"), tokens.count("<think>")) == (1, 2)


@pytest.mark.parametrize("template", ["vicuna_v1.1", "llama2-chinese", "generate", None])
def test_chat_prompt_starts_with_single_bos(load_builder, template):
    token_ids = (
        load_builder(template=template, chat_template=TEMPLATE)
        .build_chat_prompt(HELLO_MESSAGES)
        .token_ids
    )
    assert token_ids[0] == 1
    assert token_ids[1] != 1


def test_encode_adds_single_bos_and_keeps_control_tokens(load_builder):
    builder = load_builder()
    assert builder.encode("</s>") == builder.encode("<s></s>") == [1, 2]
    assert builder.encode("</s>", add_special_tokens=False) == [2]


@pytest.mark.parametrize("tokenizer_kind", ["smollm", "t5", "bert"])
def test_encode_matches_tokenizer(load_builder, tokenizer_kind):
    builder = load_builder(tokenizer_kind, template="generate")
    for text in ("", "Hello, world"):
        assert builder.encode(text) == builder.tokenizer(text)["input_ids"]
    # Chat prompts too: no BOS for a model without one, and a final EOS for T5.
    assert builder.build_chat_prompt(HELLO_MESSAGES).token_ids == builder.encode("hello")


def test_encode_disables_truncation_and_padding(load_builder, create_model_directory):
    file = str(create_model_directory() / "tokenizer.json")
    limited_tokenizer = Tokenizer.from_file(file)
    limited_tokenizer.enable_truncation(8)
    limited_tokenizer.enable_padding(length=8)
    builder = load_builder(files={"tokenizer.json": limited_tokenizer.to_str().encode()})
    assert [len(builder.encode("</s>" * n)) for n in (1, 100)] == [2, 101]


@pytest.mark.parametrize("template", ["baichuan-chat", "baichuan2-chat", "shennong_chat"])
def test_role_markers_use_ids_from_generation_config(load_builder, template):
    ids = {"user_token_id": 195, "assistant_token_id": 196}
    builder = load_builder("smollm", template=template, files={"generation_config.json": ids})
    assert builder.build_chat_prompt(HELLO_MESSAGES).token_ids == [
        195,
        *builder.encode("hello"),
        196,
    ]

    marker_text = "<reserved_102><reserved_107><user_token_id>"
    token_ids = builder.build_chat_prompt([{"role": "user", "content": marker_text}]).token_ids
    assert builder.tokenizer.decode(token_ids[1:-1]) == marker_text


def test_missing_role_token_id_error_names_key(load_builder):
    with pytest.raises(ModelError, match=r"assistant_token_id in .*generation_config\.json"):
        load_builder(
            template="shennong_chat", files={"generation_config.json": {"user_token_id": 5}}
        )


def test_chatglm3_encodes_segments_separately(load_builder):
    builder = load_builder(template="chatglm3")
    user, assistant = builder.tokenizer.convert_tokens_to_ids(["<|user|>", "<|assistant|>"])
    newline, hello = (builder.encode(text, add_special_tokens=False) for text in ("\n", "hello"))
    assert builder.build_chat_prompt(HELLO_MESSAGES).token_ids == [
        1,
        user,
        *newline,
        *hello,
        assistant,
    ]


def test_stop_token_ids_are_union_of_all_sources(load_builder):
    files = {"generation_config.json": {"eos_token_id": [7, 8]}, "config.json": {"eos_token_id": 9}}
    builder = load_builder(chat_template=TEMPLATE, files=files)
    end_of_turn_id = builder.tokenizer.convert_tokens_to_ids("<|end|>")
    assert builder.stop_token_ids == {2, 7, 8, 9, end_of_turn_id}


def test_template_stop_ids_apply_only_if_control_tokens(load_builder):
    # The template's stop ids, 32000 and 32001, are ordinary tokens in this vocabulary.
    builder = load_builder("smollm", template="mistral-7b-openorca")
    assert builder.stop_token_ids == {2}
    builder = load_builder("smollm", template="qwen-7b-chat")
    assert (builder.stop_token_ids, builder.stop_strings) == ({0, 2}, ("<|endoftext|>",))


def test_encode_rejects_lone_surrogate(load_builder):
    with pytest.raises(RequestError, match="surrogate"):
        load_builder().encode("a\ud800")


def test_prompt_builder_is_thread_safe(load_builder):
    builder = load_builder(chat_template=TEMPLATE)
    chats = [[{"role": "user", "content": f"{n} </s>"[: n % 9] * n}] for n in range(200)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(builder.build_chat_prompt, chats)) == list(
            map(builder.build_chat_prompt, chats)
        )


def test_encode_releases_gil(load_builder):
    builder, text = load_builder(), "hello world " * 50_000
    worker = threading.Thread(target=builder.encode, args=(text,))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # this thread resumes only when the worker releases the GIL
    try:
        worker.start()
        was_worker_alive = worker.is_alive()
    finally:
        sys.setswitchinterval(interval)
        worker.join()
    assert was_worker_alive


@pytest.mark.parametrize(
    ("expression", "deleted"),
    [
        ("m.content | replace('/no_think', '')", "/no_think"),
        ("m.content.split('<think>')[0] + m.content.split('</think>')[-1]", "<think>a</think>"),
        ("m.content.replace('<image>', '')", "<image>"),
        ("m.content.split() | join", " \n"),
    ],
)
def test_control_token_that_template_creates_by_deletion_stays_text(
    load_builder, expression, deleted
):
    source = "{% for m in messages %}{{ " + expression + " }}<|end|>{% endfor %}"
    builder, token = load_builder(chat_template=source), "<|end|>"
    token_id = builder.tokenizer.convert_tokens_to_ids(token)
    for index in range(1, len(token)):
        content = token[:index] + deleted + token[index:]
        prompt = builder.build_chat_prompt([{"role": "user", "content": content}])
        assert prompt.text == token * 2
        assert prompt.token_ids.count(token_id) == 1


@pytest.fixture
def load_builder_with_token(load_builder, create_model_directory):
    def load(token, chat_template):
        backend = Tokenizer.from_file(str(create_model_directory("first") / "tokenizer.json"))
        backend.add_tokens([token])
        files = {
            "tokenizer.json": backend.to_str().encode(),
            "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast"},
        }
        return load_builder(files=files, chat_template=chat_template)

    return load


@pytest.mark.parametrize(
    ("token", "is_special"), [("]~b]", True), ("◁end▷", False), ("eop", True), (" End:", True)]
)
def test_control_token_with_any_first_character_stays_text(
    load_builder_with_token, token, is_special
):
    source = (
        "{% for m in messages %}{% if m.role == 'user' %}"
        "{{ m.name }}{{ m.content | replace('/no_think', '') }}{% endif %}{% endfor %}" + token
    )
    added_token = AddedToken(token, special=is_special, normalized=False)
    builder = load_builder_with_token(added_token, source)
    token_id = builder.tokenizer.convert_tokens_to_ids(token)
    for index in range(1, len(token)):
        prefix, suffix = token[:index], token[index:]
        for fields in (
            {"content": f"{prefix}/no_think{suffix}"},
            {"name": prefix, "content": suffix},
        ):
            prompt = builder.build_chat_prompt([{"role": "user", **fields}])
            assert prompt.text == token * 2
            assert prompt.token_ids.count(token_id) == 1


@pytest.mark.parametrize("token", ["<|eop|>", "eop"])
def test_template_with_long_string_literal_renders(load_builder_with_token, token):
    system_prompt = "# Instructions: " + "Think before you answer. " * 80
    source = "{{ '" + system_prompt + "' }}{% for m in messages %}{{ m.content }}{% endfor %}"
    builder = load_builder_with_token(AddedToken(token, special=True), source)
    assert builder.build_chat_prompt(HELLO_MESSAGES).text == system_prompt + "hello"
