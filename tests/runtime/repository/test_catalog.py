"""Files that a model's directory can refer to, and storage errors."""

import errno
import json
from unittest.mock import Mock

import pytest

from llm_core.contracts.model_pool import ModelDescriptor
from llm_core.errors import ModelError
from llm_core.settings import Settings
from llm_core.settings.sources import MODEL_SETTINGS_FILE
from llm_runtime.repository import catalog
from llm_runtime.repository.catalog import FileStamps, ModelCatalog
from tests.support.generated_task_models import write_cross_encoder

DESCRIPTOR = ModelDescriptor("support", "support")


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "token").write_text("secret")
    return write_cross_encoder(tmp_path / "root" / "support")


@pytest.fixture
def models(directory):
    return ModelCatalog(Settings(model_repository=str(directory.parent)))


def set_template(directory, template):
    (directory / MODEL_SETTINGS_FILE).write_text(json.dumps({"conv_template_name": template}))


def test_settings_file_cannot_name_a_template_outside_the_repository(models, directory, tmp_path):
    for template in (str(tmp_path / "token"), "../../token"):
        set_template(directory, template)
        with pytest.raises(ModelError, match="leads out of the model repository"):
            models.find_described_model(DESCRIPTOR)
        with pytest.raises(ModelError, match="leads out of the model repository"):
            models.find_named_model("support")


def test_settings_file_names_a_registered_template_or_its_own_file(models, directory):
    for template, expected in (("chatglm3", "chatglm3"), ("a.jinja", str(directory / "a.jinja"))):
        set_template(directory, template)
        assert models.find_described_model(DESCRIPTOR).settings.conv_template == expected


@pytest.mark.parametrize("name", ["chat_template.jinja", "additional_chat_templates/default.jinja"])
def test_described_model_links_only_within_the_repository(models, directory, tmp_path, name):
    (link := directory / name).parent.mkdir(exist_ok=True)
    (blob := directory.parent / "blob").write_text("{{ messages }}")
    link.symlink_to(blob)
    assert models.find_described_model(DESCRIPTOR).name == "support"
    link.unlink()
    link.symlink_to(tmp_path / "token")
    with pytest.raises(ModelError, match="leads out of the model repository"):
        models.find_described_model(DESCRIPTOR)


def test_unreadable_directory_has_no_stamps(tmp_path, monkeypatch):
    """Python 3.12's `glob` raises this, and the task that polls the files must survive it."""
    error = OSError(errno.ESTALE, "Stale file handle")
    monkeypatch.setattr(catalog, "list_named_model_files", Mock(side_effect=error))
    assert FileStamps.read([tmp_path]).stats == ()
