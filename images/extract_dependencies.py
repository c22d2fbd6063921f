"""Reduces the pyproject.toml on standard input to its dependency lists.

An image's dependency layer is built from the output, so other edits leave that layer cached.
"""

import json
import sys
import tomllib


def extract_dependencies(pyproject: str) -> str:
    project = tomllib.loads(pyproject)["project"]
    tables = {
        "project": {
            "name": project["name"],  # extras refer to each other by it
            "version": "0",
            "dependencies": project["dependencies"],
        },
        "project.optional-dependencies": project["optional-dependencies"],
    }
    lines = []
    for name, table in tables.items():
        # JSON's strings and arrays are valid TOML.
        lines += [f"[{name}]", *(f"{key} = {json.dumps(value)}" for key, value in table.items())]
    return "\n".join(lines)


if __name__ == "__main__":
    print(extract_dependencies(sys.stdin.read()))
