"""Handles one proxied request: authentication, routing, rate limits, errors and usage."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from llm_core.contracts.canary import VERSION_HEADER
from llm_core.contracts.rate_limits import RateLimits
from llm_core.errors import RequestError, UnauthorizedError, UnavailableError
from llm_core.http import asgi
from llm_core.http.asgi import Receive, RequestBodyReader, Scope, Send
from llm_core.openai import protocol
from llm_core.telemetry.record import MAX_FIELD_LENGTH, get_request_record
from llm_core.translation.routes import TRANSLATED_ROUTES
from llm_core.usage.counts import Series, UsageCounts
from llm_gateway.access.auth import BLIND_SCOPE_KEY, Authenticator, Caller
from llm_gateway.access.fair_share import FairShareLimiter, Reservation
from llm_gateway.access.rate_limit import RateLimiter
from llm_gateway.access.shared_limits import SharedLimits
from llm_gateway.access.usage_meter import UsageMeter
from llm_gateway.proxy.forwarder import RequestForwarder
from llm_gateway.proxy.metrics import GatewayMetrics
from llm_gateway.proxy.multipart_request import MultipartRequest
from llm_gateway.proxy.request import InferenceRequest, PassthroughRequest, TranslatedRequest
from llm_gateway.proxy.response_parser import MeteredUsage, ResumableSSEParser, SSEParser
from llm_gateway.upstream.errors import UpstreamDisconnectError, UpstreamStatusError
from llm_gateway.upstream.model_registry import Destination, ModelRegistry, ModelRoute
from llm_gateway.upstream.pool import ReplicaPool, TenantPool

_MAX_IN_FLIGHT_REQUESTS = 10_000
_UNMETERED_PATHS = (protocol.TOKENIZE_PATH, protocol.DETOKENIZE_PATH)
_FORWARDED_HEADERS = {
    b"x-request-id",
    b"traceparent",
    b"tracestate",
    protocol.FALLBACK_HEADER,
    protocol.FAIL_FAST_HEADER,
    VERSION_HEADER.encode(),
}


@dataclass
class _RequestContext:
    """The request's state so far. Metric labels never contain client-supplied text."""

    is_passthrough: bool
    key_owner: str = ""
    service_name: str = ""
    forwarder: RequestForwarder | None = None


class ProxyHandler:
    def __init__(
        self,
        authenticator: Authenticator,
        limits: SharedLimits,
        registry: ModelRegistry,
        metrics: GatewayMetrics,
        body_reader: RequestBodyReader | None = None,
        usage_meter: UsageMeter | None = None,
    ) -> None:
        self.in_flight_count = 0
        self._authenticator = authenticator
        self._registry = registry
        self._metrics = metrics
        self._limits = limits
        self._usage_meter = usage_meter
        # Delegated callers are unlimited: they are indistinguishable, so one could exhaust a shared
        # limit.
        self._delegated_rate_limiter = RateLimiter(RateLimits())
        self._body_reader = body_reader or RequestBodyReader(UnavailableError)
        self._fair_shares = (
            FairShareLimiter(_MAX_IN_FLIGHT_REQUESTS, RequestBodyReader.LARGE_BODY_CAPACITY_BYTES)
            if registry.has_tenants
            else None
        )

    async def __call__(
        self, scope: Scope, receive: Receive, send: Send, *, is_passthrough: bool
    ) -> None:
        context, status = _RequestContext(is_passthrough), 200
        self.in_flight_count += 1
        try:
            await self._handle_request(context, scope, receive, send)
        except asgi.ClientDisconnectedError:
            parser = context.forwarder and context.forwarder.parser
            status = 200 if parser and parser.is_complete else asgi.CLIENT_CLOSED_STATUS
        except Exception as error:
            status = await _send_error_response(
                asgi.to_request_error(error), context.forwarder, send
            )
        finally:
            self.in_flight_count -= 1
        get_request_record().status = status
        self._metrics.requests.labels(context.service_name, context.key_owner, status).inc()
        if context.service_name and self._registry.is_removed_tenant(context.service_name):
            # Counting this request has recreated the removed tenant's series.
            self._metrics.remove_service_series(context.service_name)

    async def _handle_request(
        self, context: _RequestContext, scope: Scope, receive: Receive, send: Send
    ) -> None:
        headers = dict(scope["headers"])
        caller = self._authenticator.authenticate_or_delegate(headers.get(b"authorization", b""))
        record = get_request_record()
        context.key_owner = record.key_name = caller.name
        if model_authorization := headers.get(protocol.MODEL_AUTHORIZATION_HEADER):
            caller = self._authenticator.attach_model_key(caller, model_authorization)
        if self.in_flight_count > _MAX_IN_FLIGHT_REQUESTS:
            raise UnavailableError(
                f"the gateway has {_MAX_IN_FLIGHT_REQUESTS} requests in flight (its limit); "
                "try again shortly"
            )
        forwarded = {"content-type": "application/json"}
        for name in _FORWARDED_HEADERS.intersection(headers):
            forwarded[name.decode()] = headers[name].decode(errors="replace")
        body = await self._read_body(scope, receive, caller)
        try:
            request = self._parse_request(scope, forwarded, body, context.is_passthrough)
            destination = self._route_request(
                request, caller, is_blind=scope.get(BLIND_SCOPE_KEY, False)
            )
            context.service_name = record.service = destination.name
            record.model = (request.model or destination.name)[:MAX_FIELD_LENGTH]
            request.headers |= caller.build_scope_headers(headers, destination.name)
            with self._reserve_fair_share(destination, request.size_bytes) as reservation:
                context.forwarder = RequestForwarder(
                    request, destination, self._metrics, self._body_reader, send, reservation
                )
                await self._forward_with_rate_limit(context.forwarder, caller, receive)
        finally:
            self._body_reader.release(body)

    async def _read_body(self, scope: Scope, receive: Receive, caller: Caller) -> bytearray:
        """Read the body. Until it names a destination, it counts against the client's share."""
        if not self._fair_shares:
            return await self._body_reader.read(scope, receive)
        # The address tells guests apart: their keys are unverified, so one could send many.
        address, _ = scope["client"] or ("an unknown address", 0)
        with Reservation(
            self._fair_shares, f"the client {caller.name} at {address}"
        ) as reservation:

            async def receive_and_reserve() -> asgi.AsgiMessage:
                message = await receive()
                if message.get("more_body"):  # the last chunk is counted once it is routed
                    reservation.grow_to(reservation.size_bytes + len(message["body"]))
                return message

            return await self._body_reader.read(scope, receive_and_reserve)

    @contextlib.contextmanager
    def _reserve_fair_share(
        self, destination: Destination, size_bytes: int
    ) -> Iterator[Reservation | None]:
        if not self._fair_shares:
            yield None
            return
        # By namespace, since a tenant can create any number of services.
        owner = (
            f"the namespace {destination.name.partition('/')[0]}"
            if isinstance(destination, TenantPool)
            else f"the model {destination.name}"
        )
        with Reservation(self._fair_shares, owner) as reservation:
            reservation.grow_to(size_bytes)
            yield reservation

    def _parse_request(
        self, scope: Scope, headers: dict[str, str], body: bytearray, is_passthrough: bool
    ) -> InferenceRequest:
        if is_passthrough:
            return PassthroughRequest(scope, headers, body)
        if scope["path"] in TRANSLATED_ROUTES:
            return TranslatedRequest(scope, headers, body, self._body_reader)
        if scope["path"] == protocol.TRANSCRIPTIONS_PATH:
            return MultipartRequest(scope, headers, body)
        return InferenceRequest(scope, headers, body)

    def _route_request(
        self, request: InferenceRequest, caller: Caller, *, is_blind: bool
    ) -> Destination:
        """Resolve the request's destination, and set the model name and API key to send to it."""
        destination, request.body_overrides = self._resolve_route(request.model, caller, is_blind)
        # In a blind comparison the caller did not choose the tenant, so its key is not forwarded.
        if caller.authorization and not (is_blind and isinstance(destination, TenantPool)):
            request.headers["authorization"] = caller.authorization.decode(errors="replace")
        elif isinstance(destination, TenantPool) and destination.requires_api_key:
            raise UnauthorizedError(
                f"{destination.name} needs one of its own keys, and the gateway's keys are not "
                "forwarded; send the header Authorization: Bearer KEY"
            )
        return destination

    def _resolve_route(self, model: str | None, caller: Caller, is_blind: bool) -> ModelRoute:
        if not caller.is_delegated:
            return self._registry.resolve_route(model, is_blind=is_blind)
        if route := self._registry.find_tenant_requiring_key(model):
            return route
        raise UnauthorizedError(
            "the API key is not the gateway's; a service's own key works only with that service's "
            "NAMESPACE/NAME as the model"
        )

    async def _forward_with_rate_limit(
        self, forwarder: RequestForwarder, caller: Caller, receive: Receive
    ) -> None:
        estimated_tokens = forwarder.request.estimated_prompt_tokens
        if caller.is_delegated:
            rate_limiter = self._delegated_rate_limiter
            rate_limiter.acquire(estimated_tokens)
        else:
            rate_limiter = await self._limits.acquire(caller.name, estimated_tokens)
        try:
            async with asgi.CancelOnDisconnect(receive):
                await forwarder.forward()
        finally:
            rate_limiter.release(
                estimated_tokens, self._record_usage(caller.name, forwarder, estimated_tokens)
            )

    def _record_usage(
        self, key_owner: str, forwarder: RequestForwarder, estimated_tokens: int
    ) -> int:
        """Record token usage against the service that responded, and return the token count."""
        parser = forwarder.parser
        if forwarder.request.path in _UNMETERED_PATHS or not (parser or forwarder.is_dispatched):
            return 0
        usage = (
            (parser.usage or parser.estimate_usage(estimated_tokens))
            if parser
            else MeteredUsage(estimated_tokens)
        )
        is_exact = bool(parser and (parser.usage or isinstance(parser, ResumableSSEParser)))
        self._metrics.record_usage(forwarder.upstream.name, key_owner, usage, is_exact=is_exact)
        if self._usage_meter and (model := _get_metered_model(forwarder, self._usage_meter)):
            counts = UsageCounts(1, usage.prompt_tokens, usage.completion_tokens or 0)
            self._usage_meter.record_usage(Series(key_owner, model), counts)
        record = get_request_record()
        record.service = forwarder.upstream.name
        record.prompt_tokens, record.completion_tokens = (
            usage.prompt_tokens,
            usage.completion_tokens,
        )
        return usage.prompt_tokens + (usage.completion_tokens or 0)


def _get_metered_model(forwarder: RequestForwarder, meter: UsageMeter) -> str | None:
    """Return the model that responded, or None if the request is not metered here.

    A fallback service's own routers meter its requests.
    """
    if forwarder.is_error_response:
        return None
    if not isinstance(forwarder.upstream, ReplicaPool):
        return forwarder.upstream.name
    if forwarder.uses_fallback:
        return None
    # During a rollout, the replica may have other models than the router's flags list.
    return forwarder.reported_model or meter.resolve_model(forwarder.request.model)


async def _send_error_response(
    error: RequestError, forwarder: RequestForwarder | None, send: Send
) -> int:
    """Send `error` as a response or a stream event, and return the status for metrics."""
    if not (forwarder and forwarder.has_sent_headers):
        body = error.body if isinstance(error, UpstreamStatusError) else None
        await asgi.send_error(
            send, error, forwarder.get_routing_headers(error) if forwarder else [], body
        )
        return error.status
    # A partial JSON body cannot carry an error, so its connection is closed instead.
    if isinstance(forwarder.parser, SSEParser) or forwarder.translator:
        if isinstance(forwarder.upstream, ReplicaPool) and not isinstance(
            error, UpstreamDisconnectError
        ):
            error = UpstreamDisconnectError(
                f"the replica failed, and no other could resume its response: {error}"
            )
        if forwarder.translator:
            await forwarder.translator.send_error(error)
        else:
            await asgi.send_stream_error(send, error)
    return UpstreamDisconnectError.status
