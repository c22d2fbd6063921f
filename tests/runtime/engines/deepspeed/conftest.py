import os
from unittest import mock

import pytest

from llm_runtime.engines.deepspeed import prepare_environment


@pytest.fixture(autouse=True, scope="module")
def _prepare_environment():
    """Prepare the environment as an engine process does, without leaking it to other tests."""
    with mock.patch.dict(os.environ):
        prepare_environment()
        yield
