"""Summarizes the status of LLMPools."""

from dataclasses import dataclass

from llm_cli.cluster.services import ServiceSummary
from llm_operator.api.llmpool import LLMPoolStatus, PartialLLMPool
from llm_operator.api.status import get_desired_replicas
from llm_operator.kube.kinds import KubeObject, get_key
from llm_operator.manifests.pool import to_partial_workload
from llm_operator.state.stored_status import is_status_current


@dataclass(frozen=True)
class PoolSummary(ServiceSummary):
    """What `llmservice status` prints for one LLMPool."""

    status: LLMPoolStatus

    @property
    def command_name(self) -> str:
        return f"pool/{self.key.name}"

    @property
    def details(self) -> dict[str, str | None]:
        fields = super().details
        return {"Pool": fields.pop("Service"), **fields, "Services": str(self.status.services or 0)}

    def describe_placement(self, service_name: str) -> dict[str, str | None]:
        """Return the fields that say which pods hold the model of `service_name`."""
        pods = self.status.pods
        return {
            "Pool": self.key.name,
            "Loaded on": ", ".join(pod.name for pod in pods if service_name in pod.loaded)
            or "no pod; a request loads it",
            "Cached on": ", ".join(pod.name for pod in pods if service_name in pod.cached),
        }


def summarize_pool(resource: KubeObject) -> PoolSummary:
    pool = PartialLLMPool.model_validate(resource)
    is_current = is_status_current(to_partial_workload(pool))
    return PoolSummary(get_key(resource), pool.status, get_desired_replicas(resource), is_current)
