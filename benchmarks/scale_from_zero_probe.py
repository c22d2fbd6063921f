"""Measures how long the operator takes to scale one service up from zero replicas."""

import asyncio
import os
import time
from datetime import UTC, datetime

from llm_core.contracts.router_contract import DemandRecord, get_demand_annotation_key
from llm_operator.api.llmservice import ObjectMeta
from llm_operator.kube.client import KubeClient, connect
from llm_operator.kube.kinds import (
    DEPLOYMENT,
    LEASE,
    LLM_SERVICE,
    NAMESPACE,
    Kind,
    KubeObject,
    ObjectKey,
)
from llm_operator.manifests.metadata import get_router_name

_KEY = ObjectKey("scale-from-zero", "probe")
_LEASE = ObjectKey(_KEY.namespace, get_router_name(ObjectMeta(name=_KEY.name)))
_POLL_SECONDS = 0.02
_SETTLE_SECONDS = 0.5  # for a reconcile in progress, which would overwrite the status


class ScaleFromZeroProbe:
    def __init__(self, template: KubeObject) -> None:
        self._manifest = template | {
            "metadata": _KEY._asdict(),
            "spec": template["spec"] | {"replicas": 0},
        }
        self.seconds = float("nan")

    async def create_service(self) -> None:
        """Create the service at zero replicas, then enable autoscaling, which keeps that count."""
        async with connect(os.environ["KUBECONFIG"]) as api:
            await api.create(
                NAMESPACE, {**NAMESPACE.type_meta, "metadata": {"name": _KEY.namespace}}
            )
            await api.create(LLM_SERVICE, self._manifest)
            await _mark_version_ready(api)
            policy = {"minReplicas": 0, "maxReplicas": 1}
            await api.patch(LLM_SERVICE, _KEY, {"spec": {"autoscaling": policy}})
            await _wait_for_spec(api, LEASE, _LEASE)

    async def measure_scale_up(self, api: KubeClient) -> None:
        record = {get_demand_annotation_key("router"): DemandRecord(1, datetime.now(UTC)).to_json()}
        start_time = time.perf_counter()
        await api.patch(LEASE, _LEASE, {"metadata": {"annotations": record}})
        await _wait_for_spec(api, DEPLOYMENT, _KEY, replicas=1)
        self.seconds = time.perf_counter() - start_time


async def _mark_version_ready(api: KubeClient) -> None:
    """Without a kubelet, a trial replica would never become ready and stop."""
    while True:
        live = await api.get(LLM_SERVICE, _KEY)
        if live and (rollout := live.get("status", {}).get("rollout")):
            if rollout.get("readyVersion"):
                return
            rollout |= {"readyVersion": rollout["version"], "needsTrial": False}
            await api.replace_status(LLM_SERVICE, _KEY, live["metadata"]["uid"], live["status"])
        await asyncio.sleep(_SETTLE_SECONDS)


async def _wait_for_spec(api: KubeClient, kind: Kind, key: ObjectKey, **spec: int) -> None:
    while True:
        live = await api.get(kind, key)
        if live and spec.items() <= live["spec"].items():
            return
        await asyncio.sleep(_POLL_SECONDS)
