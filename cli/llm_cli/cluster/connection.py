"""Connects to a cluster as kubectl does: by kubeconfig, context and namespace."""

import asyncio
import os
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

from kubernetes.aio import client, config

from llm_core.errors import format_suggestion
from llm_operator.errors import ApiError, ClusterError
from llm_operator.kube.accessors import get_name
from llm_operator.kube.client import KubeClient, create_api_client, translate_kubeconfig_errors
from llm_operator.kube.kinds import LLM_POOL, LLM_SERVICE, Kind, KubeObject

_POD_NAMESPACE_FILE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_NAME_PATTERN = re.compile(r"[a-z0-9][-a-z0-9]{0,62}")
_KIND_PREFIX = re.compile(r"^(llm|llmservices?)(\.llmservice\.dev)?/", re.IGNORECASE)
_POOL_PREFIX = re.compile(r"^(llmp|(llm)?pools?)(\.llmservice\.dev)?/", re.IGNORECASE)


@dataclass(frozen=True)
class KubeOptions:
    """The values of kubectl's flags of the same names."""

    namespace: str | None = None
    context: str | None = None
    kubeconfig: Path | None = None
    all_namespaces: bool = False


@dataclass(frozen=True)
class ClusterConnection:
    client: KubeClient
    namespace: str  # empty for all namespaces

    @property
    def scope_description(self) -> str:
        return f"the namespace {self.namespace}" if self.namespace else "any namespace"

    async def find_services(self, name: str | None = None) -> list[KubeObject]:
        """Return all LLMServices, or those with `name`, which may have the form llm/NAME.

        Raises ClusterError if `name` matches none.
        """
        if name is None:
            return await self.list_resources(LLM_SERVICE)
        return await self.find_resources(LLM_SERVICE, _KIND_PREFIX.sub("", name))

    async def find_resources(self, kind: Kind, name: str) -> list[KubeObject]:
        """Return the resources with `name`, or raise ClusterError if there is none."""
        if resources := await self.list_named_resources(kind, name):
            return resources
        hint = format_suggestion(name, map(get_name, await self.list_resources(kind)))
        raise ClusterError(f"there is no {kind.name} {name} in {self.scope_description}{hint}")

    async def list_named_resources(self, kind: Kind, name: str) -> list[KubeObject]:
        is_valid = _NAME_PATTERN.fullmatch(name)
        return await self.list_resources(kind, f"metadata.name={name}") if is_valid else []

    async def list_resources(self, kind: Kind, field_selector: str = "") -> list[KubeObject]:
        try:
            resources = self.client.list_objects(kind, self.namespace, fieldSelector=field_selector)
            return [resource async for resource in resources]
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                raise ClusterError(f"the {kind.name} CRD is missing; install the chart") from None
            raise


def parse_resource_name(argument: str) -> tuple[Kind, str]:
    """Parse NAME, llm/NAME or pool/NAME."""
    if _POOL_PREFIX.match(argument):
        return LLM_POOL, _POOL_PREFIX.sub("", argument)
    return LLM_SERVICE, _KIND_PREFIX.sub("", argument)


@asynccontextmanager
async def connect_to_cluster(options: KubeOptions) -> AsyncIterator[ClusterConnection]:
    configuration = client.Configuration()
    with translate_kubeconfig_errors():
        default_namespace = await _load_kubeconfig(options, configuration)
        api_client = create_api_client(configuration)
    async with api_client:
        namespace = options.namespace or default_namespace
        if not _NAME_PATTERN.fullmatch(namespace):
            raise ClusterError(f"{namespace} is not a valid namespace name")
        yield ClusterConnection(KubeClient(api_client), "" if options.all_namespaces else namespace)


async def _load_kubeconfig(options: KubeOptions, configuration: client.Configuration) -> str:
    """Load the credentials into `configuration`, and return the context's namespace."""
    if not (files := _find_kubeconfig_files(options)):
        config.load_incluster_config(client_configuration=configuration)
        return (await asyncio.to_thread(_POD_NAMESPACE_FILE.read_text)).strip()
    loader = await config.load_kube_config(files, options.context, configuration)
    return str(loader.current_context["context"].get("namespace") or "default")


def _find_kubeconfig_files(options: KubeOptions) -> str | None:
    """Return the kubeconfig path list, or None to use the pod's service account."""
    files = str(options.kubeconfig or os.environ.get("KUBECONFIG") or Path.home() / ".kube/config")
    if any(Path(file).expanduser().is_file() for file in files.split(os.pathsep)):
        return files
    if options.kubeconfig or options.context or "KUBERNETES_SERVICE_HOST" not in os.environ:
        raise ClusterError(f"there is no kubeconfig at {files}; set KUBECONFIG")
    return None
