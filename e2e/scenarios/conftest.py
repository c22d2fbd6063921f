"""The scenarios use the two nodes that `python -m e2e up --nodes 2` leaves running."""

import fcntl
import shutil
import time
from contextlib import contextmanager
from functools import cache, partial

import pytest

from e2e.clients import start_client_pod
from e2e.install import NAMESPACE, choose_cluster, get_installed_image
from tests.support import llmservices
from tests.support.kubectl import Kubectl
from tests.support.paths import CLUSTER_DIRECTORY, MODELS_DIRECTORY, POD_PROGRAMS_DIRECTORY
from tests.support.shell import run_command


@pytest.fixture(scope="session")
def cluster():
    cluster = choose_cluster()
    if len(cluster.list_nodes()) != 2:
        pytest.exit("the local cluster is not running with two nodes; use `make e2e`", returncode=1)
    return cluster


@pytest.fixture(scope="session")
def get_image(cluster):
    """Return a function that maps an image's name to its installed reference."""
    return cache(partial(get_installed_image, cluster))


@contextmanager
def create_test_namespace(cluster):
    """Yield kubectl in a new namespace. Print its objects on exit, for failure reports."""
    kubectl = Kubectl(cluster.build_command("kubectl")).create_namespace()
    yield kubectl
    print(kubectl("get", "llmpool,llm,pods,events", "--output=wide"))
    kubectl.delete_namespace()


@pytest.fixture
def kubectl(cluster):
    with create_test_namespace(cluster) as kubectl:
        yield kubectl


@pytest.fixture
def client(kubectl, get_image):
    with start_client_pod(kubectl, get_image("angel-vllm-cpu")) as client:
        yield client


@pytest.fixture(scope="module")
def shared_kubectl(cluster):
    """kubectl in a namespace that a module's scenarios share, to start a real engine once."""
    with create_test_namespace(cluster) as kubectl:
        yield kubectl


@pytest.fixture(scope="module")
def shared_client(shared_kubectl, get_image):
    with start_client_pod(shared_kubectl, get_image("angel-vllm-cpu")) as client:
        yield client


@pytest.fixture
def system_kubectl(cluster):
    """kubectl in the operator's namespace."""
    return Kubectl(cluster.build_command("kubectl"), NAMESPACE)


@pytest.fixture
def example():
    return llmservices.load_example()


@pytest.fixture
def rotate_keys():
    """Return a function that updates a Secret and annotates the pods.

    The kubelet refreshes a mounted Secret within a minute, or immediately when the pod changes.
    """

    def rotate(kubectl, secret, keys):
        kubectl.apply_secret(secret, keys)
        kubectl("annotate", "pods", "--all", "--overwrite", f"keys-rotated-at={time.time()}")

    return rotate


@pytest.fixture
def model_directory(kubectl, example):
    """A per-scenario copy of the example's model, with the fake runtime, visible on every node."""
    directory = MODELS_DIRECTORY / kubectl.namespace / "chat"
    directory.mkdir(parents=True)
    for path in (MODELS_DIRECTORY / example["spec"]["model"]["path"]).glob("[!.]*"):
        (directory / path.name).hardlink_to(path)
    shutil.copy(POD_PROGRAMS_DIRECTORY / "fake_runtime.py", directory / "run")
    run_command("chmod", "-R", "a+rX", directory.parent)
    yield directory
    shutil.rmtree(directory.parent)


@pytest.fixture
def apply_fake_service(kubectl, example, model_directory, get_image):
    """Return a function that applies an LLMService whose command is the fake runtime."""

    def apply(name, variables=None, /, **spec_overrides):
        spec = {
            "model": example["spec"]["model"]
            | {"path": str(model_directory.relative_to(MODELS_DIRECTORY))},
            "command": ["/data/model/run"],
            "env": [{"name": key, "value": value} for key, value in (variables or {}).items()],
            "resources": {"requests": {"cpu": "50m", "memory": "32Mi"}},
            "preflight": False,
        }
        if "gpu" in spec_overrides:  # the GPU image is not on the nodes
            spec["image"] = get_image("angel-vllm-cpu")
        kubectl.apply(example | {"metadata": {"name": name}, "spec": spec | spec_overrides})

    return apply


@pytest.fixture
def advertise_gpus(cluster, kubectl):
    """Return a function that adds fake GPUs to the second node. A lock serializes its users."""
    node = cluster.list_nodes()[-1]

    def advertise(product, count):
        kubectl.patch("node", node, {"metadata": {"labels": {"nvidia.com/gpu.product": product}}})
        gpus = {"nvidia.com/gpu": count and str(count)}
        status = {"capacity": gpus, "allocatable": gpus}
        kubectl.patch("node", node, {"status": status}, "--subresource=status")
        return node

    with (CLUSTER_DIRECTORY / "gpus.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield advertise
        print(kubectl("get", "llm,pods,events", "--output=wide"))
        kubectl.delete_namespace()
        advertise(None, None)
