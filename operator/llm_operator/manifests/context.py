"""The cluster state that the builders depend on. The defaults apply when rendering offline."""

from collections.abc import Sequence
from dataclasses import dataclass

from llm_operator.kube.objects import Pod, Resource


@dataclass(frozen=True)
class BuildContext:
    has_cfs_driver: bool = False
    has_gateway_api: bool = True
    is_namespace_restricted: bool = False
    """Whether the namespace enforces the restricted Pod Security level."""
    namespace_uid: str | None = None
    """Set if the service may need the node cache's volumes, and the operator can create them."""
    has_serverless_nodes: bool = False
    model_pods: Sequence[Pod] = ()
    """The model pods of every version, and the templates that a rollback may restore."""
    router_pods: Sequence[Pod] = ()
    uses_routers: bool = True
    """Whether the client Service should select router pods instead of model pods."""
    children: Sequence[Resource] = ()
    """The service's live child objects."""
