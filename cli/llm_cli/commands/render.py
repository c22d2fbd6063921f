"""The `llmservice render` subcommand."""

from pathlib import Path
from typing import Annotated

import typer

from llm_cli.commands.services import NamespaceOption
from llm_cli.printing import print_to_stderr


def render(
    file: Annotated[typer.FileBinaryRead, typer.Argument(help="A YAML file, or - for stdin.")],
    namespace: NamespaceOption = None,
    config: Annotated[
        Path | None, typer.Option(help="The operator's settings, as in the chart's ConfigMap.")
    ] = None,
) -> None:
    """Validate LLMService YAML without a cluster, and print the resulting Kubernetes objects."""
    from llm_cli.rendering import render_services
    from llm_cli.yaml_io import dump_documents
    from llm_operator.config import load_config
    from llm_operator.errors import SpecError

    name = getattr(file, "name", "<stdin>")
    try:
        result = render_services(file, load_config(config), namespace)
    except SpecError as error:
        raise SpecError(f"{name}: {error}") from None
    for level, messages in (("warning", result.warnings), ("error", result.errors)):
        for message in messages:
            print_to_stderr(f"{level}: {name}: {message}")
    if result.errors:
        raise typer.Exit(1)
    print(dump_documents(result.objects), end="")
