"""Moderates messages and completions through an OpenAI-compatible `/v1/moderations`."""

import io
import logging
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Self

from msgspec import Meta, Struct

from llm_core.errors import RequestError, UnavailableError
from llm_core.http.client import read_json_response
from llm_core.openai import protocol
from llm_playground.protocol import ChatEvents, InlineImagePart, PlaygroundChatRequest, TextEvent

if TYPE_CHECKING:
    from llm_core.settings import Settings

log = logging.getLogger(__name__)

_REQUEST_TIMEOUT_SECONDS = 15
_MAX_RESPONSE_BYTES = 4 * 2**20
_MAX_IMAGES = 16
_MIN_CHARACTERS_PER_CHECK = 120


class ModerationFlaggedError(RequestError):
    code = "moderation_flagged"


class ModerationFailedError(UnavailableError):
    code = "moderation_failed"


class _ModerationResult(Struct):
    flagged: bool


class _ModerationResponse(Struct):
    results: Annotated[list[_ModerationResult], Meta(min_length=1)]


@dataclass(frozen=True)
class Moderator:
    url: str = field(repr=False)
    key: str | None = field(default=None, repr=False)

    @classmethod
    def from_settings(cls, settings: "Settings") -> Self | None:
        url, key = settings.moderation_url, settings.moderation_api_key
        return cls(url, key.get_secret_value() if key else None) if url else None

    async def check_request(self, request: PlaygroundChatRequest) -> None:
        """Moderate every message, since the client supplies the history too."""
        if len(images := request.images) > _MAX_IMAGES:
            raise RequestError(
                f"messages has {len(images)} images; the limit is {_MAX_IMAGES}", param="messages"
            )
        if texts := [text for text in request.texts if text]:
            await self._check_inputs(texts, "the message")
        for image in images:  # OpenAI accepts one image for each request
            await self._check_inputs([image], "an image")

    async def moderate_stream(self, events: ChatEvents) -> ChatEvents:
        """Buffer text until the completion up to that point has passed moderation.

        Each check covers all earlier text. The interval grows with the completion, so the total
        moderated is a small multiple of its length.
        """
        approved, buffered = TextEvent(), TextEvent()
        async with aclosing(events):
            async for event in events:
                if isinstance(event, TextEvent):
                    buffered = _concatenate_events(buffered, event)
                    interval = max(_MIN_CHARACTERS_PER_CHECK, _count_characters(approved) // 4)
                    if _count_characters(buffered) < interval:
                        continue
                if _count_characters(buffered):
                    approved = _concatenate_events(approved, buffered)
                    await self._check_inputs(
                        [*filter(None, (approved.reasoning, approved.text))], "the completion"
                    )
                    yield buffered
                    buffered = TextEvent()
                if not isinstance(event, TextEvent):
                    yield event

    async def _check_inputs(self, inputs: Sequence[str | InlineImagePart], subject: str) -> None:
        import aiohttp  # here, since a runtime without moderation starts faster without it

        headers = {"content-type": "application/json"}
        if self.key:
            headers["authorization"] = f"Bearer {self.key}"
        try:
            async with (
                aiohttp.ClientSession(trust_env=True) as session,  # for HTTPS_PROXY
                session.post(
                    self.url,
                    data=io.BytesIO(protocol.encode_json({"input": inputs})),
                    headers=headers,
                    allow_redirects=False,
                    timeout=aiohttp.ClientTimeout(total=_REQUEST_TIMEOUT_SECONDS),
                ) as response,
            ):
                if response.status != 200:
                    raise _build_moderation_error(subject, f"returned HTTP {response.status}")
                moderation = await read_json_response(
                    response, _ModerationResponse, _MAX_RESPONSE_BYTES
                )
        except (aiohttp.ClientError, OSError) as error:
            raise _build_moderation_error(
                subject, f"did not respond ({type(error).__name__})"
            ) from None
        except ValueError:
            raise _build_moderation_error(
                subject, "returned an invalid /v1/moderations response"
            ) from None
        if any(result.flagged for result in moderation.results):
            raise ModerationFlaggedError(f"{subject} was blocked by moderation")


def _concatenate_events(first: TextEvent, second: TextEvent) -> TextEvent:
    return TextEvent(first.text + second.text, first.reasoning + second.reasoning)


def _count_characters(event: TextEvent) -> int:
    return len(event.text) + len(event.reasoning)


def _build_moderation_error(subject: str, reason: str) -> ModerationFailedError:
    log.warning("MODERATION_URL %s", reason)
    return ModerationFailedError(f"{subject} was blocked, since the moderation service {reason}")
