"""Leader election through a Lease.

The client library's implementation is not used: it has no request timeout, exits when the
connection fails, never releases the Lease, and in release 37 cannot create one.
"""

import asyncio
import contextlib
import logging
import re
import socket
import uuid
from collections.abc import Callable, Coroutine
from datetime import UTC, datetime

from llm_core.errors import SettingError
from llm_operator.errors import ApiError, ClusterError
from llm_operator.kube.accessors import format_micro_timestamp
from llm_operator.kube.client import KubeClient
from llm_operator.kube.kinds import LEASE, ObjectKey
from llm_operator.kube.objects import LeaseSpec

logger = logging.getLogger(__name__)

_LEASE_DURATION_SECONDS = 15
# Shorter than the lease duration, so that a leader stops before another can start.
_RENEW_DEADLINE_SECONDS = 10
_RENEW_TIMEOUT_SECONDS = 5
_RETRY_PERIOD_SECONDS = 2

type LeaderCallback = Callable[[], Coroutine[None, None, None]]


def parse_lease_key(text: str) -> ObjectKey:
    if not (key_match := re.fullmatch(r"([-a-z0-9]+)/([-a-z0-9.]+)", text)):
        raise SettingError(f"--lease={text} is not NAMESPACE/NAME, such as llmservice/operator")
    return ObjectKey(*key_match.groups())


class LeaderElector:
    def __init__(self, client: KubeClient, key: ObjectKey) -> None:
        self._client = client
        self._lease_key = key
        self._identity = f"{socket.gethostname()}_{uuid.uuid4().hex[:8]}"
        self._observed_spec: LeaseSpec | None = None
        self._observed_time = 0.0

    async def run(self, on_started_leading: LeaderCallback) -> None:
        """Run `on_started_leading` whenever this replica holds the Lease, until cancelled."""
        try:
            while True:
                if renew_deadline := await self._renew_lease():
                    await self._run_while_leader(on_started_leading, renew_deadline)
                    logger.warning("could not renew the Lease; standing by")
                await asyncio.sleep(_RETRY_PERIOD_SECONDS)
        finally:
            await self._release_lease()

    async def _run_while_leader(
        self, on_started_leading: LeaderCallback, renew_deadline: float
    ) -> None:
        with contextlib.suppress(TimeoutError):
            async with (
                asyncio.timeout_at(renew_deadline) as leadership_timeout,
                asyncio.TaskGroup() as task_group,
            ):
                task_group.create_task(on_started_leading())
                while True:
                    await asyncio.sleep(_RETRY_PERIOD_SECONDS)
                    next_deadline = await self._renew_lease()
                    if next_deadline and not leadership_timeout.expired():
                        leadership_timeout.reschedule(next_deadline)

    async def _renew_lease(self) -> float | None:
        """Acquire or renew the Lease. Return the deadline in event loop time, or None."""
        renew_deadline = asyncio.get_running_loop().time() + _RENEW_DEADLINE_SECONDS
        try:
            async with asyncio.timeout(_RENEW_TIMEOUT_SECONDS):
                return renew_deadline if await self._try_acquire_or_renew() else None
        except (ClusterError, TimeoutError) as error:
            if not (isinstance(error, ApiError) and error.is_conflict):  # another replica won
                logger.warning(
                    "cannot use the Lease %s: %s", self._lease_key, str(error) or "timed out"
                )
            return None

    async def _try_acquire_or_renew(self) -> bool:
        lease = await self._client.get(LEASE, self._lease_key)
        if lease and self._is_held_by_other(lease.get("spec", {})):
            return False
        spec = {
            "holderIdentity": self._identity,
            "leaseDurationSeconds": _LEASE_DURATION_SECONDS,
            "renewTime": format_micro_timestamp(datetime.now(UTC)),
        }
        if lease:
            await self._client.replace(LEASE, {**lease, "spec": spec})
        else:
            metadata = self._lease_key._asdict()
            await self._client.create(
                LEASE, {**LEASE.type_meta, "metadata": metadata, "spec": spec}
            )
        return True

    def _is_held_by_other(self, spec: LeaseSpec) -> bool:
        """Measure expiry from the last locally observed change, to tolerate clock skew."""
        now = asyncio.get_running_loop().time()
        if spec != self._observed_spec:
            self._observed_spec, self._observed_time = spec, now
        is_held = spec.get("holderIdentity") not in (None, "", self._identity)
        return is_held and now - self._observed_time < _LEASE_DURATION_SECONDS

    async def _release_lease(self) -> None:
        """Release the Lease so that the next leader need not wait. On failure, it expires."""
        with contextlib.suppress(ClusterError, TimeoutError):
            async with asyncio.timeout(_RETRY_PERIOD_SECONDS):
                lease = await self._client.get(LEASE, self._lease_key)
                if lease and lease.get("spec", {}).get("holderIdentity") == self._identity:
                    await self._client.replace(LEASE, {**lease, "spec": {}})
