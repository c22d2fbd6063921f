"""Tests of `status` that need no cluster.

For `status` and `restart` on a real API server, see tests/operator/integration/test_preflight.py.
"""

import pytest
from typer.testing import CliRunner

from llm_cli.cluster.services import summarize_service
from llm_cli.cluster.status import StatusReport
from llm_cli.main import app
from llm_operator.errors import ClusterError
from llm_operator.manifests.metadata import RESTARTED_AT_ANNOTATION


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "there is no kubeconfig at"),
        ("", "is empty"),
        ("hello", "some other kind of file"),
        ("x: [", "cannot be used"),
    ],
)
def test_status_reports_invalid_kubeconfig(tmp_path, content, message):
    path = tmp_path / "config"
    if content is not None:
        path.write_text(content)
    with pytest.raises(ClusterError, match=message):
        CliRunner().invoke(app, ["status", f"--kubeconfig={path}"], catch_exceptions=False)


@pytest.mark.parametrize(
    ("metadata", "phase"),
    [
        ({}, "Ready (Serving)"),
        ({"generation": 2}, "Pending (NotSeen)"),
        ({"annotations": {RESTARTED_AT_ANNOTATION: "2030-01-01T00:00:00Z"}}, "Pending (NotSeen)"),
    ],
)
def test_summary_is_pending_while_status_predates_latest_change(metadata, phase):
    ready = {"type": "Ready", "status": "True", "reason": "Serving", "message": "All is well."}
    ready |= {"observedGeneration": 1, "lastTransitionTime": "2030-01-01T00:00:00Z"}
    status = {"observedGeneration": 1, "phase": "Ready", "conditions": [ready]}
    resource = {"metadata": {"name": "chat", **metadata}, "spec": {}, "status": status}
    assert summarize_service(resource).details["Phase"] == phase


def test_status_prints_escaped_log_of_last_failure(monkeypatch):
    failure = {"reason": "Crashed", "message": "Exited.", "time": "2030-01-01T00:00:00Z"}
    status = {"lastFailure": failure | {"log": "loading\n\x1b[2JKeyError"}}

    async def fetch_fake_report(*_):
        resource = {"metadata": {"name": "chat"}, "spec": {}, "status": status}
        return StatusReport([summarize_service(resource)], {}, "default")

    monkeypatch.setattr("llm_cli.cluster.status.fetch_status_report", fetch_fake_report)
    output = CliRunner().invoke(app, ["status", "chat"], catch_exceptions=False).output
    assert output.endswith("Log of the last failure:\n  loading\n  \\x1b[2JKeyError\n")
