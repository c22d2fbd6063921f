import os

import pytest
from hypothesis import settings

from tests.support.paths import REPOSITORY_ROOT
from tests.support.servers import SHARED_SETTINGS, download_model, start_runtime

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# OpenMP threads busy-wait at barriers, which is very slow on shared cores.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"

_SLOW_FIXTURES = {"_control_plane", "runtime"}
_SLOW_DIRECTORIES = [REPOSITORY_ROOT / "tests" / name for name in ("release", "runtime")]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Assign xdist groups: one for each slow fixture's files, and one for each other file.

    The slowest groups come first, so that no worker starts one while the others are finishing.
    """
    groups = {item.path: name for item in items for name in _SLOW_FIXTURES & {*item.fixturenames}}
    for item in items:
        item.add_marker(pytest.mark.xdist_group(groups.get(item.path, item.path.stem)))
    items.sort(
        key=lambda item: (
            item.path not in groups,
            not any(map(item.path.is_relative_to, _SLOW_DIRECTORIES)),
        )
    )


@pytest.fixture(scope="session")
def smollm():
    return download_model()


@pytest.fixture(scope="session")
def router_token_file(tmp_path_factory):
    """The shared runtime's token file. Empty, so that no token is required."""
    path = tmp_path_factory.mktemp("router") / "token"
    path.touch()
    return path


@pytest.fixture(scope="session")
def runtime(smollm, router_token_file):
    with start_runtime(
        smollm, cold_start=True, **SHARED_SETTINGS, ROUTER_TOKEN_FILE=str(router_token_file)
    ) as server:
        yield server
