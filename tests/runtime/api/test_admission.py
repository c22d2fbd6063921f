"""API keys, queueing and draining, on a server with MAX_CONCURRENCY=1 and MAX_WAITING=2."""

import contextlib
import http.client
import json
import signal

import psutil
import pytest

from llm_core.contracts import prefix_query
from tests.support.servers import (
    build_user_messages,
    create_symlink_copy,
    read_sse_events,
    start_runtime,
    wait_until,
)

LONG_REQUEST = {"messages": build_user_messages("A secret plan"), "ignore_eos": True}


@pytest.fixture(scope="module")
def keys_directory(engine, tmp_path_factory):
    directory = tmp_path_factory.mktemp(f"{engine}-keys")
    (directory / "search").write_text("from-a-file\n")
    return directory


@pytest.fixture(scope="module")
def server(engine, smollm, keys_directory, tmp_path_factory):
    directory = create_symlink_copy(smollm, tmp_path_factory.mktemp("model"))
    settings = '{"model_id": "named-in-the-file", "conv_template_name": "vicuna_v1.1"}'
    (directory / "ti_model_config.json").write_text(settings, "utf-8-sig")
    limits = {"MAX_CONCURRENCY": "1", "MAX_WAITING": "2", "SEED": "3", "MAX_MODEL_LEN": "4096"}
    with start_runtime(
        directory,
        ENGINE=engine,
        OPENAI_API_KEYS="listed-1, listed-2",
        API_KEYS_DIR=str(keys_directory),
        **limits,
    ) as server:
        server.api_key = "listed-2"
        yield server


@contextlib.contextmanager
def open_request(server, body, *, until):
    """Send `body`, wait for the (running, waiting) counts `until`, and disconnect on exit."""
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=120)
    with contextlib.closing(connection):
        headers = {"Authorization": f"Bearer {server.api_key}"}
        connection.request("POST", "/v1/chat/completions", json.dumps(body), headers)
        wait_until(lambda: get_load(server) == until)
        yield connection


def get_load(server):
    return server.get_metric("requests_running"), server.get_metric("requests_waiting")


def get_status_with_key(server, key):
    return server.get("/v1/models", headers={"Authorization": f"Bearer {key}"}).status_code


def test_model_settings_file_sets_model_name_and_template(server):
    (model,) = server.sdk.models.list()
    assert (model.id, model.max_model_len) == ("named-in-the-file", 4096)
    prompt = server.post("/tokenize", {"messages": build_user_messages("Hi")}).json()["prompt"]
    assert prompt.endswith("USER: Hi ASSISTANT:")


def test_server_seed_applies_to_requests_without_seed(server):
    contents = [server.get_chat_content(temperature=1.2, seed=seed) for seed in (None, 3, 4)]
    assert contents[0] == contents[1] != contents[2]


def test_all_routes_except_probes_and_metrics_require_api_key(server):
    for path in ("/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/tokenize", "/x"):
        response = server.post(path, {}, headers={})
        assert (response.status_code, response.json()["error"]["code"]) == (401, "invalid_api_key")
    statuses = [
        get_status_with_key(server, key) for key in ("listed-1", "from-a-file", "listed", "")
    ]
    assert statuses == [200, 200, 401, 401]
    assert all(server.get(path).ok for path in ("/health", "/ready", "/metrics"))


def test_prefix_cache_is_isolated_by_key_and_cache_salt(server):
    # Replaces the template's system prompt, which earlier tests have already cached.
    system_message = {"role": "system", "content": "A confidential preamble. " * 30}
    messages = [system_message, *build_user_messages("Hi")]
    callers = [("listed-1", None), ("listed-2", None), ("listed-1", "a"), ("listed-2", "a")]
    for is_repeated in (False, True):
        for key, salt in callers:
            cached_count = server.count_cached_tokens("", key, messages=messages, cache_salt=salt)
            assert (cached_count > 0) == is_repeated


def test_prefix_query_matches_only_the_callers_requests(server):
    headers = {prefix_query.HEADER: prefix_query.encode_block_hashes([1, 2, 3])}
    server.count_cached_tokens("Hi", "listed-1", headers)
    for key, expected_count in [("listed-1", 3), ("listed-2", 0)]:
        response = server.get(
            prefix_query.PATH, headers=headers | {"Authorization": f"Bearer {key}"}
        )
        assert response.json()["prefixes"] == expected_count


def test_key_rotation_takes_effect_without_aborting_accepted_stream(server, keys_directory):
    with (
        open_request(server, LONG_REQUEST, until=(1, 0)) as blocker,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(server, "api_key", "from-a-file")
        with open_request(
            server, LONG_REQUEST | {"stream": True, "max_tokens": 4}, until=(1, 1)
        ) as stream:
            (keys_directory / "search").write_text("rotated")
            wait_until(lambda: get_status_with_key(server, "from-a-file") == 401)
            assert get_status_with_key(server, "rotated") == 200
            blocker.close()
            assert b'"finish_reason":"length"' in stream.getresponse().read()


@pytest.mark.parametrize("stream", [True, False])
def test_client_disconnect_releases_slot_and_kv_cache(server, stream):
    with open_request(server, LONG_REQUEST | {"stream": stream}, until=(1, 0)):
        wait_until(lambda: server.get_metric("cache_usage_ratio") > 0)
        with open_request(server, LONG_REQUEST | {"stream": stream}, until=(1, 1)):
            pass
        wait_until(lambda: get_load(server) == (1, 0))
    # If it were not aborted, the request would run for far longer than this timeout.
    wait_until(
        lambda: get_load(server) == (0, 0) and server.get_metric("cache_usage_ratio") == 0, 20
    )


def test_queue_is_fifo_and_rejects_requests_above_max_waiting(server):
    with (
        open_request(server, LONG_REQUEST, until=(1, 0)) as first,
        open_request(server, LONG_REQUEST | {"stream": True}, until=(1, 1)) as second,
        open_request(server, LONG_REQUEST | {"max_tokens": 1}, until=(1, 2)) as third,
    ):
        rejected = server.post_chat()
        assert (rejected.status_code, rejected.headers["Retry-After"]) == (429, "1")
        first.close()
        with second.getresponse() as response:
            assert response.status == 200
            assert get_load(server) == (1, 1)
        second.close()
        assert third.getresponse().status == 200


def test_request_completes_when_choices_exceed_concurrency(server):
    assert len(server.post_chat(n=5, max_tokens=2).json()["choices"]) == 5


def test_sigterm_drains_accepted_requests_and_stops_child_processes(server):
    children = psutil.Process(server.process.pid).children(recursive=True)
    with (
        open_request(server, LONG_REQUEST, until=(1, 0)) as running,
        open_request(
            server, LONG_REQUEST | {"max_tokens": 20, "stream": True}, until=(1, 1)
        ) as waiting,
    ):
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: server.get("/ready").status_code == 503)
        assert server.get("/health").ok
        assert server.post_chat().status_code == 503
        running.close()
        response = waiting.getresponse()
        response.iter_lines = response.read().splitlines
        assert read_sse_events(response)[-1]["choices"][0]["finish_reason"] == "length"
    assert server.process.wait(30) == 0
    assert children
    assert not any(child.is_running() for child in children)
    assert not any(word in server.log for word in ("listed-", "from-a-file", "secret plan"))
