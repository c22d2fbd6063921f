"""The gateway's models, its blind comparisons and its votes, over HTTP."""

import asyncio
import contextlib
import re
import sqlite3

import pytest
import pytest_asyncio
from aiohttp import web

from tests.support.gateway import (
    FakeBackend,
    begin_stream,
    encode_event,
    encode_text_event,
    read_error,
)
from tests.support.playground import (
    build_hosted_entry,
    create_playground,
    join_text,
    read_events,
    respond_with_chunks,
)
from tests.support.servers import build_user_messages

pytestmark = pytest.mark.asyncio(loop_scope="module")

MODEL_NAME_PATTERN = re.compile("alpha|beta|secret|seer")
IMAGE_CONTENT = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared_harness(tmp_path_factory):
    async with create_playground(tmp_path_factory.mktemp("arena")) as harness:
        only_vision = {"text-arena": False, "vision-arena": True}
        endpoints = build_hosted_entry(harness.models, "secret", anony_only=True, **only_vision)
        endpoints |= build_hosted_entry(harness.models, "seer", description="Sees.", **only_vision)
        async with harness.run_gateway(endpoints=endpoints):
            yield harness


@pytest.fixture
def harness(shared_harness):
    shared_harness.models.reset()
    return shared_harness


async def count_votes(harness, arena="text"):
    rows = (await harness.get("arena/leaderboard"))[arena]
    return sum(row["wins"] + row["ties"] + row["losses"] for row in rows) // 2


async def test_blind_only_model_is_unlisted_and_not_addressable_by_name(harness):
    model_list = await harness.get("models")
    descriptions = {model["name"]: model["description"] for model in model_list["models"]}
    assert descriptions == {"alpha": "", "beta": "", "seer": "Sees."}
    assert model_list["arenas"] == ["text", "vision"]
    assert (await harness.post_chat(model="secret")).status == 404


@pytest.mark.parametrize(
    ("arena", "models"), [("text", {"alpha", "beta"}), ("vision", {"secret", "seer"})]
)
async def test_arena_draws_from_its_own_models_and_vote_reveals_them(harness, arena, models):
    comparison = await harness.create_answered_comparison(arena=arena)
    vote = await (await harness.cast_vote(comparison)).json()
    assert [body["model"] for body in harness.models.bodies] == [vote["model_a"], vote["model_b"]]
    assert {row["model"] for row in (await harness.get("arena/leaderboard"))[arena]} == models


async def test_decided_comparison_rejects_further_chats(harness):
    comparison = await harness.create_answered_comparison(arena="vision")
    await harness.cast_vote(comparison)
    response = await harness.post_blind_chat(comparison, "a")
    assert (await read_error(response))["code"] == "decided_comparison"


async def test_only_vision_arena_accepts_images(harness):
    comparison = await harness.start_comparison(arena="vision")
    assert (await harness.post_blind_chat(comparison, "a", IMAGE_CONTENT)).status == 200
    rejected = await harness.post_blind_chat(await harness.start_comparison(), "a", IMAGE_CONTENT)
    assert "start a new one" in (await read_error(rejected))["message"]


def reject_with_model_name(status):
    async def respond(request, body):
        error = {"message": body["model"], "code": body["model"], "param": body["model"]}
        return web.json_response({"error": error}, status=status)

    return respond


async def fail_stream_with_model_name(request, body):
    error = {"message": body["model"], "code": "moderation_flagged"}
    return await begin_stream(request, encode_text_event("Hi"), encode_event({"error": error}))


@pytest.mark.parametrize("arena", ["text", "vision"])
@pytest.mark.parametrize(
    "handler",
    [
        respond_with_chunks({"content": "Hi"}),
        fail_stream_with_model_name,
        *map(reject_with_model_name, (400, 401, 404, 429, 500)),
    ],
)
async def test_blind_response_never_contains_model_name(harness, arena, handler):
    harness.models.handler = handler
    comparison = await harness.start_comparison(arena=arena)
    response = await harness.post_blind_chat(comparison, "a")
    assert harness.models.bodies
    assert response.status != 401  # the page would prompt for a key
    assert not MODEL_NAME_PATTERN.search(f"{response.headers} {await response.text()}")


async def test_blind_chat_ignores_model_field_from_client(harness):
    comparison = await harness.start_comparison()
    conversation = {"model": "seer", "messages": build_user_messages("Hi")}
    response = await harness.post(
        "arena/chat", comparison=comparison, side="a", conversation=conversation
    )
    assert join_text(await read_events(response)) == "abc"
    assert harness.models.bodies[0]["model"] in ("alpha", "beta")


async def test_vote_requires_known_comparison_with_both_responses(harness):
    comparison = await harness.start_comparison()
    await (await harness.post_blind_chat(comparison, "a")).read()
    harness.models.handler = reject_with_model_name(400)
    await (await harness.post_blind_chat(comparison, "b")).read()
    premature_vote = await harness.cast_vote(comparison)
    assert (premature_vote.status, MODEL_NAME_PATTERN.search(await premature_vote.text())) == (
        409,
        None,
    )
    assert (await harness.cast_vote("unknown")).status == 404
    assert (await read_error(await harness.cast_vote(comparison, "c")))["param"] == "winner"


async def test_concurrent_votes_on_one_comparison_count_once(harness):
    before, comparison = await count_votes(harness), await harness.create_answered_comparison()
    responses = await asyncio.gather(
        *(harness.cast_vote(comparison, w) for w in ["a", "b", "tie"] * 4)
    )
    assert len({await response.text() for response in responses}) == 1
    assert await count_votes(harness) == before + 1


async def test_votes_and_open_comparisons_survive_gateway_kill(tmp_path):
    async with create_playground(tmp_path) as harness:
        async with harness.run_gateway():
            decided = await harness.create_answered_comparison()
            undecided = await harness.create_answered_comparison()
            await harness.cast_vote(decided)
        async with harness.run_gateway():
            assert (await (await harness.cast_vote(decided, "b")).json())["winner"] == "a"
            assert await count_votes(harness) == 1
            await harness.cast_vote(undecided, "both_bad")
            assert await count_votes(harness) == 2


async def test_two_gateways_share_the_votes_file_during_an_upgrade(tmp_path):
    async with (
        create_playground(tmp_path) as old,
        create_playground(tmp_path) as new,
        old.run_gateway(),
        new.run_gateway(),
    ):

        async def vote_across_gateways(first, second):
            response = await second.cast_vote(await first.create_answered_comparison())
            return response.status

        pairs = [(old, new), (new, old)] * 5
        assert set(await asyncio.gather(*(vote_across_gateways(*pair) for pair in pairs))) == {200}
        assert [await count_votes(old), await count_votes(new)] == [10, 10]
    with contextlib.closing(sqlite3.connect(tmp_path / "votes.sqlite")) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


async def test_model_list_sends_no_request_and_fallback_is_reported_but_not_rated(tmp_path):
    async with create_playground(tmp_path) as harness, FakeBackend() as idle_backend:
        flags = f"--backend=idle={idle_backend.url}", "--fallback=idle=alpha"
        async with harness.run_gateway(*flags):
            await harness.gateway.wait_for_metric("replicas_ready", 1, service="idle")
            comparisons = [await harness.start_comparison() for _ in range(60)]
            idle_backend.probe_status = 503
            await harness.gateway.wait_for_metric("replicas_ready", 0, service="idle")
            models = (await harness.get("models"))["models"]
            assert [model["name"] for model in models if model["is_down"]] == ["idle"]
            assert await harness.gateway.get_metric("requests_total") == 0

            first, *_ = await read_events(await harness.post_chat(model="idle"))
            assert first == {"type": "fallback", "model": "alpha"}
            while (
                await harness.post_blind_chat(comparison := comparisons.pop(), "a")
            ).status == 200:
                pass  # until side "a" is the service that is down
            await (await harness.post_blind_chat(comparison, "b")).read()
            assert (await harness.cast_vote(comparison)).status == 409


async def test_arena_draws_no_model_that_is_down(tmp_path):
    async with create_playground(tmp_path) as harness, FakeBackend() as failed_backend:
        failed_backend.probe_status = 503
        async with harness.run_gateway(f"--backend=failed={failed_backend.url}"):
            for _ in range(15):
                vote = await harness.cast_vote(await harness.create_answered_comparison())
                assert set((await vote.json()).values()) == {"alpha", "beta", "a"}

            harness.models.probe_status = 503
            await harness.gateway.wait_for_metric("replicas_ready", 0)
            assert (await harness.get("models"))["arenas"] == ["text"]
            rejection = await (await harness.post("arena/comparisons")).json()
            assert rejection["error"]["code"] == "arena_down"


async def test_playground_routes_require_api_key_and_apply_its_limits(tmp_path):
    async with create_playground(tmp_path) as harness:
        async with harness.run_gateway("--api-keys=sesame", "--concurrent-requests=1"):
            for route in ("models", "arena/leaderboard"):
                assert (await harness.http.get(f"/playground/{route}")).status == 401
            for route in ("chat", "arena/comparisons", "arena/chat", "arena/votes"):
                assert (await harness.post(route)).status == 401

            harness.http.headers["Authorization"] = "Bearer sesame"
            await (await harness.post_chat()).read()
            assert await harness.gateway.get_metric("completion_tokens_total", key="key-1") == 3
            assert (
                await harness.gateway.get_metric("requests_total", key="key-1", status="200") == 1
            )

            harness.models.handler = respond_with_chunks("Hi", asyncio.Event())
            async with await harness.post_chat():
                assert (await harness.post_chat()).status == 429
                comparison = await harness.start_comparison()
                assert (await harness.post_blind_chat(comparison, "a")).status == 429
            await harness.gateway.wait_for_metric("requests_total", 1, status="499")
        assert not any("Authorization" in headers for headers in harness.models.headers)
