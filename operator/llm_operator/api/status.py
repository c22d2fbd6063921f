"""The LLMService status, which also persists the preflight, rollout and autoscaling state."""

from collections.abc import Mapping
from enum import StrEnum
from typing import Annotated, Any, Literal

from pydantic import Field

from llm_operator.api.schema import StatusModel, build_list_map_extensions


class PodSizing(StatusModel):
    """Values that the spec leaves unset. Computed once per spec, so an upgrade cannot change
    them."""

    gpu_count: int | None = None
    """GPUs per pod, if spec.gpu.count is unset."""
    memory_mib: int | None = None
    """The memory that a CPU-only pod needs, in MiB."""
    kv_offload_mib: int | None = None
    """The host memory that KV_OFFLOAD_GIB uses per pod, in MiB."""
    env: dict[str, str] = Field({})
    """Runtime settings that the spec leaves unset."""


class PreflightStatus(StatusModel):
    spec_hash: str = Field(alias="subject")
    """A hash of the checked spec fields."""
    fits: Literal["True", "False", "Unknown"]
    """The status of the ModelFits condition."""
    reason: str
    """The machine-readable result."""
    message: str
    """The human-readable result and suggested fix."""
    since: str = Field(json_schema_extra={"format": "date-time"})
    """When preflight started, or first produced this result."""
    architecture: str | None = None
    """The model architecture, from its config.json."""
    parameters: str | None = None
    """The parameter count, such as 13.9B."""
    context: int | None = None
    """The estimated maximum context length that fits, in tokens."""
    commit: str | None = None
    """The Hub commit or the OCI digest that every pod of the version downloads."""
    fingerprint: str | None = None
    """A hash of the model files in any other source. Pods exit on a mismatch."""
    base_fingerprint: str | None = None
    """The fingerprint without spec.model.adapters, for pods whose adapters change in place."""
    lora_rank: int | None = None
    """The largest rank of the adapters."""
    lora_embeddings: bool | None = None
    """Set if an adapter changes the embeddings or the output head."""
    has_unpinned_files: bool | None = None
    """Set if the settings select files that neither covers, so each pod reports a fingerprint."""
    recheck_when_scheduled: bool | None = None
    """Set if the Job could not be scheduled, which left the model files unpinned. Once a pod of
    the version is scheduled, preflight runs once more, unless the version has been ready."""
    sizing: PodSizing = Field(PodSizing(), alias="shape")
    """The computed pod sizing."""
    sizing_hash: str | None = Field(None, alias="sizedFor")
    """A hash of the model and hardware. While unchanged, a version without preflight reuses
    shape."""


Timestamp = Annotated[str, Field(json_schema_extra={"format": "date-time"})]
ConditionStatus = Literal["True", "False", "Unknown"]
ROUTE_ACCEPTED_CONDITION = "RouteAccepted"
KEY_LIMITS_IGNORED_CONDITION = "KeyLimitsIgnored"


class Phase(StrEnum):
    PENDING = "Pending"
    STARTING = "Starting"
    READY = "Ready"
    IDLE = "Idle"
    FAILED = "Failed"
    STOPPED = "Stopped"


class Condition(StatusModel):
    type: str
    """The aspect that it describes, such as Ready."""
    status: ConditionStatus
    """True, False or Unknown."""
    reason: str
    """The machine-readable cause."""
    message: str
    """The human-readable cause and suggested fix."""
    observed_generation: int
    """The metadata.generation that this status describes."""
    last_transition_time: Timestamp
    """When the status last changed."""


class FailureRecord(StatusModel):
    reason: str
    """The machine-readable cause."""
    message: str
    """The human-readable cause and suggested fix."""
    time: Timestamp
    """When it was first observed."""
    log: str | None = None
    """The last 2,048 characters of the failed container's termination message: the runtime's error,
    or else the tail of the log."""


class CanaryPhase(StrEnum):
    STARTING = "Starting"
    RUNNING = "Running"
    PAUSED = "Paused"
    PROMOTING = "Promoting"


class CanaryStatus(StatusModel):
    id: str
    """Identifies this canary, so that a promotion applies to no later one."""
    phase: CanaryPhase = CanaryPhase.STARTING
    """Starting: the step's replicas are not ready. Running: the step ends at stepEndTime. Paused:
    it waits for `llmservice promote`. Promoting: the remaining old pods are being replaced."""
    step: int = 1
    """The current step, from 1."""
    step_count: int
    """The number of steps."""
    target_weight: int
    """The step's weight."""
    weight: int = 0
    """The weight that routers apply. It rises to targetWeight as replicas become ready."""
    analysis_step: int = 1
    """The step at which the statistics were last reset."""
    step_start_time: Timestamp | None = None
    """When the step's replicas became ready."""
    step_end_time: Timestamp | None = None
    """When the step's pauseSeconds expire."""


class VersionStatus(StatusModel):
    version: str
    """The version, as in rollout.version and the x-llmservice-version header."""
    role: Literal["Stable", "Canary"]
    """Stable or Canary."""
    model: str
    """The version's model."""
    weight: int
    """Its percentage of the conversations."""
    ready_replicas: int | None = None
    """Its ready replicas. Unset with spec.pool."""
    requests: int = 0
    """Its requests since rollout.canary.analysisStep began."""
    errors: int = 0
    """How many of those failed, even if a retry succeeded."""
    latency_percent: dict[str, int] | None = None
    """The canary's latency as a percentage of the stable version's: ttft (time to first token),
    tpot (time per output token) and e2e (non-streaming responses)."""


class RolloutStatus(StatusModel):
    version: str
    """The newest version rolled out: a hash of the spec fields that affect pods."""
    strategy: str
    """The strategy requested in the spec."""
    in_place: bool = False
    """Whether an old pod is stopped before its replacement starts."""
    ready_version: str | None = None
    """The last version that was ready, which a rollback restores."""
    max_ready_replicas: int = Field(0, alias="progress")
    """The peak ready replica count of this version during the rollout."""
    scheduled_replicas: int = Field(0, alias="placed")
    """The peak scheduled replica count while pods of another version remained."""
    is_capacity_limited: bool = Field(False, alias="shortOfRoom")
    """Whether insufficient cluster capacity caps replicas at placed until the rollout completes."""
    last_progress_time: Timestamp | None = Field(None, alias="since")
    """When the rollout last progressed. The progress deadline starts here."""
    rolled_back: FailureRecord | None = None
    """Why the version was rolled back, if it was."""
    pool_version: str | None = None
    """The pool's ready version when a trial load failed. The next one repeats the trial."""
    repinned_fingerprints: list[str] | None = None
    """Fingerprints of changed files that the restored version was pinned to, until its pods are all
    ready. None of them starts another revision."""
    needs_trial: bool = False
    """Whether the version is untested. If scaled to zero, one trial replica starts."""
    trial_deferred: FailureRecord | None = None
    """Why the trial replica could not be scheduled. The next request starts the version."""
    canary: CanaryStatus | None = None
    """The canary's progress. Unset once the version is ready or rolled back."""


class FileChange(StatusModel):
    spec_digest: str
    """A hash of the spec under which the files changed."""
    fingerprint: str | None = None
    """The mismatched fingerprint that a pod found. Unset if the new version only reruns a preflight
    whose Job was unschedulable, or does without the node cache."""
    earlier_fingerprints: list[str] | None = None
    """Those found since the last completed rollout. None of them starts another version."""
    count: int
    """How many changes have been detected. Each one starts a new version."""
    previous_check: Timestamp | None = None
    """When preflight checked the files that were replaced."""
    node_cache_error: str | None = None
    """Why the node cache could not be used, if the new version only does without it."""


class PodDownload(StatusModel):
    pod: str
    """The pod's name."""
    downloaded_bytes: int | None = None
    """The bytes that are on the node, including cached ones. Unset if the pod did not respond."""
    total_bytes: int | None = None
    """The size of the model's files."""


class AdapterSet(StatusModel):
    key: str
    """Identifies the version whose pods load these adapters."""
    paths: dict[str, str]
    """Each adapter's directory within the source, by name."""
    commit: str | None = None
    """The Hub commit or the OCI digest from which they are downloaded."""


class ScaleDownWindow(StatusModel):
    since: Timestamp
    """When the window started."""
    replicas: int
    """The highest recommended replica count in the window: the scale-down target."""


class AutoscalingStatus(StatusModel):
    replicas: int
    """The autoscaler's desired replica count."""
    scale_down_window: ScaleDownWindow | None = Field(None, alias="lull")
    """The scale-down stabilization window, open while load needs fewer replicas."""
    idle_since: Timestamp | None = None
    """Since when a replica has been ready with no in-flight requests reported."""


class PooledModelStatus(StatusModel):
    version: str
    """The version, as in rollout.readyVersion."""
    path: str
    """The model directory within the pool's storage."""
    descriptor: str
    """The directories, fingerprint and settings that routers send to the pool's pods."""
    model_ids: list[str]
    """The served names of the model and its adapters."""


class RevisionRecord(StatusModel):
    revision: int
    """The number that `llmservice rollback --to-revision` takes."""
    version: str
    """The version, as in rollout.readyVersion."""
    time: Timestamp
    """When it became ready."""
    model: str | None = None
    """The model that it served."""
    spec: str | None = None
    """The spec fields that a rollback restores, as JSON. Unset if that exceeds 32 KiB."""
    image: str | None = None
    """The image of its pods."""
    commit: str | None = None
    """The commit that preflight resolved."""
    fingerprint: str | None = None
    """The hash of the model files that preflight read."""
    restarted_at: str | None = None
    """Its spec.restartedAt."""
    restart_annotations: dict[str, str] | None = None
    """Its annotations from `llmservice restart`."""


class LLMServiceStatus(StatusModel):
    observed_generation: int | None = None
    """The metadata.generation that this status describes."""
    restarted_at: str | None = None
    """The latest `llmservice restart` that this status reflects."""
    phase: Phase | None = None
    """A summary of the Ready condition."""
    url: str | None = None
    """The base URL for OpenAI clients inside the cluster."""
    model: str | None = None
    """The model that ready replicas serve, or with none ready, the one that new pods load. While
    several versions serve, their values are separated by commas, also in gpus and image."""
    desired_model: str | None = None
    """The model in the spec, if different."""
    adapters: list[str] | None = None
    """The LoRA adapters that those pods are given. A change reaches them within seconds."""
    adapter_sets: list[AdapterSet] | None = None
    """The adapters that last passed preflight, for each version whose adapters change in place."""
    gpus: str | None = None
    """The GPUs of each of those pods, or CPU."""
    image: str | None = None
    """The image of those pods."""
    newer_image: str | None = None
    """The installation's image, if different. `llmservice restart --upgrade` applies it."""
    replicas: int | None = None
    """Current replicas, of any version."""
    desired_replicas: int | None = None
    """Desired replica count."""
    ready_replicas: int | None = None
    """Ready replicas, of any version."""
    selector: str | None = None
    """The label selector of the model's pods."""
    downloads: list[PodDownload] | None = None
    """The progress of up to 16 pods that are downloading the model."""
    preflight: PreflightStatus | None = None
    """The preflight result."""
    rollout: RolloutStatus | None = None
    """The pods' version and the rollout state."""
    versions: list[VersionStatus] | None = None
    """During a canary, the stable and the new version."""
    ready_model: PooledModelStatus | None = None
    """With spec.pool, the last version that loaded, which serves the requests."""
    file_change: FileChange | None = None
    """The last model file change that a pod detected, or the rerun of a preflight whose Job was
    unschedulable."""
    autoscaling: AutoscalingStatus | None = None
    """The autoscaler's desired replicas and timers."""
    last_scale_time: Timestamp | None = None
    """When desiredReplicas last changed."""
    history: list[RevisionRecord] | None = None
    """The last 10 revisions that were ready, oldest first."""
    last_failure: FailureRecord | None = None
    """The most recent failure. Retained after pod deletion and after recovery."""
    conditions: list[Condition] = Field([], json_schema_extra=build_list_map_extensions("type"))
    """Ready: the current spec is serving, or is scaled to zero. Available: a replica serves, or
    will start on demand. Progressing: pods are starting, with no known failure. ModelFits: the
    preflight result. RouteAccepted, with spec.httpRoute: its Gateways accept the HTTPRoute.
    KeyLimitsIgnored, only while true: a name in router.limits.keys matches no API key."""

    def get_condition(self, condition_type: str) -> Condition | None:
        return next(
            (condition for condition in self.conditions if condition.type == condition_type), None
        )


def get_desired_replicas(resource: Mapping[str, Any]) -> int:
    """Return the desired replica count of a raw LLMService, even if its spec is invalid."""
    autoscaled_replicas = resource.get("status", {}).get("autoscaling", {}).get("replicas", 1)
    spec = resource["spec"]
    return int(autoscaled_replicas if "autoscaling" in spec else spec.get("replicas", 1))
