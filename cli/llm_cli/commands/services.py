"""The `llmservice status`, `restart` and `promote` subcommands, which take kubectl's flags."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from llm_cli.printing import print_fields, print_table, print_to_stderr

if TYPE_CHECKING:
    from llm_cli.cluster.pools import PoolSummary
    from llm_cli.cluster.services import ServiceSummary
    from llm_cli.cluster.status import StatusReport
    from llm_operator.api.status import VersionStatus

NamespaceOption = Annotated[str | None, typer.Option("--namespace", "-n", help="The namespace.")]
AllNamespacesOption = Annotated[
    bool, typer.Option("--all-namespaces", "-A", help="Search all namespaces.")
]
ContextOption = Annotated[str | None, typer.Option(help="The kubeconfig's context to use.")]
KubeconfigOption = Annotated[Path | None, typer.Option(help="The kubeconfig file to use.")]


def show_status(
    name: Annotated[
        str | None, typer.Argument(help="A service, or pool/NAME.", show_default="all")
    ] = None,
    namespace: NamespaceOption = None,
    all_namespaces: AllNamespacesOption = False,
    context: ContextOption = None,
    kubeconfig: KubeconfigOption = None,
) -> None:
    """Show a service's phase, its cause, and the suggested fix."""
    import asyncio

    from llm_cli.cluster.connection import KubeOptions
    from llm_cli.cluster.status import fetch_status_report

    kube_options = KubeOptions(namespace, context, kubeconfig, all_namespaces)
    report = asyncio.run(fetch_status_report(kube_options, name))
    if name is not None:
        for index, summary in enumerate(report.summaries):
            print(end="\n" if index else "")
            _print_details(summary, report)
        return
    if report.summaries:
        _print_status_table(report.summaries, with_namespace=all_namespaces)
    else:
        print_to_stderr(f"No LLMService found in {report.scope}.")
    if report.pools:
        print(end="\n" if report.summaries else "")
        _print_pool_table(list(report.pools.values()), with_namespace=all_namespaces)


def restart(
    name: Annotated[str, typer.Argument(help="A service, or pool/NAME.")],
    upgrade: Annotated[
        bool, typer.Option("--upgrade", help="Also upgrade to the chart's current image.")
    ] = False,
    namespace: NamespaceOption = None,
    context: ContextOption = None,
    kubeconfig: KubeconfigOption = None,
) -> None:
    """Rerun a service's preflight check, and replace its pods."""
    import asyncio

    from llm_cli.cluster.connection import KubeOptions
    from llm_cli.cluster.services import restart_service

    kube_options = KubeOptions(namespace, context, kubeconfig)
    key = asyncio.run(restart_service(kube_options, name, upgrade=upgrade))
    print(f"{key} will be checked and {'upgraded' if upgrade else 'restarted'}.")


def promote(
    name: Annotated[str, typer.Argument(help="A service with a canary in progress.")],
    full: Annotated[bool, typer.Option("--full", help="Also skip the remaining steps.")] = False,
    namespace: NamespaceOption = None,
    context: ContextOption = None,
    kubeconfig: KubeconfigOption = None,
) -> None:
    """End the current step of a service's canary."""
    import asyncio

    from llm_cli.cluster.connection import KubeOptions
    from llm_cli.cluster.promotion import promote_service

    kube_options = KubeOptions(namespace, context, kubeconfig)
    key, canary = asyncio.run(promote_service(kube_options, name, full=full))
    if full or canary.step == canary.step_count:
        print(f"{key} will move all requests to the new version.")
    else:
        print(f"{key} will move to step {canary.step + 1} of {canary.step_count}.")


def _print_status_table(summaries: list["ServiceSummary"], *, with_namespace: bool) -> None:
    header = ("NAMESPACE", "NAME", "PHASE", "READY", "MODEL", "GPUS", "WHY")
    rows = [
        (
            *summary.key,
            summary.phase,
            summary.ready_ratio,
            summary.status.model or "",
            summary.status.gpus or "",
            summary.explanation,
        )
        for summary in summaries
    ]
    print_table([row if with_namespace else row[1:] for row in (header, *rows)])


def _print_pool_table(pools: list["PoolSummary"], *, with_namespace: bool) -> None:
    header = ("NAMESPACE", "POOL", "PHASE", "READY", "SERVICES", "LOADED", "WHY")
    rows = [
        (
            *pool.key,
            pool.phase,
            pool.ready_ratio,
            str(pool.status.services or 0),
            pool.status.loaded or "",
            pool.reason_and_message[1],
        )
        for pool in pools
    ]
    print_table([row if with_namespace else row[1:] for row in (header, *rows)])


def _print_version_table(versions: list["VersionStatus"]) -> None:
    header = ("ROLE", "VERSION", "MODEL", "WEIGHT", "READY", "REQUESTS", "ERRORS", "LATENCY")
    rows = [
        (
            item.role,
            item.version,
            item.model,
            f"{item.weight}%",
            "" if item.ready_replicas is None else str(item.ready_replicas),
            str(item.requests),
            str(item.errors),
            ", ".join(f"{name} {value}%" for name, value in (item.latency_percent or {}).items()),
        )
        for item in versions
    ]
    print_table([header, *rows])


def _print_details(summary: "ServiceSummary", report: "StatusReport") -> None:
    from llm_cli.cluster.pools import PoolSummary

    pool = report.pools.get(summary.key._replace(name=summary.pool_name or ""))
    print_fields(summary.details | (pool.describe_placement(summary.key.name) if pool else {}))
    if versions := summary.status.versions:
        print()
        _print_version_table(versions)
    if summary.failure_log:
        print("Log of the last failure:")
        print_table([("", line) for line in summary.failure_log], column_gap=2)
    if isinstance(summary, PoolSummary) and (pods := summary.status.pods):
        print()
        rows = [(pod.name, ", ".join(pod.loaded), ", ".join(pod.cached)) for pod in pods]
        print_table([("POD", "LOADED", "IN HOST MEMORY"), *rows])
