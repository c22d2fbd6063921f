"""A fake Kubernetes API server. Unlike a real one, it allows loopback endpoints and faults."""

import asyncio
import contextlib
import json
import ssl

from aiohttp import web

from llm_core.contracts import pool_routes, router_contract
from llm_core.contracts.pool_routes import ModelVersion, PoolRoute
from llm_gateway.discovery.kube_client import ServiceAccount
from tests.support.certificates import create_legacy_ca
from tests.support.control_plane import reserve_free_port
from tests.support.gateway import GatewayProcess

POD_NAME = "router-1"


def build_endpoint_slice(*backends, name="slice"):
    """Build an EndpointSlice for `backends`, which must all use the same port."""
    return {
        "metadata": {"name": name, "namespace": "team"},
        "addressType": "IPv4",
        "ports": [{"name": "http", "port": backends[0].port}] if backends else None,
        "endpoints": [{"addresses": [backend.host]} for backend in backends] or None,
    }


def build_pool_endpoint_slice(*backends, name="slice"):
    """Build an EndpointSlice that a pool's watch of Services does not select."""
    endpoint_slice = build_endpoint_slice(*backends, name=name)
    endpoint_slice["metadata"]["labels"] = {pool_routes.POOL_LABEL: ""}
    return endpoint_slice


def build_version(name):
    return ModelVersion(name, f"descriptor-{name}", (name,))


def build_route(name, **fields):
    """Build a route that serves the version `name`, on two free consecutive ports."""
    ports = {reserve_free_port()}
    while not (port := next((port for port in ports if port + 1 in ports), None)):
        ports.add(reserve_free_port())
    return PoolRoute(f"uid-{name}", port, **{"serving": build_version(name)} | fields)


def build_route_service(name, route, pool):
    """Build a pooled service's Service, which no watch of EndpointSlices selects."""
    metadata = {
        "name": name,
        "namespace": "team",
        "labels": {pool_routes.POOL_LABEL: pool, "kubernetes.io/service-name": ""},
        "annotations": {pool_routes.ROUTE_ANNOTATION: route.to_json()},
    }
    return {"metadata": metadata}


def _is_selected(kube_object, request):
    """An object that lacks the selector's label matches any value of it."""
    if field_selector := request.query.get("fieldSelector"):
        return field_selector == f"metadata.name={kube_object['metadata'].get('name')}"
    label, _, value = request.query.get("labelSelector", "").partition("=")
    return kube_object["metadata"].get("labels", {}).get(label, value) == value


class FakeApiServer:
    """Stores objects of one kind, and one Lease. While `is_down` is set, it returns 503."""

    def __init__(self, directory):
        self.directory = directory
        self.is_down = False
        self.annotations = {}
        self.records = []  # every demand record written
        self.queries = []
        self._objects, self._history = {}, []
        self._changed = asyncio.Event()
        self._watches = set()

    async def __aenter__(self):
        authority = create_legacy_ca()
        authority.cert_pem.write_to_path(self.directory / "ca.crt")
        (self.directory / "namespace").write_text("team")
        (self.directory / "token").write_text("token")
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.issue_cert("127.0.0.1").configure_cert(tls)
        server = web.Server(self._handle_request, handler_cancellation=True)
        self._runner = web.ServerRunner(server, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, ssl_context=tls).start()
        self.environ = {
            "KUBERNETES_SERVICE_HOST": "127.0.0.1",
            "KUBERNETES_SERVICE_PORT": str(self._runner.addresses[0][1]),
            "POD_NAME": POD_NAME,
        }
        self.account = ServiceAccount.from_pod(self.directory, self.environ)
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    def create_gateway(self, *args, pod=POD_NAME):
        environ = self.environ | {"POD_NAME": pod}
        return GatewayProcess(f"--service-account-dir={self.directory}", *args, environ=environ)

    def put(self, kube_object, *, silently=False):
        metadata = kube_object["metadata"]
        self._objects[metadata["namespace"], metadata["name"]] = kube_object
        if not silently:
            self.emit_event("MODIFIED", kube_object)

    def delete(self, name, namespace="team", *, silently=False):
        kube_object = self._objects.pop((namespace, name))
        if not silently:
            self.emit_event("DELETED", kube_object)

    def emit_event(self, event_type, kube_object):
        metadata = kube_object.get("metadata", {}) | {
            "resourceVersion": str(len(self._history) + 1)
        }
        self._history.append({"type": event_type, "object": kube_object | {"metadata": metadata}})
        self._changed.set()
        self._changed = asyncio.Event()

    def start_outage(self):
        self.is_down = True
        for transport in self._watches:
            transport.abort()

    async def _handle_request(self, request):
        self.queries.append(request.query)
        if self.is_down:
            return web.json_response({"message": "not now"}, status=503)
        if request.method == "PATCH":
            patched = (await request.json()).get("metadata", {}).get("annotations", {})
            self.annotations = {
                name: text for name, text in (self.annotations | patched).items() if text
            }
            self.records += router_contract.parse_demand_records(patched).values()
            return web.json_response({"metadata": {"annotations": self.annotations}})
        if "watch" in request.query:
            return await self._serve_watch(request)
        metadata = {"resourceVersion": str(len(self._history))}
        items = [item for item in self._objects.values() if _is_selected(item, request)]
        return web.json_response({"metadata": metadata, "items": items})

    async def _serve_watch(self, request):
        """Stream events indefinitely, ignoring `timeoutSeconds`."""
        response, transport = web.StreamResponse(), request.transport
        await response.prepare(request)
        sent_count = int(request.query["resourceVersion"])
        self._watches.add(transport)
        with contextlib.ExitStack() as exit_stack:
            exit_stack.callback(self._watches.discard, transport)
            while True:
                if sent_count == len(self._history):
                    await self._changed.wait()
                if _is_selected(self._history[sent_count]["object"], request):
                    await response.write(json.dumps(self._history[sent_count]).encode() + b"\n")
                sent_count += 1
