"""The `llmservice operator` subcommand."""

from pathlib import Path
from typing import Annotated

import typer


def run_operator_command(
    config: Annotated[
        Path | None,
        typer.Option(help="A YAML file of images and GPU settings. The chart writes one."),
    ] = None,
    health_port: Annotated[
        int | None,
        typer.Option(min=1, max=65535, help="Serve /healthz, /readyz and /metrics on this port."),
    ] = None,
    lease: Annotated[
        str | None,
        typer.Option(
            metavar="NAMESPACE/NAME",
            help="Use this Lease for leader election, so that several replicas can run.",
        ),
    ] = None,
) -> None:
    """Run the operator, in a pod or against the current kubeconfig."""
    from llm_operator.app import run_operator
    from llm_operator.config import load_config
    from llm_operator.controller.leader_election import parse_lease_key

    run_operator(
        load_config(config),
        health_port=health_port,
        lease_key=parse_lease_key(lease) if lease else None,
    )
