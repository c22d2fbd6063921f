"""SmolLM2-135M and its Instruct version, whose output heads are tied, in one engine."""

from concurrent.futures import ThreadPoolExecutor

from tests.support.model_repository import count_loads
from tests.support.servers import create_symlink_copy, download_model, start_runtime

PROMPTS = ["The best way to learn a language is", "def fibonacci(n):"]


def complete(server, name, prompt):
    body = {"model": name, "prompt": prompt, "max_tokens": 8, "temperature": 0}
    return server.post("/v1/completions", body).json()["choices"][0]["text"]


def test_swapped_model_equals_its_standalone_server(runtime, smollm, tmp_path):
    create_symlink_copy(download_model("HuggingFaceTB/SmolLM2-135M"), tmp_path / "base")
    create_symlink_copy(smollm, tmp_path / "instruct")
    settings = {"DTYPE": "float32", "MAX_LOADED_MODELS": "1", "MODEL_CACHE_GIB": "2"}
    with start_runtime(tmp_path, is_repository=True, **settings) as pool:
        # `base` starts the engine, so its first replies involve no swap.
        expected = {
            (name, prompt): complete(server, name, prompt)
            for name, server in (("base", pool), ("instruct", runtime))
            for prompt in PROMPTS
        }
        assert expected["base", PROMPTS[0]] != expected["instruct", PROMPTS[0]]
        assert complete(pool, "instruct", PROMPTS[0]) == expected["instruct", PROMPTS[0]]
        with ThreadPoolExecutor(len(expected)) as executor:
            replies = executor.map(lambda request: complete(pool, *request), expected)
        assert list(replies) == list(expected.values())
        assert (count_loads(pool, "new_engine"), count_loads(pool, "disk")) == (1, 1)
