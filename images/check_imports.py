"""Fails an image's build if it lacks a module that one of its modes imports.

Engines and kernels are imported inside functions, so starting the image would not show that.
"""

import argparse
import ast
import importlib.util
import sys
from collections.abc import Collection, Sequence
from pathlib import Path

_PACKAGES = ("llm_cli", "llm_core", "llm_gateway", "llm_operator", "llm_playground", "llm_runtime")


def list_imported_modules(excluded_modules: Collection[str] = ()) -> set[str]:
    """Return the third-party top-level modules that the installed project imports anywhere.

    `excluded_modules` are dotted names of the project's own modules or packages to skip.
    """
    names: set[str] = set()
    for package in _PACKAGES:
        package_directory = Path(importlib.import_module(package).__path__[0])
        for path in package_directory.rglob("*.py"):
            module = ".".join(path.relative_to(package_directory.parent).with_suffix("").parts)
            if not any(f"{module}.".startswith(f"{excluded}.") for excluded in excluded_modules):
                names |= _parse_imports(path)
    return {name.partition(".")[0] for name in names} - {*_PACKAGES} - sys.stdlib_module_names


def _parse_imports(path: Path) -> set[str]:
    names: set[str] = set()
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names.add(node.module)
    return names


def check_imports(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--exclude", action="append", default=[], metavar="MODULE")
    modules = list_imported_modules(parser.parse_args(arguments).exclude)
    if missing := sorted(name for name in modules if importlib.util.find_spec(name) is None):
        sys.exit(f"The project imports modules that are not installed: {', '.join(missing)}")


if __name__ == "__main__":
    check_imports(sys.argv[1:])
