"""`python -m e2e`: the commands behind `make demo`, `make e2e`, `make soak` and `make down`."""

import os
import shlex
import sys
from typing import Annotated

import typer

from e2e.clients import start_client_pod
from e2e.cluster.network import MAX_NODES
from e2e.install import (
    NoClusterError,
    choose_cluster,
    console,
    expose_playground,
    install,
    remove_cluster,
    report_step,
)
from e2e.soak.run import run_soak
from tests.support.kubectl import Kubectl
from tests.support.llmservices import wait_for_reason
from tests.support.paths import CLUSTER_DIRECTORY, EXAMPLE_MANIFEST, REPOSITORY_ROOT
from tests.support.shell import SetupError, run_command, wait_for

_DEMO_PROMPT = "In one sentence, what is Kubernetes?"
# No API keys are needed: only this machine can reach the cluster.
_SHARED_GATEWAY_SPEC = {"router": {"shared": True}, "allowAnonymous": True}

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
NodeCountOption = Annotated[int | None, typer.Option(envvar="NODES", min=1, max=MAX_NODES)]


@app.command()
def up(nodes: NodeCountOption = None) -> None:
    """Start the local cluster, and install the working tree's code on it."""
    install(choose_cluster(), nodes)


@app.command()
def demo(nodes: NodeCountOption = None) -> None:
    """Serve the example on the local cluster, send it a prompt, and open the playground."""
    try:
        cluster = choose_cluster()
    except NoClusterError as error:
        console.print(f"{error}.\nServing the model without a cluster instead; Ctrl-C stops it.")
        os.execvp("make", ["make", "--no-print-directory", "-C", str(REPOSITORY_ROOT), "serve"])

    tag = install(cluster, nodes)
    kubectl = Kubectl(cluster.build_command("kubectl"))
    with report_step(
        f"Applying {EXAMPLE_MANIFEST.relative_to(REPOSITORY_ROOT)} and waiting for Ready"
    ):
        name = kubectl(
            "apply", f"--filename={EXAMPLE_MANIFEST}", "--output=jsonpath={.metadata.name}"
        )

        def get_status_image() -> str:
            return str(kubectl.get("llm", name).get("status", {}).get("image", ""))

        # A service from an earlier demo keeps its old image until it is upgraded.
        if not wait_for("the preflight check", get_status_image).endswith(tag):
            run_command(*cluster.build_command("llmservice"), "restart", name, "--upgrade")
            wait_for("the operator to use the new images", lambda: get_status_image().endswith(tag))
        kubectl.patch("llm", name, {"spec": _SHARED_GATEWAY_SPEC})
        wait_for_reason(kubectl, name, "Serving")
    with report_step("Opening the playground"):
        playground_url = expose_playground(cluster)

    console.print(f"\n{kubectl('get', 'llm')}\n> {_DEMO_PROMPT}", style="bold")
    with start_client_pod(kubectl, get_status_image()) as client:
        for text in client.connect_to_service(name).stream_with_sdk(_DEMO_PROMPT):
            console.print(text, end="")
    console.print(f"""

Next steps:
  export PATH={shlex.quote(str(CLUSTER_DIRECTORY / "bin"))}:"$PATH"
  llmservice chat {name}
  llmservice status
  kubectl explain llm.spec
  kubectl logs deployment/{name}
  kubectl delete deployment/{name}    # the operator recreates it
  make down                           # removes the cluster

The playground: {playground_url}""")


@app.command()
def soak(
    minutes: Annotated[int, typer.Option(envvar="MINUTES", min=1, max=720)] = 10,
    pool: Annotated[bool, typer.Option(envvar="POOL", help="Serve 25 models from a pool.")] = False,
) -> None:
    """Kill pods, routers, the operator and the API server under load, and count failures."""
    cluster = choose_cluster()
    install(cluster, node_count=2)
    if not run_soak(cluster, minutes, uses_pool=pool):
        sys.exit("The soak test failed: no request completed, or a recoverable fault lost one.")


@app.command()
def down() -> None:
    """Remove the local cluster. Downloads and built images stay cached."""
    with report_step("Removing the cluster"):
        remove_cluster()


if __name__ == "__main__":
    try:
        app()
    except SetupError as error:
        sys.exit(f"error: {error}")
