import pytest

from llm_runtime.quantization.quantize import quantize_model
from tests.support.tiny_models import create_tiny_model, save_model


@pytest.fixture(scope="session")
def tiny_directory(tmp_path_factory):
    """A tiny model and its SmoothQuant file, with biases, an untied head and an even head count."""
    directory = tmp_path_factory.mktemp("tiny")
    save_model(create_tiny_model("qwen2", initializer_range=0.05), directory)
    quantize_model(directory, None, lambda *_: None, trust_remote_code=False)
    return directory
