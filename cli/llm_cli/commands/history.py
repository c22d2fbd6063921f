"""The `llmservice history` and `llmservice rollback` subcommands, which take kubectl's flags."""

from typing import TYPE_CHECKING, Annotated

import typer

from llm_cli.commands.services import ContextOption, KubeconfigOption, NamespaceOption
from llm_cli.printing import print_table, print_to_stderr
from llm_core.errors import escape_unprintable

if TYPE_CHECKING:
    from llm_cli.cluster.history import History

_NameArgument = Annotated[str, typer.Argument(help="A service, or pool/NAME.")]


def show_history(
    name: _NameArgument,
    revision: Annotated[
        int | None, typer.Option(min=1, help="Print this revision's record, as YAML.")
    ] = None,
    namespace: NamespaceOption = None,
    context: ContextOption = None,
    kubeconfig: KubeconfigOption = None,
) -> None:
    """List the revisions of a service that have been ready, and what changed in each."""
    import asyncio

    import yaml

    from llm_cli.cluster.connection import KubeOptions
    from llm_cli.cluster.history import fetch_history, parse_spec

    history = asyncio.run(fetch_history(KubeOptions(namespace, context, kubeconfig), name))
    if revision is not None:
        record = history.get_record(revision)
        fields = record.to_manifest() | {"spec": parse_spec(record)}
        print(yaml.safe_dump(fields, sort_keys=False), end="")
    elif history.records:
        _print_history_table(history)
    else:
        print_to_stderr(f"No version of {name} has been ready yet.")


def rollback(
    name: _NameArgument,
    to_revision: Annotated[
        int | None,
        typer.Option(min=1, help="A revision that `history` lists.", show_default="the previous"),
    ] = None,
    namespace: NamespaceOption = None,
    context: ContextOption = None,
    kubeconfig: KubeconfigOption = None,
) -> None:
    """Restore the model, image and settings of an earlier revision."""
    import asyncio

    from llm_cli.cluster.connection import KubeOptions
    from llm_cli.cluster.rollback import roll_back

    result = asyncio.run(roll_back(KubeOptions(namespace, context, kubeconfig), name, to_revision))
    changes = f", which changes {', '.join(result.changed_fields)}" if result.changed_fields else ""
    print(escape_unprintable(f"{result.key} will return to revision {result.revision}{changes}."))
    if result.gitops_tool:
        print_to_stderr(
            f"warning: {result.gitops_tool} manages {result.key}, and its next sync undoes this "
            "rollback. Revert the change in Git too."
        )


def _print_history_table(history: "History") -> None:
    from llm_cli.cluster.history import list_changes

    records = history.records
    rows = [
        (
            str(record.revision),
            record.time,
            record.version,
            record.model or "",
            ", ".join(list_changes(previous, record)) if previous else "",
        )
        for previous, record in zip([None, *records], records, strict=False)
    ]
    print_table([("REVISION", "READY SINCE", "VERSION", "MODEL", "CHANGES"), *rows])
    if not history.is_spec_recorded:
        print_to_stderr(
            f"The spec has changed since revision {records[-1].revision}, and has not been ready."
        )
