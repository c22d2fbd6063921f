"""`inspect` accepts and sizes cross-encoders and Whisper."""

import json

import pytest

from llm_core.sizing.dimensions import read_dimensions
from tests.support.servers import download_model


@pytest.mark.parametrize("engine", ["vllm", "deepspeed"])
def test_cross_encoder_fits(inspect, engine):
    report = inspect(download_model("cross-encoder/ms-marco-MiniLM-L6-v2"), "L4", ENGINE=engine)
    assert (report.fits, report.model_context) == (True, 512)


def test_whisper_fits_on_vllm_and_deepspeed_names_the_fix(inspect):
    directory = download_model("openai/whisper-tiny")
    report = inspect(directory, "L4")
    assert (report.fits, report.model_context) == (True, 448)
    report = inspect(directory, "L4", ENGINE="deepspeed")
    assert (report.fits, report.reason) == (False, "EngineCannotLoad")
    assert "use the angel-vllm image" in report.message


def test_whisper_cache_holds_the_decoder_and_the_encoder_output():
    config = json.loads((download_model("openai/whisper-tiny") / "config.json").read_text())
    dimensions = read_dimensions(config | {"decoder_layers": 2})  # as in a distilled model
    assert dimensions.count_kv_cache_values(448) == 2 * 384 * 2 * (448 + 1500)
