"""One repository server with one real engine, whose replies must equal standalone servers'."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file, save_file

from llm_core.contracts import model_pool
from llm_core.contracts.model_pool import FilesPin, ModelDescriptor
from llm_core.contracts.router_contract import ROUTER_TOKEN_HEADER
from llm_core.contracts.stream_resume import FINGERPRINT_HEADER
from llm_core.model_files.fingerprint import compute_fingerprint, parse_mismatch
from tests.support.generated_task_models import write_cross_encoder
from tests.support.model_repository import (
    PROMPTS,
    assert_concurrent_replies,
    count_loads,
    customize_frontend,
    generate_replies,
    get_model_states,
    write_fine_tune,
)
from tests.support.servers import read_sse_events, start_runtime, wait_until
from tests.support.tiny_models import (
    compute_reference_logprobs,
    load_reference_model,
    save_adapter,
)

TOKEN = "router-token"
SETTINGS = {"DTYPE": "float32", "MAX_LORA_RANK": "8", "USE_LOOKAHEAD": "1"}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("repository")
    write_fine_tune(root / "legal")
    customize_frontend(write_fine_tune(root / "support"))
    write_cross_encoder(root / "reranker")
    (root / "notes").mkdir()
    return root


@pytest.fixture(scope="module")
def expected_replies(root):
    def generate_standalone_replies(name):
        with start_runtime(root / name, **SETTINGS) as server:
            return generate_replies(server, name)

    return {name: generate_standalone_replies(name) for name in ("legal", "support")}


@pytest.fixture(scope="module")
def server(root, tmp_path_factory):
    token_file = tmp_path_factory.mktemp("router") / "token"
    token_file.write_text(TOKEN)
    flags = ["--max-loaded-models", 1, "--model-time-slice", 0, "--router-token-file", token_file]
    with start_runtime(root, *flags, is_repository=True, **SETTINGS) as server:
        yield server


def build_headers(descriptor):
    return {
        model_pool.DESCRIPTOR_HEADER: model_pool.encode_descriptor(descriptor),
        ROUTER_TOKEN_HEADER: TOKEN,
    }


def complete(server, name, headers=None, **fields):
    body = {"model": name, "prompt": PROMPTS[2], "max_tokens": 12, "temperature": 0, **fields}
    return server.post("/v1/completions", body, headers=headers, stream=bool(fields.get("stream")))


def test_concurrent_replies_equal_standalone_servers(server, expected_replies):
    assert_concurrent_replies(server, expected_replies, callers_per_model=3)
    assert count_loads(server, "new_engine") == 1
    assert count_loads(server, "host_memory") >= 4
    states = get_model_states(server)
    assert {states["legal"], states["support"]} == {"loaded", "cached"}
    assert states["reranker"] == "on_disk"
    assert "notes" not in states


def test_each_model_has_its_own_generation_defaults(server):
    usage = complete(server, "support", max_tokens=None, ignore_eos=True).json()["usage"]
    assert usage["completion_tokens"] == 5
    usage = complete(server, "legal", max_tokens=None, ignore_eos=True).json()["usage"]
    assert usage["completion_tokens"] > 5


def test_kv_blocks_survive_a_swap_but_serve_only_their_model(server):
    def count_cached_tokens(name):
        usage = complete(server, name, prompt=PROMPTS[2][::-1]).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [count_cached_tokens(name) for name in ("legal", "support")] == [0, 0]
    assert count_cached_tokens("legal") > 0


def test_draft_history_serves_only_its_model(server):
    """The models have equal completions, so one's history would predict the other's tokens."""

    def count_accepted_tokens(name):
        initial_count = server.get_metric("lookahead_accepted_tokens_total")
        fields = {"prompt": PROMPTS[0], "max_tokens": 32, "ignore_eos": True}
        assert complete(server, name, build_headers(ModelDescriptor(name, "legal")), **fields).ok
        return server.get_metric("lookahead_accepted_tokens_total") - initial_count

    first_count, other_count, repeat_count = map(count_accepted_tokens, ("one", "two", "one"))
    assert first_count == other_count < repeat_count


def test_running_stream_is_not_cut(server):
    fields = {"max_tokens": 300, "ignore_eos": True, "stream_options": {"include_usage": True}}
    stream = complete(server, "legal", stream=True, **fields)
    with ThreadPoolExecutor() as pool:
        other_response = pool.submit(complete, server, "support")
        assert read_sse_events(stream)[-1]["usage"]["completion_tokens"] == 300
        assert other_response.result().ok


@pytest.mark.parametrize("name", ["absent", "notes", "../legal", "legal/.", "", None, "a" * 5000])
def test_unknown_name_is_not_found(server, name):
    response = complete(server, name)
    assert (response.status_code, response.json()["error"]["code"]) == (404, "model_not_found")


def test_other_protocols_select_the_model(server):
    messages = [{"role": "user", "content": "Hi"}]
    for path, body in {
        "/v1/messages": {"messages": messages, "max_tokens": 2},
        "/v1/responses": {"input": "Hi", "max_output_tokens": 16},
    }.items():
        assert server.post(path, body | {"model": "support"}).json()["model"] == "support"
        assert server.post(path, body | {"model": "absent"}).status_code == 404


def test_directory_appears_changes_and_goes(server, root, expected_replies):
    directory = shutil.copytree(root / "legal", root / "staging")
    assert generate_replies(server, "staging") == expected_replies["legal"]
    shutil.copytree(root / "support", directory, dirs_exist_ok=True)
    wait_until(lambda: get_model_states(server)["staging"] != "loaded")
    assert generate_replies(server, "staging") == expected_replies["support"]
    shutil.rmtree(directory)
    assert "staging" not in get_model_states(server)
    wait_until(lambda: complete(server, "staging").status_code == 404)


def test_corrupt_model_fails_alone_until_it_is_replaced(server, root, expected_replies):
    path = shutil.copytree(root / "legal", root / "corrupt") / "model.safetensors"
    # vLLM prefers this file to the index, so it fails in the middle of the swap.
    tensors, partial_path = load_file(path), path.with_name("consolidated.safetensors")
    save_file(dict(list(tensors.items())[: len(tensors) // 2]), partial_path)
    index = {"weight_map": dict.fromkeys(tensors, path.name)}
    path.with_name("model.safetensors.index.json").write_text(json.dumps(index))
    assert complete(server, "legal").ok  # an engine is running, whichever tests ran before
    engine_count = count_loads(server, "new_engine")
    error = complete(server, "corrupt").json()["error"]
    assert error["code"] == model_pool.LOAD_FAILED_CODE
    assert "vLLM cannot load" in error["message"]
    card = server.get("/v1/models/corrupt").json()
    assert (card["state"], card["error"]) == ("failed", error["message"])
    assert generate_replies(server, "support") == expected_replies["support"]
    partial_path.unlink()
    assert generate_replies(server, "corrupt") == expected_replies["legal"]
    assert count_loads(server, "new_engine") == engine_count


def test_oversized_model_unloads_nothing(server):
    assert complete(server, "legal").ok
    descriptor = ModelDescriptor("huge", "support", settings={"max_model_len": "2000000000"})
    response = server.post(model_pool.LOAD_PATH, headers=build_headers(descriptor))
    assert response.status_code == 503
    assert "of KV cache, and the device has" in response.json()["error"]["message"]
    assert get_model_states(server)["legal"] == "loaded"


def test_descriptor_selects_pinned_files(server, root, expected_replies):
    fingerprint = compute_fingerprint([root / "legal"])
    pins = (FilesPin(("legal",), fingerprint),)
    headers = build_headers(ModelDescriptor("counsel", "legal", pins=pins))
    status = server.post(model_pool.LOAD_PATH, headers=headers).json()
    assert (status["name"], status["state"]) == ("counsel", "loaded")
    assert generate_replies(server, "support", headers=headers) == expected_replies["legal"]
    response = complete(server, "counsel", headers)
    assert response.headers[FINGERPRINT_HEADER] == status["resumeFingerprint"]
    assert get_model_states(server, headers=headers) == {"counsel": "loaded"}

    stale = ModelDescriptor("counsel", "legal", pins=(FilesPin(("legal",), "0" * 16),))
    error = complete(server, "counsel", build_headers(stale)).json()["error"]
    assert parse_mismatch(error["message"]) == fingerprint
    statuses = server.get(model_pool.STATUS_PATH).json()["models"]
    assert statuses[model_pool.get_model_key(model_pool.encode_descriptor(stale))] == {
        "name": "counsel",
        "state": "failed",
        "error": error["message"],
    }


def test_descriptor_needs_router_token_and_stays_in_root(server, root, tmp_path):
    headers = build_headers(ModelDescriptor("counsel", "legal"))
    assert complete(server, "counsel", headers | {ROUTER_TOKEN_HEADER: "x"}).status_code == 403
    escaping = {model_pool.DESCRIPTOR_HEADER: '{"name":"a","directory":"../legal"}'}
    assert complete(server, "a", headers | escaping).status_code == 400
    (root / "link").symlink_to(tmp_path)
    for descriptor in (
        ModelDescriptor("a", "link"),
        ModelDescriptor("a", "legal", settings={"conv_template": str(tmp_path / "a.jinja")}),
    ):
        error = complete(server, "a", build_headers(descriptor)).json()["error"]
        assert "leads out of the model repository" in error["message"]


def test_adapters_of_one_name_stay_with_their_models(server, root, expected_replies):
    references = {
        name: save_adapter(
            load_reference_model(root / name), root / f"{name}-sql", seed=seed, base=name
        )
        for seed, name in enumerate(expected_replies)
    }
    for name, reference in [*references.items()] * 2:
        headers = build_headers(ModelDescriptor(name, name, adapters={"sql": f"{name}-sql"}))
        for response in (
            complete(server, "sql", headers, echo=True, logprobs=0, max_tokens=0),
            complete(server, f"{name}-sql", echo=True, logprobs=0, max_tokens=0),
        ):
            logprobs = response.json()["choices"][0]["logprobs"]["token_logprobs"][1:]
            expected = compute_reference_logprobs(reference, PROMPTS[2])
            assert logprobs == pytest.approx(expected, abs=0.02)
        assert generate_replies(server, name, headers=headers) == expected_replies[name]


def test_adapters_are_added_changed_and_removed_in_one_engine(server, root, expected_replies):
    def fetch_logprobs(**adapters):
        headers = build_headers(ModelDescriptor("legal", "legal", adapters=adapters))
        name = next(iter(adapters), "legal")
        body = complete(server, name, headers, echo=True, logprobs=0, max_tokens=0).json()
        return body.get("error") or body["choices"][0]["logprobs"]["token_logprobs"][1:]

    base_logprobs, engine_count = fetch_logprobs(), count_loads(server, "new_engine")
    for seed in (2, 3):
        shutil.rmtree(root / "draft", ignore_errors=True)
        model = load_reference_model(root / "legal")
        reference = save_adapter(model, root / "draft", seed=seed, base="legal")
        expected = pytest.approx(compute_reference_logprobs(reference, PROMPTS[2]), abs=0.02)
        wait_until(lambda expected=expected: fetch_logprobs(draft="draft") == expected)
    assert "not an adapter" in fetch_logprobs(draft="notes")["message"]
    assert fetch_logprobs() == pytest.approx(base_logprobs, abs=1e-4)
    assert count_loads(server, "new_engine") == engine_count


def test_other_architecture_replaces_the_engine(server):
    body = {"model": "reranker", "query": "word1", "documents": ["word2", "word3"]}
    assert len(server.post("/v1/rerank", body).json()["results"]) == 2
    states = get_model_states(server)
    assert (states["reranker"], states["legal"]) == ("loaded", "on_disk")
