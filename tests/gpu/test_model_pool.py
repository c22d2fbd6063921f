"""Weight swaps under CUDA graphs, and engines that share a GPU."""

import shutil

import pytest

from tests.gpu.reference import (
    MAX_ROUNDING_ERROR,
    build_prompt,
    complete_concurrently,
    compute_completion_error,
)
from tests.support.generated_task_models import write_cross_encoder
from tests.support.model_repository import (
    count_loads,
    customize_frontend,
    generate_replies,
    get_model_states,
    write_fine_tune,
)
from tests.support.servers import start_runtime
from tests.support.tiny_models import load_reference_model

pytestmark = pytest.mark.gpu

NAMES = ("legal", "support")
PROMPTS = [build_prompt(length, seed=length) for length in (7, 100, 257)]
# Other tests share the GPU. A fixed cache size keeps servers from measuring each other's memory.
_SHARED_GPU_FLAGS = ("--gpu-memory-utilization=0.05", "--kv-cache-memory-bytes=64M")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("repository")
    write_fine_tune(root / "legal")
    customize_frontend(write_fine_tune(root / "support"))
    write_cross_encoder(root / "reranker")
    with (shutil.copytree(root / "legal", root / "corrupt") / "model.safetensors").open(
        "ab"
    ) as file:
        file.write(b"trailing bytes")
    return root


def start_repository(root, *flags, **variables):
    return start_runtime(
        root, *flags, is_repository=True, cold_start=True, HF_HUB_OFFLINE="1", **variables
    )


@pytest.mark.parametrize(
    "variables",
    [{}, {"QUANTIZATION": "ifq"}, {"QUANTIZATION": "fp8", "USE_LOOKAHEAD": "1"}],
    ids=["default", "ifq", "fp8-lookahead"],
)
def test_swapped_models_equal_standalone_servers(root, start_server, variables):
    flags = ("--max-loaded-models=1", "--", *_SHARED_GPU_FLAGS)
    with (
        start_repository(root, *flags, **variables) as pool,
        start_server(root / "support", **variables) as standalone,
    ):
        # One request at a time, since the batch size affects rounding. `legal` starts the engine.
        expected = {
            "legal": generate_replies(pool, "legal", salt="start"),
            "support": generate_replies(standalone, "support", salt="start"),
        }
        assert expected["legal"] != expected["support"]
        for turn, name in enumerate(["support", "legal"] * 2):
            assert generate_replies(pool, name, salt=str(turn)) == expected[name]
        assert "vLLM cannot load" in pool.post_chat(model="corrupt").json()["error"]["message"]
        assert generate_replies(pool, "support", salt="last") == expected["support"]
        loads = [count_loads(pool, source) for source in ("new_engine", "disk", "host_memory")]
        assert loads == [1, 1, 4]


def test_reranker_shares_the_gpu_with_swapping_models(root):
    """Both engines size their own KV caches, within the shares that the server gives them."""
    flags = ("--max-loaded-models=2", "--gpu-memory-utilization=0.2", "--model-time-slice=0")
    with start_repository(root, *flags) as pool:
        body = {"model": "reranker", "query": "word1", "documents": ["word2", "word3"]}
        scores = pool.post("/v1/rerank", body).json()["results"]
        for name in NAMES * 2:
            completions = complete_concurrently(pool, PROMPTS, model=name, temperature=0)
            reference = load_reference_model(root / name)
            assert (
                compute_completion_error(reference, PROMPTS, completions) < 2 * MAX_ROUNDING_ERROR
            )
        assert pool.post("/v1/rerank", body).json()["results"] == scores
        assert count_loads(pool, "new_engine") == 2
        expected = {"legal": "cached", "support": "loaded", "reranker": "loaded"}
        assert expected.items() <= get_model_states(pool).items()
