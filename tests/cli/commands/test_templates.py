import pytest
import typer
from typer.testing import CliRunner

from llm_cli.commands.templates import show_templates

app = typer.Typer()
app.command()(show_templates)


def run_templates(*arguments):
    return CliRunner().invoke(app, arguments)


def test_list_has_a_row_for_each_template():
    rows = [line.split() for line in run_templates().stdout.splitlines()]
    assert ["llama-3", "LLAMA3", "'<|eot_id|>'"] in rows
    assert ["generate", "PLAIN"] in rows


def test_preview_prints_the_prompt_verbatim():
    assert run_templates("mistral", "--system", "Be brief.").stdout == (
        "[INST] Be brief.\nHello! [/INST] Hi! How can I help?</s>[INST] Name a colour. [/INST]\n"
    )


def test_preview_renders_jinja_file(tmp_path):
    file = tmp_path / "mine.jinja"
    file.write_text("{{ bos_token + messages[0].content }}")
    assert run_templates(str(file)).stdout == "<s>Hello!\n"


def test_model_option_prints_matched_template():
    assert "gets vicuna_v1.1" in run_templates("--model", "lmsys/vicuna-7b-v1.5").stdout


@pytest.mark.parametrize("arguments", [("alpaca", "--model", "x"), ("--system", "x")])
def test_templates_rejects_option_without_effect(arguments):
    assert run_templates(*arguments).exit_code == 2
