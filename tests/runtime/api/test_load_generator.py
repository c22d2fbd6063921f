import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("engine", ["vllm"], scope="module")  # tests only the API layer
def test_guidellm_runs_unmodified(runtime, smollm, tmp_path):
    report = tmp_path / "report.json"
    options = {
        "backend": f"kind=openai_http,target={runtime.url}",
        "tokenizer": f"kind=huggingface_auto,model={smollm}",
        "data": "kind=synthetic_text,prompt_tokens=24,output_tokens=8",
        "profile": "kind=concurrent,streams=3",
        "constraint": "kind=max_requests,count=6",
        "output": f"kind=json,path={report}",
    }
    command = [Path(sys.executable).with_name("guidellm"), "run", "--disable-progress"]
    command += [f"--{name}={value}" for name, value in options.items()]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr

    requests = json.loads(report.read_text())["benchmarks"][0]["requests"]
    assert not requests["errored"]
    assert [request["output_tokens"] for request in requests["successful"]] == [8] * 6
    assert all(request["time_to_first_token_ms"] > 0 for request in requests["successful"])
