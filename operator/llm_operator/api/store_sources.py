"""The sources in `spec.model` that pods download from: S3, ModelScope and OCI registries."""

from typing import Annotated
from urllib.parse import urlsplit

from pydantic import Field, StringConstraints

from llm_core.model_files.stores.urls import OCI_REFERENCE_PATTERN
from llm_operator.api.schema import DNS_NAME_PATTERN, ApiModel, ObjectName, SecretKey

HUB_NAME_PATTERN = "[A-Za-z0-9_][-A-Za-z0-9_.]*"
HubRevision = Annotated[
    str, StringConstraints(max_length=255, pattern=f"^{HUB_NAME_PATTERN}(/{HUB_NAME_PATTERN})*$")
]
# No user information, path or query, any of which could put a credential into the status.
_Endpoint = Annotated[
    str,
    StringConstraints(max_length=270, pattern=f"^https?://{DNS_NAME_PATTERN}(:[0-9]{{1,5}})?/?$"),
]


class TokenSecretRef(ApiModel):
    name: ObjectName
    """The Secret's name, in the service's namespace."""
    key: SecretKey = "token"
    """The key that holds the token."""


class S3Source(ApiModel):
    bucket: str = Field(pattern="^[a-z0-9][-a-z0-9.]{1,61}[a-z0-9]$")
    """The bucket's name. On COS it is NAME-APPID."""
    endpoint: _Endpoint | None = None
    """The service's URL without the bucket, such as https://cos.ap-guangzhou.myqcloud.com. Defaults
    to Amazon S3."""
    region: str | None = Field(None, pattern="^[A-Za-z0-9][-A-Za-z0-9]{0,62}$")
    """The bucket's region, such as us-west-2."""
    secret_name: ObjectName | None = None
    """A Secret with AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and optionally AWS_SESSION_TOKEN.
    Without it, pods use their workload identity, or else anonymous access."""

    @property
    def url(self) -> str:
        return f"s3://{self.bucket}"

    @property
    def host(self) -> str:
        if self.endpoint:
            return str(urlsplit(self.endpoint).hostname)
        return f"s3.{self.region}.amazonaws.com" if self.region else "s3.amazonaws.com"


class ModelScopeSource(ApiModel):
    id: str = Field(max_length=193, pattern=f"^{HUB_NAME_PATTERN}/{HUB_NAME_PATTERN}$")
    """The repository, such as Qwen/Qwen2.5-7B-Instruct."""
    revision: HubRevision | None = None
    """A branch or tag. Defaults to master."""
    endpoint: _Endpoint = "https://modelscope.cn"
    """The site's URL."""
    token_secret_ref: TokenSecretRef | None = None
    """An access token, for a private repository."""

    @property
    def url(self) -> str:
        return f"modelscope://{self.id}" + (f"@{self.revision}" if self.revision else "")

    @property
    def host(self) -> str:
        return str(urlsplit(self.endpoint).hostname)


class OciSource(ApiModel):
    reference: str = Field(max_length=512, pattern=f"^{OCI_REFERENCE_PATTERN}$")
    """The artifact, as HOST/REPOSITORY:TAG or HOST/REPOSITORY@sha256:HEX."""
    secret_name: ObjectName | None = None
    """A pull secret, of the type kubernetes.io/dockerconfigjson."""
    plain_http: bool = False
    """Whether to connect without TLS, which exposes the credentials to the network."""

    @property
    def url(self) -> str:
        return f"{'oci+http' if self.plain_http else 'oci'}://{self.reference}"

    @property
    def host(self) -> str:
        return str(urlsplit(f"//{self.reference}").hostname)


type StoreSource = S3Source | ModelScopeSource | OciSource
