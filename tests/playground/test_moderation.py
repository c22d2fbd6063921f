import asyncio

import pytest
import pytest_asyncio
from aiohttp import web

from tests.support.gateway import (
    FakeBackend,
    abort_connection,
    read_error,
    respond_with_error,
    wait_until,
)
from tests.support.playground import (
    create_playground,
    join_text,
    read_events,
    respond_as_moderator,
    respond_with_chunks,
)
from tests.support.servers import build_user_messages

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared_harness(tmp_path_factory):
    async with (
        create_playground(tmp_path_factory.mktemp("site")) as harness,
        FakeBackend() as harness.moderator,
        harness.run_gateway(f"--moderation-url={harness.moderator.url}/v1/moderations"),
    ):
        yield harness


@pytest.fixture
def harness(shared_harness):
    shared_harness.models.reset()
    shared_harness.moderator.reset()
    shared_harness.moderator.handler = respond_as_moderator
    return shared_harness


def build_image_messages(url):
    return build_user_messages([{"type": "image_url", "image_url": {"url": url}}])


def respond_with_body(body):
    async def respond(request, _):
        return web.Response(body=body)

    return respond


@pytest.mark.parametrize(
    "messages",
    [
        build_user_messages("rude"),
        build_user_messages([{"type": "text", "text": "rude"}]),
        build_image_messages("data:image/png;base64,rude"),
        [{"role": "system", "content": "rude"}, *build_user_messages("Hi")],
        [
            *build_user_messages("Hi"),
            {"role": "assistant", "content": "rude"},
            *build_user_messages("Go on"),
        ],
    ],
)
async def test_flagged_input_never_reaches_model(harness, messages):
    response = await harness.post_chat(messages=messages)
    assert (await read_error(response))["code"] == "moderation_flagged"
    assert not harness.models.bodies


async def test_remote_image_is_rejected_and_unmoderated_fields_are_dropped(harness):
    assert (
        await harness.post_chat(messages=build_image_messages(f"{harness.models.url}/a.png"))
    ).status == 400
    messages = [build_user_messages("Hi")[0] | {"name": "rude"}]
    await (await harness.post_chat(messages=messages, tools=["rude"])).read()
    assert [body["messages"] for body in harness.models.bodies] == [build_user_messages("Hi")]
    assert "tools" not in harness.models.bodies[0]


@pytest.mark.parametrize("last_chunk", ["de", {"reasoning_content": "rude"}])
async def test_flagged_completion_is_stopped_before_flagged_text_is_sent(harness, last_chunk):
    polite = "Polite. " * 20 + "ru"
    harness.models.handler = respond_with_chunks(
        polite, last_chunk, " and so on" * 20, asyncio.Event()
    )
    *events, error = await read_events(await harness.post_chat())
    assert events == [{"type": "words", "text": polite}]
    assert error["error"]["message"] == "the completion was blocked by moderation"
    await wait_until(lambda: harness.models.in_flight_count == 0)


async def test_long_completion_passes_intact_with_few_moderation_requests(harness):
    harness.models.handler = respond_with_chunks(*["word "] * 4000)
    assert join_text(await read_events(await harness.post_chat())) == "word " * 4000
    assert harness.moderator.bodies[-1] == {"input": ["word " * 4000]}
    assert len(harness.moderator.bodies) < 30


@pytest.mark.parametrize(
    "failure",
    [
        abort_connection,
        respond_with_error(500),
        respond_with_error(401),
        *map(
            respond_with_body,
            [b"ok", b"{}", b'{"results": []}', b'{"results": [{"flagged": null}]}'],
        ),
    ],
)
async def test_moderation_failure_blocks_request(harness, failure):
    harness.moderator.handler = failure
    response = await harness.post_chat()
    assert (response.status, (await read_error(response))["code"]) == (503, "moderation_failed")
    assert not harness.models.bodies


async def test_moderation_failure_after_input_check_blocks_completion(harness):
    async def fail_after_model_request(request, body):
        handler = abort_connection if harness.models.bodies else respond_as_moderator
        return await handler(request, body)

    harness.moderator.handler = fail_after_model_request
    assert (await read_error(await harness.post_chat()))["code"] == "moderation_failed"


async def test_moderation_applies_to_arena_but_not_to_api(harness):
    blind = await harness.post_blind_chat(await harness.start_comparison(), "a", "rude")
    assert (await read_error(blind))["code"] == "moderation_flagged"
    assert await harness.gateway.get_chat_status("rude", model="alpha") == 200


@pytest.mark.parametrize(
    ("build_messages", "limit"),
    [
        (lambda count: build_user_messages("Hi") * count, 1000),
        (
            lambda count: [
                *build_image_messages("data:image/png;base64,AAAA") * count,
                *build_user_messages("Hi"),
            ],
            16,
        ),
    ],
    ids=["messages", "images"],
)
async def test_chat_enforces_message_and_image_limits(harness, build_messages, limit):
    for count, status in ((limit, 200), (limit + 1, 400), (100 * limit, 400)):
        response = await harness.post_chat(messages=build_messages(count))
        await response.read()
        assert response.status == status
