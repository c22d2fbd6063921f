"""Blind comparisons. No response reveals a model's name before the vote."""

import logging
import random
from collections.abc import Sequence
from contextlib import aclosing
from typing import Literal, get_args

from msgspec import Struct
from msgspec.structs import replace

from llm_core.errors import RequestError, TooManyRequestsError, UnavailableError
from llm_core.http.asgi import Scope
from llm_core.openai.parsing import parse_json
from llm_gateway.access.auth import BLIND_SCOPE_KEY
from llm_gateway.arena.model_list import PlaygroundModelLister
from llm_gateway.arena.votes import Comparison, Side, Vote, VoteStore, Winner
from llm_playground.chat import ChatHandler
from llm_playground.moderation import ModerationFailedError, ModerationFlaggedError
from llm_playground.protocol import (
    ChatEvents,
    FallbackEvent,
    PlaygroundChatRequest,
    PlaygroundModel,
)

log = logging.getLogger(__name__)

_ArenaName = Literal["text", "vision"]
ARENA_NAMES = get_args(_ArenaName)


class _StartRequest(Struct):
    arena: _ArenaName = "text"


class _TurnRequest(Struct):
    comparison: str
    side: Side
    conversation: PlaygroundChatRequest


class _VoteRequest(Struct):
    comparison: str
    winner: Winner


class _BlindModelError(RequestError):
    status = 502
    code = "blind_model_failed"


class _AlreadyVotedError(RequestError):
    status = 409
    code = "decided_comparison"


def get_eligible_models(models: Sequence[PlaygroundModel]) -> dict[str, list[str]]:
    """Return the model names of each arena that has at least two models."""
    names_by_arena = {
        "text": [model.name for model in models if model.in_text_arena],
        "vision": [model.name for model in models if model.in_vision_arena],
    }
    return {arena: names for arena, names in names_by_arena.items() if len(names) >= 2}


class Arena:
    """Handles the routes that start a comparison, generate its responses and record its vote."""

    def __init__(
        self, model_lister: PlaygroundModelLister, chat_handler: ChatHandler, vote_store: VoteStore
    ) -> None:
        self._model_lister = model_lister
        self._chat_handler = chat_handler
        self._vote_store = vote_store

    async def start_comparison(self, scope: Scope, body: bytearray) -> dict[str, str]:
        """Create a comparison of two random models that are not down, and return its ID."""
        arena = parse_json(body, _StartRequest).arena
        models = await self._model_lister.list_models(scope)
        if arena not in get_eligible_models(models):
            raise RequestError(
                f"the {arena} arena has fewer than two eligible models", param="arena"
            )
        names = get_eligible_models([model for model in models if not model.is_down]).get(arena)
        if not names:
            raise UnavailableError(
                f"the {arena} arena has fewer than two working models", code="arena_down"
            )
        pair = random.SystemRandom().sample(names, 2)
        return {"comparison": await self._vote_store.create_comparison(Comparison(arena, *pair))}

    async def handle_chat(self, scope: Scope, body: bytearray) -> ChatEvents:
        """Return the event stream of one side of a comparison that has no vote yet."""
        turn = parse_json(body, _TurnRequest)
        comparison = await self._vote_store.get_comparison(turn.comparison)
        if await self._vote_store.has_vote(turn.comparison):  # a vote reveals the models' names
            raise _AlreadyVotedError("this comparison already has a vote; start a new comparison")
        if turn.conversation.images and comparison.arena != "vision":
            raise RequestError("images need a comparison in the vision arena; start a new one")
        model = comparison.model_a if turn.side == "a" else comparison.model_b
        return self._stream_anonymized_events(scope, turn, model)

    async def cast_vote(self, _: Scope, body: bytearray) -> Vote:
        """Record the vote and return it with both models' names."""
        vote_request = parse_json(body, _VoteRequest)
        return await self._vote_store.cast_vote(vote_request.comparison, vote_request.winner)

    async def _stream_anonymized_events(
        self, scope: Scope, turn: _TurnRequest, model: str
    ) -> ChatEvents:
        """Yield the chat events of `model`, replacing errors that could identify it."""
        events = self._chat_handler.stream_events(
            {**scope, BLIND_SCOPE_KEY: True}, replace(turn.conversation, model=model)
        )
        has_answered = False
        try:
            async with aclosing(events):
                async for event in events:
                    if isinstance(event, FallbackEvent):  # the vote would rate the wrong model
                        raise UnavailableError("a fallback served the request")
                    if not has_answered:
                        await self._vote_store.mark_side_answered(turn.comparison, turn.side)
                        has_answered = True
                    yield event
        except (ModerationFlaggedError, ModerationFailedError):
            raise
        except RequestError as error:
            log.warning("Arena request to model %s failed with status %d", model, error.status)
            if error.status == TooManyRequestsError.status:
                raise TooManyRequestsError("too many requests; retry later") from None
            raise _BlindModelError(f"model {turn.side.upper()} failed to respond") from None
