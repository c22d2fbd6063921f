"""Resolves requirements against the metadata of the installed distributions."""

import tomllib
from importlib import metadata

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.paths import REPOSITORY_ROOT


def find_unprovided_modules(modules, requirements):
    """Return the top-level `modules` that neither `requirements` nor their dependencies provide."""
    resolved = set()
    for requirement in requirements:
        _add_with_dependencies(Requirement(requirement), resolved)
    distributions = {name for name, _ in resolved}
    providers = metadata.packages_distributions()
    return {
        module
        for module in modules
        if distributions.isdisjoint(map(canonicalize_name, providers.get(module, [module])))
    }


def _add_with_dependencies(requirement, resolved):
    name = canonicalize_name(requirement.name)
    for extra in {"", *requirement.extras}:
        if (name, extra) not in resolved:
            resolved.add((name, extra))
            for dependency in _list_dependencies(name, extra):
                _add_with_dependencies(dependency, resolved)


def _list_dependencies(name, extra):
    if name == "llmservice":  # an editable install's metadata may be older than pyproject.toml
        project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]
        lines = project["optional-dependencies"][extra] if extra else project["dependencies"]
    else:
        try:
            lines = metadata.requires(name) or ()
        except metadata.PackageNotFoundError:  # a build for CUDA
            return []
    return [
        dependency
        for dependency in map(Requirement, lines)
        if not dependency.marker or dependency.marker.evaluate({"extra": extra})
    ]
