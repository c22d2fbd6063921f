"""The spec fields for API keys, the client Service, the Ingress and the HTTPRoute."""

import re
from typing import Annotated, Literal

from pydantic import Field

from llm_operator.api.schema import (
    DNS_NAME_PATTERN,
    Annotations,
    ApiModel,
    ObjectName,
    ValidationRule,
)
from llm_operator.kube.kinds import HTTP_ROUTE

_NO_V1_SEGMENT_RULE = ValidationRule(
    message="must not contain a v1 segment: clients append /v1 to the prefix",
    cel="!(self + '/').contains('/v1/')",
    predicate=lambda path: "v1" not in path.split("/"),
)
_NOT_IP_ADDRESS_RULE = ValidationRule(
    message="must be a DNS name, not an IP address",
    cel="!self.matches('^[0-9.]+$')",
    predicate=lambda host: not re.fullmatch("[0-9.]+", host),
)
_PathPrefix = Annotated[
    str, Field(max_length=256, pattern="^(/[-A-Za-z0-9_]+)*/?$"), _NO_V1_SEGMENT_RULE
]
_RouteHostname = Annotated[
    str, Field(max_length=253, pattern=rf"^(\*\.)?{DNS_NAME_PATTERN}$"), _NOT_IP_ADDRESS_RULE
]


class ApiKeysSpec(ApiModel):
    secret_name: ObjectName
    """A Secret with one API key per entry, named after its owner. Updates apply without a
    restart. With pool, this must be the pool's Secret, and the entries are SERVICE.OWNER."""


class ClientServiceSpec(ApiModel):
    type: Literal["ClusterIP", "NodePort", "LoadBalancer"] = "ClusterIP"
    """NodePort and LoadBalancer require API keys or allowAnonymous."""
    annotations: Annotations = Field({})
    """Service annotations, for example to request an internal load balancer."""


class IngressSpec(ApiModel):
    host: Annotated[ObjectName, _NOT_IP_ADDRESS_RULE]
    """The host name that clients use."""
    path: _PathPrefix = "/"
    """A path prefix, so services can share a host: with /qwen, clients call /qwen/v1."""
    playground: bool = False
    """Also routes the playground, served at the path prefix."""
    class_name: ObjectName | None = None
    """The IngressClass. Defaults to the cluster's."""
    tls_secret_name: ObjectName | None = None
    """A Secret with the TLS certificate."""
    annotations: Annotations = Field({})
    """Ingress annotations. They override the defaults, which configure ingress-nginx for
    streaming."""


class ParentReference(ApiModel):
    name: ObjectName
    """The Gateway's name."""
    namespace: ObjectName | None = None
    """The Gateway's namespace. Defaults to the service's."""
    section_name: ObjectName | None = None
    """The name of one listener. Defaults to all that allow the route."""
    port: Annotated[int, Field(ge=1, le=65_535)] | None = None
    """Selects the listeners on this port."""
    group: ObjectName = HTTP_ROUTE.group
    """The parent's API group."""
    kind: str = Field("Gateway", max_length=63, pattern="^[A-Za-z][A-Za-z0-9]*$")
    """The parent's kind, such as Gateway or ListenerSet."""


class HttpRouteSpec(ApiModel):
    parent_refs: list[ParentReference] = Field(min_length=1, max_length=32)
    """The Gateways that the route attaches to. Their listeners terminate TLS."""
    hostnames: list[_RouteHostname] = Field([], max_length=16)
    """The host names that clients use. Defaults to the listeners'."""
    path: _PathPrefix = "/"
    """A path prefix, so services can share a host: with /qwen, clients call /qwen/v1."""
    playground: bool = False
    """Also routes the playground, served at the path prefix."""
    request_timeout: str = Field("0s", pattern="^([0-9]{1,5}(h|m|s|ms)){0,4}$")
    """The Gateway's time limit for a whole response. 0s disables it, so that no stream is cut. An
    empty string omits it, for a controller that rejects route timeouts."""
    annotations: Annotations = Field({})
    """HTTPRoute annotations."""
