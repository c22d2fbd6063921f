import pytest

from benchmarks.model_shapes import CONFIGS, write_model
from llm_core.sizing.gpus import resolve_gpu_type
from llm_core.sizing.inspection import InspectionRequest, inspect_model


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return {name: write_model(root / name, config) for name, config in CONFIGS.items()}


@pytest.fixture(scope="session")
def inspect(models):
    """Return a function that inspects a known model or a directory.

    Its upper-case keyword arguments are the runtime's environment variables.
    """

    def run_inspection(model, gpu=None, count=None, *flags, **options):
        environ = {name: str(options.pop(name)) for name in list(options) if name.isupper()}
        args = [f"--model-path={models.get(model, model)}", *flags]
        gpu = resolve_gpu_type(gpu) if isinstance(gpu, str) else gpu
        return inspect_model(InspectionRequest(args, environ, gpu, count, **options))

    return run_inspection
