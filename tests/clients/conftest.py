import pytest

from tests.support.scripted_model import API_KEY, write_scripted_model
from tests.support.servers import start_runtime


@pytest.fixture(scope="session")
def scripted_runtime(tmp_path_factory):
    directory = write_scripted_model(tmp_path_factory.mktemp("scripted"))
    with start_runtime(directory, OPENAI_API_KEYS=API_KEY) as server:
        yield server
