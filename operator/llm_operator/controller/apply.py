"""Applies a plan, and caches each response so that the next reconcile sees the write."""

import logging
from datetime import datetime
from http import HTTPStatus
from typing import cast

from llm_core.errors import LLMServiceError
from llm_operator.api.llmservice import PartialLLMService
from llm_operator.api.status import LLMServiceStatus
from llm_operator.controller.cache import ObjectCache
from llm_operator.controller.diff import ObjectWrite, plan_write
from llm_operator.controller.plan import ReconcilePlan
from llm_operator.diagnosis.result import Diagnosis
from llm_operator.errors import ApiError
from llm_operator.kube.client import KubeClient
from llm_operator.kube.kinds import (
    EVENT,
    JOB,
    POD,
    WORKLOAD_KINDS,
    Kind,
    KubeObject,
    ObjectKey,
    get_key,
)
from llm_operator.kube.objects import AnyResource, Resource
from llm_operator.manifests.metadata import is_owned_by
from llm_operator.status.apply_errors import (
    NAME_TAKEN_REASON,
    diagnose_name_conflict,
    diagnose_rejected_write,
)

logger = logging.getLogger(__name__)


class NameTakenError(LLMServiceError):
    """An object that the service does not own has the name of one of its children."""

    def __init__(self, live: Resource) -> None:
        super().__init__(f"{live['kind']} {get_key(live)} is not owned by the service")
        self.live = live


class PlanApplier:
    def __init__(
        self, client: KubeClient, cache: ObjectCache, service: PartialLLMService, now: datetime
    ) -> None:
        self._client = client
        self._cache = cache
        self._service = service
        self._now = now
        self.written_kinds: set[Kind] = set()

    async def apply_plan(self, plan: ReconcilePlan) -> tuple[Diagnosis | None, Diagnosis | None]:
        """Apply the writes. Return the first model rejection and the first router rejection."""
        rejection = await self.apply_writes(plan.writes)
        if rejection and self.written_kinds.isdisjoint(WORKLOAD_KINDS):
            await self.apply_writes(plan.last_ready_scale_writes)
        return rejection, await self.apply_writes(plan.router_writes)

    async def update_status(self, status: LLMServiceStatus) -> None:
        metadata = self._service.metadata
        kind, name = metadata.owner
        key = ObjectKey(metadata.namespace, name)
        stored = await self._client.replace_status(kind, key, metadata.uid, status.to_manifest())
        self._cache.put(kind, stored)

    async def record_event(self, event: KubeObject) -> None:
        """Create `event`. A duplicate or rejected Event must not block the status update."""
        try:
            await self._client.create(EVENT, event)
        except ApiError as error:
            if error.is_rejection:
                logger.warning("cannot post the Event %s: %s", get_key(event), error)
            elif not error.is_conflict:
                raise

    async def apply_writes(self, writes: list[ObjectWrite]) -> Diagnosis | None:
        """Apply `writes` in order, and return the first rejection."""
        first_rejection = None
        for write in writes:
            if first_rejection is None or write.is_independent:
                rejection = await self._apply_write(write)
                first_rejection = first_rejection or rejection
        return first_rejection

    async def _apply_write(self, write: ObjectWrite) -> Diagnosis | None:
        try:
            await (
                self._update_object(write, write.live) if write.live else self._create_object(write)
            )
        except NameTakenError as error:
            return diagnose_name_conflict(error.live, self._service.metadata)
        except ApiError as error:
            if write.kind is POD and error.status == HTTPStatus.NOT_FOUND:
                return None  # deleted since it was observed
            if not error.is_rejection:
                raise
            if write.kind is not JOB:  # a rejected preflight Job must not block the pods
                return diagnose_rejected_write(write.manifest, str(error), self._service, self._now)
        else:
            self.written_kinds.add(write.kind)
        return None

    async def _update_object(self, write: ObjectWrite, live: AnyResource) -> None:
        if write.patch:
            live = await self._client.patch(write.kind, get_key(live), write.patch)
        if not write.is_patch_only:
            live = await self._client.apply(write.kind, write.manifest, live["metadata"]["uid"])
        self._cache.put(write.kind, live)
        logger.info("changed %s %s", write.kind.name, get_key(live))

    async def _create_object(self, write: ObjectWrite) -> None:
        """Create the object. The name may be in use, since the cache has only labelled objects."""
        if not (live := await self._create_or_get_existing(write)):
            logger.info("created %s %s", write.kind.name, get_key(write.manifest))
        elif not is_owned_by(live, self._service.metadata):
            raise NameTakenError(live)
        elif update_write := plan_write(write.manifest, live):
            await self._update_object(update_write, live)

    async def _create_or_get_existing(self, write: ObjectWrite) -> Resource | None:
        kind, key = write.kind, get_key(write.manifest)
        ready = self._service.status.get_condition("Ready")
        if (
            ready
            and ready.reason == NAME_TAKEN_REASON
            and (live := await self._client.get(kind, key))
        ):
            return cast("Resource", live)  # avoids a write that would conflict
        try:
            self._cache.put(kind, await self._client.apply_new(kind, write.manifest))
        except ApiError as error:
            if error.is_conflict and (live := await self._client.get(kind, key)):
                return cast("Resource", live)
            raise
        return None
