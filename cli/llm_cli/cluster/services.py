"""Summarizes the status of LLMServices, and requests restarts from the operator."""

from dataclasses import dataclass
from datetime import UTC, datetime

from llm_cli.cluster.connection import KubeOptions, connect_to_cluster, parse_resource_name
from llm_core.units import format_gib
from llm_operator.api.llmservice import PartialLLMService
from llm_operator.api.status import (
    KEY_LIMITS_IGNORED_CONDITION,
    ROUTE_ACCEPTED_CONDITION,
    LLMServiceStatus,
    Phase,
    PodDownload,
    get_desired_replicas,
)
from llm_operator.kube.accessors import format_micro_timestamp
from llm_operator.kube.kinds import KubeObject, ObjectKey, get_key
from llm_operator.manifests.metadata import RESTARTED_AT_ANNOTATION, UPGRADED_AT_ANNOTATION
from llm_operator.state.stored_status import is_status_current

_NOT_RECONCILED_MESSAGE = (
    "The operator has not reconciled the latest change. If this persists, check that it is "
    "running and watches this namespace."
)


@dataclass(frozen=True)
class ServiceSummary:
    """What `llmservice status` prints for one LLMService."""

    key: ObjectKey
    status: LLMServiceStatus
    desired_replicas: int
    is_current: bool
    """Whether the status describes the latest spec and the latest restart."""
    pool_name: str | None = None

    @property
    def command_name(self) -> str:
        """The argument that names it in a command."""
        return self.key.name

    @property
    def phase(self) -> Phase:
        return self.status.phase if self.is_current and self.status.phase else Phase.PENDING

    @property
    def ready_ratio(self) -> str:
        return f"{self.status.ready_replicas or 0}/{self.desired_replicas}"

    @property
    def reason_and_message(self) -> tuple[str, str]:
        """The Ready condition's reason, and its message, which ends with the suggested fix."""
        ready = self.status.get_condition("Ready")
        return (
            (ready.reason, ready.message)
            if ready and self.is_current
            else ("NotSeen", _NOT_RECONCILED_MESSAGE)
        )

    @property
    def download_progress(self) -> str:
        return "; ".join(map(_format_download, self.status.downloads or ()))

    @property
    def explanation(self) -> str:
        """The table's WHY column: the downloads while pods start, or else the Ready message."""
        if self.phase is Phase.STARTING and self.download_progress:
            return f"Downloading: {self.download_progress}"
        return self.reason_and_message[1]

    @property
    def failure_log(self) -> list[str]:
        failure = self.status.last_failure
        return failure.log.splitlines() if failure and failure.log else []

    @property
    def is_preflight_of_serving_model(self) -> bool:
        """Preflight describes the spec's model, which may not be the one in status.model."""
        preflight, rollout = self.status.preflight, self.status.rollout
        if preflight is None or rollout is None:
            return True
        return preflight.spec_hash == (rollout.ready_version or rollout.version)

    @property
    def details(self) -> dict[str, str | None]:
        status, (reason, message) = self.status, self.reason_and_message
        preflight, failure = status.preflight, status.last_failure
        route = status.get_condition(ROUTE_ACCEPTED_CONDITION)
        key_limits = status.get_condition(KEY_LIMITS_IGNORED_CONDITION)
        model_description = (
            ", ".join(filter(None, [preflight.architecture, preflight.parameters]))
            if preflight
            else ""
        )
        upgrade_command = (
            f"`llmservice restart {self.command_name} -n {self.key.namespace} --upgrade`"
        )
        return {
            "Service": str(self.key),
            "Phase": f"{self.phase} ({reason})",
            "Why": message,
            "Ready": self.ready_ratio,
            "Download": self.download_progress,
            "URL": status.url,
            "HTTPRoute": route.message if route else None,
            "Key limits": key_limits.message if key_limits else None,
            "Model": f"{status.model} ({model_description})"
            if model_description and self.is_preflight_of_serving_model
            else status.model,
            "Desired model": status.desired_model,
            "Adapters": ", ".join(status.adapters or ()),
            "GPUs": status.gpus,
            "Preflight": preflight.message
            if preflight and preflight.message not in message
            else None,
            "Image": status.image,
            "Newer image": status.newer_image
            and f"{status.newer_image}; {upgrade_command} upgrades to it",
            "Last failure": f"{failure.time} {failure.reason}: {failure.message}"
            if failure and not message.startswith(failure.message)
            else None,
        }


def _format_download(download: PodDownload) -> str:
    downloaded_bytes, total_bytes = download.downloaded_bytes or 0, download.total_bytes
    if not total_bytes:
        return f"{download.pod} in progress"
    percentage = 100 * downloaded_bytes // total_bytes
    return f"{download.pod} {percentage}% of {format_gib(total_bytes)}"


def summarize_service(resource: KubeObject) -> ServiceSummary:
    service = PartialLLMService.model_validate(resource)
    is_current = is_status_current(service)
    pool_name = resource["spec"].get("pool")
    replicas = service.status.desired_replicas or 0 if pool_name else get_desired_replicas(resource)
    return ServiceSummary(get_key(resource), service.status, replicas, is_current, pool_name)


async def restart_service(options: KubeOptions, name: str, *, upgrade: bool) -> ObjectKey:
    """Request a new preflight check and new pods; with `upgrade`, also the current image."""
    # Microsecond precision, so that two requests in one second are two restarts.
    now = format_micro_timestamp(datetime.now(UTC))
    annotations = dict.fromkeys(
        [RESTARTED_AT_ANNOTATION, UPGRADED_AT_ANNOTATION] if upgrade else [RESTARTED_AT_ANNOTATION],
        now,
    )
    # Only a change to the spec increments the generation, which `kubectl wait` compares.
    patch = {"metadata": {"annotations": annotations}, "spec": {"restartedAt": now}}
    async with connect_to_cluster(options) as cluster:
        kind, name = parse_resource_name(name)
        (resource,) = await cluster.find_resources(kind, name)
        key = get_key(resource)
        await cluster.client.patch(kind, key, patch)
    return key
