"""The API behaves alike on both engines, so its tests run on each."""

import pytest

from tests.support.servers import SHARED_SETTINGS, start_runtime
from tests.support.tiny_models import create_tiny_model, save_model


@pytest.fixture(scope="module", params=["vllm", "deepspeed"])
def engine(request):
    return request.param


@pytest.fixture(scope="session")
def deepspeed_runtime(smollm):
    with start_runtime(smollm, cold_start=True, ENGINE="deepspeed", **SHARED_SETTINGS) as server:
        yield server


@pytest.fixture
def runtime(request, engine):
    """Both servers last for the session, whatever order the tests run in."""
    return request.getfixturevalue("runtime" if engine == "vllm" else "deepspeed_runtime")


@pytest.fixture(scope="session")
def tiny_runtime(tmp_path_factory):
    """For tests that make many requests, and ignore the generated text."""
    model = create_tiny_model("llama", hidden_size=32, max_position_embeddings=2048)
    with start_runtime(save_model(model, tmp_path_factory.mktemp("tiny"))) as server:
        yield server
