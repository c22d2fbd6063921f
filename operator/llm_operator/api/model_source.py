"""`spec.model`: the storage source of the model files, and the paths within it.

The CSI drivers interpolate the `cfs` and `goosefs` fields into mount options and into a root shell
command on the node, so their patterns exclude spaces, commas and shell metacharacters.
"""

from pathlib import PurePosixPath
from typing import Annotated, Literal

from pydantic import Field, StringConstraints

from llm_core.model_files.stores.urls import StoreLocation, normalize_subpath
from llm_operator.api.schema import (
    DNS_NAME_PATTERN,
    NO_PARENT_DIRECTORY_RULE,
    ApiModel,
    DirectoryPath,
    LabelValue,
    ObjectName,
    ValidationRule,
    build_list_map_extensions,
    require_exactly_one,
)
from llm_operator.api.store_sources import (
    HUB_NAME_PATTERN,
    HubRevision,
    ModelScopeSource,
    OciSource,
    S3Source,
    StoreSource,
    TokenSecretRef,
)

SOURCE_FIELDS = ("cfs", "goosefs", "pvc", "host_path", "huggingface", "s3", "modelscope", "oci")

_RemoteDirectoryPath = Annotated[
    str, StringConstraints(max_length=1024, pattern="^/[-A-Za-z0-9_./]*$"), NO_PARENT_DIRECTORY_RULE
]
_HostPort = Annotated[
    str, StringConstraints(max_length=259, pattern=f"^{DNS_NAME_PATTERN}:[0-9]{{1,5}}$")
]


class _CfsSource(ApiModel):
    host: ObjectName
    """The mount target's IPv4 address or host name."""
    path: _RemoteDirectoryPath = "/"
    """The file system directory to mount."""
    fsid: str | None = Field(None, pattern="^[A-Za-z0-9]{1,64}$")
    """The FSID in the console's mount command, not the cfs-... ID. Required for Turbo and for NFSv3
    on CFS."""
    version: Literal[3, 4] | None = None
    """The NFS version. The default is 3 with an fsid, and 4 without."""
    turbo: bool = False
    """Whether this is a CFS Turbo file system."""


CfsSource = Annotated[
    _CfsSource,
    ValidationRule(
        message="turbo needs an fsid, and has no NFS version",
        cel="!self.turbo || has(self.fsid) && !has(self.version)",
        predicate=lambda cfs: not cfs.turbo or (cfs.fsid and not cfs.version),
    ),
]


class _GooseFsSource(ApiModel):
    bucket: str | None = Field(None, max_length=128, pattern="^[a-z0-9][-a-z0-9]*-[0-9]+$")
    """A COS bucket, as NAME-APPID."""
    url: str | None = Field(
        None, max_length=128, pattern=r"^https?://cos\.[-a-z0-9]+\.myqcloud\.com$"
    )
    """The bucket's endpoint, such as https://cos.ap-guangzhou.myqcloud.com."""
    secret_name: ObjectName | None = None
    """A Secret with the bucket's SecretId and SecretKey, in the service's namespace."""
    masters: Annotated[list[_HostPort], Field(min_length=1, max_length=9)] | None = None
    """The journal addresses of a GooseFS cluster's masters, each as HOST:PORT."""
    path: _RemoteDirectoryPath = "/"
    """The bucket or cluster directory to mount."""


GooseFsSource = Annotated[
    _GooseFsSource,
    require_exactly_one("bucket", "masters"),
    ValidationRule(
        message="bucket, url and secretName must be set together",
        cel="has(self.bucket) == has(self.url) && has(self.bucket) == has(self.secretName)",
        predicate=lambda source: (
            bool(source.bucket) == bool(source.url) == bool(source.secret_name)
        ),
    ),
]


_ABSOLUTE_PATH_RULE = ValidationRule(
    message="must start with '/'",
    cel="self.startsWith('/')",
    predicate=lambda path: path.startswith("/"),
)
_RESERVED_ADAPTER_NAME_RULE = ValidationRule(
    message="'model' always means the served model; give the adapter another name",
    cel="self != 'model'",
    predicate=lambda name: name != "model",
)


class PvcSource(ApiModel):
    claim_name: ObjectName
    """The claim's name, in the service's namespace."""


class HostPathSource(ApiModel):
    path: Annotated[DirectoryPath, _ABSOLUTE_PATH_RULE]
    """A directory that must exist on every eligible node."""


class HuggingFaceSource(ApiModel):
    id: str = Field(max_length=193, pattern=f"^{HUB_NAME_PATTERN}(/{HUB_NAME_PATTERN})?$")
    """The repository, such as Qwen/Qwen2.5-7B-Instruct."""
    revision: HubRevision | None = None
    """A branch, tag or commit. Defaults to main. Each version is pinned to one commit."""
    token_secret_ref: TokenSecretRef | None = None
    """An access token, for a gated or private repository."""


class LoraAdapterSpec(ApiModel):
    name: Annotated[LabelValue, _RESERVED_ADAPTER_NAME_RULE]
    """The model name that selects this adapter in requests."""
    path: DirectoryPath
    """The adapter's directory within the source."""


class ModelSpec(ApiModel):
    cfs: CfsSource | None = None
    """A CFS or CFS Turbo file system, or any other NFS server."""
    goosefs: GooseFsSource | None = None
    """A COS bucket, or a GooseFS cluster."""
    pvc: PvcSource | None = None
    """An existing PersistentVolumeClaim."""
    host_path: HostPathSource | None = None
    """A directory on the node. The baseline and restricted Pod Security levels forbid this."""
    huggingface: HuggingFaceSource | None = None
    """A Hugging Face Hub repository, which pods download through the node cache."""
    s3: S3Source | None = None
    """A bucket of Amazon S3, or of a compatible service such as COS, OSS or MinIO."""
    modelscope: ModelScopeSource | None = None
    """A ModelScope repository."""
    oci: OciSource | None = None
    """An artifact in an OCI registry: files pushed with ORAS, or a CNCF ModelPack."""
    path: DirectoryPath = "/"
    """The model directory within the source, mounted read-only at /data/model."""
    base_path: DirectoryPath | None = None
    """The base model's directory within the source, when path is a PEFT adapter."""
    adapters: list[LoraAdapterSpec] = Field(
        [], max_length=64, json_schema_extra=build_list_map_extensions("name")
    )
    """LoRA adapters to serve with the model."""

    @property
    def store(self) -> StoreSource | None:
        return self.s3 or self.modelscope or self.oci

    @property
    def is_downloaded(self) -> bool:
        """Whether an init container downloads the files, rather than the pod mounting them."""
        return bool(self.huggingface or self.store)

    @property
    def display_name(self) -> str:
        """The model's name in `status.model`."""
        if self.store:
            return StoreLocation(self.store.url, normalize_subpath(self.path)).url
        return self.huggingface.id if self.huggingface else format_directory_label(self.path)


def format_directory_label(path: str) -> str:
    return PurePosixPath(path).name or "/"


ValidatedModelSpec = Annotated[
    ModelSpec,
    require_exactly_one(*SOURCE_FIELDS, allow_none=True),
]
