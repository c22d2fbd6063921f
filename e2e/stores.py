"""A real S3 server and a real OCI registry in a pod, since pods cannot reach the host."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from llm_operator.kube.kinds import POD, KubeObject
from tests.support import store_servers
from tests.support.binaries import ensure_binary
from tests.support.kubectl import Kubectl
from tests.support.paths import MODELS_DIRECTORY, NODE_MODELS_PATH
from tests.support.shell import run_command, wait_for

_NAME = "stores"
_BUCKET, _MODEL_NAME = "models", "chat"
_S3_PORT, _REGISTRY_PORT = 8333, 5000
_UPLOAD_SCRIPT = """
import pathlib, sys, botocore.session
bucket, *paths = sys.argv[1:]
client = botocore.session.Session().create_client("s3")
if not client.list_buckets()["Buckets"]:
    client.create_bucket(Bucket=bucket)
for path in paths:
    client.put_object(Bucket=bucket, Key=path, Body=pathlib.Path(path).read_bytes())
"""


@dataclass(frozen=True)
class StoreServers:
    kubectl: Kubectl
    address: str
    model_directory: Path
    """A small model on the host. The methods below upload its files."""

    def upload_objects(self, *paths: Path) -> KubeObject:
        """Upload `paths`, or all of the model's files, and return the model's `spec.model`."""
        root = self.model_directory.parent
        keys = (str(path.relative_to(root)) for path in paths or self.model_directory.iterdir())
        command = ("python", "-c", _UPLOAD_SCRIPT, _BUCKET, *keys)
        wait_for("the upload", lambda: self._run_in_pod(*command) or True)
        self.kubectl.apply_secret("s3", store_servers.S3_CREDENTIALS)
        endpoint = f"http://{self.address}:{_S3_PORT}"
        s3 = {"bucket": _BUCKET, "endpoint": endpoint, "secretName": "s3"}
        return {"s3": s3, "path": _MODEL_NAME}

    def push_artifact(self) -> KubeObject:
        """Push every file with ORAS, and return the `spec.model` that reads them."""
        host = f"{self.address}:{_REGISTRY_PORT}"
        reference = f"{host}/{_MODEL_NAME}:v1"
        self._run_in_pod(
            *("./oras", "push", "--plain-http", f"--username={store_servers.REGISTRY_USER}"),
            *(f"--password={store_servers.REGISTRY_PASSWORD}", reference),
            *(f"{_MODEL_NAME}/{path.name}" for path in self.model_directory.iterdir()),
        )
        config = store_servers.build_docker_config(host)
        self.kubectl.apply_secret("registry", {".dockerconfigjson": config})
        oci = {"reference": reference, "secretName": "registry", "plainHttp": True}
        return {"oci": oci, "path": _MODEL_NAME}

    def _run_in_pod(self, *command: str) -> str:
        run_command("chmod", "-R", "a+rX", self.model_directory)
        return self.kubectl("exec", _NAME, "--container=s3", "--", *command)


@contextmanager
def start_store_servers(kubectl: Kubectl, image: str) -> Iterator[StoreServers]:
    # MODELS_DIRECTORY is the only host directory that every node mounts.
    directory = MODELS_DIRECTORY / f"{kubectl.namespace}-{_NAME}"
    model_directory = store_servers.write_small_model(directory / _MODEL_NAME)
    try:
        binaries = map(ensure_binary, ("weed", "oras"))
        for binary in (*binaries, store_servers.find_registry_binary()):
            shutil.copy(binary, directory)
        store_servers.write_server_configs(directory)
        config = store_servers.build_registry_config("/tmp/registry", f":{_REGISTRY_PORT}")
        (directory / "registry.json").write_text(config)
        run_command("chmod", "-R", "a+rX", directory)
        kubectl.create(_build_pod(image, directory.name))
        kubectl("wait", f"pod/{_NAME}", "--for=condition=Ready", "--timeout=5m")
        yield StoreServers(kubectl, kubectl.get("pod", _NAME)["status"]["podIP"], model_directory)
    finally:
        kubectl("delete", "pod", _NAME, "--ignore-not-found")
        shutil.rmtree(directory)


def _build_pod(image: str, directory: str) -> KubeObject:
    variables = store_servers.S3_CREDENTIALS | {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{_S3_PORT}",
    }

    def build_container(name: str, port: int, *command: str) -> KubeObject:
        return {
            "name": name,
            "image": image,
            "workingDir": f"/{_NAME}",
            "command": command,
            "env": [{"name": key, "value": value} for key, value in variables.items()],
            "volumeMounts": [{"name": _NAME, "mountPath": f"/{_NAME}", "readOnly": True}],
            "readinessProbe": {"tcpSocket": {"port": port}, "periodSeconds": 1},
            "resources": {"requests": {"cpu": "20m"}},
        }

    s3_ports = range(_S3_PORT, _S3_PORT + store_servers.S3_PORT_COUNT)
    s3_arguments = store_servers.build_s3_arguments("/tmp", "0.0.0.0", s3_ports)
    containers = [
        build_container("s3", _S3_PORT, "./weed", *s3_arguments),
        build_container("oci", _REGISTRY_PORT, "./docker-registry", "serve", "registry.json"),
    ]
    volume = {"name": _NAME, "hostPath": {"path": f"{NODE_MODELS_PATH}/{directory}"}}
    spec = {"containers": containers, "volumes": [volume], "terminationGracePeriodSeconds": 1}
    return {**POD.type_meta, "metadata": {"name": _NAME}, "spec": spec}
