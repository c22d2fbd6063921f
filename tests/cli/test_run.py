import socket
import subprocess
import sys

import pytest

from llm_cli import run
from llm_core.contracts import container
from tests.support.servers import RuntimeServer


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (
            ["--dtype", "half"],
            "--dtype=half is not allowed; use auto, float16, bfloat16 or float32",
        ),
        (["--model-path", "/no/such/model"], "/no/such/model does not exist"),
        (["--conv-template", "vicuna_v1"], "vicuna_v1.1"),
        (["--api-keys-dir", "/no/such/keys"], "/no/such/keys cannot be read"),
        (["--adapter", "sql=/no/such/adapter"], "/no/such/adapter does not exist"),
        (["--kv-offload-gib", "1"], "KV_OFFLOAD_GIB=1 needs a GPU"),
        (["--port", "TAKEN"], "Address already in use"),
    ],
)
def test_run_prints_one_line_error_before_heavy_imports(smollm, args, message):
    with socket.create_server(("127.0.0.1", 0)) as occupied_socket:
        args = [arg.replace("TAKEN", str(occupied_socket.getsockname()[1])) for arg in args]
        command = [sys.executable, "-X", "importtime", "-m", "llm_cli.run", "--model-path", smollm]
        result = subprocess.run([*command, *args], capture_output=True, text=True, timeout=60)
    imports = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    (line,) = [line for line in result.stderr.splitlines() if not line.startswith("import time")]
    assert result.returncode == 1
    assert message in line
    assert "pydantic" in imports
    assert imports.isdisjoint({"torch", "transformers", "vllm", "fastapi"})


def test_run_writes_termination_log_only_if_it_exists(tmp_path, monkeypatch):
    monkeypatch.setattr(container, "TERMINATION_LOG", log := tmp_path / "termination-log")
    with pytest.raises(SystemExit):
        run.main(["--seed", "x"])
    assert not log.exists()
    log.touch()
    with pytest.raises(SystemExit):
        run.main(["--seed", "x"])
    assert log.read_text() == "--seed=x is not allowed; use a 64-bit integer"


def test_run_listens_while_loading_and_exits_on_sigterm(smollm):
    with RuntimeServer(["--model-path", str(smollm)]) as server:
        ready = server.get("/ready")
        assert ready.status_code == 503
        assert ready.json()["status"].startswith(("starting", "finding", "loading"))
        assert server.get("/health").ok
        rejected = server.post_chat()
        assert (rejected.status_code, rejected.headers["Retry-After"]) == (503, "1")
    assert server.process.returncode == 0
