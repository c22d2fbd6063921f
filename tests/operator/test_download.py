"""The download container and the cache's sidecar, run with the arguments of a pod template."""

import fcntl
import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress

import pytest

from e2e.pods.fake_hub import FakeHub, FakeHubHandler
from llm_core.contracts.download import (
    CACHE_DIRECTORY_VARIABLE,
    CACHE_MIN_AVAILABLE_VARIABLE,
    CACHE_SIZE_VARIABLE,
    PROGRESS_PORT_VARIABLE,
)
from llm_core.model_files.transfer.pod_directory import lock_directory
from llm_core.units import MIB
from tests.operator.manifest_builders import build_model_objects, get_pod_spec
from tests.support.shell import wait_for

REPOSITORY_FILES = [
    *("config.json", "model.safetensors", "pytorch_model.bin", "README.md", "onnx/config.json"),
    *("[$(HOME)]/config.json", "[$(HOME)]/pytorch_model.bin", "lora/adapter_model.safetensors"),
]


@pytest.fixture
def hub(tmp_path):
    """A hub on which each file holds its own name."""
    for name in REPOSITORY_FILES:
        (path := tmp_path / "hub" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(name)
    with FakeHub(("127.0.0.1", 0), tmp_path / "hub") as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        yield hub
        hub.shutdown()


@pytest.fixture
def download(hub, tmp_path):
    """A function that runs the init container and returns its result and the fetched files."""
    target = tmp_path / "source"
    environ = {
        "PATH": os.defpath,
        "PYTHONPATH": os.environ.get("PYTHONPATH", ""),
        "HOME": str(tmp_path),
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
    }

    def run(revision="main", variables=None, **model):
        source = {"huggingface": {"id": "team/model", "revision": revision}}
        pod = get_pod_spec(build_model_objects(model=source | model)["Deployment"])
        (init,) = pod["initContainers"]
        mount = init["volumeMounts"][0]["mountPath"]
        assert all("$" not in arg.replace("$$", "") for arg in init["args"])
        args = [arg.replace("$$", "$").replace(mount, str(target)) for arg in init["args"]]
        command = [sys.executable, *init["command"][1:], *args]
        result = subprocess.run(
            command, env=environ | (variables or {}), capture_output=True, text=True, check=False
        )
        return result, {name for name in REPOSITORY_FILES if os.path.lexists(target / name)}

    return run


def test_download_fetches_one_weight_format(download, tmp_path):
    result, files = download()
    assert result.returncode == 0, result.stderr
    assert {"config.json", "model.safetensors"} <= files
    assert not {"pytorch_model.bin", "README.md", "onnx/config.json"} & files
    assert all((tmp_path / "source" / name).read_text() == name for name in files)


def test_download_needs_neither_range_requests_nor_progress_port(download, hub, tmp_path):
    class WholeFileHandler(FakeHubHandler):
        def _send_file(self, path):
            del self.headers["Range"]
            with suppress(ConnectionError):  # the client closes a response to a range request
                super()._send_file(path)

        def send_header(self, keyword, value):
            if keyword != "Content-Range":
                super().send_header(keyword, value)

    hub.RequestHandlerClass = WholeFileHandler
    content = os.urandom(5 * MIB)
    (hub.directory / "model.safetensors").write_bytes(content)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        result, _ = download(variables={PROGRESS_PORT_VARIABLE: str(listener.getsockname()[1])})
    assert result.returncode == 0, result.stderr
    assert "as one stream" in result.stderr
    assert "not reporting progress" in result.stderr
    assert (tmp_path / "source/model.safetensors").read_bytes() == content


def test_download_fetches_only_requested_subdirectories(download):
    result, files = download(path="/[$(HOME)]", adapters=[{"name": "a", "path": "lora"}])
    assert result.returncode == 0, result.stderr
    assert files == {name for name in REPOSITORY_FILES if name.startswith(("[", "lora/"))}


@pytest.mark.parametrize(
    ("model", "expected_message"),
    [
        ({"revision": "v2"}, "error: the hub did not provide team/model: "),
        ({"path": "7b"}, "error: hf://team/model has no model files in 7b/"),
    ],
)
def test_failed_download_exits_with_cause(download, model, expected_message):
    result, _ = download(**model)
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith(expected_message)


def test_cached_gated_model_needs_token(download, hub, tmp_path):
    hub.required_token = "secret"
    (cache := tmp_path / "cache").mkdir()

    def start_pod(name, **variables):
        variables |= {
            CACHE_DIRECTORY_VARIABLE: str(cache / name),
            CACHE_SIZE_VARIABLE: "1",
            CACHE_MIN_AVAILABLE_VARIABLE: "0",
        }
        return download(variables=variables)[0]

    assert start_pod("pod-a", HF_TOKEN="secret").returncode == 0
    assert (cache / "pod-a/model.safetensors").read_text() == "model.safetensors"
    result = start_pod("pod-b")
    assert result.returncode == 1
    assert "needs a token (HF_TOKEN)" in result.stderr
    assert not (cache / "pod-b").exists()


def test_sidecar_locks_pod_directory_until_terminated(tmp_path):
    directory = tmp_path / "pod-a"

    def is_locked():
        try:
            with lock_directory(directory, fcntl.LOCK_EX | fcntl.LOCK_NB):
                return False
        except OSError as error:
            return isinstance(error, BlockingIOError)

    with subprocess.Popen([sys.executable, "-m", "llm_operator.cache_lock", directory]) as sidecar:
        try:
            wait_for("the lock", is_locked)
        finally:
            sidecar.send_signal(signal.SIGTERM)
    assert (sidecar.returncode, is_locked()) == (0, False)
