"""Model plugins, including the example in docs/guides/add-a-model.md."""

import re
import sys
import tomllib
from pathlib import Path

import pytest

from llm_core.errors import SettingError
from llm_runtime.prompts import (
    BaseModelAdapter,
    get_conv_template,
    get_model_info,
    register_model_adapter,
)
from llm_runtime.prompts.preview import describe_match, preview_template

DOCS_PAGE = Path(__file__).parents[3] / "docs" / "guides" / "add-a-model.md"


def read_code_block(language):
    return re.search(rf"```{language}\n(.*?)```", DOCS_PAGE.read_text(), re.DOTALL)[1]


@pytest.fixture
def install_plugin(tmp_path, monkeypatch, isolated_registries):
    """Return a function that installs a module with the documented pyproject.toml's metadata."""
    project = tomllib.loads(read_code_block("toml"))["project"]
    [(group, entries)] = project["entry-points"].items()
    [(name, module)] = entries.items()

    def install_plugin(source):
        metadata = tmp_path / f"{module}-{project['version']}.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text(f"Name: {project['name']}\n")
        (metadata / "entry_points.txt").write_text(f"[{group}]\n{name} = {module}\n")
        (tmp_path / f"{module}.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)

    yield install_plugin
    sys.modules.pop(module, None)


def test_documented_plugin_produces_documented_output(install_plugin, load_builder):
    install_plugin(read_code_block("python"))
    assert read_code_block("console") == (
        f"$ llmservice templates harbor\n{preview_template('harbor', None)}\n"
        f"$ llmservice templates --model Harbor-Llama-2-7B\n{describe_match('Harbor-Llama-2-7B')}\n"
    )
    builder = load_builder(model_id="Harbor-Llama-2-7B")
    assert (builder.template_name, builder.stop_strings) == ("harbor", ("\nCaptain:",))
    assert get_model_info("owner/harbor-llama-2-7b").simple_name == "Harbor"


def test_plugin_can_look_up_templates_during_import(install_plugin):
    install_plugin(
        "from llm_runtime.prompts import *\n"
        "mine = get_conv_template('alpaca'); mine.name = 'mine'; register_conv_template(mine)"
    )
    assert get_conv_template("mine").roles == get_conv_template("alpaca").roles


def test_plugin_import_error_names_entry_point(install_plugin):
    install_plugin("import no_such_module")
    with pytest.raises(SettingError, match=r"entry point harbor .*no_such_module"):
        get_conv_template("alpaca")


def test_adapter_loads_tokenizer_and_unused_hooks_log_warning(
    isolated_registries, load_builder, caplog
):
    @register_model_adapter
    class CustomAdapter(BaseModelAdapter):
        def match(self, model_path):
            return "MiNe" in model_path

        def load_tokenizer(self, model_path, from_pretrained_kwargs):
            options = {**from_pretrained_kwargs, "eos_token": "<unk>"}
            return super().load_tokenizer(model_path, options)

        def load_model(self, model_path, from_pretrained_kwargs):
            raise NotImplementedError

    assert load_builder(model_id="MiNe-7b").stop_token_ids == {0}
    assert "CustomAdapter.load_model is not used" in caplog.text
