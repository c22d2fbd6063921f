"""Lists the playground's models for a caller, without scaling any service up from zero."""

import asyncio
import contextlib
import random
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import aiohttp
from msgspec.structs import replace

from llm_core.http.asgi import Scope
from llm_core.http.client import read_json_response
from llm_core.openai.tasks import Task
from llm_gateway.upstream.pool import ReplicaPool, TenantPool
from llm_gateway.upstream.replica import Replica
from llm_playground.protocol import PLAYGROUND_MODELS_PATH, PlaygroundModel, PlaygroundModelList

_FETCH_TIMEOUT_SECONDS = 3
_CACHE_TTL_SECONDS = 10
_MAX_CONCURRENT_FETCHES = 64
_MAX_RESPONSE_BYTES = 256 * 1024
_MAX_TITLE_LENGTH, _MAX_TEXT_LENGTH = 80, 500


class PoolEntry(NamedTuple):
    """A replica pool, and the headers to send when its model list is fetched."""

    name: str
    pool: ReplicaPool
    headers: Mapping[str, str]
    is_alias: bool = False  # excluded from arenas, where it could be paired with itself
    accepts_any_model_name: bool = False


# Raises UnauthorizedError if the caller may not list models.
type EntryLister = Callable[[Scope], Sequence[PlaygroundModel | PoolEntry]]


class PlaygroundModelLister:
    """Builds the model list from hosted models and from what each pool's replicas report."""

    def __init__(self, list_entries: EntryLister) -> None:
        self._list_entries = list_entries
        self._fetch_semaphore = asyncio.Semaphore(_MAX_CONCURRENT_FETCHES)
        self._cached_fetches: dict[ReplicaPool, asyncio.Task[list[PlaygroundModel] | None]] = {}
        self._last_tasks = WeakKeyDictionary[ReplicaPool, Task]()

    async def list_models(self, scope: Scope) -> list[PlaygroundModel]:
        """Return the models that the caller of `scope` may use."""
        model_lists = await asyncio.gather(*map(self._expand_entry, self._list_entries(scope)))
        return [model for models in model_lists for model in models]

    async def _expand_entry(self, entry: PlaygroundModel | PoolEntry) -> list[PlaygroundModel]:
        if isinstance(entry, PlaygroundModel):
            return [entry]
        reported_models = [
            self._restore_task(entry, model) for model in await self._get_pool_models(entry)
        ]
        # The pool receives any model name, so its LoRA adapters are listed too, outside the arenas.
        if entry.accepts_any_model_name and len(reported_models) > 1:
            adapters = (
                replace(model, in_text_arena=False, in_vision_arena=False)
                for model in reported_models[1:]
            )
            return [
                _sanitize_model(entry._replace(name=reported_models[0].name), reported_models[0]),
                *adapters,
            ]
        return [_sanitize_model(entry, model) for model in reported_models[:1]]

    def _restore_task(self, entry: PoolEntry, model: PlaygroundModel) -> PlaygroundModel:
        """Give a model with no replica the task that its pool last reported."""
        if model.is_scaled_to_zero or model.is_down:
            return replace(model, task=self._last_tasks.get(entry.pool, model.task))
        self._last_tasks[entry.pool] = model.task
        return model

    async def _get_pool_models(self, entry: PoolEntry) -> list[PlaygroundModel]:
        """Return the models that a pool reports, or else a placeholder with the pool's state."""
        if isinstance(entry.pool, TenantPool) and entry.pool.requires_api_key:
            return [PlaygroundModel(entry.name, in_text_arena=False)]
        if not _get_replicas_to_query(entry.pool):
            is_down = entry.pool.is_down
            return [PlaygroundModel(entry.name, is_scaled_to_zero=not is_down, is_down=is_down)]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_FETCH_TIMEOUT_SECONDS):
                fetch = self._fetch_models if entry.pool.is_trusted else self._fetch_models_cached
                if (reported_models := await fetch(entry)) is not None:
                    return reported_models
        return [PlaygroundModel(entry.name, supports_prompt_inspection=False)]

    async def _fetch_models_cached(self, entry: PoolEntry) -> list[PlaygroundModel] | None:
        """Fetch a tenant's models through a short-lived cache, as there may be thousands.

        Tenants receive no API key, so all callers can share one response.
        """
        pool = entry.pool
        if pool not in self._cached_fetches:
            loop = asyncio.get_running_loop()
            self._cached_fetches[pool] = task = loop.create_task(self._fetch_models(entry))
            evict = partial(self._cached_fetches.pop, pool)
            task.add_done_callback(lambda _: loop.call_later(_CACHE_TTL_SECONDS, evict))
        return await asyncio.shield(self._cached_fetches[pool])

    async def _fetch_models(self, entry: PoolEntry) -> list[PlaygroundModel] | None:
        async with self._fetch_semaphore:
            if not (replicas := _get_replicas_to_query(entry.pool)):
                return None
            replica = random.choice(replicas)
            try:
                async with replica.session.get(
                    replica.build_url(PLAYGROUND_MODELS_PATH),
                    headers={**entry.headers, **entry.pool.model_headers, **replica.credentials},
                    timeout=aiohttp.ClientTimeout(total=_FETCH_TIMEOUT_SECONDS),
                    allow_redirects=False,
                ) as response:
                    if response.status == 401:  # a blind comparison cannot prompt for its key
                        return [PlaygroundModel(entry.name, in_text_arena=False)]
                    if response.status == 200:
                        return (
                            await read_json_response(
                                response, PlaygroundModelList, _MAX_RESPONSE_BYTES
                            )
                        ).models
            except aiohttp.ClientConnectorError:
                return [PlaygroundModel(entry.name, is_down=len(replicas) == 1)]
            except (aiohttp.ClientError, OSError, ValueError):
                pass
            return None


def _get_replicas_to_query(pool: ReplicaPool) -> list[Replica]:
    """An idle tenant is not probed, so its replica's readiness may be out of date."""
    return list(pool.replicas.values()) if isinstance(pool, TenantPool) else pool.ready_replicas


def _sanitize_model(entry: PoolEntry, reported_model: PlaygroundModel) -> PlaygroundModel:
    """Truncate the reported text and replace the name, since a tenant's data is untrusted."""
    is_arena_eligible = (
        reported_model.in_text_arena and reported_model.task == "generate" and not entry.is_alias
    )
    return PlaygroundModel(
        entry.name,
        title=reported_model.title[:_MAX_TITLE_LENGTH],
        description=reported_model.description[:_MAX_TEXT_LENGTH],
        link=reported_model.link[:_MAX_TEXT_LENGTH],
        supports_images=reported_model.supports_images,
        supports_prompt_inspection=reported_model.supports_prompt_inspection,
        is_scaled_to_zero=reported_model.is_scaled_to_zero,
        is_down=reported_model.is_down,
        is_loaded=reported_model.is_loaded,
        task=reported_model.task,
        in_text_arena=is_arena_eligible,
        in_vision_arena=is_arena_eligible and bool(reported_model.supports_images),
    )
