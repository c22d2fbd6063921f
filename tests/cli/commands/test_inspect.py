import json
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from typer.testing import CliRunner

from benchmarks.model_shapes import CONFIGS, write_model
from llm_cli.main import app
from llm_core.model_files import model_directory


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(write_model(tmp_path_factory.mktemp("models") / "13b", CONFIGS["Llama-2-13B"]))


def run_inspect(*arguments, **environ):
    return CliRunner().invoke(app, ["inspect", *arguments], env=environ, catch_exceptions=False)


def test_inspect_prints_architecture_and_parameters(model):
    result = run_inspect(model)
    lines = [line.split(maxsplit=1) for line in result.stdout.splitlines()]
    assert result.exit_code == 0
    assert lines[:2] == [["Architecture:", "LlamaForCausalLM"], ["Parameters:", "13.0B"]]


def test_inspect_exits_with_1_and_lists_remedies_when_model_does_not_fit(model):
    result = run_inspect(model, "--gpu", "a10", "--count", "1")
    assert result.exit_code == 1
    assert "It would fit with:\n  2 × A10\n  QUANTIZATION=ifq\n" in result.stdout


def test_inspect_reads_runtime_settings_from_any_position_or_environment(model):
    gpu = ("--gpu=A10", "--count=1", "--json")
    for result in (
        run_inspect(model, "--quantization", "ifq", *gpu),
        run_inspect("--quantization", "ifq", *gpu, model),
        run_inspect("--max_model_len=4096", model, "--load-8bit", *gpu, "--", "--count", "x"),
        run_inspect(*gpu, MODEL_PATH=model, QUANTIZATION="ifq"),
    ):
        report = json.loads(result.stdout)
        assert (result.exit_code, report["fits"], report["quantization"]) == (0, True, "ifq")


def test_inspect_prints_kv_offload(model):
    result = run_inspect(model, "--gpu=L20", "--kv-offload-gib=16")
    assert "KV offload:   16.0 GiB of host memory for each pod\n" in result.stdout


def test_inspect_rejects_v100_unless_image_is_custom(model):
    assert run_inspect(model, "--gpu=V100").exit_code == 1
    assert run_inspect(model, "--gpu=V100", "--custom-image").exit_code == 0


def test_inspect_accepts_unknown_gpu_type_unless_its_memory_is_too_small(model):
    unknown = run_inspect(model, "--gpu=A01", "--count=1")
    assert unknown.exit_code == 0
    assert "A01 is not known" in unknown.stdout
    assert run_inspect(model, "--gpu=A01", "--count=1", "--gpu-memory=20000").exit_code == 1


@pytest.mark.parametrize(
    ("flags", "exit_code", "message"),
    [
        (["--model-path=/no/\x1b[2J"], 1, r"error: /no/\x1b[2J does not exist"),
        (["--quantizaton=ifq"], 1, "did you mean --quantization"),
        (["--count=2"], 2, "require --gpu"),
    ],
)
def test_inspect_reports_invalid_flags(model, flags, exit_code, message):
    result = run_inspect(model, *flags)
    assert (result.exit_code, result.stdout) == (exit_code, "")
    assert message in result.stderr


@pytest.mark.parametrize("command", ["--help", "inspect {} --gpu=A10", "render examples/gpu.yaml"])
def test_lightweight_commands_import_no_slow_modules(model, command, pytestconfig):
    python = [sys.executable, "-X", "importtime", "-c", "from llm_cli.main import main; main()"]
    result = subprocess.run(
        [*python, *command.format(model).split()],
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"aiohttp", "huggingface_hub", "kopf", "kubernetes", "numpy", "torch"}


def test_inspect_escapes_characters_outside_output_encoding(model):
    command = [Path(sys.executable).with_name("llmservice"), "inspect", model, "--gpu=H100"]
    output = subprocess.check_output(["env", "PYTHONIOENCODING=ascii", *command])
    assert rb"It fits on 1 \xd7 H100" in output


def test_inspect_reads_each_shard_header_once(model):
    """A large mixture of experts has 100,000 tensors, often on a network volume."""
    with mock.patch.object(
        model_directory, "read_safetensors_header", wraps=model_directory.read_safetensors_header
    ) as read:
        run_inspect(model, "--gpu=A10", "--count=1")
    assert [call.args[0] for call in read.mock_calls] == sorted(Path(model).glob("*.safetensors"))


@pytest.mark.parametrize(
    "boolean_flag", ["--trust-remote-code", "--trust-remote-code 1", "--load-8bit"]
)
def test_inspect_accepts_path_after_boolean_flag(model, boolean_flag):
    assert "13.0B" in run_inspect(*boolean_flag.split(), model).stdout
