"""The wheel, built from the source archive and installed in isolation from the checkout."""

import os
import re
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
import requests
import yaml

from benchmarks.model_shapes import CONFIGS, write_model
from images.check_imports import list_imported_modules
from tests.release.manual import get_code_blocks
from tests.support.paths import CHART_DIRECTORY, REPOSITORY_ROOT
from tests.support.shell import run_command

PROJECT = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())
PACKAGES = [
    REPOSITORY_ROOT / path
    for path in PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
]
QUICK_START = REPOSITORY_ROOT / "docs/guides/quick-start.md"
UV = Path(sys.executable).with_name("uv")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dist")
    run_command(UV, "build", "--python", sys.executable, "--out-dir", directory, REPOSITORY_ROOT)
    (wheel,) = directory.glob("*.whl")
    return wheel


@pytest.fixture
def git_url(wheel, tmp_path):
    """A Git repository of the source archive, since the checkout may be shallow or dirty."""
    repository = tmp_path / "repository"
    repository.mkdir()
    (archive,) = wheel.parent.glob("*.tar.gz")
    run_command("tar", "--extract", "--strip-components=1", "--file", archive, "-C", repository)
    git = ("env", f"GIT_CONFIG_GLOBAL={os.devnull}", "git", "-C", repository)
    run_command(*git, "init")
    run_command(*git, "add", ".")
    run_command(
        *git, "-c", "user.name=Test", "-c", "user.email=test@example.com", "commit", "-m", "Test"
    )
    return f"git+{repository.as_uri()}"


@pytest.fixture(scope="module")
def build_base_command(wheel, tmp_path_factory):
    """Install the wheel without extras, and return a function that builds commands to run it."""
    directory = tmp_path_factory.mktemp("base")
    run_command(UV, "venv", "--python", sys.executable, directory)
    run_command(
        UV,
        "pip",
        "install",
        "--python",
        directory,
        "--constraints",
        REPOSITORY_ROOT / "constraints.txt",
        wheel,
    )
    isolated_env = ("env", f"--chdir={directory}", "--unset=PYTHONPATH", f"KUBECONFIG={os.devnull}")
    return lambda name, *args: [*isolated_env, directory / "bin" / name, *args]


def test_wheel_contains_every_file_of_every_package(wheel):
    assert set(PACKAGES) == {path.parent for path in REPOSITORY_ROOT.glob("*/llm_*/__init__.py")}
    files = {
        str(path.relative_to(package.parent))
        for package in PACKAGES
        for path in package.rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == files


def test_base_install_provides_its_imports_without_torch(build_base_command):
    names = list_imported_modules(["llm_runtime"]) | {"torch", "transformers"}
    script = (
        "import importlib.util as u, sys; print(*(n for n in sys.argv[1:] if not u.find_spec(n)))"
    )
    assert run_command(*build_base_command("python", "-c", script, *sorted(names))).split() == [
        "torch",
        "transformers",
    ]


@pytest.mark.parametrize("source_fixture", ["wheel", "git_url"])
def test_documented_install_command_serves_a_model(request, tmp_path, smollm, source_fixture):
    source = request.getfixturevalue(source_fixture)
    (command,) = [
        block for block in get_code_blocks(QUICK_START, "sh") if "llmservice[cpu]" in block
    ]
    environment = [
        *("env", f"--chdir={tmp_path}", "--unset=PYTHONPATH", f"SOURCE={source}"),
        f"PATH={tmp_path / 'bin'}:{UV.parent}:{os.environ['PATH']}",
        f"UV_TOOL_DIR={tmp_path / 'tools'}",
        f"UV_TOOL_BIN_DIR={tmp_path / 'bin'}",
        f"UV_CONSTRAINT={REPOSITORY_ROOT / 'constraints.txt'}",
    ]
    run_command(*environment, "bash", "-c", command)

    # This command starts `run`, and is a client of its HTTP API.
    chat = (tmp_path / "bin/llmservice", "chat", "--model-path", smollm, "--temperature=0")
    assert "Paris" in run_command(*environment, *chat, stdin="What is the capital of France?\n")


def test_render_and_inspect_work_from_the_base_install(build_base_command, tmp_path):
    assert "kind: Deployment" in run_command(
        *build_base_command("kubectl-llm", "render", REPOSITORY_ROOT / "examples/gpu.yaml")
    )
    model = write_model(tmp_path / "model", CONFIGS["Llama-3.1-70B"])
    assert "It fits on 2 × H100" in run_command(
        *build_base_command("llmservice", "inspect", model, "--gpu=H100")
    )


def test_gateway_serves_playground_from_base_install(build_base_command):
    command = build_base_command(
        "llmservice", "gateway", "--port=0", "--backend=chat=http://127.0.0.1:9"
    )
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as gateway:
        try:
            url = next(line for line in gateway.stderr if "Listening on" in line).split()[-1]
            script = re.search(r'<script [^>]*src="(.+?)"', requests.get(url, timeout=60).text)[1]
            assert requests.get(f"{url}/{script}", timeout=60).ok
        finally:
            gateway.kill()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["run"], "install this package's vllm or cpu extra"),
        (["llmservice", "templates"], "install this package's runtime extra"),
        (["llmservice", "quantize", "."], "install this package's"),
        (["llmservice", "operator"], "the kubeconfig is empty"),
    ],
)
def test_command_names_missing_prerequisite_in_base_install(build_base_command, command, message):
    result = subprocess.run(
        build_base_command(*command), capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    assert message in result.stderr


def test_chart_and_image_versions_match_wheel():
    chart = yaml.safe_load((CHART_DIRECTORY / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == PROJECT["project"]["version"]
