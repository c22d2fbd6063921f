"""Keeps transformers and the engines from importing libraries that do not match torch."""

import sys
from importlib import metadata

from packaging.requirements import Requirement

_TORCH_DOMAIN_LIBRARIES = ("torchvision", "torchaudio", "torchcodec")


def block_incompatible_torch_libraries() -> None:
    """Block imports of each torch domain library that was built for another torch.

    Importing one is fatal. Installers pair a CPU torch with the CUDA builds of these libraries, and
    an overridden torch version with their latest releases.
    """
    for name in _TORCH_DOMAIN_LIBRARIES:
        if _is_built_for_another_torch(name):
            sys.modules[name] = None  # type: ignore[assignment]  # Python's way to forbid an import


def _is_built_for_another_torch(distribution: str) -> bool:
    try:
        torch_version, library = metadata.version("torch"), metadata.distribution(distribution)
    except metadata.PackageNotFoundError:
        return False
    if torch_version.endswith("+cpu") and not library.version.endswith("+cpu"):
        return True
    return any(
        not requirement.specifier.contains(torch_version, prereleases=True)
        for requirement in map(Requirement, library.requires or ())
        if requirement.name == "torch" and not requirement.marker
    )
