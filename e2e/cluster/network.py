"""A network namespace for the control plane and one for each node, joined by a bridge.

None is linked to the host network, so the cluster is isolated in both directions. A `sleep`
process holds each namespace open.
"""

from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.support.control_plane import SERVICE_CIDR
from tests.support.daemons import DaemonManager
from tests.support.shell import CommandArg, run_command, wait_for

CONTROL_PLANE_NAMESPACE = "control"
CONTROL_PLANE_ADDRESS = "10.200.0.1"
NODE_CIDR = "10.200.0.0/24"
POD_CIDR = "10.244.0.0/16"
MAX_NODES = 16


@dataclass(frozen=True)
class NodeHost:
    number: int

    @property
    def name(self) -> str:
        return f"node-{self.number}"

    @property
    def address(self) -> str:
        return f"10.200.0.{1 + self.number}"

    @property
    def pod_cidr(self) -> str:
        return f"10.244.{self.number}.0/24"

    @property
    def route_command(self) -> str:
        return f"route add {self.pod_cidr} via {self.address}"


@dataclass(frozen=True)
class ClusterNetwork:
    daemons: DaemonManager

    def create(self, hosts: list[NodeHost]) -> None:
        self._add_namespace(CONTROL_PLANE_NAMESPACE)
        self._run_ip_commands(
            CONTROL_PLANE_NAMESPACE,
            "link add nodes up type bridge",
            f"address add {CONTROL_PLANE_ADDRESS}/24 dev nodes",
            *(host.route_command for host in hosts),
        )
        for host in hosts:
            holder_pid = self._add_namespace(host.name)
            self._run_ip_commands(
                CONTROL_PLANE_NAMESPACE,
                f"link add {host.name} master nodes up type veth peer name eth0 netns {holder_pid}",
            )
            self._run_ip_commands(
                host.name,
                "link set eth0 up",
                f"address add {host.address}/24 dev eth0",
                f"route add {SERVICE_CIDR} dev eth0",  # kube-proxy rewrites only routable packets
                *(other.route_command for other in hosts if other != host),
            )
            run_command(
                *self.build_nsenter_prefix(host.name),
                "tee",
                "/proc/sys/net/ipv4/ip_forward",
                stdin="1",
            )

    def build_nsenter_prefix(self, name: str) -> list[CommandArg]:
        """Return the command prefix that enters the network namespace `name`."""
        return ["nsenter", f"--net={self._get_namespace_path(name)}"]

    def _get_namespace_path(self, name: str) -> Path:
        return self.daemons.directory / f"network-{name}.namespace"

    def _add_namespace(self, name: str) -> int:
        holder_pid = self.daemons.start(f"network-{name}", "unshare", "--net", "sleep", "infinity")
        # Until unshare execs sleep, the process may still be in the host's network namespace.
        wait_for(
            f"{name}'s network",
            lambda: psutil.Process(holder_pid).name() == "sleep",
            timeout_seconds=10,
        )
        self._get_namespace_path(name).symlink_to(f"/proc/{holder_pid}/ns/net")
        self._run_ip_commands(name, "link set lo up")
        return holder_pid

    def _run_ip_commands(self, name: str, *commands: str) -> None:
        run_command(
            *self.build_nsenter_prefix(name), "ip", "-batch", "-", stdin="\n".join(commands) + "\n"
        )
