"""The metadata routes that a router serves for its pods. None triggers a scale from zero."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from llm_core.contracts import prefix_query
from llm_core.contracts.cache_scope import VARY_HEADER
from llm_core.contracts.stream_resume import FINGERPRINT_HEADER
from llm_core.errors import ModelNotFoundError
from llm_core.openai import protocol
from llm_gateway.upstream.pool import ReplicaPool

ModelCard = dict[str, Any]

_FETCH_TIMEOUT_SECONDS = 3


class _ModelListResponse(msgspec.Struct):
    data: list[ModelCard]


class RouterEndpoints:
    def __init__(self, pool: ReplicaPool, model_ids: Sequence[str], created: int) -> None:
        self.pool = pool
        names = model_ids or [pool.name]
        self.model_id = names[0]  # the others are adapters
        self._model_cards = [protocol.build_model_card(name, created) for name in names]

    def get_readiness_headers(self) -> list[tuple[bytes, bytes]]:
        fingerprints = [
            replica.fingerprint for replica in self.pool.ready_replicas if replica.fingerprint
        ]
        headers = [(FINGERPRINT_HEADER.encode(), value.encode()) for value in fingerprints[:1]]
        return [*headers, (VARY_HEADER.encode(), self.pool.cache_vary.encode())]

    async def list_models(self, headers: Mapping[str, str]) -> list[ModelCard]:
        """Return a pod's model list, or the cached list if no pod responds."""
        body = await self._fetch_from_replica("/v1/models", headers, raise_auth_errors=True)
        try:
            model_list = msgspec.json.decode(body, type=_ModelListResponse)
        except (ValueError, RecursionError):
            return self._model_cards
        self._model_cards = model_list.data or self._model_cards
        return self._model_cards

    async def get_model(self, name: str, headers: Mapping[str, str]) -> ModelCard:
        """Return the card for `name`. As in the runtime, any name matches without adapters."""
        cards = await self.list_models(headers)
        for card in cards:
            if card.get("id") == name:
                return card
        if len(cards) == 1 or name == "model":
            return cards[0]
        names = " or ".join(str(card.get("id")) for card in cards)
        raise ModelNotFoundError(f"model {name[:200]!r} not found; use {names}")

    async def query_prefix_match(
        self, headers: Mapping[str, str]
    ) -> prefix_query.PrefixMatchResponse:
        """Return the best match among the pods. An outer gateway sees them as one replica."""
        prefix_matches = await asyncio.gather(
            *(
                replica.query_prefix_match({**headers, **self.pool.model_headers})
                for replica in self.pool.ready_replicas
            )
        )
        block_count = max(
            (prefix_match.block_count for prefix_match in prefix_matches if prefix_match), default=0
        )
        return prefix_query.PrefixMatchResponse(block_count, self.pool.demand)

    async def fetch_replica_metrics(self) -> bytes:
        if self.pool.model_headers:
            return b""  # a pool pod's metrics also cover other services
        text = await self._fetch_from_replica("/metrics", {})
        return text if text.endswith(b"\n") else b""

    async def _fetch_from_replica(
        self, path: str, headers: Mapping[str, str], *, raise_auth_errors: bool = False
    ) -> bytes:
        """GET `path` from the first pod by URL, so that counters agree between routers' scrapes."""
        if not self.pool.ready_replicas:
            return b""
        replicas = self.pool.ready_replicas
        if split := self.pool.canary:
            replicas = split.stable.filter_replicas(replicas) or replicas
        replica = min(replicas, key=lambda candidate: candidate.name)
        return await replica.fetch(
            path,
            {**headers, **self.pool.model_headers},
            _FETCH_TIMEOUT_SECONDS,
            raise_auth_errors=raise_auth_errors,
        )
