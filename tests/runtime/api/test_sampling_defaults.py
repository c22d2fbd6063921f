"""A sampling value comes from the request, then `generation_config.json`, then the server."""

import json
from types import SimpleNamespace

import pytest

from llm_runtime.model.sampling_defaults import SamplingDefaults, load_sampling_defaults
from tests.support.servers import SHARED_SETTINGS, create_symlink_copy, start_runtime

FILE_NAME = "generation_config.json"


def write_config(directory, **config):
    directory.mkdir(exist_ok=True)
    (directory / FILE_NAME).unlink(missing_ok=True)
    (directory / FILE_NAME).write_text(json.dumps(config))
    return directory


def load_defaults(base, **adapters):
    adapters = {name: SimpleNamespace(path=str(path)) for name, path in adapters.items()}
    files = SimpleNamespace(name="base", base_directory=base, adapters=adapters)
    return load_sampling_defaults(files)


@pytest.mark.parametrize("engine", ["vllm"], scope="module")
def test_request_overrides_file(runtime, smollm, tmp_path):
    values = {"temperature": 1.8, "top_k": 4, "top_p": 0.8, "repetition_penalty": 1.5}
    write_config(create_symlink_copy(smollm, tmp_path), max_new_tokens=9, **values)
    omitted = {"temperature": None, "max_tokens": None, "seed": 1}
    with start_runtime(tmp_path, **SHARED_SETTINGS) as server:
        assert server.get_chat_content(**omitted) == runtime.get_chat_content(
            max_tokens=9, seed=1, **values
        )
        assert server.get_chat_content(**omitted) != runtime.get_chat_content(
            max_tokens=9, seed=1, temperature=None
        )
        neutral = {"temperature": 1, "top_k": 0, "top_p": 1, "repetition_penalty": 1, "seed": 1}
        assert server.get_chat_content(**neutral) == runtime.get_chat_content(**neutral)
        (playground_model,) = server.get("/playground/models").json()["models"]
        assert (playground_model["temperature"], playground_model["top_p"]) == (1.8, 0.8)


def test_missing_file_gives_server_defaults(tmp_path):
    assert load_defaults(tmp_path) == {"base": SamplingDefaults(temperature=0.7)}


def test_do_sample_false_is_greedy(tmp_path):
    write_config(tmp_path, do_sample=False, temperature=0.9)
    assert load_defaults(tmp_path)["base"].temperature == 0


def test_adapter_overrides_base_model(tmp_path):
    write_config(tmp_path, temperature=0.3, top_k=5)
    assert load_defaults(tmp_path, tuned=write_config(tmp_path / "tuned", top_k=7)) == {
        "base": SamplingDefaults(temperature=0.3, top_k=5),
        "tuned": SamplingDefaults(temperature=0.3, top_k=7),
    }


def test_invalid_value_is_logged_and_skipped(tmp_path, caplog):
    write_config(tmp_path, top_p=0, top_k=None, min_p=0.1)
    assert load_defaults(tmp_path)["base"] == SamplingDefaults(min_p=0.1)
    assert f"top_p=0 in {tmp_path / FILE_NAME}" in caplog.text
