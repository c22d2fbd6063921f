"""Expected values recorded from other projects, and stored outside the repository."""

import json
from pathlib import Path

import pytest

ORACLES_DIRECTORY = Path(__file__).resolve().parents[3] / "shared" / "oracles"


def load_oracle(name):
    path = ORACLES_DIRECTORY / f"{name}.json"
    if not path.is_file():
        pytest.skip(f"{path.name} is not in ../shared/oracles", allow_module_level=True)
    return json.loads(path.read_bytes())
