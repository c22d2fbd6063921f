"""The cluster interface that the demo and the e2e scenarios use."""

import shlex
import socket
from abc import ABC, abstractmethod
from collections.abc import Mapping

from llm_operator.kube.kinds import KubeObject
from tests.support.paths import CLUSTER_DIRECTORY, REPOSITORY_ROOT
from tests.support.shell import CommandArg, run_command

NODE_PORT = 30500

_DEFAULT_LOCAL_PORT = 8500


def listen_on_loopback() -> socket.socket:
    """Listen on the default local port, or on any free port if it is in use."""
    try:
        return socket.create_server(("127.0.0.1", _DEFAULT_LOCAL_PORT))
    except OSError:
        return socket.create_server(("127.0.0.1", 0))


class LocalCluster(ABC):
    description: str
    image_builder: str

    @abstractmethod
    def find_missing_prerequisite(self) -> str | None:
        """Return why this machine cannot run the cluster, or None if it can."""

    @abstractmethod
    def list_nodes(self) -> list[str]:
        """Return the names of the schedulable nodes: empty if the cluster is not running."""

    @abstractmethod
    def start(self, node_count: int) -> None:
        """Create a cluster of `node_count` nodes.

        Every node has the models at `NODE_MODELS_PATH`, and `NFS_MOUNT_SCRIPT`. One
        PersistentVolumeClaim without a storage class can be bound.
        """

    @abstractmethod
    def get_local_port(self) -> int:
        """Return the loopback port that is forwarded to `NODE_PORT` on the nodes."""

    @abstractmethod
    def restart_api_server(self) -> None:
        """Kill the API server, and wait until its replacement is ready."""

    @abstractmethod
    def remove(self) -> None:
        """Delete the cluster and its files, even after a partial start."""

    @abstractmethod
    def build_command(self, name: str) -> list[CommandArg]:
        """Return the command that runs kubectl, helm or llmservice as cluster administrator."""

    @abstractmethod
    def load_images(self, images: Mapping[str, str]) -> None:
        """Load each key of `images` onto every node, tagged with its value."""

    @abstractmethod
    def build_ctr_command(self, node: str) -> list[CommandArg]:
        """Return the `ctr` command for the k8s.io containerd namespace on `node`."""

    def kill_container(self, pod: KubeObject) -> None:
        """Send SIGKILL to the pod's first container, bypassing graceful termination."""
        container = pod["status"]["containerStatuses"][0]["containerID"].rpartition("/")[2]
        run_command(
            *self.build_ctr_command(pod["spec"]["nodeName"]),
            "tasks",
            "kill",
            "--signal=KILL",
            container,
        )

    def build_images(self, *arguments: str) -> None:
        run_command(
            "make", "-C", REPOSITORY_ROOT, "images", f"BUILDER={self.image_builder}", *arguments
        )

    def get_image_id(self, image: str) -> str:
        return run_command(self.image_builder, "images", "--quiet", "--no-trunc", image).strip()

    def write_wrapper_scripts(self) -> None:
        """Write scripts that run kubectl, helm and llmservice against this cluster."""
        (CLUSTER_DIRECTORY / "bin").mkdir(exist_ok=True)
        for name in ("kubectl", "helm", "llmservice"):
            script = CLUSTER_DIRECTORY / "bin" / name
            script.write_text(
                f'#!/bin/sh\nexec {shlex.join(map(str, self.build_command(name)))} "$@"\n'
            )
            script.chmod(0o755)
