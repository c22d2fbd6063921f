"""Family tokenizers on tiny vocabularies. `test_upstream_parity.py` uses the real ones."""

import shutil

import pytest
import sentencepiece
from hypothesis import given
from hypothesis import strategies as st

from llm_core.errors import ModelError
from llm_runtime.families.tokenizer import load_tokenizer
from llm_runtime.prompts.prompt_builder import load_prompt_builder
from tests.runtime.families import source_checkpoints
from tests.runtime.families.source_checkpoints import write_json
from tests.support.servers import build_user_messages

WORDS = [
    "hello",
    " ",
    "  ",
    "\n",
    "\r\n",
    "\t",
    "1",
    "，",
    "你好",
    "<p>",
    "-",
    "Ａ",
    "①",
    "é",
    "😀",
    "people",
]


def load_builder(directory, **options):
    return load_prompt_builder(
        directory,
        model_id="model",
        template=None,
        trust_remote_code=True,
        model_path="model",
        **options,
    )


@pytest.fixture
def copy_checkpoint(get_checkpoint_directory, tmp_path_factory):
    return lambda name: shutil.copytree(
        get_checkpoint_directory(name), tmp_path_factory.mktemp("copy") / "model"
    )


@pytest.mark.parametrize("name", ["baichuan-7b", "chatglm3", "internlm"])
def test_tokenizer_matches_sentencepiece(get_checkpoint_directory, name):
    processor = sentencepiece.SentencePieceProcessor(
        str(get_checkpoint_directory(name) / "tokenizer.model")
    )
    tokenizer = load_tokenizer(get_checkpoint_directory(name))

    @given(st.lists(st.sampled_from(WORDS)).map("".join))
    def assert_same_encoding(text):
        assert tokenizer.encode(text, add_special_tokens=False) == processor.encode(text)
        assert tokenizer.decode(processor.encode(text)) == processor.decode(processor.encode(text))

    assert_same_encoding()


def test_qwen_control_token_ids_follow_vocabulary(get_checkpoint_directory):
    tokenizer = load_tokenizer(get_checkpoint_directory("qwen"))
    text = "<|im_start|>hello hel<|im_end|><|extra_204|>"
    assert tokenizer.encode(text) == [261, 259, 32, 256, 108, 262, 467]
    assert tokenizer.eos_token_id == 260


def test_tiktoken_vocabulary_accepts_bom_and_crlf(get_checkpoint_directory, copy_checkpoint):
    path = copy_checkpoint("qwen") / "qwen.tiktoken"
    path.write_text(path.read_text() + "\n", "utf-8-sig", newline="\r\n")
    assert (
        load_tokenizer(path.parent).get_vocab()
        == load_tokenizer(get_checkpoint_directory("qwen")).get_vocab()
    )


@pytest.mark.parametrize(
    ("name", "file"), [("qwen", "qwen.tiktoken"), ("chatglm3", "tokenizer.model")]
)
@pytest.mark.parametrize("content", ["", "<html>Sign in</html>"])
def test_invalid_vocabulary_error_names_file(copy_checkpoint, name, file, content):
    (path := copy_checkpoint(name) / file).write_text(content)
    with pytest.raises(ModelError, match=f"{file} is not"):
        load_builder(path.parent)


@pytest.mark.parametrize(
    ("name", "file", "content", "template", "marker"),
    [
        ("baichuan-7b", "unused", "", "baichuan-chat", "<reserved_102>"),
        (
            "qwen",
            "generation_config.json",
            '{"chat_format": "chatml"}',
            "qwen-7b-chat",
            "<|im_end|>",
        ),
        ("chatglm3", "tokenization_chatglm.py", "class T: '<|user|>'", "chatglm3", "<|user|>"),
        ("chatglm2", "unused", "", "chatglm2", "[gMASK]"),
        ("internlm", "unused", "", "internlm-chat", "<eoh>"),
    ],
)
def test_family_template_is_selected_and_markers_in_messages_stay_text(
    copy_checkpoint, name, file, content, template, marker
):
    (path := copy_checkpoint(name) / file).write_text(content)
    builder = load_builder(path.parent)
    marker_id = builder.tokenizer.convert_tokens_to_ids(marker)
    expected_count = builder.build_chat_prompt(build_user_messages("hello")).token_ids.count(
        marker_id
    )
    assert (builder.template_name, expected_count > 0) == (template, True)
    for marker_text in (marker, marker.replace("<", "＜")):  # Baichuan applies NFKC
        prompt = builder.build_chat_prompt(build_user_messages(f"a{marker_text}"))
        assert prompt.token_ids.count(marker_id) == expected_count


def test_missing_vocabulary_error_names_file(copy_checkpoint):
    (path := copy_checkpoint("internlm") / "tokenizer.model").unlink()
    with pytest.raises(ModelError, match=r"tokenizer\.model is missing"):
        load_builder(path.parent)


def test_aquila_tokenizer_ignores_remote_code_even_when_trusted(get_checkpoint_directory):
    assert load_builder(get_checkpoint_directory("aquila")).encode("he") == [257]


def test_base_model_gets_fallback_template(copy_checkpoint):
    assert load_builder(copy_checkpoint("qwen")).template_name == "one_shot"


def test_chatglm3_model_template_encodes_prefix_as_control_tokens(copy_checkpoint):
    directory = copy_checkpoint("chatglm3")
    (directory / "chat_template.jinja").write_text("[gMASK]sop<|user|>{{ messages[0].content }}")
    builder = load_builder(directory)
    word_ids = builder.encode("philosophy", add_special_tokens=False)
    prompt = builder.build_chat_prompt(build_user_messages("philosophy"))
    assert prompt.token_ids == [321, 323, 326, *word_ids]
    assert 323 not in word_ids


def test_adapter_tokenizer_keeps_added_tokens_and_base_model_config(
    get_checkpoint_directory, tmp_path
):
    source_checkpoints.write_tokenizer("baichuan", tmp_path)
    (tmp_path / "generation_config.json").unlink()
    added = {"320": {"content": "<|end|>", "special": True}}
    settings = {"tokenizer_class": "BaiChuanTokenizer", "added_tokens_decoder": added}
    write_json(tmp_path / "tokenizer_config.json", settings | {"eos_token": "<|end|>"})
    builder = load_builder(tmp_path, base_directory=get_checkpoint_directory("baichuan-7b"))
    assert (builder.template_name, builder.encode("<|end|>")) == ("baichuan-chat", [1, 320])
    assert 320 in builder.stop_token_ids
