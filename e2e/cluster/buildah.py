"""Builds and exports images without Docker, for a cluster that has no registry access."""

import asyncio
import json
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from e2e.cluster.node import SANDBOX_IMAGE
from llm_operator.kube.kinds import KubeObject
from scripts.conda_forge import install_into
from tests.support.paths import IMAGE_ARCHIVE, REPOSITORY_ROOT
from tests.support.shell import CommandArg, is_command_successful, run_command

_PYTHON_VERSION = (REPOSITORY_ROOT / ".python-version").read_text().strip()
_PYTHON_PREFIX = "/opt/python"
_DEBIAN_RELEASE = "trixie"
_BASE_IMAGE = f"localhost/llmservice/python:{_PYTHON_VERSION}-{_DEBIAN_RELEASE}"
_DPKG_OPTIONS = (
    "force-unsafe-io",  # an image layer needs no fsync
    "path-exclude=/usr/share/doc/*",
    "path-exclude=/usr/share/locale/*",
)
_PATH = f"{_PYTHON_PREFIX}/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def ensure_base_image() -> str:
    """Build an equivalent of Docker's slim Python image: Debian, with conda-forge's Python."""
    if not _has_image(_BASE_IMAGE):
        with tempfile.TemporaryDirectory() as temp_directory:
            rootfs_archive = Path(temp_directory, "debian.tar")
            options = [f"--dpkgopt={option}" for option in _DPKG_OPTIONS]
            options += ["--variant=minbase", "--include=ca-certificates"]
            run_command("mmdebstrap", *options, _DEBIAN_RELEASE, rootfs_archive)
            python_directory = Path(temp_directory + _PYTHON_PREFIX)
            asyncio.run(install_into(f"python={_PYTHON_VERSION}", python_directory, _PYTHON_PREFIX))
            run_command(
                "tar",
                "--append",
                "--file",
                rootfs_archive,
                "-C",
                temp_directory,
                f".{_PYTHON_PREFIX}",
            )
            _build_image(_BASE_IMAGE, rootfs_archive, "/", f"--env=PATH={_PATH}")
    return _BASE_IMAGE


def ensure_sandbox_image() -> str:
    """Build and archive the pause image, whose process holds a pod's namespaces open."""
    if not _has_image(SANDBOX_IMAGE):
        _build_image(SANDBOX_IMAGE, "/usr/bin/catatonit", "/pause", '--entrypoint=["/pause", "-P"]')
    IMAGE_ARCHIVE.mkdir(parents=True, exist_ok=True)
    run_command("buildah", "push", SANDBOX_IMAGE, f"oci:{IMAGE_ARCHIVE}:{SANDBOX_IMAGE}")
    return SANDBOX_IMAGE


def prune_replaced_images() -> None:
    """Delete unreferenced blobs from the OCI archive, which `make push` grows on every build."""
    entries = _read_index_entries().values()
    _write_index(IMAGE_ARCHIVE, *entries)
    in_use = {
        IMAGE_ARCHIVE / _get_blob_path(digest)
        for entry in entries
        for digest in _get_blob_digests(entry)
    }
    for stale_blob in set(IMAGE_ARCHIVE.glob("blobs/*/*")) - in_use:
        stale_blob.unlink()


@contextmanager
def prepare_tar_command(
    image: str, name: str, *, existing_digests: Collection[str]
) -> Iterator[list[CommandArg]]:
    """Yield a command that writes `image` as a tar stream, without `existing_digests`."""
    entry = _read_index_entries()[image]
    blobs = [
        _get_blob_path(digest)
        for digest in _get_blob_digests(entry)
        if digest not in existing_digests
    ]
    with tempfile.TemporaryDirectory() as temp_directory:
        _write_index(
            Path(temp_directory), entry | {"annotations": {"io.containerd.image.name": name}}
        )
        index = ("-C", temp_directory, "index.json")
        yield ["tar", "-c", *index, "-C", IMAGE_ARCHIVE, "oci-layout", *blobs]


def _read_index_entries() -> dict[str, KubeObject]:
    """Return the archive's index entries by image name. Replaced images have no name."""
    return {
        name: entry
        for entry in json.loads((IMAGE_ARCHIVE / "index.json").read_text())["manifests"]
        if (name := entry.get("annotations", {}).get("org.opencontainers.image.ref.name"))
    }


def _write_index(directory: Path, *entries: KubeObject) -> None:
    (directory / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": entries}))


def _get_blob_digests(entry: KubeObject) -> set[str]:
    manifest = json.loads((IMAGE_ARCHIVE / _get_blob_path(entry["digest"])).read_text())
    return {descriptor["digest"] for descriptor in (entry, manifest["config"], *manifest["layers"])}


def _get_blob_path(digest: str) -> Path:
    return Path("blobs", *digest.split(":"))


def _has_image(image: str) -> bool:
    return is_command_successful("buildah", "inspect", "--type=image", image)


def _build_image(image: str, source: CommandArg, destination: str, config_flag: str) -> None:
    container = run_command("buildah", "from", "scratch").strip()
    run_command("buildah", "add", container, source, destination)
    run_command("buildah", "config", config_flag, container)
    run_command("buildah", "commit", "--rm", container, image)
