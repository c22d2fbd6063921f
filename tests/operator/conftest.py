import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.operator.installation import OperatorInstallation
from tests.support.paths import CHART_DIRECTORY


@pytest.fixture(scope="session")
def _control_plane(tmp_path_factory):
    installation = OperatorInstallation(tmp_path_factory.mktemp("cluster"))
    try:
        installation.start_cluster()
        installation.install_chart()
        yield installation
    finally:
        installation.daemons.stop_all()


@pytest.fixture
def installation(_control_plane):
    """The shared installation, with the operator running even if the previous test stopped it."""
    if not _control_plane.daemons.get_pid("operator"):
        _control_plane.start_operator()
    return _control_plane


@pytest.fixture
def kubectl(installation):
    """A kubectl for a new namespace that admits only the restricted Pod Security level."""
    restricted = {"pod-security.kubernetes.io/enforce": "restricted"}
    kubectl = installation.kubectl.create_namespace(**restricted)
    yield kubectl
    # Otherwise this test's pods would be scheduled on the next test's nodes.
    kubectl("delete", "llm,llmpool,nodes", "--all", "--wait=false")


@pytest.fixture
def upgrade(installation):
    """A function that sets chart values for one test and restarts the operator, as Helm would."""

    def upgrade_chart(*values):
        installation.stop_operator()
        installation.install_chart(CHART_DIRECTORY, *values)
        installation.start_operator()

    yield upgrade_chart
    installation.stop_operator()
    installation.install_chart()


@pytest.fixture
def run_llm(kubectl, tmp_path):
    """A function that runs `kubectl llm`, with the test's namespace in the current context."""
    kubeconfig = json.loads(kubectl("config", "view", "--raw", "--flatten", "--output=json"))
    (admin_context,) = kubeconfig["contexts"]
    test_context = {
        "name": "test",
        "context": admin_context["context"] | {"namespace": kubectl.namespace},
    }
    kubeconfig |= {
        "contexts": [admin_context | {"name": "other"}, test_context],
        "current-context": "test",
    }
    (path := tmp_path / "kubeconfig").write_text(json.dumps(kubeconfig))
    environ = {"KUBECONFIG": str(path), "PATH": str(Path(sys.executable).parent)}
    environ["PYTHONPATH"] = os.environ.get("PYTHONPATH", "")

    def run_llm(*arguments, exit_code=0):
        command = [kubectl.command[-1], "llm", *arguments]
        result = subprocess.run(command, env=environ, capture_output=True, text=True)
        assert result.returncode == exit_code, result.stderr
        return result.stdout + result.stderr

    return run_llm
