"""The `llmservice gateway` subcommand."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from llm_core.contracts import container, router_contract
from llm_core.contracts.rate_limits import KEY_LIMITS_SYNTAX, RateLimits
from llm_core.contracts.router_contract import ROUTER_TOKEN_VARIABLE
from llm_core.errors import SettingError


def _build_option(
    help_text: str, panel: str | None = None, *names: str, **option_kwargs: Any
) -> Any:
    return typer.Option(*names, help=help_text, rich_help_panel=panel, **option_kwargs)


_MODELS_PANEL = "Models"
_KEYS_PANEL = "API keys and rate limits"
_TIMEOUTS_PANEL = "Request queue and timeouts"
_PLAYGROUND_PANEL = "Playground"
_CLUSTER_PANEL = "In a pod, as the operator and the chart run it"
_RepeatedOption = list[str] | None


def run_gateway_command(
    backend: Annotated[
        _RepeatedOption,
        _build_option(
            "A service and its replicas. Repeatable.", _MODELS_PANEL, metavar="NAME=URL[,URL…]"
        ),
    ] = None,
    endpoints_file: Annotated[
        Path | None,
        _build_option(
            "Hosted models, as in FastChat's api_endpoints.json.",
            _MODELS_PANEL,
            "--register-api-endpoint-file",
            "--register",
        ),
    ] = None,
    fallback: Annotated[
        _RepeatedOption,
        _build_option(
            "The model to use while NAME has no replica. Repeatable.",
            _MODELS_PANEL,
            metavar="NAME=OTHER",
        ),
    ] = None,
    alias: Annotated[
        _RepeatedOption,
        _build_option("Another name for a model. Repeatable.", _MODELS_PANEL, metavar="NAME=MODEL"),
    ] = None,
    host: Annotated[str, _build_option("The address to listen on.")] = "127.0.0.1",
    port: Annotated[
        int, _build_option("0 selects a free port.", min=0, max=65535)
    ] = container.PORT,
    public_port: Annotated[
        int | None, _build_option("A second port: the API without /metrics.", min=1, max=65535)
    ] = None,
    api_keys: Annotated[
        str | None,
        _build_option("Bearer keys, separated by commas. Or OPENAI_API_KEYS.", _KEYS_PANEL),
    ] = None,
    api_keys_dir: Annotated[
        str | None,
        _build_option("One key per file, named for its owner. Or API_KEYS_DIR.", _KEYS_PANEL),
    ] = None,
    forward_keys: Annotated[
        bool,
        _build_option(
            "Pass callers' keys to replicas and fallbacks.", _KEYS_PANEL, "--forward-keys"
        ),
    ] = False,
    allow_anonymous: Annotated[
        bool,
        _build_option(
            "Serve hosted models without a key on a non-loopback address.",
            _KEYS_PANEL,
            "--allow-anonymous",
        ),
    ] = False,
    allowed_origins: Annotated[
        str | None,
        _build_option(
            "Web origins that may call the API, separated by commas. Or ALLOWED_ORIGINS.",
            _KEYS_PANEL,
        ),
    ] = None,
    requests_per_minute: Annotated[
        int | None, _build_option("Limit per API key.", _KEYS_PANEL, min=1)
    ] = None,
    tokens_per_minute: Annotated[
        int | None, _build_option("Limit per API key.", _KEYS_PANEL, min=1)
    ] = None,
    concurrent_requests: Annotated[
        int | None, _build_option("Limit per API key.", _KEYS_PANEL, min=1)
    ] = None,
    key_limits: Annotated[
        _RepeatedOption,
        _build_option(
            "One key's limits, as in batch:tokensPerMinute=9000. Repeatable.",
            _KEYS_PANEL,
            metavar=KEY_LIMITS_SYNTAX,
        ),
    ] = None,
    metrics_token_sha256: Annotated[
        str | None,
        _build_option(
            "The SHA-256 of the bearer token for which /metrics shows each key.", _KEYS_PANEL
        ),
    ] = None,
    max_waiting: Annotated[
        int,
        _build_option("Maximum queued requests per service.", _TIMEOUTS_PANEL, min=0),
    ] = 1024,
    max_waiting_mib: Annotated[
        int, _build_option("Maximum total size of queued request bodies.", _TIMEOUTS_PANEL, min=0)
    ] = 64,
    wait_timeout: Annotated[
        int, _build_option("Seconds that a request may be queued.", _TIMEOUTS_PANEL, min=0)
    ] = 300,
    stall_timeout: Annotated[
        int | None,
        _build_option(
            "Seconds that a busy replica may send no data: 600, or in a cluster 4200.",
            _TIMEOUTS_PANEL,
            min=1,
        ),
    ] = None,
    drain_delay: Annotated[
        int,
        _build_option("Seconds to keep accepting requests after SIGTERM.", _TIMEOUTS_PANEL, min=0),
    ] = 2,
    votes_file: Annotated[
        str | None,
        _build_option(
            "The arena's SQLite file. Or llmservice/votes.sqlite in XDG_STATE_HOME.",
            _PLAYGROUND_PANEL,
        ),
    ] = None,
    moderation_url: Annotated[
        str | None,
        _build_option(
            "A /v1/moderations endpoint for playground chats. Or MODERATION_URL.", _PLAYGROUND_PANEL
        ),
    ] = None,
    moderation_api_key: Annotated[
        str | None,
        _build_option("That endpoint's API key. Or MODERATION_API_KEY.", _PLAYGROUND_PANEL),
    ] = None,
    shared: Annotated[
        bool,
        _build_option("Serve the shared Services, as NAMESPACE/NAME.", _CLUSTER_PANEL, "--shared"),
    ] = False,
    namespace: Annotated[
        _RepeatedOption, _build_option("Watch only this namespace. Repeatable.", _CLUSTER_PANEL)
    ] = None,
    router_for: Annotated[
        str | None, _build_option("Run as this service's router.", _CLUSTER_PANEL, metavar="NAME")
    ] = None,
    pool: Annotated[
        str | None,
        _build_option("Route this LLMPool's services to the pods.", _CLUSTER_PANEL, metavar="NAME"),
    ] = None,
    pool_keys_dir: Annotated[
        Path, _build_option("Its services' keys, in files named SERVICE.OWNER.", _CLUSTER_PANEL)
    ] = Path("/etc/llmservice/keys"),
    pool_fixed_size: Annotated[
        bool,
        _build_option(
            "The pool has no autoscaler to wake it.", _CLUSTER_PANEL, "--pool-fixed-size"
        ),
    ] = False,
    pods_service: Annotated[
        str, _build_option("The Service that selects its pods.", _CLUSTER_PANEL)
    ] = "",
    model_id: Annotated[
        _RepeatedOption,
        _build_option("A model to list until a pod has been queried. Repeatable.", _CLUSTER_PANEL),
    ] = None,
    any_route: Annotated[
        bool,
        _build_option(
            "Forward routes that the runtime does not have.", _CLUSTER_PANEL, "--any-route"
        ),
    ] = False,
    lease: Annotated[
        str | None, _build_option("The Lease to report demand in, as POD_NAME.", _CLUSTER_PANEL)
    ] = None,
    canary_service: Annotated[
        str, _build_option("The Service that has a canary's route and pods.", _CLUSTER_PANEL)
    ] = "",
    canary_lease: Annotated[
        str, _build_option("The Lease to report a canary's statistics in.", _CLUSTER_PANEL)
    ] = "",
    key_limits_lease: Annotated[
        str | None,
        _build_option("The Lease to report unknown names of --key-limits in.", _CLUSTER_PANEL),
    ] = None,
    store_usage: Annotated[
        bool, _build_option("Write each service's LLMUsage.", _CLUSTER_PANEL, "--store-usage")
    ] = False,
    service_uid: Annotated[
        str, _build_option("The UID of the LLMService that owns the LLMUsage.", _CLUSTER_PANEL)
    ] = "",
    router_fallback: Annotated[
        str | None,
        _build_option(
            "The fallback while the service has no replica.", _CLUSTER_PANEL, metavar="JSON"
        ),
    ] = None,
    fallback_key_file: Annotated[
        Path | None, _build_option("The API key of a hosted fallback.", _CLUSTER_PANEL)
    ] = None,
    peers_service: Annotated[
        str | None,
        _build_option("Share limits with this Service's pods, as POD_NAME.", _CLUSTER_PANEL),
    ] = None,
    peer_port: Annotated[
        int, _build_option("The port for rate limit sync.", _CLUSTER_PANEL, min=1, max=65535)
    ] = router_contract.PEER_PORT,
    service_account_dir: Annotated[
        Path, _build_option("Contains token, ca.crt and namespace.", _CLUSTER_PANEL)
    ] = Path("/var/run/secrets/kubernetes.io/serviceaccount"),
) -> None:
    """Serve one address in front of runtimes, other OpenAI-compatible servers and hosted models."""
    from llm_gateway.access.rate_limit import RateLimitPolicy
    from llm_gateway.arena import PlaygroundConfig
    from llm_gateway.discovery.kube_client import ServiceAccount
    from llm_gateway.hosted import HostedModelCatalog
    from llm_gateway.server import config, options
    from llm_gateway.server.config import (
        CanaryConfig,
        ModelPoolConfig,
        PeeringConfig,
        RouterConfig,
        RouterFallbackConfig,
        SharedGatewayConfig,
    )
    from llm_gateway.server.runner import run_gateway
    from llm_gateway.upstream.request_queue import QueueLimits

    _reject_flags_without("--shared", shared, namespace=namespace)
    _reject_flags_without("--store-usage", store_usage, service_uid=service_uid)
    _reject_flags_without("--router-fallback", router_fallback, fallback_key_file=fallback_key_file)
    _reject_flags_without(
        "--router-for",
        router_for,
        pods_service=pods_service,
        pool=pool,
        model_id=model_id,
        any_route=any_route,
        lease=lease,
        canary_service=canary_service,
        canary_lease=canary_lease,
        key_limits_lease=key_limits_lease,
        store_usage=store_usage,
        router_fallback=router_fallback,
    )
    _reject_flags_without(
        "--router-for or --shared", router_for or shared, peers_service=peers_service
    )
    environ = dict(os.environ)
    if moderation_api_key is not None:
        environ["MODERATION_API_KEY"] = moderation_api_key
    router = shared_gateway = peering = fallback_config = None
    if router_fallback:
        fallback_config = RouterFallbackConfig.from_option(router_fallback, fallback_key_file)
    if router_for:
        router = RouterConfig(
            name=router_for,
            service_account=ServiceAccount.from_pod(service_account_dir, environ),
            pods_service=pods_service,
            model_ids=model_id or [],
            forwards_unknown_routes=any_route,
            lease_name=lease,
            key_limits_lease_name=key_limits_lease,
            pod_name=environ.get("POD_NAME", ""),
            stores_usage=store_usage,
            service_uid=service_uid,
            fallback=fallback_config,
            token=environ.get(ROUTER_TOKEN_VARIABLE, ""),
            pool=ModelPoolConfig(pool, pool_keys_dir, pool_fixed_size) if pool else None,
            canary=(
                CanaryConfig(canary_service, canary_lease)
                if canary_service or canary_lease
                else None
            ),
        )
    if shared:
        shared_gateway = SharedGatewayConfig(
            ServiceAccount.from_pod(service_account_dir, environ), sorted({*(namespace or ())})
        )
    if peers_service:
        account = ServiceAccount.from_pod(service_account_dir, environ)
        peering = PeeringConfig(account, peers_service, environ.get("POD_NAME", ""), peer_port)
    backends = options.parse_backends(backend or [])
    catalog = HostedModelCatalog(endpoints_file, environ) if endpoints_file else None
    hosted_model_ids = list(catalog.models) if catalog else []
    keys = options.load_api_keys(api_keys, api_keys_dir, environ)
    run_gateway(
        config.GatewayConfig(
            backends=backends,
            fallbacks=options.parse_fallbacks(fallback or [], backends, hosted_model_ids),
            aliases=options.parse_aliases(
                alias or [], [*backends, *hosted_model_ids], has_tenants=shared
            ),
            catalog=catalog,
            router=router,
            shared_gateway=shared_gateway,
            playground=PlaygroundConfig.from_options(votes_file, moderation_url, environ),
            keys=keys,
            # A service's pods and its fallback service accept the same API keys as its router.
            forward_keys=forward_keys or bool(router and keys.is_required),
            allow_anonymous=allow_anonymous,
            allowed_origins=options.parse_allowed_origins(allowed_origins, environ),
            rate_limits=RateLimitPolicy(
                RateLimits(requests_per_minute, tokens_per_minute, concurrent_requests),
                options.parse_limit_overrides(key_limits or []),
            ),
            peering=peering,
            metrics_token_sha256=metrics_token_sha256,
            queue_limits=QueueLimits(max_waiting, max_waiting_mib * 2**20, wait_timeout),
            stall_timeout=stall_timeout
            or config.get_default_stall_timeout(in_cluster=bool(router_for or shared)),
            drain_delay=drain_delay,
            host=host,
            port=port,
            public_port=public_port,
        )
    )


def _reject_flags_without(flag: str, flag_value: object, **dependent_flags: object) -> None:
    """Raise SettingError if a dependent flag is set and `flag` is not."""
    for name, value in dependent_flags.items():
        if value and not flag_value:
            raise SettingError(f"--{name.replace('_', '-')} requires {flag}")
