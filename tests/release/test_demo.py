import os

import pytest

from e2e import __main__ as commands
from e2e.cluster.kind import KindCluster


def test_demo_reports_missing_prerequisites_and_serves_without_cluster(monkeypatch, capsys):
    def fake_execvp(program, arguments):
        raise SystemExit(arguments)

    monkeypatch.setattr(
        KindCluster, "find_missing_prerequisite", lambda self: "Docker is not available"
    )
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    monkeypatch.setattr(os, "execvp", fake_execvp)
    with pytest.raises(SystemExit) as raised:
        commands.demo()

    assert (raised.value.code[0], raised.value.code[-1]) == ("make", "serve")
    output = capsys.readouterr().out
    assert "as kind (Docker is not available) or as plain processes (requires root" in output
