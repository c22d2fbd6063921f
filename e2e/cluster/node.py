"""Configures, starts and removes one node of the process-based cluster."""

import hashlib
import json
import sys
from dataclasses import dataclass
from pathlib import Path

from e2e.cluster.network import CONTROL_PLANE_ADDRESS, NODE_CIDR, POD_CIDR, ClusterNetwork, NodeHost
from llm_operator.kube.kinds import KubeObject
from tests.support.control_plane import SERVICE_CIDR, ControlPlane
from tests.support.shell import CommandArg, run_command, wait_for

CGROUP_ROOT = Path("/sys/fs/cgroup")
CNI_PLUGIN_DIRECTORY = Path("/usr/lib/cni")
SANDBOX_IMAGE = "localhost/llmservice/sandbox:1"


@dataclass(frozen=True)
class ProcessNode:
    host: NodeHost
    control_plane: ControlPlane

    @property
    def directory(self) -> Path:
        return self.control_plane.directory / self.host.name

    @property
    def _cgroup_name(self) -> str:
        return f"llmservice-{hashlib.sha256(bytes(self.directory)).hexdigest()[:8]}"

    def start(self, network: ClusterNetwork) -> None:
        for name in ("lib", "log", "cni"):
            (self.directory / name).mkdir(parents=True)
        (self.directory / "containerd.toml").write_text(self._build_containerd_config())
        (self.directory / "cni/pods.conflist").write_text(json.dumps(self._build_cni_config()))
        (self.directory / "kubelet.json").write_text(json.dumps(self._build_kubelet_config()))
        self._create_cgroups()
        self.control_plane.daemons.start(
            self.host.name,
            *network.build_nsenter_prefix(self.host.name),
            *("unshare", "--mount", "--uts", "--pid", "--mount-proc", "--fork", "--kill-child"),
            *(sys.executable, "-m", "e2e.cluster.node_init", self.directory, self.host.address),
            self.control_plane.kubeconfig,
        )

    def wait_until_ready(self) -> None:
        def is_schedulable() -> bool:
            kubectl = self.control_plane.build_command("kubectl")
            node = json.loads(run_command(*kubectl, "get", "node", self.host.name, "--output=json"))
            conditions = {
                condition["type"]: condition["status"] for condition in node["status"]["conditions"]
            }
            return conditions["Ready"] == "True" and not node["spec"].get("taints")

        wait_for(f"{self.host.name} (see {self.directory / 'log'})", is_schedulable)

    def create_local_volume(self) -> KubeObject:
        """Create a directory on the node and return a PersistentVolume for it.

        The cluster has no dynamic provisioner.
        """
        (self.directory / "lib/volume").mkdir()
        hostname_match = {
            "key": "kubernetes.io/hostname",
            "operator": "In",
            "values": [self.host.name],
        }
        spec = {
            "capacity": {"storage": "10Gi"},
            "accessModes": ["ReadWriteOnce"],
            "local": {"path": "/var/lib/volume"},
            "nodeAffinity": {
                "required": {"nodeSelectorTerms": [{"matchExpressions": [hostname_match]}]}
            },
        }
        metadata = {"name": self.host.name}
        return {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": metadata, "spec": spec}

    def build_ctr_command(self) -> list[CommandArg]:
        """Return the `ctr` command for the node's k8s.io containerd namespace."""
        init_pid = self.control_plane.daemons.get_pid(self.host.name)
        socket = f"/proc/{init_pid}/root/run/containerd/containerd.sock"
        return ["ctr", f"--address={socket}", "--namespace=k8s.io"]

    def remove_cgroups(self) -> None:
        """Remove the node's cgroups once its pods exit. Its init process must already be dead."""

        def try_remove() -> bool:
            root_cgroups = CGROUP_ROOT.glob(f"*/{self._cgroup_name}")
            try:
                cgroups = {child.resolve() for root in root_cgroups for child in root.glob("**/")}
                for cgroup in sorted(cgroups, reverse=True):  # children before their parents
                    cgroup.rmdir()
            except OSError:
                return False
            return True

        wait_for(f"the pods of {self.host.name} to exit", try_remove)

    def _create_cgroups(self) -> None:
        for hierarchy in CGROUP_ROOT.glob("*/"):
            (hierarchy / self._cgroup_name).mkdir(exist_ok=True)
        for name in ("cpuset.cpus", "cpuset.mems"):  # both are empty in a new cpuset
            root_value = (CGROUP_ROOT / "cpuset" / name).read_text()
            (CGROUP_ROOT / "cpuset" / self._cgroup_name / name).write_text(root_value)

    def _build_containerd_config(self) -> str:
        cri = 'plugins."io.containerd.grpc.v1.cri"'
        settings = {
            "version": 2,
            "disabled_plugins": ["io.containerd.internal.v1.opt"],  # it would write to /opt
            f"{cri}.sandbox_image": SANDBOX_IMAGE,
            f"{cri}.restrict_oom_score_adj": True,  # lowering a score needs CAP_SYS_RESOURCE
            f"{cri}.cni.bin_dir": str(CNI_PLUGIN_DIRECTORY),
            f"{cri}.cni.conf_dir": str(self.directory / "cni"),
        }
        return "".join(f"{name} = {json.dumps(value)}\n" for name, value in settings.items())

    def _build_cni_config(self) -> dict[str, object]:
        routes = [{"dst": cidr} for cidr in (POD_CIDR, SERVICE_CIDR, NODE_CIDR)]
        bridge = {
            "type": "bridge",
            "isGateway": True,
            "hairpinMode": True,
            "ipam": {"type": "host-local", "subnet": self.host.pod_cidr, "routes": routes},
        }
        return {"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]}

    def _build_kubelet_config(self) -> dict[str, object]:
        return {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "authentication": {"x509": {"clientCAFile": str(self.control_plane.ca_certificate)}},
            "clusterDNS": [CONTROL_PLANE_ADDRESS],
            "clusterDomain": "cluster.local",
            "resolvConf": "",
            "cgroupRoot": f"/{self._cgroup_name}",
            "volumePluginDir": "/var/lib/kubelet/volume-plugins",
            # The kubelet must not manage the host's swap, OOM scores or disk.
            "failSwapOn": False,
            "oomScoreAdj": 0,
            "imageGCHighThresholdPercent": 100,
            "evictionHard": {"memory.available": "100Mi"},
        }
