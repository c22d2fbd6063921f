"""Commands and configuration for a real S3 server and OCI registry, and a model to upload."""

import json
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from benchmarks.model_shapes import CONFIGS, write_model
from tests.support.shell import SetupError

S3_CREDENTIALS = {"AWS_ACCESS_KEY_ID": "test-key-id", "AWS_SECRET_ACCESS_KEY": "test-secret-key"}
S3_PORT_COUNT = 8
REGISTRY_USER, REGISTRY_PASSWORD = "tester", "registry-password"

_PASSWORD_BCRYPT_HASH = "$2b$04$llmservicetestregistrOxJPuR70d6D1CqpBxI60qWKrmBUOvVeW"
_SMALL_SHAPE = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "vocab_size": 1000,
}


def write_small_model(directory: Path) -> Path:
    """Write a 3.6 MB model. Its tensors are random, so that a misplaced range is detected."""
    write_model(directory, CONFIGS["Llama-2-7B"] | _SMALL_SHAPE)
    (shard,) = directory.glob("*.safetensors")
    with shard.open("r+b") as file:
        file.seek(int.from_bytes(file.read(8), "little"), os.SEEK_CUR)
        file.write(os.urandom(shard.stat().st_size - file.tell()))
    return directory


def find_registry_binary() -> Path:
    if not (path := shutil.which("docker-registry")):
        raise SetupError("docker-registry is not installed; install Debian's package of that name")
    return Path(path)


def write_server_configs(directory: Path) -> None:
    """Write the files that the commands below read from their working directory."""
    key_id, secret_key = S3_CREDENTIALS.values()
    credentials = [{"accessKey": key_id, "secretKey": secret_key}]
    identities = [
        {"name": "tester", "credentials": credentials, "actions": ["Admin"]},
        {"name": "anonymous", "actions": ["Read:public", "List:public"]},
    ]
    (directory / "s3.json").write_text(json.dumps({"identities": identities}))
    (directory / "htpasswd").write_text(f"{REGISTRY_USER}:{_PASSWORD_BCRYPT_HASH}\n")


def build_s3_arguments(data_directory: str, address: str, ports: Sequence[int]) -> list[str]:
    """Return the arguments of `weed`. It serves S3 at `address`, on the first of `ports`."""
    port_flags = (
        f"-{server}.{name}"
        for server in ("s3", "master", "volume", "filer")
        for name in ("port", "port.grpc")
    )
    return [
        *("server", f"-dir={data_directory}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
        *("-s3", f"-s3.ip.bind={address}", "-s3.config=s3.json", "-s3.port.iceberg=0"),
        *("-master.telemetry=false", "-master.electionTimeout=100ms"),
        *("-master.volumeSizeLimitMB=1024", "-volume.max=100", "-volume.minFreeSpace=0"),
        *(f"{flag}={port}" for flag, port in zip(port_flags, ports, strict=True)),
    ]


def build_registry_config(
    data_directory: str, address: str, auth: dict[str, object] | None = None
) -> str:
    """Return the file for `docker-registry serve`. By default it requires REGISTRY_PASSWORD."""
    config = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": data_directory}},
        "http": {"addr": address},
        "auth": auth or {"htpasswd": {"realm": "test", "path": "htpasswd"}},
    }
    return json.dumps(config)


def build_docker_config(address: str, password: str = REGISTRY_PASSWORD) -> str:
    return json.dumps({"auths": {address: {"username": REGISTRY_USER, "password": password}}})
