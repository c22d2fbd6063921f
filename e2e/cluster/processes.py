"""Kubernetes as plain processes, for a machine with root access but no Docker."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from e2e.cluster import buildah
from e2e.cluster.base import NODE_PORT, LocalCluster, listen_on_loopback
from e2e.cluster.network import (
    CONTROL_PLANE_ADDRESS,
    CONTROL_PLANE_NAMESPACE,
    ClusterNetwork,
    NodeHost,
)
from e2e.cluster.node import CGROUP_ROOT, CNI_PLUGIN_DIRECTORY, ProcessNode
from tests.support.binaries import ensure_binary
from tests.support.control_plane import ControlPlane
from tests.support.daemons import DaemonManager
from tests.support.kubectl import Kubectl
from tests.support.paths import CLUSTER_DIRECTORY, IMAGE_ARCHIVE
from tests.support.shell import CommandArg, is_command_successful, run_command

_DEBIAN_PACKAGES = {
    "buildah": "buildah",
    "catatonit": "catatonit",
    "conntrack": "conntrack",
    "containerd": "containerd",
    "ip": "iproute2",
    "iptables": "iptables",
    "mmdebstrap": "mmdebstrap",
    "runc": "runc",
    "skopeo": "skopeo",
    str(CNI_PLUGIN_DIRECTORY / "bridge"): "containernetworking-plugins",
}
_NODE_PRIVATE_PATHS = ("/run", "/var/lib", "/var/log")


class ProcessCluster(LocalCluster):
    description = "plain processes"
    image_builder = "buildah"

    def __init__(self) -> None:
        self._daemons = DaemonManager(CLUSTER_DIRECTORY / "logs")
        # Managed separately, because the cluster is healthy without the proxy.
        self._proxy_daemons = DaemonManager(CLUSTER_DIRECTORY / "relay")
        self._network = ClusterNetwork(self._daemons)
        self._control_plane = ControlPlane(
            CLUSTER_DIRECTORY,
            CONTROL_PLANE_ADDRESS,
            self._daemons,
            command_prefix=self._network.build_nsenter_prefix(CONTROL_PLANE_NAMESPACE),
        )

    def find_missing_prerequisite(self) -> str | None:
        prerequisites = {
            "root": os.geteuid() == 0,
            "cgroup v1": (CGROUP_ROOT / "cpuset").is_dir(),
            "Debian's packages": not _find_missing_packages() or shutil.which("apt-get"),
            "permission to create namespaces": is_command_successful(
                "unshare", "--net", "--mount", "true"
            ),
            f"a clone outside {', '.join(_NODE_PRIVATE_PATHS)}": not any(
                map(CLUSTER_DIRECTORY.is_relative_to, _NODE_PRIVATE_PATHS)
            ),
        }
        unmet = [prerequisite for prerequisite, is_met in prerequisites.items() if not is_met]
        return f"requires {' and '.join(unmet)}" if unmet else None

    def list_nodes(self) -> list[str]:
        is_up = (CLUSTER_DIRECTORY / "started").exists() and self._daemons.are_all_running()
        return [node.host.name for node in self._get_nodes()] if is_up else []

    def start(self, node_count: int) -> None:
        if missing := _find_missing_packages():
            run_command("apt-get", "update")
            install_command = ("apt-get", "install", "--yes", "--no-install-recommends", *missing)
            run_command("env", "DEBIAN_FRONTEND=noninteractive", *install_command)
        ensure_binary("kubelet")  # install it now: nodes have no network access

        hosts = [NodeHost(number) for number in range(1, node_count + 1)]
        self._network.create(hosts)
        self._control_plane.start()
        self._start_dns()
        for host in hosts:
            ProcessNode(host, self._control_plane).start(self._network)
        for node in self._get_nodes():
            node.wait_until_ready()
        Kubectl(self.build_command("kubectl")).apply(self._get_nodes()[0].create_local_volume())
        sandbox = buildah.ensure_sandbox_image()
        self.load_images({sandbox: sandbox})
        (CLUSTER_DIRECTORY / "started").touch()

    def get_local_port(self) -> int:
        port_file = self._proxy_daemons.directory / "port"
        if not self._proxy_daemons.are_all_running():
            node = NodeHost(1)
            command = (sys.executable, "-m", "e2e.cluster.tcp_proxy", node.address, str(NODE_PORT))
            with listen_on_loopback() as listener:
                self._proxy_daemons.start(
                    "relay",
                    *self._network.build_nsenter_prefix(CONTROL_PLANE_NAMESPACE),
                    *command,
                    stdin=listener,
                )
                port_file.write_text(str(listener.getsockname()[1]))
        return int(port_file.read_text())

    def build_ctr_command(self, node: str) -> list[CommandArg]:
        return next(
            candidate for candidate in self._get_nodes() if candidate.host.name == node
        ).build_ctr_command()

    def restart_api_server(self) -> None:
        self._control_plane.restart_api_server()

    def remove(self) -> None:
        if self._daemons.directory.exists():
            self._proxy_daemons.stop_all()
            self._daemons.stop_all()
            for node in self._get_nodes():
                node.remove_cgroups()
            self._run_on_each_node(lambda node: _remove_directory(node.directory))
            _remove_directory(CLUSTER_DIRECTORY)

    def build_command(self, name: str) -> list[CommandArg]:
        return self._control_plane.build_command(name)

    def build_images(self, *arguments: str) -> None:
        base = f"BASE_IMAGE={buildah.ensure_base_image()}"
        super().build_images("push", f"ARCHIVE={IMAGE_ARCHIVE}", base, *arguments)
        buildah.prune_replaced_images()

    def load_images(self, images: Mapping[str, str]) -> None:
        self._run_on_each_node(lambda node: _import_images(node, images))

    def _run_on_each_node(self, action: Callable[[ProcessNode], None]) -> None:
        with ThreadPoolExecutor() as executor:
            list(executor.map(action, self._get_nodes()))

    def _get_nodes(self) -> list[ProcessNode]:
        count = len(list(CLUSTER_DIRECTORY.glob("node-*")))
        return [
            ProcessNode(NodeHost(number), self._control_plane) for number in range(1, count + 1)
        ]

    def _start_dns(self) -> None:
        kubeconfig = json.dumps(str(self._control_plane.kubeconfig))
        zone = f". {{\n  kubernetes cluster.local {{\n    kubeconfig {kubeconfig} local\n  }}\n}}\n"
        (CLUSTER_DIRECTORY / "Corefile").write_text(zone)
        self._control_plane.spawn("coredns")


def _find_missing_packages() -> list[str]:
    return [package for command, package in _DEBIAN_PACKAGES.items() if not shutil.which(command)]


def _remove_directory(directory: Path) -> None:
    run_command("rm", "--recursive", "--force", "--one-file-system", directory)


def _import_images(node: ProcessNode, images: Mapping[str, str]) -> None:
    for image, name in images.items():
        if name in _list_ctr_resources(node, "images"):
            continue
        with (
            buildah.prepare_tar_command(
                image, name, existing_digests=_list_ctr_resources(node, "content")
            ) as command,
            subprocess.Popen(command, stdout=subprocess.PIPE) as tar,
        ):
            run_command(*node.build_ctr_command(), "images", "import", "-", stdin=tar.stdout or "")


def _list_ctr_resources(node: ProcessNode, resource_type: str) -> list[str]:
    return run_command(*node.build_ctr_command(), resource_type, "list", "--quiet").split()
