import re
import subprocess
import sys
from pathlib import Path

from llm_core.model_files.model_directory import SMOOTHQUANT_FILE
from tests.support.tiny_models import create_tiny_model, save_model


def run_quantize(*args):
    command = [Path(sys.executable).with_name("llmservice"), "quantize", *args]
    return subprocess.run(command, capture_output=True, text=True)


def test_quantize_adds_one_readable_file_and_reports_perplexity(tmp_path):
    directory = save_model(create_tiny_model("llama", initializer_range=0.05), tmp_path)
    (directory / "config.json").chmod(0o644)
    originals = {path: path.read_bytes() for path in directory.iterdir()}
    result = run_quantize(directory)
    assert result.returncode == 0, result.stderr

    assert set(directory.iterdir()) == {*originals, directory / SMOOTHQUANT_FILE}
    assert all(path.read_bytes() == content for path, content in originals.items())
    assert (directory / SMOOTHQUANT_FILE).stat().st_mode & 0o777 == 0o644
    assert re.search(r"Smoothing .* 100%", result.stderr)
    assert "Quantized 14 layers" in result.stdout
    before, after = map(
        float, re.search(r"([\d.]+) before, ([\d.]+) after", result.stdout).groups()
    )
    assert 0 < abs(after / before - 1) < 0.01


def test_quantize_prints_one_line_error_for_missing_directory(tmp_path):
    result = run_quantize(tmp_path / "nowhere")
    assert result.returncode == 1
    assert result.stderr.strip() == f"error: {tmp_path / 'nowhere'} does not exist"
