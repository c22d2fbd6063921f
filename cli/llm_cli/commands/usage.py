"""The `llmservice usage` subcommand."""

import re
from datetime import UTC, datetime, timedelta
from enum import StrEnum, auto
from typing import Annotated

import typer

from llm_cli.commands.services import (
    AllNamespacesOption,
    ContextOption,
    KubeconfigOption,
    NamespaceOption,
)
from llm_cli.printing import print_to_stderr
from llm_core.errors import SettingError

_LABEL_COLUMNS = ("namespace", "service", "key", "model")
_DURATION_UNITS = {"h": "hours", "d": "days", "w": "weeks"}
_DURATION_PATTERN = re.compile(r"([0-9]+)([hdw])")


class OutputFormat(StrEnum):
    TABLE = auto()
    JSON = auto()
    CSV = auto()


def show_usage(
    name: Annotated[
        str | None, typer.Argument(help="A service, or pool/NAME.", show_default="all")
    ] = None,
    since: Annotated[
        str, typer.Option(help="A duration such as 24h, 7d or 4w, or a UTC date or time.")
    ] = "7d",
    until: Annotated[
        str | None, typer.Option(help="The exclusive end, in the same forms.", show_default="now")
    ] = None,
    by: Annotated[
        str, typer.Option(help="The columns to group by, separated by commas.")
    ] = "service,key,model",
    output: Annotated[
        OutputFormat, typer.Option("--output", "-o", help="The output format.")
    ] = OutputFormat.TABLE,
    namespace: NamespaceOption = None,
    all_namespaces: AllNamespacesOption = False,
    context: ContextOption = None,
    kubeconfig: KubeconfigOption = None,
) -> None:
    """Show requests and tokens by API key, and by model or adapter."""
    import asyncio

    from llm_cli import usage_output
    from llm_cli.cluster.connection import KubeOptions
    from llm_cli.cluster.usage import fetch_usage_report
    from llm_core.usage.counts import sum_by_group

    now = datetime.now(UTC).replace(microsecond=0)
    start = _parse_time("--since", since, now)
    end = None if until is None else _parse_time("--until", until, now)
    if start >= (end or now):
        raise SettingError(f"--since={since} must be earlier than {until or 'now'}")
    columns = _parse_columns(by, all_namespaces=all_namespaces)

    kube_options = KubeOptions(namespace, context, kubeconfig, all_namespaces)
    report = asyncio.run(fetch_usage_report(kube_options, name, start, end))
    totals = sum_by_group(
        (tuple(getattr(labels, column) for column in columns), counts)
        for labels, counts in report.rows.items()
    )
    rows = dict(sorted(totals.items(), key=lambda row: (-row[1].total_tokens, row[0])))
    if output is OutputFormat.JSON:
        usage_output.print_usage_json(columns, rows, report.since, report.until)
        return
    end_text = usage_output.format_time(report.until) if report.until else "now"
    time_range = f"from {usage_output.format_time(report.since)} to {end_text}"
    print_to_stderr(f"Usage {time_range}:" if rows else f"No usage {time_range}.")
    if output is OutputFormat.CSV:
        usage_output.print_usage_csv(columns, rows)
    elif rows:
        usage_output.print_usage_table(columns, rows)


def _parse_time(flag: str, text: str, now: datetime) -> datetime:
    try:
        if match := _DURATION_PATTERN.fullmatch(text):
            return now - timedelta(**{_DURATION_UNITS[match[2]]: int(match[1])})
        time = datetime.fromisoformat(text)
        return time.replace(tzinfo=time.tzinfo or UTC).astimezone(UTC)
    except (ValueError, OverflowError):
        raise SettingError(
            f"{flag} takes a duration such as 24h, 7d or 4w, or a time such as 2027-01-31 or "
            f"2027-01-31T08:00, not {text[:100]!r}"
        ) from None


def _parse_columns(option: str, *, all_namespaces: bool) -> list[str]:
    names = {name.strip() for name in option.split(",")}
    if not names <= set(_LABEL_COLUMNS):
        raise SettingError(f"--by takes any of {', '.join(_LABEL_COLUMNS)}, not {option[:100]!r}")
    if all_namespaces and "service" in names:  # a service's name is unique only in its namespace
        names.add("namespace")
    return [column for column in _LABEL_COLUMNS if column in names]
