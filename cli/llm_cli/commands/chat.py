"""The `llmservice chat` subcommand."""

import contextlib
import signal
import sys
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from llm_cli.commands.services import ContextOption, KubeconfigOption, NamespaceOption
from llm_cli.printing import print_to_stderr
from llm_core.contracts import container

if TYPE_CHECKING:
    from llm_cli.chat_client import ChatClient
    from llm_cli.cluster.connection import KubeOptions

_API_KEY_VARIABLE = "LLMSERVICE_KEY"


def chat(
    name: Annotated[
        str | None, typer.Argument(help="A service, reached through your kubeconfig.")
    ] = None,
    server: Annotated[
        str | None, typer.Option(help="A server's address.", show_default="localhost")
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(
            "--model-path",
            "--model",
            help="A model directory or hub id to load locally. With a service or --server: the "
            "model to request.",
        ),
    ] = None,
    max_tokens: Annotated[int | None, typer.Option("--max-tokens", "--max_tokens", min=1)] = None,
    temperature: Annotated[float | None, typer.Option(min=0, max=2)] = None,
    top_p: Annotated[float | None, typer.Option("--top_p", "--top-p", min=0, max=1)] = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    token: Annotated[str | None, typer.Option(help="An API key.", envvar=_API_KEY_VARIABLE)] = None,
    debug: Annotated[bool, typer.Option("--debug", help="Show the exact prompt.")] = False,
    namespace: NamespaceOption = None,
    context: ContextOption = None,
    kubeconfig: KubeconfigOption = None,
) -> None:
    """Chat in the terminal. Ctrl-C cancels a response, /clear resets the chat, Ctrl-D exits."""
    if name and server:
        raise typer.BadParameter("NAME and --server are mutually exclusive")
    if name and "://" in name:
        raise typer.BadParameter(f"NAME must be a service name, not a URL; use --server {name}")
    if not name and (namespace or context or kubeconfig):
        raise typer.BadParameter("--namespace, --context and --kubeconfig require a service NAME")

    from llm_cli.chat_client import ChatClient, KeyRejectedError
    from llm_cli.repl import run_repl

    with contextlib.ExitStack() as stack:
        cold_start_warning = None
        if name:
            from llm_cli.cluster.connection import KubeOptions

            client, cold_start_warning = _create_service_client(
                KubeOptions(namespace, context, kubeconfig), name, token
            )
        elif model and not server:
            client, model = stack.enter_context(_start_local_client(model)), None
        else:
            client = ChatClient(server or f"127.0.0.1:{container.PORT}", token)
        try:
            model_ids = client.list_models()
        except KeyRejectedError:
            problem = "rejected the API key" if token else "requires an API key"
            hint = f"set {_API_KEY_VARIABLE} or --token"
            raise KeyRejectedError(f"{name or client.url} {problem}; {hint}") from None
        if cold_start_warning:
            print_to_stderr(cold_start_warning)
        sampling = {"max_tokens": max_tokens, "temperature": temperature, "top_p": top_p}
        options = {field: value for field, value in sampling.items() if value is not None}
        run_repl(
            client, {"model": model or next(iter(model_ids), "model"), **options}, system, debug
        )


def _create_service_client(
    kube_options: "KubeOptions", name: str, api_key: str | None
) -> tuple["ChatClient", str | None]:
    """Return a port-forwarding client, and a cold start warning if no replica is ready."""
    import asyncio

    from llm_cli.chat_client import ChatClient
    from llm_cli.cluster.port_forward import open_port_forward
    from llm_cli.cluster.status import fetch_status_report

    (service,) = asyncio.run(fetch_status_report(kube_options, name)).summaries
    reason, _ = service.reason_and_message
    cold_start_warning = f"{service.key} has no ready replica ({reason}); requests may be queued."
    address = f"{service.key.name}.{service.key.namespace}:{container.PORT}"
    client = ChatClient(address, api_key, partial(open_port_forward, kube_options, name))
    return client, None if service.status.ready_replicas else cold_start_warning


@contextlib.contextmanager
def _start_local_client(model: str) -> Iterator["ChatClient"]:
    """Start a local server for `model`, and yield a client for it."""
    from llm_cli.chat_client import ChatClient
    from llm_cli.local_server import LocalServer

    for stop_signal in (signal.SIGHUP, signal.SIGTERM):  # exit normally, which stops the server
        signal.signal(stop_signal, lambda signal_number, _: sys.exit(128 + signal_number))
    print_to_stderr(f"Loading {model} …")
    with LocalServer(["--model-path", model], require_api_key=True) as local_server:
        local_server.wait_until_ready()
        yield ChatClient(local_server.url, local_server.api_key)
