"""A local cluster on kind (Kubernetes in Docker)."""

import json
import shutil
from collections.abc import Mapping

from e2e.cluster.base import NODE_PORT, LocalCluster, listen_on_loopback
from tests.support.binaries import KUBERNETES_VERSION, ensure_binary
from tests.support.control_plane import build_client_command
from tests.support.paths import (
    CLUSTER_DIRECTORY,
    MODELS_DIRECTORY,
    NFS_MOUNT_SCRIPT,
    NODE_MODELS_PATH,
)
from tests.support.shell import CommandArg, is_command_successful, run_command, wait_for

_CLUSTER_NAME_FLAG = "--name=llmservice"
_CONTROL_PLANE_NODE = "llmservice-control-plane"
_KUBECONFIG = CLUSTER_DIRECTORY / "kind.kubeconfig"


class KindCluster(LocalCluster):
    description = "kind"
    image_builder = "docker"

    def find_missing_prerequisite(self) -> str | None:
        return None if is_command_successful("docker", "info") else "Docker is not available"

    def list_nodes(self) -> list[str]:
        if not _KUBECONFIG.exists() or not is_command_successful(
            *self.build_command("kubectl"), "get", "nodes"
        ):
            return []
        return run_command(ensure_binary("kind"), "get", "nodes", _CLUSTER_NAME_FLAG).split()

    def start(self, node_count: int) -> None:
        CLUSTER_DIRECTORY.mkdir(parents=True, exist_ok=True)
        _KUBECONFIG.touch(mode=0o600)
        mounts = [
            {"hostPath": str(source), "containerPath": target, "readOnly": True}
            for source, target in (
                (MODELS_DIRECTORY, NODE_MODELS_PATH),
                (NFS_MOUNT_SCRIPT, "/usr/sbin/mount.nfs"),
            )
        ]
        # A cluster of this name may remain after .cache was deleted.
        self._run_kind("delete")
        with listen_on_loopback() as listener:
            address, port = listener.getsockname()
        ports = [{"containerPort": NODE_PORT, "listenAddress": address, "hostPort": port}]
        control_plane_node = {
            "role": "control-plane",
            "extraMounts": mounts,
            "extraPortMappings": ports,
        }
        config = {
            "apiVersion": "kind.x-k8s.io/v1alpha4",
            "kind": "Cluster",
            "nodes": [
                control_plane_node,
                *[{"role": "worker", "extraMounts": mounts}] * (node_count - 1),
            ],
        }
        image = f"--image=kindest/node:v{KUBERNETES_VERSION}"
        self._run_kind("create", image, "--config=-", "--wait=5m", stdin=json.dumps(config))
        if node_count > 1:  # kind removes this taint only in a single-node cluster
            taint = "node-role.kubernetes.io/control-plane"
            run_command(
                *self.build_command("kubectl"), "taint", "nodes", f"--selector={taint}", f"{taint}-"
            )

    def get_local_port(self) -> int:
        address = run_command("docker", "port", _CONTROL_PLANE_NODE, f"{NODE_PORT}/tcp")
        return int(address.rpartition(":")[2])

    def build_ctr_command(self, node: str) -> list[CommandArg]:
        return ["docker", "exec", node, "ctr", "--namespace=k8s.io"]

    def restart_api_server(self) -> None:
        crictl = ("docker", "exec", _CONTROL_PLANE_NODE, "crictl")
        container = run_command(*crictl, "ps", "--quiet", "--name=kube-apiserver").strip()
        run_command(*crictl, "stop", "--timeout=0", container)  # the kubelet restarts it
        wait_for(
            "the API server",
            lambda: run_command(*self.build_command("kubectl"), "get", "--raw=/readyz"),
        )

    def remove(self) -> None:
        if _KUBECONFIG.exists():
            self._run_kind("delete")
            shutil.rmtree(CLUSTER_DIRECTORY)

    def build_command(self, name: str) -> list[CommandArg]:
        return build_client_command(name, _KUBECONFIG)

    def load_images(self, images: Mapping[str, str]) -> None:
        for image, name in images.items():
            run_command("docker", "tag", image, name)
        try:  # in one call, so that shared layers are copied once
            run_command(
                ensure_binary("kind"), "load", "docker-image", _CLUSTER_NAME_FLAG, *images.values()
            )
        finally:
            run_command("docker", "rmi", *images.values())  # removes only the added tags

    def _run_kind(self, verb: str, *arguments: str, stdin: str = "") -> None:
        cluster = ["cluster", _CLUSTER_NAME_FLAG, f"--kubeconfig={_KUBECONFIG}"]
        run_command(ensure_binary("kind"), verb, *cluster, *arguments, stdin=stdin)
