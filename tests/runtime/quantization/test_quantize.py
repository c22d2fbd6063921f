import json
import os

import pytest
import torch
import transformers
from safetensors.torch import load_file

from llm_core.errors import LLMServiceError
from llm_core.model_files.model_directory import SMOOTHQUANT_FILE
from llm_runtime.quantization import calibration_data, checkpoint
from llm_runtime.quantization.quantize import quantize_model
from tests.support.servers import create_symlink_copy
from tests.support.tiny_models import create_tiny_model, save_model

CALIBRATION_TEXT = calibration_data.DEFAULT_TEXT_PATH.read_text(encoding="utf-8")


def run_quantize(directory, calibration=None):
    return quantize_model(directory, calibration, lambda *_: None, trust_remote_code=False)


def test_read_calibration_text_accepts_bom_and_crlf(tmp_path):
    (tmp_path / "saved.txt").write_text(
        CALIBRATION_TEXT + "\n", encoding="utf-8-sig", newline="\r\n"
    )
    assert calibration_data.read_calibration_text(
        tmp_path / "saved.txt"
    ) == calibration_data.read_calibration_text(calibration_data.DEFAULT_TEXT_PATH)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (None, "cannot be read: No such file"),
        (CALIBRATION_TEXT.encode("utf-16"), "not UTF-8 at byte 0; save it as UTF-8"),
        ("Plain words.".encode("utf-16-le"), "null bytes; save it as UTF-8"),
        (b"", "has 0 tokens and needs 512"),
    ],
    ids=["missing", "UTF-16", "UTF-16 without a BOM", "empty"],
)
def test_quantize_rejects_invalid_calibration_text(tiny_directory, tmp_path, content, reason):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(LLMServiceError, match=reason):
        run_quantize(tiny_directory, tmp_path / "text")


def test_split_into_windows_spans_text_and_holds_out_windows(smollm):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm, add_bos_token=True)
    windows = calibration_data.split_into_windows(" ".join(map(str, range(1_000_000))), tokenizer)
    assert (len(windows.calibration), len(windows.held_out)) == (32, 8)
    assert not any(window in windows.calibration for window in windows.held_out)
    assert {(w[0], len(w)) for w in windows.calibration} == {(tokenizer.bos_token_id, 256)}
    assert int(tokenizer.decode(windows.calibration[-1]).split()[1]) > 900_000


def test_fused_layers_share_smoothing(tiny_directory):
    stored = load_file(tiny_directory / SMOOTHQUANT_FILE)
    q, k, v, o = (stored[f"model.layers.0.self_attn.{x}_proj.input_smooth_scale"] for x in "qkvo")
    assert q.equal(k)
    assert q.equal(v)
    assert not q.equal(o)


def test_quantize_supports_pickled_weights_tied_head_and_conv1d(tmp_path):
    model = create_tiny_model("gpt2")
    save_model(model, tmp_path)
    (tmp_path / "model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    assert run_quantize(tmp_path).layer_count == 8
    checkpoint.validate_checkpoint(tmp_path)
    stored = load_file(tmp_path / SMOOTHQUANT_FILE)
    assert stored["transformer.h.0.mlp.c_fc.qweight"].shape == (512, 128)


@pytest.mark.parametrize(
    ("failure", "expected_error"),
    [(KeyboardInterrupt, KeyboardInterrupt), (OSError(28, "No space left"), LLMServiceError)],
)
def test_failed_write_leaves_directory_unchanged(
    tiny_directory, tmp_path, monkeypatch, failure, expected_error
):
    def raise_failure(_):
        raise failure

    directory = create_symlink_copy(tiny_directory, tmp_path)
    before = {path: path.resolve() for path in directory.iterdir()}
    monkeypatch.setattr(os, "fsync", raise_failure)
    with pytest.raises(expected_error):
        run_quantize(directory)
    assert {path: path.resolve() for path in directory.iterdir()} == before


@pytest.mark.parametrize(
    ("config_overrides", "reason"),
    [
        ({"quantization_config": {"quant_method": "gptq"}}, "quantized already"),
        ({"num_experts": 4}, "mixture of experts"),
        ({"vision_config": {}}, "text cannot calibrate"),
        ({"num_hidden_layers": 3, "layer_types": None}, "has no model.layers.2"),
        ({"model_type": "unheard_of"}, "cannot load"),
    ],
)
def test_quantize_rejects_unsupported_model(tiny_directory, tmp_path, config_overrides, reason):
    directory = create_symlink_copy(tiny_directory, tmp_path)
    (directory / "config.json").unlink()
    config = json.loads((tiny_directory / "config.json").read_text()) | config_overrides
    (directory / "config.json").write_text(json.dumps(config))
    with pytest.raises(LLMServiceError, match=reason):
        run_quantize(directory)
