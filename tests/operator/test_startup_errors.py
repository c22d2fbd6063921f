"""The startup error messages of `llmservice operator`."""

import subprocess

import pytest

from tests.operator.installation import OperatorInstallation, build_operator_command


def get_startup_error(kubeconfig, *arguments):
    command = [*build_operator_command(kubeconfig), *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    return result.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (None, "cannot read"),
        ("gpu: [", "is not YAML"),
        ("gpu: {resource: x}", "gpu.resource: Extra inputs are not permitted"),
        ("{}", "no cluster to connect to; check KUBECONFIG"),
    ],
)
def test_operator_reports_invalid_config_or_kubeconfig(tmp_path, content, expected):
    config = tmp_path / "config.yaml"
    if content:
        config.write_text(content)
    assert expected in get_startup_error(tmp_path / "no-kubeconfig", f"--config={config}")


def test_operator_rejects_lease_without_namespace(tmp_path):
    assert "is not NAMESPACE/NAME" in get_startup_error(
        tmp_path / "no-kubeconfig", "--lease=operator"
    )


def test_operator_reports_missing_crd_and_unreachable_api_server(tmp_path):
    installation = OperatorInstallation(tmp_path)
    try:
        installation.start_cluster()
        assert "has no LLMService resource" in get_startup_error(
            installation.control_plane.kubeconfig
        )
    finally:
        installation.daemons.stop_all()
    assert "cannot reach the API server" in get_startup_error(installation.control_plane.kubeconfig)
