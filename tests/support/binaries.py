"""Binaries that are installed from conda-forge or npm into .cache on first use."""

import os
import subprocess
from pathlib import Path

from scripts.conda_forge import install_package
from tests.support.paths import REPOSITORY_ROOT
from tests.support.shell import SetupError

KUBERNETES_VERSION = "1.34.3"

_BINARIES_BY_PACKAGE = {
    f"kubernetes-server={KUBERNETES_VERSION}": (
        "kube-apiserver",
        "kube-controller-manager",
        "kube-scheduler",
        "kube-proxy",
        "kubelet",
    ),
    f"kubernetes-client={KUBERNETES_VERSION}": ("kubectl",),
    "kubernetes-helm=4.2": ("helm",),
    "kubernetes-kind=0.31": ("kind",),
    "etcd>=3.4": ("etcd",),
    "coredns>=1.8": ("coredns",),
    "prometheus>=2.34": ("prometheus",),
    "traefik=3.7": ("traefik",),
    "otel-tui=0.7.1": ("otel-tui",),  # embeds the OpenTelemetry Collector
    "seaweedfs=4.18": ("weed",),
    "oras=1.2": ("oras",),
    "llama.cpp=9222": ("llama-server",),  # a peer in the benchmarks
    "nodejs=26": ("node", "npm"),
}
_NPM_PACKAGES = {"codex": "@openai/codex@0.182.0", "opencode": "opencode-ai@1.19.6"}


def ensure_binary(name: str) -> Path:
    """Return the path of the binary `name`, installing its package if necessary."""
    package = next(package for package, names in _BINARIES_BY_PACKAGE.items() if name in names)
    try:
        return install_package(package) / "bin" / name
    except Exception as error:  # rattler's errors have no common base
        raise SetupError(f"cannot install {package} from conda-forge: {error}") from error


def ensure_npm_binary(name: str) -> Path:
    """Return the path of the npm program `name`. It needs `ensure_binary("node")` in its PATH."""
    package = _NPM_PACKAGES[name]
    prefix = REPOSITORY_ROOT / ".cache/programs" / f"{name}-{package.rpartition('@')[2]}"
    if not (marker := prefix / "installed").exists():
        npm = ensure_binary("npm")
        result = subprocess.run(
            [npm, "install", "--no-audit", "--no-fund", f"--prefix={prefix}", package],
            env=os.environ | {"PATH": f"{npm.parent}{os.pathsep}{os.environ['PATH']}"},
            capture_output=True,
            text=True,
            check=False,
        )
        if result.returncode:
            raise SetupError(f"cannot install {package} from npm: {result.stderr}")
        marker.touch()
    return prefix / "node_modules/.bin" / name
