"""A minimal async Kubernetes API client that works on plain JSON objects."""

import os
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from http import HTTPStatus
from urllib.request import getproxies

import aiohttp
import msgspec
import yaml
from kubernetes.aio import client, config
from kubernetes.aio.config import ConfigException
from prometheus_client import Counter

from llm_core.http.tls import disable_strict_verification
from llm_operator.errors import ApiError, ClusterError
from llm_operator.kube.accessors import FIELD_MANAGER, is_terminating
from llm_operator.kube.kinds import Kind, KubeObject, ObjectKey, get_key
from llm_operator.kube.objects import AnyResource


@contextmanager
def translate_kubeconfig_errors() -> Iterator[None]:
    """Convert the exceptions from loading a kubeconfig to ClusterError."""
    try:
        yield
    except ConfigException as error:
        hint = "check KUBECONFIG and its context"
        raise ClusterError(f"no cluster to connect to; {hint} ({error})") from None
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise ClusterError(f"the kubeconfig cannot be used: {error}") from None
    except (AttributeError, LookupError, TypeError):  # the loader does not validate its input
        raise ClusterError("the kubeconfig is empty, or is some other kind of file") from None


PAGE_SIZE = 100

_WRITES = Counter("llmservice_operator_writes", "Requests that change an object.", ["kind", "verb"])
_REQUEST_TIMEOUT_SECONDS = 30
_WATCH_TIMEOUT_SECONDS = 300
_APPLY_PATCH_TYPE = "application/apply-patch+yaml"
_MERGE_PATCH_TYPE = "application/merge-patch+json"
_JSON_PATCH_TYPE = "application/json-patch+json"
# Ignored on creation, and matches no existing object.
_NONEXISTENT_RESOURCE_VERSION = "1"


class KubeClient:
    def __init__(self, api_client: client.ApiClient) -> None:
        self.api_client = api_client

    async def get(self, kind: Kind, key: ObjectKey) -> KubeObject | None:
        try:
            return await self._request("GET", kind.build_path(*key))
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            raise

    async def list_pages(
        self, kind: Kind, namespace: str = "", **query: str
    ) -> AsyncIterator[KubeObject]:
        """Yield a list page by page, to bound memory use."""
        query = {"limit": str(PAGE_SIZE), **query}
        while True:
            page = await self._request("GET", kind.build_path(namespace), query)
            yield page
            if not (continue_token := page["metadata"].get("continue")):
                return
            query["continue"] = continue_token

    async def list_objects(
        self, kind: Kind, namespace: str = "", **query: str
    ) -> AsyncIterator[KubeObject]:
        async for page in self.list_pages(kind, namespace, **query):
            for item in page["items"]:
                yield item

    async def watch_objects(
        self, kind: Kind, namespace: str = "", **query: str
    ) -> AsyncIterator[tuple[str, KubeObject]]:
        """Yield each event's type and object, until the API server ends or expires the watch."""
        query = {"watch": "true", "timeoutSeconds": str(_WATCH_TIMEOUT_SECONDS), **query}
        timeout_seconds = _WATCH_TIMEOUT_SECONDS + _REQUEST_TIMEOUT_SECONDS
        async with self._open_response(
            "GET", kind.build_path(namespace), query, timeout_seconds=timeout_seconds
        ) as response:
            async for line in response.content:
                event = msgspec.json.decode(line)
                if event["type"] == "ERROR":
                    return
                yield event["type"], event["object"]

    async def apply_new(self, kind: Kind, manifest: KubeObject) -> KubeObject:
        """Create with server-side apply. Conflict if the name exists, instead of adopting it."""
        with_precondition = _add_metadata(manifest, resourceVersion=_NONEXISTENT_RESOURCE_VERSION)
        return await self._write(
            "PATCH", kind, kind.build_path(*get_key(manifest)), with_precondition, _APPLY_PATCH_TYPE
        )

    async def apply(self, kind: Kind, manifest: KubeObject, uid: str) -> KubeObject:
        """Force-apply `manifest` to the object with `uid`. Fail if it was deleted or recreated."""
        path = kind.build_path(*get_key(manifest))
        with_precondition = _add_metadata(manifest, uid=uid)
        return await self._write(
            "PATCH", kind, path, with_precondition, _APPLY_PATCH_TYPE, force="true"
        )

    async def replace_status(
        self, kind: Kind, key: ObjectKey, uid: str, status: KubeObject
    ) -> KubeObject:
        """Replace the entire status. An apply would keep fields set by other field managers."""
        operations = [
            {"op": "test", "path": "/metadata/uid", "value": uid},
            {"op": "add", "path": "/status", "value": status},
        ]
        return await self._write(
            "PATCH", kind, f"{kind.build_path(*key)}/status", operations, _JSON_PATCH_TYPE
        )

    async def create(self, kind: Kind, manifest: KubeObject) -> KubeObject:
        return await self._write(
            "POST", kind, kind.build_path(get_key(manifest).namespace), manifest
        )

    async def replace(self, kind: Kind, live: KubeObject) -> KubeObject:
        return await self._write("PUT", kind, kind.build_path(*get_key(live)), live)

    async def patch(self, kind: Kind, key: ObjectKey, patch: KubeObject) -> KubeObject:
        return await self._write("PATCH", kind, kind.build_path(*key), patch, _MERGE_PATCH_TYPE)

    async def apply_json_patch(
        self, kind: Kind, key: ObjectKey, operations: list[KubeObject], *, field_manager: str
    ) -> KubeObject:
        path = kind.build_path(*key)
        return await self._write(
            "PATCH", kind, path, operations, _JSON_PATCH_TYPE, fieldManager=field_manager
        )

    async def delete(self, kind: Kind, live: AnyResource) -> KubeObject | None:
        """Delete `live` with a UID precondition. Return the object if it is still terminating."""
        options = {
            "preconditions": {"uid": live["metadata"]["uid"]},
            "propagationPolicy": "Background",
        }
        try:
            response = await self._write("DELETE", kind, kind.build_path(*get_key(live)), options)
        except ApiError as error:
            if error.status not in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
                raise
            return None
        return response if is_terminating(response) else None

    async def _write(
        self,
        method: str,
        kind: Kind,
        path: str,
        body: object,
        content_type: str = "application/json",
        **query: str,
    ) -> KubeObject:
        _WRITES.labels(kind=kind.name, verb=method.lower()).inc()
        query.setdefault("fieldManager", FIELD_MANAGER)
        return await self._request(method, path, query, body, content_type)

    async def _request(
        self,
        method: str,
        path: str,
        query: dict[str, str] | None = None,
        body: object = None,
        content_type: str = "application/json",
    ) -> KubeObject:
        async with self._open_response(method, path, query, body, content_type) as response:
            result: KubeObject = msgspec.json.decode(await response.read())
        return result

    @asynccontextmanager
    async def _open_response(
        self,
        method: str,
        path: str,
        query: dict[str, str] | None,
        body: object = None,
        content_type: str = "application/json",
        *,
        timeout_seconds: int = _REQUEST_TIMEOUT_SECONDS,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Yield a successful response, or raise ApiError. A connection error is a ClusterError."""
        _, url, headers, _, _ = await self.api_client.param_serialize(
            method,
            path,
            query_params=list((query or {}).items()),
            header_params={"Accept": "application/json", "Content-Type": content_type},
            auth_settings=["BearerToken"],
        )
        try:
            rest_response = await self.api_client.call_api(
                method, url, headers, body, _request_timeout=timeout_seconds
            )
            async with rest_response.response as response:
                if response.status >= HTTPStatus.BAD_REQUEST:
                    raise ApiError(response.status, _parse_error_message(await response.read()))
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            host = self.api_client.configuration.host
            cause = str(error) or "no response"
            raise ClusterError(f"cannot reach the API server at {host}: {cause}") from error


def create_api_client(configuration: client.Configuration) -> client.ApiClient:
    api_client = client.ApiClient(configuration)
    disable_strict_verification(api_client.rest_client.ssl_context)
    return api_client


@asynccontextmanager
async def connect(kubeconfig: str | None = None) -> AsyncIterator[KubeClient]:
    """Connect with `kubeconfig`, or as kopf does: in-cluster, else the current kubeconfig."""
    configuration = client.Configuration()
    with translate_kubeconfig_errors():
        if kubeconfig is None and "KUBERNETES_SERVICE_HOST" in os.environ:
            config.load_incluster_config(client_configuration=configuration)
        else:
            await config.load_kube_config(kubeconfig, client_configuration=configuration)
    # With trust_env, each request makes two thread pool calls to look up proxy settings.
    configuration.client_session_kwargs = {"trust_env": bool(getproxies())}
    async with create_api_client(configuration) as api_client:
        yield KubeClient(api_client)


def _add_metadata(manifest: KubeObject, **fields: str) -> KubeObject:
    return {**manifest, "metadata": {**manifest["metadata"], **fields}}


def _parse_error_message(content: bytes) -> str:
    try:
        return str(msgspec.json.decode(content)["message"])
    except (msgspec.DecodeError, KeyError, TypeError):
        return content.decode(errors="replace").strip()
