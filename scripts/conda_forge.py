"""Installs programs from conda-forge into .cache."""

import asyncio
import fcntl
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import rattler

_PROGRAMS_DIRECTORY = Path(__file__).resolve().parents[1] / ".cache/programs"


def install_package(package_spec: str) -> Path:
    """Install `package_spec` into a prefix of its own, unless it is there. Return the prefix."""
    prefix = _PROGRAMS_DIRECTORY / package_spec.replace(">", "").replace("=", "-")
    marker = prefix / "installed"
    if not marker.exists():
        _PROGRAMS_DIRECTORY.mkdir(parents=True, exist_ok=True)
        with prefix.with_name(f"{prefix.name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # the tests and the cluster may start at once
            if not marker.exists():
                # In a thread, since the caller may be an async test with a running event loop.
                with ThreadPoolExecutor() as executor:
                    executor.submit(asyncio.run, install_into(package_spec, prefix)).result()
                marker.touch()
    return prefix


async def install_into(package_spec: str, prefix: Path, runtime_prefix: str | None = None) -> None:
    """Install into `prefix`. `runtime_prefix` is where the files will be moved before they run."""
    virtual_packages = rattler.VirtualPackage.detect()
    records = await rattler.solve(
        ["conda-forge"], [package_spec], virtual_packages=virtual_packages
    )
    await rattler.install(
        records, prefix, show_progress=False, alternative_target_prefix=runtime_prefix
    )
