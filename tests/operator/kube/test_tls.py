"""The control plane's CA fails strict X.509 verification, as many real clusters' CAs do.

Every operator test therefore covers it, port forwarding in test_chat_by_name.py included.
"""

import socket
import ssl
import subprocess

import pytest
import yaml

from tests.operator.fake_kubelet import build_minimal_service
from tests.operator.manifest_builders import SERVICE_NAME
from tests.operator.status_helpers import get_conditions
from tests.support.certificates import create_legacy_ca
from tests.support.shell import run_command, wait_for


def test_strict_verification_rejects_the_cluster_ca(installation):
    control_plane = installation.control_plane
    context = ssl.create_default_context(cafile=control_plane.ca_certificate)
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    with (
        socket.create_connection((control_plane.address, control_plane.port)) as connection,
        pytest.raises(ssl.SSLCertVerificationError, match="key usage"),
    ):
        context.wrap_socket(connection, server_hostname=control_plane.address)


def test_operator_and_cli_accept_the_cluster_ca(installation, kubectl):
    kubectl.apply(build_minimal_service())
    wait_for("the operator's watch to report the service", lambda: get_conditions(kubectl))
    command = installation.control_plane.build_command("llmservice")
    assert SERVICE_NAME in run_command(*command, "status", "--namespace", kubectl.namespace)


@pytest.mark.parametrize("subcommand", ["status", "operator"])
def test_server_certificate_from_another_ca_is_rejected(installation, tmp_path, subcommand):
    create_legacy_ca().cert_pem.write_to_path(tmp_path / "ca.pem")
    kubeconfig = yaml.safe_load(installation.control_plane.kubeconfig.read_text())
    kubeconfig["clusters"][0]["cluster"]["certificate-authority"] = str(tmp_path / "ca.pem")
    (tmp_path / "kubeconfig").write_text(yaml.safe_dump(kubeconfig))
    executable = installation.control_plane.build_command("llmservice")[-1]
    result = subprocess.run(
        [executable, subcommand],
        env={"KUBECONFIG": str(tmp_path / "kubeconfig")},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == 1
    assert "CERTIFICATE_VERIFY_FAILED" in result.stderr
