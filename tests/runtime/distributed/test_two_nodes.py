"""Two runtimes on loopback. The e2e scenarios cover two real nodes, and node failures."""

import contextlib
import json
import random
import socket
from http.client import HTTPConnection

import psutil
import pytest

from tests.support.servers import ForkedRuntimeServer, get_engine_processes
from tests.support.tiny_models import (
    compute_reference_logprobs,
    create_tiny_model,
    fetch_prompt_logprobs,
    load_reference_model,
    save_model,
    stream_completion,
)

TOKEN_IDS = list(range(100, 140))


def find_free_port_pair():
    """Return the first of two consecutive free ports, below the kernel's ephemeral range."""
    while True:
        port = random.randrange(20_000, 30_000)
        with (
            contextlib.suppress(OSError),
            socket.create_server(("127.0.0.1", port)),
            socket.create_server(("127.0.0.1", port + 1)),
        ):
            return port


def get_listening_addresses(*runtimes):
    return {
        connection.laddr.ip
        for runtime in runtimes
        for process in get_engine_processes(runtime)
        for connection in process.net_connections("tcp")
        if connection.status == psutil.CONN_LISTEN
    }


def connect(runtime):
    return HTTPConnection(runtime.url.removeprefix("http://"), timeout=120)


def begin_request(runtime, length):
    """Send the headers of a completion request, and wait until the server has admitted it."""
    connection = connect(runtime)
    headers = {"Content-Length": length, "Expect": "100-continue"}
    connection.request("POST", "/v1/completions", headers=headers)
    assert connection.sock.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 100"
    return connection


def test_two_node_group_matches_reference_logprobs_and_drains_together(tmp_path):
    args = [
        "--model-path",
        str(save_model(create_tiny_model("llama"), tmp_path)),
        "--dtype",
        "float32",
    ]
    group = {
        "NUM_NODES": "2",
        "LEADER_HOST": "127.0.0.1",
        "LEADER_PORT": str(find_free_port_pair()),
    }
    group["GROUP_SECRET"] = "the-test-group-secret"
    with ForkedRuntimeServer(args, group | {"NODE_RANK": "1"}) as follower:
        assert follower.get("/health").ok
        assert follower.get("/ready").status_code == 503

        with ForkedRuntimeServer(args, group) as leader:
            leader.wait_until_ready()
            follower.wait_until_ready()
            assert follower.get("/ready").ok
            assert get_listening_addresses(leader, follower) == {"127.0.0.1"}
            assert follower.post_chat().status_code == 404
            expected = compute_reference_logprobs(load_reference_model(tmp_path), TOKEN_IDS)
            assert fetch_prompt_logprobs(leader, TOKEN_IDS) == pytest.approx(expected, abs=1e-3)
            # Ranks that sampled different tokens would continue from different prefixes.
            token_ids, logprobs = stream_completion(leader, TOKEN_IDS, max_tokens=16, temperature=1)
            expected = compute_reference_logprobs(
                load_reference_model(tmp_path), TOKEN_IDS + token_ids
            )[-16:]
            assert logprobs == pytest.approx(expected, abs=1e-3)

            pooled = connect(leader)
            pooled.request("GET", "/health")
            assert pooled.getresponse().read()
            body = json.dumps({"prompt": TOKEN_IDS, "max_tokens": 20, "ignore_eos": True}).encode()
            accepted = begin_request(leader, len(body))

            follower.process.terminate()
            assert pooled.sock.recv(1) == b""
            assert leader.get("/ready").status_code == 503
            accepted.send(body)
            assert json.load(accepted.getresponse())["usage"]["completion_tokens"] == 20
            assert leader.process.wait(120) == 0, leader.log
            assert follower.process.wait(120) == 0, follower.log
