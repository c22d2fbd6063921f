"""A node's init process (PID 1 in its own namespaces). Its exit kills all the node's processes."""

import os
import socket
import sys
from pathlib import Path

from e2e.cluster.network import POD_CIDR
from tests.support.binaries import ensure_binary
from tests.support.control_plane import format_flags
from tests.support.daemons import DaemonManager
from tests.support.paths import MODELS_DIRECTORY, NFS_MOUNT_SCRIPT, NODE_MODELS_PATH
from tests.support.shell import run_command, wait_for

# The kubelet writes these host-wide sysctls unless they already have these values.
_SYSCTLS = {
    "kernel/keys/root_maxbytes": 25_000_000,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
}


def main(directory: Path, address: str, kubeconfig: Path) -> None:
    if os.getpid() != 1:
        sys.exit(
            "node_init must be PID 1, or it would mount over host directories. Use `make demo`."
        )
    socket.sethostname(directory.name)
    _mount_private_directories(directory)

    daemons = DaemonManager(directory / "log")
    daemons.start("containerd", "containerd", *format_flags(config=directory / "containerd.toml"))
    wait_for("containerd", lambda: run_command("ctr", "version"))
    daemons.start(
        "kubelet",
        ensure_binary("kubelet"),
        *format_flags(config=directory / "kubelet.json", kubeconfig=kubeconfig, node_ip=address),
    )
    daemons.start(
        "kube-proxy",
        ensure_binary("kube-proxy"),
        *format_flags(kubeconfig=kubeconfig, cluster_cidr=POD_CIDR, bind_address=address),
        *format_flags(conntrack_max_per_core=0, oom_score_adj=0),  # leave the host's values alone
    )
    while True:  # reap orphaned processes
        os.wait()


def _mount_private_directories(directory: Path) -> None:
    run_command("mount", "--types=tmpfs", "tmpfs", "/run")
    run_command("mount", "--bind", directory / "lib", "/var/lib")
    run_command("mount", "--bind", directory / "log", "/var/log")
    Path(NODE_MODELS_PATH).mkdir()
    run_command("mount", "--bind", MODELS_DIRECTORY, NODE_MODELS_PATH)
    overlay_options = f"--options=lowerdir={NFS_MOUNT_SCRIPT.parent}:/usr/sbin"
    run_command("mount", "--types=overlay", overlay_options, "overlay", "/usr/sbin")
    for index, (setting, value) in enumerate(_SYSCTLS.items()):
        fake_sysctl = Path(f"/run/kernel-setting-{index}")
        fake_sysctl.write_text(str(value))
        run_command("mount", "--bind", fake_sysctl, f"/proc/sys/{setting}")
    run_command("mount", "--make-rshared", "/")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], Path(sys.argv[3]))
