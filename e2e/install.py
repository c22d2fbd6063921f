"""Installs the working tree's code on a local cluster. Each step reuses its cached results."""

import hashlib
import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from urllib.request import ProxyHandler, build_opener

from huggingface_hub import snapshot_download
from huggingface_hub.utils.tqdm import disable_progress_bars
from rich.console import Console

from e2e.cluster.base import NODE_PORT, LocalCluster
from e2e.cluster.kind import KindCluster
from e2e.cluster.processes import ProcessCluster
from tests.support.kubectl import Kubectl
from tests.support.llmservices import METRICS_TOKEN, load_example
from tests.support.paths import CHART_DIRECTORY, MODELS_DIRECTORY
from tests.support.shell import SetupError, run_command, wait_for

CLUSTERS = (KindCluster(), ProcessCluster())
NAMESPACE = "llmservice"
OPERATOR_NAME = "llmservice-operator"
GATEWAY_NAME = "llmservice-gateway"
REGISTRY = "registry.test/llm"  # does not resolve, so the nodes run only preloaded images

_MODEL_ORGANIZATION = "HuggingFaceTB"
_IMAGES = ("operator", "angel-vllm-cpu", "angel-deepspeed-cpu")

console = Console(highlight=False, markup=False, soft_wrap=True)


class NoClusterError(SetupError):
    """This machine can run neither kind of cluster."""


@contextmanager
def report_step(description: str) -> Iterator[None]:
    start_time = time.monotonic()
    if not console.is_terminal:
        console.print(f"{description} ...")
    with console.status(description):
        yield
    console.print(f"✓ {description} ({time.monotonic() - start_time:.0f} s)")


def choose_cluster() -> LocalCluster:
    reasons = []
    for cluster in CLUSTERS:
        if not (reason := cluster.find_missing_prerequisite()):
            return cluster
        reasons.append(f"as {cluster.description} ({reason})")
    raise NoClusterError(f"Kubernetes cannot run here {' or '.join(reasons)}")


def remove_cluster() -> None:
    for cluster in CLUSTERS:
        cluster.remove()


def install(cluster: LocalCluster, node_count: int | None) -> str:
    """Start the cluster, build and load the images, install the chart, and return the image tag.

    If `node_count` is None, a running cluster of any size is reused.
    """
    with report_step("Downloading the model"):
        model_name = load_example()["spec"]["model"]["path"]
        download_model(f"{_MODEL_ORGANIZATION}/{model_name}")
    with report_step(f"Starting Kubernetes as {cluster.description}"):
        running_node_count = len(cluster.list_nodes())
        if not running_node_count or node_count not in (None, running_node_count):
            remove_cluster()
            cluster.start(node_count or 1)
        cluster.write_wrapper_scripts()
    with report_step("Building the images (minutes, the first time)"):
        cluster.build_images(f"IMAGES={' '.join(_IMAGES)}", f"REGISTRY={REGISTRY}", "TAG=dev")
    with report_step("Loading them into the cluster"):
        tag = _load_images(cluster)
    with report_step("Installing the chart"):
        values = (
            f"--set=registry={REGISTRY}",
            "--set=storage.nodeCache.minAvailablePercent=0",  # the host's disk may be nearly full
            f"--set-string=tag={tag},monitoring.token={METRICS_TOKEN}",
        )
        upgrade_chart(
            cluster, "--install", "--create-namespace", *values, "--set=gateway.enabled=true"
        )
    return tag


def get_installed_image(cluster: LocalCluster, name: str) -> str:
    release = ("llmservice", f"--namespace={NAMESPACE}", "--output=json")
    tag = json.loads(run_command(*cluster.build_command("helm"), "get", "values", *release))["tag"]
    return f"{REGISTRY}/{name}:{tag}"


def expose_playground(cluster: LocalCluster) -> str:
    """Expose the shared gateway on a loopback port, and return its URL once it responds."""
    system_kubectl = Kubectl(cluster.build_command("kubectl"), NAMESPACE)
    spec = {
        "type": "NodePort",
        "selector": system_kubectl.get("service", GATEWAY_NAME)["spec"]["selector"],
        "ports": [{"port": 80, "targetPort": "public", "nodePort": NODE_PORT}],
    }
    metadata = {"name": "playground"}
    system_kubectl.apply(
        {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec}
    )
    url = f"http://127.0.0.1:{cluster.get_local_port()}/"

    opener = build_opener(ProxyHandler({}))

    def is_reachable() -> bool:
        with suppress(OSError), opener.open(url, timeout=5):
            return True
        return False

    wait_for(f"the playground at {url}", is_reachable)
    return url


def get_operator_leader(system_kubectl: Kubectl) -> str:
    """Return the name of the pod that holds the operator's Lease, or an empty string."""
    holder: str = system_kubectl.get("lease", OPERATOR_NAME)["spec"].get("holderIdentity", "")
    return holder.partition("_")[0]


def upgrade_chart(cluster: LocalCluster, *flags: str) -> None:
    release = ("llmservice", CHART_DIRECTORY, f"--namespace={NAMESPACE}")
    run_command(*cluster.build_command("helm"), "upgrade", *release, "--wait", *flags)


def download_model(repository: str) -> str:
    """Download a model, and return its subdirectory of `MODELS_DIRECTORY`, which nodes mount."""
    name = repository.rpartition("/")[2]
    marker_file = MODELS_DIRECTORY / f".{name}.downloaded"
    if marker_file.exists():
        return name
    disable_progress_bars()
    try:
        snapshot_download(
            repository,
            local_dir=MODELS_DIRECTORY / name,
            allow_patterns=["*.json", "*.txt", "*.safetensors"],
            ignore_patterns=["*/*"],
        )
    except Exception as error:  # the hub's, the HTTP client's or the file system's
        raise SetupError(f"cannot download {repository}: {error}") from error
    run_command("chmod", "a+rX", MODELS_DIRECTORY)  # pods run as another user
    run_command("chmod", "-R", "a+rX", MODELS_DIRECTORY / name)
    marker_file.touch()
    return name


def _load_images(cluster: LocalCluster) -> str:
    """Load the images onto the nodes, and return their tag: a hash that changes with the code."""
    built_images = {name: f"{REGISTRY}/{name}:dev" for name in _IMAGES}
    image_ids = "".join(map(cluster.get_image_id, built_images.values()))
    tag = hashlib.sha256(image_ids.encode()).hexdigest()[:12]
    cluster.load_images({image: f"{REGISTRY}/{name}:{tag}" for name, image in built_images.items()})
    return tag
