"""Forwards one request upstream and streams the response back, retrying after failures."""

import asyncio
import contextlib
from urllib.parse import quote

import aiohttp
import msgspec

from llm_core.balancing import InFlightRequest
from llm_core.contracts.canary import VERSION_HEADER
from llm_core.contracts.router_contract import ADAPTER_HEADER
from llm_core.contracts.stream_resume import (
    FINGERPRINT_HEADER,
    STREAM_METADATA_HEADER,
    StreamMetadata,
)
from llm_core.errors import CannotResumeError, RequestError, TooManyRequestsError, UnavailableError
from llm_core.http import asgi
from llm_core.http.asgi import Headers, RequestBodyReader, Send
from llm_core.openai import protocol
from llm_core.telemetry.record import get_request_record
from llm_core.translation.writer import TokenUsage
from llm_gateway.access.fair_share import Reservation
from llm_gateway.hosted import HostedModel
from llm_gateway.proxy.metrics import GatewayMetrics
from llm_gateway.proxy.request import InferenceRequest, PassthroughRequest, TranslatedRequest
from llm_gateway.proxy.response_parser import (
    ResponseParser,
    ResumableSSEParser,
    SSEParser,
    find_model_name,
)
from llm_gateway.proxy.retry import FailureHistory
from llm_gateway.proxy.translation import ResponseTranslator
from llm_gateway.proxy.version_selector import VersionSelector
from llm_gateway.upstream.errors import (
    UpstreamConnectError,
    UpstreamDisconnectError,
    UpstreamStatusError,
    build_cannot_resume_error,
    build_connect_error,
    is_retryable,
    parse_error_response,
)
from llm_gateway.upstream.model_registry import Destination
from llm_gateway.upstream.pool import ReplicaPool
from llm_gateway.upstream.replica import Replica, UpstreamCall

_DROPPED_HEADERS = {
    *(b"connection", b"keep-alive", b"transfer-encoding"),
    *(b"date", b"server", b"x-request-id"),  # the gateway has its own
}
_DROPPED_STREAM_HEADERS = _DROPPED_HEADERS | {b"content-length", STREAM_METADATA_HEADER.encode()}
# A tenant's HTML or cookies would get the gateway's origin, where browsers store API keys.
_ALLOWED_TENANT_HEADERS = {
    FINGERPRINT_HEADER.encode(),
    VERSION_HEADER.encode(),
    protocol.FALLBACK_HEADER,
}
_PLAIN_TEXT_HEADERS = [asgi.TEXT_CONTENT_TYPE, (b"x-content-type-options", b"nosniff")]
_decode_stream_metadata = msgspec.json.Decoder(StreamMetadata).decode


class RequestForwarder:
    def __init__(
        self,
        request: InferenceRequest,
        destination: Destination,
        metrics: GatewayMetrics,
        body_reader: RequestBodyReader,
        send: Send,
        reservation: Reservation | None = None,
    ) -> None:
        self.request = request
        self.parser: ResponseParser | None = None  # set once the response has started
        self.upstream = destination
        self.is_dispatched = False  # whether a replica or a provider has the request
        self.is_error_response = False  # whether a passthrough request got an error status
        self.reported_model: str | None = None  # the model that a replica's response names
        self._destination = destination
        self._metrics = metrics
        self._body_reader = body_reader
        self._reservation = reservation  # only on the shared gateway
        self.translator = (
            ResponseTranslator(request.writer, send, is_stream=request.is_stream)
            if isinstance(request, TranslatedRequest)
            else None
        )
        self._send = self.translator.send if self.translator else send
        self._queue_deadline: float | None = None
        self._version_selector: VersionSelector | None = None  # only during a canary

    @property
    def has_sent_headers(self) -> bool:
        return self.translator.has_started if self.translator else self.parser is not None

    @property
    def uses_fallback(self) -> bool:
        return self.upstream is not self._destination

    async def forward(self) -> None:
        if not isinstance(pool := self._destination, ReplicaPool):
            await self._forward_to_provider(pool)
            return
        if self.request.method in ("GET", "HEAD", "OPTIONS") and not pool.ready_replicas:
            raise UnavailableError(
                f"{pool.name} has no ready replica, and a {self.request.method} request does not "
                "trigger a scale-up; send a POST"
            )
        pool.start_request()
        try:
            await self._forward_with_new_versions(pool)
        finally:
            pool.finish_request()
            if self._version_selector:
                self._version_selector.finish(self.parser)

    def get_routing_headers(self, error: RequestError | None = None) -> Headers:
        """Return the header that names the fallback or the version that responded, if any."""
        if self.uses_fallback:
            return [(protocol.FALLBACK_HEADER, quote(self.upstream.name).encode())]
        version = error.version if isinstance(error, UpstreamStatusError) else None
        if self._version_selector:
            version = self._version_selector.version.name
        if not version:
            return []
        return [(VERSION_HEADER.encode(), quote(version, errors="replace").encode())]

    async def _forward_with_new_versions(self, pool: ReplicaPool) -> None:
        """Forward the request, and queue it while a pool's overwritten model files are checked."""
        while True:
            history, route_generation = FailureHistory(), pool.route_generation
            try:
                await self._forward_with_retries(pool, history)
                return
            except UpstreamStatusError as error:
                can_wait = history.needs_new_version and pool.can_get_new_version
                if self.parser or not (can_wait and error.is_retryable):
                    raise
                if route_generation == pool.route_generation:
                    try:
                        await self._wait_in_queue(pool)
                    except UnavailableError:
                        raise error from None  # it names the cause
            self._version_selector = None  # the overwrite is no outcome of either version

    async def _forward_with_retries(self, primary: ReplicaPool, history: FailureHistory) -> None:
        """Try replicas until one completes the response, or raise the error that ends the retries.

        Once the client has received part of a stream, the next attempt resumes it in the same pool.
        """
        pool = primary
        while True:
            self.upstream = await self._wait_for_destination(pool if self.parser else primary)
            if history.errors and not self.parser:
                self._metrics.retries.labels(primary.name).inc()
            if not isinstance(self.upstream, ReplicaPool):
                await self._forward_to_provider(self.upstream)
                return

            pool, request = self.upstream, self.request
            if pool is not primary:
                # This must precede select_replica, whose prefix queries also send the headers.
                request = request.build_fallback_request(
                    pool.upstream_model, forwards_key=primary.forwards_key_to_fallback
                )
            candidates = self._get_candidate_replicas(request, pool, history)
            in_flight = await pool.select_replica(
                request.prompt_hashes, request.headers, candidates
            )
            if selector := self._version_selector if pool is primary else None:
                selector.record_dispatch(in_flight.target)

            try:
                await self._forward_to_replica(request, pool, in_flight)
                return
            except (UpstreamConnectError, UpstreamDisconnectError, UpstreamStatusError) as caught:
                error: RequestError = caught
                self.is_dispatched = False
            finally:
                in_flight.finish()

            await self._handle_failure(in_flight.target, error, history, selector)

    def _get_candidate_replicas(
        self, request: InferenceRequest, pool: ReplicaPool, history: FailureHistory
    ) -> list[Replica]:
        """Return the next attempt's replicas, and add the headers that select its model version."""
        if pool.canary and not (self._version_selector or self.parser):
            self._version_selector = VersionSelector(pool, pool.canary, request, self._metrics)
        if (selector := self._version_selector) and pool is self._destination:
            candidates = selector.select_replicas(is_resuming=self.parser is not None)
            model_headers = selector.version.model_headers
        elif candidates := history.get_candidate_replicas(pool.ready_replicas):
            model_headers = pool.model_headers
        else:
            raise history.get_last_rejection()
        if model_headers and not self.parser:  # a resumed stream keeps the version it started with
            request.headers |= model_headers
        return candidates

    async def _handle_failure(
        self,
        replica: Replica,
        error: RequestError,
        history: FailureHistory,
        selector: VersionSelector | None,
    ) -> None:
        """Record a failed attempt, and raise `error` unless the request can be retried."""
        if selector:
            selector.record_failure(replica, error)
        if not self._can_retry(error, selector):
            raise error
        history.record_failure(replica, error)
        if is_retryable(error):
            await _update_replica_health(replica, error)
        if history.is_retry_limit_reached:
            raise error
        if isinstance(error, UpstreamDisconnectError):
            self._queue_deadline = None  # time spent on a replica is not queue time

    def _can_retry(self, error: RequestError, selector: VersionSelector | None) -> bool:
        if self.parser:
            return self.parser.can_be_resumed and is_retryable(error)
        return is_retryable(error) or bool(selector and selector.has_alternative)

    async def _wait_for_destination(self, pool: ReplicaPool) -> Destination:
        """Return `pool` once it has a ready replica, or its fallback if that is ready first."""
        while not pool.ready_replicas:
            if fallback := self._find_ready_fallback(pool):
                return fallback
            await self._wait_in_queue(pool)
        return pool

    async def _wait_in_queue(self, pool: ReplicaPool) -> None:
        if self._queue_deadline is None:
            timeout_seconds = pool.request_queue.timeout_seconds
            self._queue_deadline = asyncio.get_running_loop().time() + timeout_seconds
        await pool.wait_in_queue(
            self.request.size_bytes, self._queue_deadline, fails_fast=self.request.fails_fast
        )

    def _find_ready_fallback(self, pool: ReplicaPool) -> Destination | None:
        if self.parser or self.request.is_fallback_disabled:
            return None
        if pool.fallback and pool.fallback.ready_replicas:
            return pool.fallback
        hosted = pool.get_hosted_fallback()
        return hosted if hosted and hosted.supports_path(self.request.path) else None

    async def _forward_to_provider(self, model: HostedModel) -> None:
        """Forward to a hosted model. Failures are not retried, because each attempt is billed."""
        request = self.request
        parser = (
            SSEParser(include_usage=request.include_usage)
            if request.is_stream
            else ResponseParser()
        )
        self.is_dispatched = True
        try:
            with self._body_reader.reserve_for_parsing(request.body):
                async with contextlib.aclosing(
                    model.generate_response(request.path, request.body)
                ) as parts:
                    async for part in parts:
                        data = parser.feed(part)
                        if not self.parser:
                            await self._start_response(parser, _get_default_headers(parser))
                        await self._send(
                            {"type": "http.response.body", "body": data, "more_body": True}
                        )
        except RequestError:
            self.is_dispatched = False
            raise
        await self._send({"type": "http.response.body", "body": parser.finish()})

    async def _forward_to_replica(
        self, request: InferenceRequest, pool: ReplicaPool, in_flight: InFlightRequest[Replica]
    ) -> None:
        replica, call = in_flight.target, UpstreamCall()
        parser = self.parser
        resume = parser.prepare_resume() if isinstance(parser, ResumableSSEParser) else None
        headers, body = request.build_upstream_request(
            with_checkpoints=pool.is_trusted, resume=resume
        )
        url, headers = replica.build_url(request.path), {**headers, **replica.credentials}
        if request.model in pool.adapter_names:
            headers[ADAPTER_HEADER] = request.model
        self.is_dispatched = True
        pending_response = replica.session.request(
            request.method, url, data=body, headers=headers, allow_redirects=False
        )
        get_request_record().replica = replica.name
        replica.active_calls.add(call)
        try:
            async with await call.wait_for_response(pending_response) as response:
                if request.is_error_status(response.status):
                    raise await parse_error_response(response)
                await self._stream_response(response, pool, in_flight, call)
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise build_connect_error(error) from None
        except (aiohttp.ClientError, OSError, msgspec.DecodeError):
            if not (self.parser and self.parser.is_complete):
                failure = "stalled" if call.is_aborted else "disconnected"
                raise UpstreamDisconnectError(
                    f"the replica {failure} before its response was complete"
                ) from None
            await self._send({"type": "http.response.body", "body": b""})
        finally:
            replica.active_calls.discard(call)

    async def _stream_response(
        self,
        response: aiohttp.ClientResponse,
        pool: ReplicaPool,
        in_flight: InFlightRequest[Replica],
        call: UpstreamCall,
    ) -> None:
        parser = self._select_parser(response, pool)
        replica, content, send = in_flight.target, response.content, self._send
        has_ended = False
        while not has_ended:
            data = parser.feed(await content.readany())
            replica.has_sent_data = True
            if self._reservation:
                translated_bytes = self.translator.buffered_bytes if self.translator else 0
                self._reservation.grow_to(
                    self.request.size_bytes + parser.buffered_bytes + translated_bytes,
                    is_response=True,
                )
            if has_ended := content.at_eof():
                data += parser.finish()
            is_last = has_ended and parser.is_complete
            if data or is_last:
                if in_flight.pending_prefill_bytes:
                    in_flight.mark_prefill_done()
                if not self.parser:
                    self.reported_model = find_model_name(data)
                    await self._start_response(
                        parser, _filter_response_headers(response, pool, parser), response.status
                    )
                call.is_blocked_on_client = True
                await send({"type": "http.response.body", "body": data, "more_body": not is_last})
                call.is_blocked_on_client = False
        if not parser.is_complete:
            raise UpstreamDisconnectError(
                "the replica ended its stream before the response was complete"
            )

    def _select_parser(self, response: aiohttp.ClientResponse, pool: ReplicaPool) -> ResponseParser:
        if isinstance(self.request, PassthroughRequest):
            return ResponseParser()  # its stream may not end with [DONE]
        metadata_header = pool.is_trusted and response.headers.get(STREAM_METADATA_HEADER)
        metadata = _decode_stream_metadata(metadata_header) if metadata_header else None
        if isinstance(self.parser, ResumableSSEParser):
            if metadata != self.parser.metadata:  # this server has started a new response
                raise build_cannot_resume_error()
            self._metrics.resumes.labels(self._destination.name).inc()
            return self.parser
        if metadata:
            return ResumableSSEParser(metadata, include_usage=self.request.include_usage)
        if response.headers.get("Content-Type", "").startswith("text/event-stream"):
            return SSEParser(include_usage=self.request.include_usage, is_trusted=pool.is_trusted)
        return ResponseParser(response.headers.get(protocol.USAGE_HEADER.decode()))

    async def _start_response(
        self, parser: ResponseParser, headers: Headers, status: int = 200
    ) -> None:
        self.parser, self.is_error_response = parser, status >= 400
        if isinstance(parser, SSEParser):
            get_request_record().mark_first_token()
        if isinstance(request := self.request, TranslatedRequest) and request.writer:
            # Until the upstream reports its own.
            usage = parser.estimate_usage(request.estimated_prompt_tokens)
            request.writer.model = request.model or self.upstream.name
            request.writer.usage = TokenUsage(usage.prompt_tokens)
        if self.uses_fallback:
            headers = headers + self.get_routing_headers()
            self._metrics.fallbacks.labels(self._destination.name).inc()
        elif self._version_selector:
            headers = headers + self.get_routing_headers()
            self._version_selector.record_response(status)
        await self._send({"type": "http.response.start", "status": status, "headers": headers})


async def _update_replica_health(replica: Replica, error: RequestError) -> None:
    """Eject or probe `replica` if `error` may be its fault and not the request's."""
    if isinstance(error, UpstreamConnectError):
        if error.is_replica_down:
            replica.mark_unhealthy("is unreachable")
    elif error.status not in (TooManyRequestsError.status, CannotResumeError.status):
        await replica.probe(only_if_ready=True)


def _filter_response_headers(
    response: aiohttp.ClientResponse, pool: ReplicaPool, parser: ResponseParser
) -> Headers:
    upstream_headers = response.raw_headers
    if not pool.is_trusted:
        allowed = [
            header for header in upstream_headers if header[0].lower() in _ALLOWED_TENANT_HEADERS
        ]
        if response.content_type == "text/plain" and not isinstance(parser, SSEParser):
            return _PLAIN_TEXT_HEADERS + allowed  # a transcript or subtitles
        return _get_default_headers(parser) + allowed
    dropped = _DROPPED_STREAM_HEADERS if isinstance(parser, SSEParser) else _DROPPED_HEADERS
    return [header for header in upstream_headers if header[0].lower() not in dropped]


def _get_default_headers(parser: ResponseParser) -> Headers:
    return asgi.STREAM_HEADERS if isinstance(parser, SSEParser) else [asgi.JSON_CONTENT_TYPE]
