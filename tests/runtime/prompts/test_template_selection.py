"""Template selection, and the errors for invalid template and tokenizer files."""

import codecs
import logging
import subprocess
import sys

import pytest

from llm_core.errors import ModelError, SettingError
from llm_runtime.prompts.prompt_builder import validate_template_name
from llm_runtime.prompts.template_selection import match_model_adapter

HELLO_MESSAGES = [{"role": "user", "content": "hello"}]
JINJA = "{% for m in messages %}\n{{ m.role }}\n{{ m.content }}\n{% endfor %}\n"
JINJA_WITH_BOM_AND_CRLF = codecs.BOM_UTF8 + JINJA.replace("\n", "\r\n").encode()
ALL_TEMPLATE_SOURCES = {
    "template": "alpaca",
    "chat_template": JINJA,
    "model_id": "Koala-7B",
    "name": "baichuan-13b-chat/vicuna-7b",
}


@pytest.mark.parametrize(
    ("options", "expected", "reason"),
    [
        (ALL_TEMPLATE_SOURCES, "alpaca", "CONV_TEMPLATE names it"),
        ({**ALL_TEMPLATE_SOURCES, "template": None}, "chat_template", "the model's own"),
        ({"model_id": "Koala-7B", "name": "vicuna-7b"}, "koala_v1", "the model id Koala-7B"),
        ({"name": "stable-vicuna/Koala-7B"}, "koala_v1", "the directory name Koala-7B"),
        ({"name": "Koala-7B/checkpoint-100"}, "koala_v1", "the path"),
        ({"model_id": "vicuna-fans/mystery"}, "one_shot", "no model adapter matches"),
    ],
)
def test_selection_follows_precedence_and_logs_reason(
    load_builder, caplog, options, expected, reason
):
    with caplog.at_level(logging.INFO):
        assert load_builder(**options).template_name == expected
    assert f"Chat template: {expected}, because" in caplog.text
    assert reason in caplog.text


@pytest.mark.parametrize(
    "directory", ["models--vicuna-fans--mystery/snapshots/1", "prompts/probing", "hunyuan"]
)
def test_match_model_adapter_ignores_owner_and_accidental_substrings(tmp_path, directory):
    match = match_model_adapter(tmp_path / directory, "mystery", "vicuna-fans/mystery")
    assert match.reason.startswith("no model adapter")


def test_unknown_template_error_lists_closest_names():
    with pytest.raises(SettingError, match=r"nearest names are vicuna_v1\.1, "):
        validate_template_name("Vicuna-v1.1")


def test_jinja_file_accepts_bom_and_crlf(load_builder, tmp_path):
    (tmp_path / "mine.jinja").write_bytes(JINJA_WITH_BOM_AND_CRLF)
    file_prompt = load_builder(template=str(tmp_path / "mine.jinja")).build_chat_prompt(
        HELLO_MESSAGES
    )
    model_prompt = load_builder(
        files={"chat_template.jinja": JINJA_WITH_BOM_AND_CRLF}
    ).build_chat_prompt(HELLO_MESSAGES)
    assert file_prompt.text == model_prompt.text == "user\nhello\n"
    assert file_prompt.token_ids == [1, *model_prompt.token_ids]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "cannot be read: No such file"),
        (b"{{ messages }}\n{% for %}", "not valid Jinja: line 2"),
        (JINJA.encode("utf-16"), "save it as UTF-8"),
        (b"", "not a chat template"),
    ],
)
def test_invalid_jinja_file_error_gives_cause(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "mine.jinja").write_bytes(content)
    with pytest.raises(SettingError, match=cause):
        validate_template_name(str(tmp_path / "mine.jinja"))


def test_generation_config_accepts_bom_and_crlf(load_builder):
    content = codecs.BOM_UTF8 + b'{\r\n"eos_token_id": 7\r\n}\r\n'
    assert load_builder(files={"generation_config.json": content}).stop_token_ids == {2, 7}


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("generation_config.json", b'{\n"a": 1,}', r"generation_config\.json .*line 2"),
        ("generation_config.json", [], "must hold a JSON object"),
        ("generation_config.json", {"eos_token_id": "2"}, "eos_token_id is '2'"),
        ("chat_template.jinja", b"{% for %}", "not valid Jinja: line 1"),
        ("tokenizer.json", b"version https://git-lfs", "cannot load the tokenizer"),
    ],
)
def test_invalid_model_file_error_is_single_line(load_builder, file, content, cause):
    with pytest.raises(ModelError, match=cause) as error:
        load_builder(files={file: content})
    assert "\n" not in str(error.value)


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen2", "bert", "t5"])
def test_directory_without_tokenizer_is_rejected(load_builder, tmp_path, family):
    (tmp_path / "config.json").write_text(f'{{"model_type": "{family}"}}')
    with pytest.raises(ModelError, match="tokenizer"):
        load_builder(tmp_path)


def test_remote_tokenizer_code_requires_trust_remote_code(load_builder):
    config = {"tokenizer_class": "Mine", "auto_map": {"AutoTokenizer": ["mine.Mine", None]}}
    with pytest.raises(ModelError, match="TRUST_REMOTE_CODE=1"):
        load_builder(files={"tokenizer_config.json": config, "mine.py": b"raise SystemExit"})


def test_validate_template_name_does_not_import_torch_or_transformers():
    script = (
        "import sys; from llm_runtime.prompts.prompt_builder import validate_template_name;"
        "validate_template_name('alpaca'); print({'torch', 'transformers'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
