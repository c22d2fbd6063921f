"""Runs etcd, the API server, the scheduler and the controller manager as local processes.

A control plane on the loopback address, without kubelets. Tests report pod status themselves.
"""

import json
import socket
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil
import trustme

from tests.support.binaries import ensure_binary
from tests.support.certificates import create_legacy_ca
from tests.support.daemons import DaemonManager
from tests.support.shell import CommandArg, SetupError, run_command, wait_for

SERVICE_CIDR = "10.96.0.0/16"
API_SERVICE_ADDRESS = "10.96.0.1"


def format_flags(**values: object) -> list[str]:
    """Format keyword arguments as `--name=value` flags."""
    return [f"--{name.replace('_', '-')}={value}" for name, value in values.items()]


@dataclass(frozen=True)
class ControlPlane:
    directory: Path
    address: str
    daemons: DaemonManager
    port: int = 6443
    command_prefix: Sequence[CommandArg] = ()
    """Prepended to every command, to run it in another network namespace."""

    @property
    def kubeconfig(self) -> Path:
        return self.directory / "kubeconfig"

    @property
    def ca_certificate(self) -> Path:
        return self.directory / "authority.pem"

    def start(self, *api_server_flags: str) -> None:
        self.directory.mkdir(parents=True, exist_ok=True)
        self.directory.chmod(0o700)
        admin_certificate, signing_key = self._issue_credentials()

        # etcd has no authentication, so it listens only on Unix sockets in this private directory.
        client_url, peer_url = "unix://etcd-clients:0", "unix://etcd-peers:0"
        self.spawn(
            "etcd",
            "--unsafe-no-fsync",
            *format_flags(data_dir="etcd", initial_cluster=f"default={peer_url}"),
            *format_flags(listen_client_urls=client_url, advertise_client_urls=client_url),
            *format_flags(listen_peer_urls=peer_url, initial_advertise_peer_urls=peer_url),
        )
        self.spawn(
            "kube-apiserver",
            *format_flags(etcd_servers=client_url, service_cluster_ip_range=SERVICE_CIDR),
            *format_flags(bind_address=self.address, advertise_address=self.address),
            *format_flags(
                secure_port=self.port,
                tls_cert_file=admin_certificate,
                tls_private_key_file=admin_certificate,
            ),
            *format_flags(client_ca_file=self.ca_certificate, authorization_mode="RBAC"),
            *format_flags(
                kubelet_client_certificate=admin_certificate, kubelet_client_key=admin_certificate
            ),
            *format_flags(kubelet_preferred_address_types="InternalIP"),
            *format_flags(service_account_issuer="https://kubernetes.default.svc"),
            *format_flags(service_account_key_file=signing_key),
            *format_flags(service_account_signing_key_file=signing_key),
            *api_server_flags,
        )
        self.wait_for_daemon("kube-apiserver", "--raw=/readyz")

        client_flags = format_flags(kubeconfig=self.kubeconfig, leader_elect="false", secure_port=0)
        self.spawn("kube-scheduler", *client_flags)
        self.spawn(
            "kube-controller-manager",
            *client_flags,
            *format_flags(
                root_ca_file=self.ca_certificate, service_account_private_key_file=signing_key
            ),
            *format_flags(flex_volume_plugin_dir="flex", pvclaimbinder_sync_period="2s"),
        )
        self.wait_for_daemon("kube-controller-manager", "serviceaccount/default")

    def restart_api_server(self) -> None:
        _, *arguments = psutil.Process(self.daemons.get_pid("kube-apiserver")).cmdline()
        self.daemons.stop("kube-apiserver")
        self.spawn("kube-apiserver", *arguments)
        self.wait_for_daemon("kube-apiserver", "--raw=/readyz")

    def spawn(self, name: str, *arguments: CommandArg) -> None:
        self.daemons.start(
            name, *self.command_prefix, ensure_binary(name), *arguments, cwd=self.directory
        )

    def build_command(self, name: str) -> list[CommandArg]:
        return [*self.command_prefix, *build_client_command(name, self.kubeconfig)]

    def wait_for_daemon(self, daemon: str, resource: str) -> None:
        """Wait until `kubectl get` finds `resource`, which shows that `daemon` is working."""
        command = [*self.build_command("kubectl"), "get", "--request-timeout=10s", resource]
        wait_for(
            f"{daemon} (see {self.daemons.get_log_path(daemon)})", lambda: run_command(*command)
        )

    def write_kubeconfig(self, path: Path, user: dict[str, str]) -> None:
        cluster = {
            "server": f"https://{self.address}:{self.port}",
            "certificate-authority": str(self.ca_certificate),
        }
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "local",
            "contexts": [{"name": "local", "context": {"cluster": "local", "user": "local"}}],
            "clusters": [{"name": "local", "cluster": cluster}],
            "users": [{"name": "local", "user": user}],
        }
        path.write_text(json.dumps(config))

    def _issue_credentials(self) -> tuple[Path, Path]:
        """Issue one certificate for all components, and a key to sign service account tokens."""
        ca = create_legacy_ca()
        ca.cert_pem.write_to_path(self.ca_certificate)
        certificate = ca.issue_cert(
            self.address,
            API_SERVICE_ADDRESS,
            "kubernetes.default.svc",
            common_name="admin",
            organization_name="system:masters",
        )
        admin_certificate, signing_key = self.directory / "admin.pem", self.directory / "tokens.pem"
        certificate.private_key_and_cert_chain_pem.write_to_path(admin_certificate)
        trustme.CA().private_key_pem.write_to_path(signing_key)
        user = {"client-certificate": str(admin_certificate), "client-key": str(admin_certificate)}
        self.write_kubeconfig(self.kubeconfig, user)
        return admin_certificate, signing_key


def build_client_command(name: str, kubeconfig: Path) -> list[CommandArg]:
    """Return the command that runs `name` with `kubeconfig`, ignoring the user's own."""
    cache_directory = kubeconfig.parent / "client-cache"
    path = Path(sys.executable).with_name(name) if name == "llmservice" else ensure_binary(name)
    return ["env", f"KUBECONFIG={kubeconfig}", f"KUBECACHEDIR={cache_directory}", path]


_HIGH_QPS_FLAGS = format_flags(kube_api_qps=1000, kube_api_burst=1000)
_DAEMON_FLAGS = {
    "kube-apiserver": [
        "--endpoint-reconciler-type=none",  # a Service cannot point at a loopback address
        "--disable-admission-plugins=TaintNodesByCondition",
    ],
    # These two controllers would evict the pods of nodes that send no heartbeat.
    "kube-controller-manager": [
        "--controllers=*,-node-lifecycle-controller,-pod-garbage-collector-controller",
        *_HIGH_QPS_FLAGS,
    ],
    "kube-scheduler": _HIGH_QPS_FLAGS,
}
_port_reservations: list[socket.socket] = []


class LoopbackControlPlane(ControlPlane):
    def __init__(self, directory: Path) -> None:
        super().__init__(
            directory, "127.0.0.1", DaemonManager(directory / "logs"), port=reserve_free_port()
        )

    def spawn(self, name: str, *arguments: CommandArg) -> None:
        extra_flags = [flag for flag in _DAEMON_FLAGS.get(name, []) if flag not in arguments]
        super().spawn(name, *arguments, *extra_flags)


def reserve_free_port() -> int:
    """Reserve a free TCP port until this process exits.

    The port is below the ephemeral range, so no outgoing connection takes it while its server is
    down. An abstract Unix socket named after it excludes other callers.
    """
    first_ephemeral_port = int(
        Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()[0]
    )
    for port in range(first_ephemeral_port - 1, 1024, -1):
        reservation = socket.socket(socket.AF_UNIX)
        try:
            reservation.bind(f"\0llmservice-port-{port}")
            with socket.socket() as probe:
                probe.bind(("", port))
        except OSError:
            reservation.close()
        else:
            _port_reservations.append(reservation)
            return port
    raise SetupError(f"no port below {first_ephemeral_port} is free")
