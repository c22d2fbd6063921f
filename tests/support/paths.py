"""Repository paths. All downloaded and generated files are under .cache."""

from pathlib import Path

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]
CHART_DIRECTORY = REPOSITORY_ROOT / "charts/llmservice"
EXAMPLE_MANIFEST = REPOSITORY_ROOT / "examples/smollm.yaml"
POD_PROGRAMS_DIRECTORY = REPOSITORY_ROOT / "e2e/pods"
NFS_MOUNT_SCRIPT = REPOSITORY_ROOT / "e2e/cluster/sbin/mount.nfs"

CACHE_DIRECTORY = REPOSITORY_ROOT / ".cache"
CLUSTER_DIRECTORY = CACHE_DIRECTORY / "cluster"
IMAGE_ARCHIVE = CACHE_DIRECTORY / "images"
MODELS_DIRECTORY = CACHE_DIRECTORY / "models"

NODE_MODELS_PATH = "/var/lib/models"
