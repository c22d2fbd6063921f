from functools import cache

import pytest

from tests.runtime.families import source_checkpoints


@pytest.fixture(scope="session")
def get_checkpoint_directory(tmp_path_factory):
    """Return a function that gets a family's tiny checkpoint. Tests must not modify it."""
    root = tmp_path_factory.mktemp("published")
    return cache(lambda name: source_checkpoints.write_checkpoint(name, root / name))
