"""The result of an inspection, which a preflight Job returns as its termination message.

The field names are serialized, there and in `llmservice inspect --json`, so they must not change.
"""

from enum import StrEnum

from pydantic import BaseModel, ConfigDict

_MAX_TERMINATION_MESSAGE_BYTES = 4096  # the kubelet's limit


class InspectionReason(StrEnum):
    FITS = "Fits"

    BAD_FILES = "BadModelFiles"
    BAD_SETTINGS = "InvalidSettings"
    CANNOT_LOAD = "EngineCannotLoad"
    DOES_NOT_FIT = "DoesNotFit"
    GPU_TOO_OLD = "GpuTooOld"

    CANNOT_CHECK = "CannotCheck"
    MAY_NOT_FIT = "MayNotFit"
    NOT_SIZED = "NotSized"
    UNKNOWN_ARCHITECTURE = "UnknownArchitecture"
    UNKNOWN_GPU = "UnknownGpu"


class MemoryEstimate(BaseModel):
    """Bytes, for each GPU or CPU process."""

    weights: int
    cache: int
    cache_tokens: int  # the length of the sequence that `cache` holds
    overhead: int
    usable: int | None = None


class InspectionReport(BaseModel):
    model_config = ConfigDict(frozen=True)

    fits: bool | None  # None if uncertain
    reason: InspectionReason
    message: str
    remedies: tuple[str, ...] = ()

    architecture: str | None = None
    parameters: int | None = None
    adapters: int | None = None
    lora_rank: int | None = None  # the largest of the adapters
    lora_embeddings: bool | None = None  # if one adapts the embeddings or the output head
    quantization: str | None = None
    model_context: int | None = None

    memory: MemoryEstimate | None = None
    context: int | None = None  # the longest sequence that fits
    gpu_count: int | None = None
    memory_mib: int | None = None  # for a pod with no GPU
    kv_offload_bytes: int | None = None  # of host memory, for each pod
    suggested_settings: dict[str, str] = {}

    commit: str | None = None  # of a hub model, or the digest of an OCI artifact
    fingerprint: str | None = None  # of a model on a volume, in a bucket or on ModelScope
    base_fingerprint: str | None = None  # without adapters, if there are any or a commit
    has_unpinned_files: bool | None = None  # if the settings select other files than the mounts

    @property
    def explanation(self) -> str:
        recommendation_text = (
            f" It would fit with: {'; '.join(self.remedies)}." if self.remedies else ""
        )
        return self.message + recommendation_text

    def to_termination_message(self) -> bytes:
        """Serialize within the size limit. A long message keeps its cause and fix, at the ends."""
        report, kept_length = self, len(self.message) // 2
        while (
            len(text := report.model_dump_json(exclude_defaults=True).encode())
            > _MAX_TERMINATION_MESSAGE_BYTES
        ):
            kept_length //= 2
            ends = self.message[:kept_length], self.message[len(self.message) - kept_length :]
            report = self.model_copy(update={"message": " … ".join(ends)})
        return text


def format_parameter_count(parameter_count: int) -> str:
    """Format a count as model names do: 135M, 13.9B."""
    return (
        f"{parameter_count / 1e9:.1f}B"
        if parameter_count >= 999_500_000
        else f"{parameter_count / 1e6:.3g}M"
    )
