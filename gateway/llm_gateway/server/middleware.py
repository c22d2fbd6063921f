"""The layers around a `GatewayApp`."""

from llm_core.contracts.container import PROBE_PATHS
from llm_core.contracts.router_contract import METRICS_PATHS
from llm_core.errors import NotFoundError
from llm_core.http.asgi import AsgiApp, Receive, Scope, Send, send_error
from llm_core.http.cors import add_cors
from llm_core.http.server import add_public_port
from llm_core.http.translated_routes import adapt_translated_routes
from llm_gateway.access.csrf import add_csrf_protection
from llm_gateway.arena import add_playground
from llm_gateway.server.app import GatewayApp
from llm_gateway.server.config import GatewayConfig


def add_middleware(app: GatewayApp, config: GatewayConfig) -> AsgiApp:
    root_app: AsgiApp = app
    if config.router and config.router.pool:
        root_app = _allow_only_monitoring(app)
    elif not app.forwards_unknown_routes:  # a custom command may serve its own web UI
        root_app = add_playground(app, config.playground, app.list_playground_entries)
    if config.has_hosted_models and not config.keys.is_required:
        root_app = add_csrf_protection(root_app, config.allowed_origins)
    root_app = adapt_translated_routes(root_app)
    if config.public_port:
        root_app = add_public_port(root_app, config.public_port)
    return add_cors(root_app, config.allowed_origins)


def _allow_only_monitoring(app: AsgiApp) -> AsgiApp:
    """Keep requests on a pool's own port, which checks no service's keys, from reaching a model."""

    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in (*PROBE_PATHS, *METRICS_PATHS):
            await app(scope, receive, send)
        else:
            message = "a pool has no API of its own; call an LLMService's status.url"
            await send_error(send, NotFoundError(message))

    return handle_request
