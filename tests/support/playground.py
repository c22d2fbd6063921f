"""Fake models and a fake moderator, and an HTTP client for the playground's routes."""

import contextlib
import json

from aiohttp import web

from tests.support.gateway import (
    DONE_EVENT,
    FakeBackend,
    GatewayProcess,
    begin_stream,
    encode_event,
    encode_text_event,
    parse_events,
)
from tests.support.servers import build_user_messages


def respond_with_chunks(*chunks):
    """Return a handler that streams `chunks`: each a text, a delta, or an Event to wait for."""

    async def respond(request, body):
        response = await begin_stream(request, headers={"X-Model": body["model"]})
        for chunk in chunks:
            if isinstance(chunk, str):
                await response.write(encode_text_event(chunk))
            elif isinstance(chunk, dict):
                await response.write(
                    encode_event({"model": body["model"], "choices": [{"delta": chunk}]})
                )
            else:
                await chunk.wait()
        await response.write(DONE_EVENT)
        return response

    return respond


async def respond_as_moderator(request, body):
    return web.json_response({"results": [{"flagged": "rude" in str(i)} for i in body["input"]]})


def build_hosted_entry(backend, name, **options):
    entry = {"model_name": name, "api_type": "openai", "api_base": backend.url, "api_key": "x"}
    return {name: entry | options}


class PlaygroundHarness:
    """A gateway whose models, including `alpha` and `beta`, are all one fake backend."""

    def __init__(self, directory, models):
        self.directory, self.models = directory, models

    @contextlib.asynccontextmanager
    async def run_gateway(self, *args, endpoints=None):
        endpoints_file = self.directory / "endpoints.json"
        endpoints_file.write_text(json.dumps(endpoints or {}))
        async with GatewayProcess(
            *(f"--backend={name}={self.models.url}" for name in ("alpha", "beta")),
            f"--votes-file={self.directory / 'votes.sqlite'}",
            f"--register={endpoints_file}",
            *args,
        ) as self.gateway:
            for name in ("alpha", "beta"):
                await self.gateway.wait_for_metric("replicas_ready", 1, service=name)
            self.url, self.http = self.gateway.url, self.gateway.http
            yield self

    async def get(self, route, **options):
        return await (await self.http.get(f"/playground/{route}", **options)).json()

    async def post(self, route, **body):
        return await self.http.post(f"/playground/{route}", json=body)

    async def post_chat(self, text="Hi", **fields):
        return await self.post(
            "chat", **{"model": "alpha", "messages": build_user_messages(text), **fields}
        )

    async def start_comparison(self, **body):
        return (await (await self.post("arena/comparisons", **body)).json())["comparison"]

    async def post_blind_chat(self, comparison, side, content="Hi"):
        conversation = {"messages": build_user_messages(content)}
        return await self.post(
            "arena/chat", comparison=comparison, side=side, conversation=conversation
        )

    async def create_answered_comparison(self, **body):
        comparison = await self.start_comparison(**body)
        for side in "ab":
            await (await self.post_blind_chat(comparison, side)).read()
        return comparison

    async def cast_vote(self, comparison, winner="a"):
        return await self.post("arena/votes", comparison=comparison, winner=winner)


@contextlib.asynccontextmanager
async def create_playground(directory):
    async with FakeBackend() as models:
        yield PlaygroundHarness(directory, models)


async def read_events(response):
    return parse_events(await response.read())


def join_text(events):
    return "".join(event.get("text", "") for event in events)
