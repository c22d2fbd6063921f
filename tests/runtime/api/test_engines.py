"""Where the two engines agree, and what only vLLM can do."""

from concurrent.futures import ThreadPoolExecutor

import pytest

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
QUESTIONS = ["Why is the sky blue?", "Write a function that adds two numbers.", "你好", "Hi " * 80]


@pytest.mark.parametrize("engine", ["vllm"], scope="module")
def test_engines_give_same_greedy_completions_in_float32(runtime, deepspeed_runtime):
    def get_contents(server):
        with ThreadPoolExecutor(len(QUESTIONS)) as pool:
            return list(
                pool.map(lambda text: server.get_chat_content(text, max_tokens=24), QUESTIONS)
            )

    assert get_contents(deepspeed_runtime) == get_contents(runtime)


@pytest.mark.parametrize("engine", ["deepspeed"], scope="module")
@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "messages"),
    ],
)
def test_deepspeed_unsupported_feature_error_recommends_vllm_image(runtime, fields, param):
    response = runtime.post_chat(**fields)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param)
    assert "angel-vllm" in error["message"]
