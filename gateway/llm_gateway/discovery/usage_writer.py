"""Adds a router's usage to its service's LLMUsage resource, exactly once.

A write is a read followed by a patch that is conditional on the resourceVersion. The same patch
stores the new revision under the writer's ID. If its response is lost, the next read therefore
shows whether it was applied, and a batch does not change until that is known.
"""

import asyncio
import logging
import random
import secrets
from collections.abc import Mapping
from datetime import UTC, datetime
from http import HTTPStatus
from typing import Any

import msgspec
from msgspec import Struct

from llm_core.usage.ledger import UsageBatch, UsageFormatError, UsageLedger, parse_ledger
from llm_gateway.access.usage_meter import UsageMeter
from llm_gateway.discovery.kube_client import (
    APPLY_PATCH_TYPE,
    ApiServerError,
    ErrorLogDeduplicator,
    InClusterClient,
)

log = logging.getLogger(__name__)

_API_VERSION = "llmservice.dev/v1alpha1"
_WRITE_INTERVAL_SECONDS = 5
_REQUEST_TIMEOUT_SECONDS = 5
_MAX_CONFLICT_BACKOFF_SECONDS = 0.2
_SHUTDOWN_TIMEOUT_SECONDS = 30
_SHUTDOWN_RETRY_SECONDS = 1
# Ignored on creation, and matches no existing object.
_NONEXISTENT_RESOURCE_VERSION = "1"


class _OwnerReference(Struct):
    uid: str


class _Metadata(Struct, rename="camel"):
    resource_version: str
    owner_references: list[_OwnerReference] = []


class _UsageResource(Struct):
    metadata: _Metadata
    data: Any = None


class UsageWriter:
    def __init__(
        self, client: InClusterClient, service_name: str, service_uid: str, meter: UsageMeter
    ) -> None:
        """The resource is garbage collected with the LLMService `service_uid`, if that is set."""
        self._client, self._meter = client, meter
        self._name, self._service_uid = service_name, service_uid
        self._path = f"/apis/{_API_VERSION}/namespaces/{client.namespace}/llmusages/{service_name}"
        self._writer_id = secrets.token_hex(8)
        self._batch: UsageBatch = {}
        self._attempted_revision: int | None = None  # of the last patch that carried `_batch`
        self._flush_lock = asyncio.Lock()
        self._error_log = ErrorLogDeduplicator(f"write the LLMUsage {service_name}")

    async def run(self) -> None:
        """Flush periodically, until cancelled."""
        while True:
            await asyncio.sleep(_WRITE_INTERVAL_SECONDS)
            await self.flush_usage()

    async def flush_final_usage(self) -> None:
        """Flush at shutdown, and retry while the API server is unavailable."""
        try:
            async with asyncio.timeout(_SHUTDOWN_TIMEOUT_SECONDS):
                while not await self.flush_usage():  # noqa: ASYNC110  # a retry loop
                    await asyncio.sleep(_SHUTDOWN_RETRY_SECONDS)
        except TimeoutError:
            log.error(
                "Cannot write the LLMUsage %s within %d s; the unwritten usage is lost",
                self._name,
                _SHUTDOWN_TIMEOUT_SECONDS,
            )

    async def flush_usage(self) -> bool:
        """Write all recorded usage. Return False if some remains for the next call."""
        async with self._flush_lock:
            try:
                await self._write_batch()
                self._batch = self._meter.drain_usage()
                await self._write_batch()
            except (ApiServerError, UsageFormatError) as error:
                self._error_log.log_error(error)
                return False
        self._error_log.log_recovery()
        return True

    async def _write_batch(self) -> None:
        while self._batch:
            try:
                await self._add_batch_once()
            except ApiServerError as error:
                if error.status != HTTPStatus.CONFLICT:
                    raise
                await asyncio.sleep(random.uniform(0, _MAX_CONFLICT_BACKOFF_SECONDS))
            else:
                self._batch, self._attempted_revision = {}, None

    async def _add_batch_once(self) -> None:
        resource = await self._fetch_resource()
        ledger = parse_ledger(resource.data) if resource else UsageLedger()
        revision = self._attempted_revision
        if revision and ledger.may_have_write(self._writer_id, revision):
            return
        updated = ledger.add_batch(self._batch, self._writer_id, datetime.now(UTC))
        self._attempted_revision, data = updated.revision, msgspec.to_builtins(updated)
        if resource:
            metadata = {"resourceVersion": resource.metadata.resource_version}
            await self._send_patch(
                {"metadata": metadata, "data": _build_merge_patch(resource.data, data)}
            )
        else:
            await self._create_resource(data)

    async def _fetch_resource(self) -> _UsageResource | None:
        try:
            async with self._client.request(
                self._path, {}, timeout_seconds=_REQUEST_TIMEOUT_SECONDS
            ) as response:
                resource = msgspec.json.decode(await response.read(), type=_UsageResource)
        except ApiServerError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            raise
        owner_uids = {owner.uid for owner in resource.metadata.owner_references}
        if self._service_uid and owner_uids and self._service_uid not in owner_uids:
            # The garbage collector would delete this service's usage with an earlier one's.
            raise ApiServerError("it belongs to another LLMService of the same name")
        return resource

    async def _create_resource(self, data: object) -> None:
        """Create with server-side apply, since RBAC cannot restrict a POST to one name."""
        owner = {"apiVersion": _API_VERSION, "kind": "LLMService", "name": self._name}
        metadata = {
            "name": self._name,
            "resourceVersion": _NONEXISTENT_RESOURCE_VERSION,
            "ownerReferences": [owner | {"uid": self._service_uid}] if self._service_uid else [],
        }
        manifest = {"apiVersion": _API_VERSION, "kind": "LLMUsage", "metadata": metadata}
        await self._send_patch(manifest | {"data": data}, patch_type=APPLY_PATCH_TYPE)

    async def _send_patch(self, patch: object, **options: str) -> None:
        async with self._client.request(
            self._path,
            {"fieldManager": "llmservice-router"},
            timeout_seconds=_REQUEST_TIMEOUT_SECONDS,
            patch=patch,
            **options,
        ) as response:
            await response.read()  # otherwise the connection is not reused


def _build_merge_patch(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    """Return the JSON merge patch that turns `old` into `new`."""
    return dict.fromkeys(old.keys() - new.keys()) | {
        name: _build_merge_patch(old.get(name, {}), value) if isinstance(value, dict) else value
        for name, value in new.items()
        if value != old.get(name)
    }
