"""The gateway's playground settings.

The playground's routes in a gateway.
"""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from llm_core.errors import SettingError
from llm_core.http.asgi import AsgiApp, Scope
from llm_gateway.arena.comparisons import ARENA_NAMES, Arena, get_eligible_models
from llm_gateway.arena.model_list import EntryLister, PlaygroundModelLister
from llm_gateway.arena.ratings import LeaderboardEntry, compute_leaderboard
from llm_gateway.arena.votes import VoteStore, open_votes_database
from llm_playground.app import PlaygroundApp
from llm_playground.chat import PLAYGROUND_CHAT_PATH, ChatHandler
from llm_playground.moderation import Moderator
from llm_playground.protocol import PLAYGROUND_MODELS_PATH, PlaygroundModelList


@dataclass(frozen=True)
class PlaygroundConfig:
    votes_file: Path
    moderator: Moderator | None = None

    @classmethod
    def from_options(
        cls, votes_file: str | None, moderation_url: str | None, environ: Mapping[str, str]
    ) -> Self:
        """Build the settings from --votes-file, --moderation-url and the environment."""
        return cls(
            _resolve_votes_file(votes_file, environ), _build_moderator(moderation_url, environ)
        )


def _resolve_votes_file(configured_path: str | None, environ: Mapping[str, str]) -> Path:
    """Return the votes file's path. An explicit path is validated now, the default on first use."""
    if configured_path is None:
        state_directory = environ.get("XDG_STATE_HOME") or Path(
            environ.get("HOME", ""), ".local/state"
        )
        return Path(state_directory, "llmservice", "votes.sqlite")
    if not configured_path.strip():
        raise SettingError("--votes-file is empty; set it to a file path, or omit it")
    open_votes_database(Path(configured_path)).close()
    return Path(configured_path)


def _build_moderator(url: str | None, environ: Mapping[str, str]) -> Moderator | None:
    flags = [] if url is None else [f"--moderation-url={url}"]
    variables = {name: text for name, text in environ.items() if name.startswith("MODERATION_")}
    if not (flags or variables):
        return None
    from llm_core.settings import read_settings  # lazy: pydantic would slow a router's startup

    return Moderator.from_settings(read_settings(flags, variables))


def add_playground(api: AsgiApp, config: PlaygroundConfig, list_entries: EntryLister) -> AsgiApp:
    """Wrap `api` in an ASGI application that also serves the playground and arena routes."""
    chat_handler, vote_store = ChatHandler(api, config.moderator), VoteStore(config.votes_file)
    model_lister = PlaygroundModelLister(list_entries)
    arena = Arena(model_lister, chat_handler, vote_store)

    async def list_models(scope: Scope, _: bytearray) -> PlaygroundModelList:
        models = await model_lister.list_models(scope)
        return PlaygroundModelList(
            [model for model in models if not model.is_blind_only],
            list(get_eligible_models(models)),
        )

    async def get_leaderboard(*_: object) -> dict[str, list[LeaderboardEntry]]:
        return {
            name: await asyncio.to_thread(compute_leaderboard, await vote_store.get_tallies(name))
            for name in ARENA_NAMES
        }

    return PlaygroundApp(
        api,
        list_entries,
        {
            ("GET", PLAYGROUND_MODELS_PATH): list_models,
            ("POST", PLAYGROUND_CHAT_PATH): chat_handler,
            ("POST", "/playground/arena/comparisons"): arena.start_comparison,
            ("POST", "/playground/arena/chat"): arena.handle_chat,
            ("POST", "/playground/arena/votes"): arena.cast_vote,
            ("GET", "/playground/arena/leaderboard"): get_leaderboard,
        },
    )
