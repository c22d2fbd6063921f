"""The `llmservice` entry point. Subcommands import lazily, so that `--help` stays fast."""

import io
import sys
from itertools import pairwise

import typer

from llm_cli.commands.chat import chat
from llm_cli.commands.gateway import run_gateway_command
from llm_cli.commands.history import rollback, show_history
from llm_cli.commands.inspect import PassthroughFlagsCommand, inspect
from llm_cli.commands.operator import run_operator_command
from llm_cli.commands.quantize import quantize
from llm_cli.commands.render import render
from llm_cli.commands.services import promote, restart, show_status
from llm_cli.commands.templates import show_templates
from llm_cli.commands.usage import show_usage
from llm_core.errors import LLMServiceError, escape_unprintable

_KUBECTL_VALUE_FLAGS = ("-n", "--namespace", "--context", "--kubeconfig")

app = typer.Typer(
    help="Fast OpenAI-compatible endpoints on Kubernetes.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.command(add_help_option=False)
def serve() -> None:
    """Serve one model, as `run` does in the images."""
    from llm_cli import run

    run.main(_move_subcommand_first(sys.argv[1:])[1:])


app.command("inspect", cls=PassthroughFlagsCommand)(inspect)
app.command("render")(render)
app.command("status")(show_status)
app.command("restart")(restart)
app.command("promote")(promote)
app.command("usage")(show_usage)
app.command("history")(show_history)
app.command("rollback")(rollback)
app.command("chat")(chat)
app.command("templates")(show_templates)
app.command("quantize")(quantize)
app.command("operator")(run_operator_command)
app.command("gateway")(run_gateway_command)


def main() -> None:
    """Run the subcommand, and print an LLMServiceError as one line with no traceback."""
    args = _move_subcommand_first(sys.argv[1:])
    if isinstance(sys.stdout, io.TextIOWrapper):  # the output encoding may not cover all Unicode
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        # The runtime parses its flags from the settings table, so they are hidden from typer.
        app(["serve"] if args[:1] == ["serve"] else args)
    except LLMServiceError as error:
        sys.exit(f"error: {escape_unprintable(str(error))}")


def _move_subcommand_first(args: list[str]) -> list[str]:
    """Move the subcommand to the front, since kubectl allows `kubectl llm -n chat status`."""
    for index, (previous_arg, arg) in enumerate(pairwise(["", *args])):
        if not arg.startswith("-") and previous_arg not in _KUBECTL_VALUE_FLAGS:
            return [arg, *args[:index], *args[index + 1 :]]
    return args
