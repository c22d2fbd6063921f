"""The gateway's ASGI app, which dispatches requests by route."""

import hashlib
import hmac
import time

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from llm_core.contracts import container, prefix_query, router_contract
from llm_core.errors import RequestError
from llm_core.http import asgi
from llm_core.http.asgi import Receive, Scope, Send
from llm_core.openai import protocol
from llm_core.openai.protocol import INFERENCE_PATHS
from llm_core.translation.routes import TRANSLATED_ROUTES
from llm_gateway.access.auth import Authenticator
from llm_gateway.access.shared_limits import SharedLimits
from llm_gateway.access.usage_meter import UsageMeter
from llm_gateway.arena import PoolEntry
from llm_gateway.hosted import HostedModel
from llm_gateway.proxy.handler import ProxyHandler
from llm_gateway.proxy.metrics import GatewayMetrics
from llm_gateway.server.config import GatewayConfig
from llm_gateway.server.router_endpoints import RouterEndpoints
from llm_gateway.upstream.model_registry import ModelRegistry
from llm_gateway.upstream.pool import ReplicaPool
from llm_playground.protocol import PlaygroundModel

_MODELS_PATH = "/v1/models"
_KNOWN_PATHS = (
    # A custom command's own Responses and Messages routes may keep state, so they pass through.
    *(path for path in INFERENCE_PATHS if path not in TRANSLATED_ROUTES),
    _MODELS_PATH,
    *router_contract.METRICS_PATHS,
    *container.PROBE_PATHS,
)
_METRICS_CONTENT_TYPE = (b"content-type", CONTENT_TYPE_PLAIN_0_0_4.encode())


class GatewayApp:
    def __init__(
        self,
        config: GatewayConfig,
        registry: ModelRegistry,
        metrics: GatewayMetrics,
        limits: SharedLimits,
        body_reader: asgi.RequestBodyReader | None = None,
        usage_meter: UsageMeter | None = None,
    ) -> None:
        self.is_starting, self.is_draining = True, False
        self._registry = registry
        self._metrics = metrics
        self._metrics_token_sha256 = config.metrics_token_sha256
        self._authenticator = Authenticator(
            config.keys,
            forwards_keys=config.forward_keys,
            allows_delegation=bool(config.shared_gateway),
        )
        self._proxy = ProxyHandler(
            self._authenticator, limits, registry, metrics, body_reader, usage_meter
        )
        self._created = int(time.time())
        self.forwards_unknown_routes = bool(config.router and config.router.forwards_unknown_routes)
        self._public_port = config.public_port
        self._router_endpoints: RouterEndpoints | None = None
        if router := config.router:
            self._router_endpoints = RouterEndpoints(
                registry.pools[router.name], router.model_ids, self._created
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_inference = scope["method"] == "POST" and scope["path"] in INFERENCE_PATHS
        if (is_passthrough := self._is_passthrough(scope)) or is_inference:
            await self._proxy(scope, receive, send, is_passthrough=is_passthrough)
            return
        try:
            await self._handle_local_route(scope, send)
        except RequestError as error:
            await asgi.send_error(send, error)

    @property
    def in_flight_count(self) -> int:
        return self._proxy.in_flight_count

    def list_playground_entries(self, scope: Scope) -> list[PlaygroundModel | PoolEntry]:
        """List the playground's models. It queries every service, so tenants are sent no key."""
        headers = self._authenticate(scope)
        if self._router_endpoints:
            return [
                PoolEntry(
                    self._router_endpoints.model_id,
                    self._router_endpoints.pool,
                    headers,
                    accepts_any_model_name=True,
                )
            ]
        return [
            PoolEntry(
                name,
                destination,
                headers if destination.is_trusted else {},
                is_alias=name != destination.name,
                accepts_any_model_name=self._registry.accepts_any_model_name,
            )
            if isinstance(destination, ReplicaPool)
            else _to_playground_model(name, destination)
            for name, (destination, _) in self._registry.iter_routes(is_blind=True)
        ]

    def _is_passthrough(self, scope: Scope) -> bool:
        """Passthrough is opt-in: vLLM's server can have routes that load code or stop it."""
        path: str = scope["path"]
        if (
            not self.forwards_unknown_routes
            or path in _KNOWN_PATHS
            or path.startswith(f"{_MODELS_PATH}/")
        ):
            return False
        is_public = scope["server"][1] == self._public_port
        return path.startswith("/v1/" if is_public else "/") and ".." not in path

    async def _handle_local_route(self, scope: Scope, send: Send) -> None:
        path = scope["path"] if scope["method"] in ("GET", "HEAD") else ""
        if path in router_contract.METRICS_PATHS:
            await asgi.send_response(
                send, 200, [_METRICS_CONTENT_TYPE], await self._render_metrics(path, scope)
            )
        elif path in container.PROBE_PATHS:
            await self._handle_probe(path, scope, send)
        else:
            payload = await self._get_metadata_response(path, scope, self._authenticate(scope))
            await asgi.send_response(
                send, 200, [asgi.JSON_CONTENT_TYPE], protocol.encode_json(payload)
            )

    def _authenticate(self, scope: Scope) -> dict[str, str]:
        """Authenticate the caller, and return the headers for querying a replica on its behalf."""
        headers = dict(scope["headers"])
        caller = self._authenticator.authenticate(headers.get(b"authorization", b""))
        raw_headers = {
            "authorization": caller.authorization,
            prefix_query.HEADER: headers.get(prefix_query.HEADER.encode(), b""),
        }
        forwarded = {
            name: value.decode(errors="replace") for name, value in raw_headers.items() if value
        }
        if self._router_endpoints:  # its /prefixes must query the scope that its POSTs use
            forwarded |= caller.build_scope_headers(headers, self._router_endpoints.pool.name)
        return forwarded

    async def _render_metrics(self, path: str, scope: Scope) -> bytes:
        by_key = self._has_metrics_token(scope)
        if self._router_endpoints and path == "/metrics":
            pod_metrics = await self._router_endpoints.fetch_replica_metrics()
            return pod_metrics + self._metrics.render_text(with_process=False, by_key=by_key)
        return self._metrics.render_text(by_key=by_key)

    def _has_metrics_token(self, scope: Scope) -> bool:
        token = dict(scope["headers"]).get(b"authorization", b"").removeprefix(b"Bearer ")
        digest = hashlib.sha256(token).hexdigest()
        return bool(token) and hmac.compare_digest(digest, self._metrics_token_sha256 or "")

    async def _handle_probe(self, path: str, scope: Scope, send: Send) -> None:
        """Respond to a liveness or readiness probe.

        A router with no replica is ready, or no request could trigger a scale from zero. It reports
        unready only to routers that probe it as their fallback.
        """
        state = "draining" if self.is_draining else "starting" if self.is_starting else "ready"
        has_no_ready_replica = (
            self._router_endpoints and not self._router_endpoints.pool.ready_replicas
        )
        if has_no_ready_replica and protocol.FALLBACK_HEADER in dict(scope["headers"]):
            state = "no replica"
        status = 200 if state == "ready" or path == container.LIVENESS_PATH else 503
        headers = [
            asgi.JSON_CONTENT_TYPE,
            *(self._router_endpoints.get_readiness_headers() if self._router_endpoints else ()),
        ]
        await asgi.send_response(send, status, headers, protocol.encode_json({"status": state}))

    async def _get_metadata_response(
        self, path: str, scope: Scope, headers: dict[str, str]
    ) -> object:
        """Build the body for a metadata route. These never queue or trigger a scale from zero."""
        router_endpoints = self._router_endpoints
        if path == _MODELS_PATH:
            cards = (
                await router_endpoints.list_models(headers)
                if router_endpoints
                else [
                    protocol.build_model_card(name, self._created)
                    for name, _ in self._registry.iter_routes()
                ]
            )
            return {"object": "list", "data": cards}
        if path.startswith(f"{_MODELS_PATH}/"):
            name = path.removeprefix(f"{_MODELS_PATH}/")
            if router_endpoints:
                return await router_endpoints.get_model(name, headers)
            return protocol.build_model_card(self._registry.get_listed_name(name), self._created)
        if router_endpoints and path == prefix_query.PATH:
            return await router_endpoints.query_prefix_match(headers)
        error = protocol.build_route_not_found_error(scope["method"], scope["path"])
        if scope["path"] in (*INFERENCE_PATHS, _MODELS_PATH):
            error.status = 405
        raise error


def _to_playground_model(name: str, model: HostedModel) -> PlaygroundModel:
    endpoint = model.endpoint
    is_arena_eligible = name == model.name  # an alias could be paired with its own model
    return PlaygroundModel(
        name,
        description=endpoint.description,
        link=endpoint.link,
        supports_images=endpoint.vision_arena or None,
        supports_prompt_inspection=False,
        temperature=endpoint.recommended_config.temperature,
        top_p=endpoint.recommended_config.top_p,
        in_text_arena=endpoint.text_arena and is_arena_eligible,
        in_vision_arena=endpoint.vision_arena and is_arena_eligible,
        is_blind_only=endpoint.anony_only,
    )
