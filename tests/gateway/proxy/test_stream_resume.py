"""Stream resumption and routing with real runtimes."""

import json
import signal

import aiohttp
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families
from yarl import URL

from llm_core.balancing import RemotePrefixMatch
from llm_core.contracts import stream_resume
from llm_core.contracts.cache_scope import SCOPE_HEADER, VARY_HEADER
from llm_gateway.proxy.request import InferenceRequest
from llm_gateway.server.runner import create_upstream_session
from llm_gateway.upstream.replica import Replica
from tests.gateway.fake_api_server import FakeApiServer, build_endpoint_slice
from tests.support.gateway import CHAT_PATH, GatewayProcess, wait_until
from tests.support.protocol_clients import (
    MESSAGES_PATH,
    RESPONSES_PATH,
    build_request,
    parse_result,
    summarize_result,
)
from tests.support.resumed_streams import normalize_events, post_with_checkpoints
from tests.support.servers import SHARED_SETTINGS, build_user_messages, start_runtime

STORY_REQUEST = {
    "messages": build_user_messages("Tell me a story."),
    "temperature": 0,
    "max_tokens": 60,
    "stream": True,
}


@pytest.mark.parametrize(
    ("fields", "token_ids", "status"),
    [
        ({"messages": build_user_messages("Another prompt")}, [1000], 409),
        ({"temperature": 1}, [1000], 409),
        ({"stream": False}, [1000], 400),
        ({}, [1000] * 3, 400),
        ({}, [-1], 400),
        ({}, [2**40], 400),
        ({}, [2], 400),  # the end token
    ],
)
def test_runtime_rejects_mismatched_or_invalid_resume_state(runtime, fields, token_ids, status):
    body = STORY_REQUEST | {"max_tokens": 3}
    metadata, _ = post_with_checkpoints(runtime, CHAT_PATH, body)
    options = {"resume": {"opening": metadata, "token_ids": token_ids}}
    assert (
        runtime.post(CHAT_PATH, body | fields | {"stream_options": options}).status_code == status
    )


async def test_prefix_query_finds_conversation_sent_through_another_gateway(runtime, monkeypatch):
    monkeypatch.setattr("llm_gateway.upstream.replica._PREFIX_QUERY_TIMEOUT_SECONDS", 60)
    monkeypatch.setattr("llm_gateway.upstream.replica._PROBE_TIMEOUT_SECONDS", 60)
    runtime.wait_until_idle()
    messages = build_user_messages("Remember this. " * 50)
    async with GatewayProcess(f"--backend=main={runtime.url}") as first:
        assert await first.get_chat_status(messages=messages, max_tokens=1) == 200
    messages += [{"role": "assistant", "content": "Yes."}, *build_user_messages("Go on.")]
    body = bytearray(json.dumps({"messages": messages}).encode())
    request = InferenceRequest({"method": "POST", "path": CHAT_PATH}, {}, body)
    async with create_upstream_session() as session:
        replica = Replica(runtime.url, session, 600, {}, lambda: None)
        await replica.probe()
        assert replica.fingerprint
        assert await replica.query_prefix_match(request.headers) == RemotePrefixMatch(
            request.prompt_hashes.previous_turn_block_count, 0
        )


async def test_router_mirrors_runtime_models_fingerprint_and_metrics(runtime, tmp_path):
    async with FakeApiServer(tmp_path) as api, aiohttp.ClientSession(runtime.url) as direct:
        address = URL(runtime.url)
        api.put(build_endpoint_slice(address))
        async with api.create_gateway("--router-for=main", "--pods-service=pods") as router:
            await router.wait_for_metric("replicas_ready", 1)

            async def has_same_model_list():  # a starved runtime may miss the router's deadline
                responses = [await http.get("/v1/models") for http in (router.http, direct)]
                return await responses[0].json() == await responses[1].json()

            await wait_until(has_same_model_list)
            # The shared gateway, and a router that falls back, name no model.
            response = await router.post_chat(model=None, max_tokens=1)
            assert (await response.json())["model"] == "content-writer"
            ready = await router.get("/ready")
            fingerprint = stream_resume.FINGERPRINT_HEADER
            assert ready.headers[fingerprint] == response.headers[fingerprint]

            async def has_runtime_and_router_metrics():
                text = await (await router.get("/metrics")).text()
                names = [family.name for family in text_string_to_metric_families(text)]
                assert len(names) == len(set(names))
                return {"llmservice_requests_running", "llmservice_gateway_demand"} <= set(names)

            await wait_until(has_runtime_and_router_metrics)


async def test_keys_of_a_router_are_isolated_in_a_runtime_without_keys(runtime, tmp_path):
    text = "Only the router checks the keys. " * 20
    async with FakeApiServer(tmp_path) as api:
        api.put(build_endpoint_slice(URL(runtime.url)))
        flags = "--router-for=main", "--pods-service=pods", "--api-keys=one,two"
        async with api.create_gateway(*flags) as router:
            await router.wait_for_metric("replicas_ready", 1)
            assert (await router.get("/ready")).headers[VARY_HEADER] == SCOPE_HEADER
            for key, is_cached in [("one", False), ("two", False), ("one", True)]:
                usage = (await (await router.post_chat(text, key=key, max_tokens=1)).json())[
                    "usage"
                ]
                assert (usage["prompt_tokens_details"]["cached_tokens"] > 0) == is_cached


async def test_stream_resumes_after_replica_is_killed(runtime, smollm):
    story = STORY_REQUEST | {"max_tokens": 100, "stream_options": {"include_usage": True}}
    seeded_story = story | {"seed": 1, "temperature": 1, "ignore_eos": True}
    expected_events = normalize_events(runtime.post(CHAT_PATH, story).content)
    expected_seeded_events = normalize_events(runtime.post(CHAT_PATH, seeded_story).content)
    translated_bodies = {
        path: build_request(path, "Tell me a story.", 100, temperature=0, stream=True)
        for path in (RESPONSES_PATH, MESSAGES_PATH)
    }
    with start_runtime(smollm, **SHARED_SETTINGS, MAX_WAITING="7") as failing_runtime:
        survivor = psutil.Process(runtime.process.pid)
        async with GatewayProcess(f"--backend=main={failing_runtime.url},{runtime.url}") as gateway:
            survivor.suspend()  # so that it fails its probes, and all streams go to the other
            try:
                await gateway.wait_for_metric("replicas_ready", 1)
                unseeded = await gateway.http.post(CHAT_PATH, json=story)
                translated = {
                    path: await gateway.http.post(path, json=body)
                    for path, body in translated_bodies.items()
                }
                seeded = await gateway.http.post(CHAT_PATH, json=seeded_story)
                received = await seeded.content.readuntil(b"\n\n")
                failing_runtime.process.send_signal(signal.SIGKILL)
            finally:
                survivor.resume()

            assert normalize_events(await unseeded.read()) == expected_events
            seeded_events = normalize_events(received + await seeded.content.read())
            assert seeded_events == expected_seeded_events
            usage = expected_events[-1]["usage"]
            text = "".join(
                event["choices"][0]["delta"]["content"] for event in expected_events[:-1]
            )
            for path, response in translated.items():
                result = summarize_result(parse_result(path, await response.read(), is_stream=True))
                assert result == (text, usage["prompt_tokens"], usage["completion_tokens"])
            assert await gateway.get_metric("resumes_total") == 4
            await gateway.wait_for_metric(
                "prompt_tokens_total", 4 * usage["prompt_tokens"], count="exact"
            )
            tokens = await gateway.get_metric("completion_tokens_total", count="exact")
            assert tokens == 3 * usage["completion_tokens"] + seeded_story["max_tokens"]
