"""The `llmservice inspect` subcommand."""

import os
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from llm_cli.printing import print_fields, print_to_stderr
from llm_core.units import format_gib

if TYPE_CHECKING:
    from llm_core.sizing.report import InspectionReport

_PREFLIGHT_PANEL = "For the operator's preflight Job"
_ENGINE_FLAGS_KEY = "engine flags"


class PassthroughFlagsCommand(TyperCommand):
    """Passes unknown flags, and `--` with everything after it, through to the runtime's parser."""

    ignore_unknown_options = True

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        separator_index = args.index("--") if "--" in args else len(args)
        ctx.meta[_ENGINE_FLAGS_KEY] = args[separator_index:]
        return super().parse_args(ctx, args[:separator_index])


def inspect(
    context: typer.Context,
    args: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="PATH",
            help="A directory, hub id or URL, then any `run` flags. Its variables also apply.",
        ),
    ] = None,
    gpu: Annotated[
        str | None, typer.Option(metavar="TYPE", help="A GPU type, such as A10 or H100.")
    ] = None,
    count: Annotated[
        int | None, typer.Option(min=1, max=64, help="GPUs per pod.", show_default="automatic")
    ] = None,
    gpu_memory: Annotated[
        list[int] | None,
        typer.Option(min=1, metavar="MIB", help="Memory per GPU, for an unknown GPU type."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    report: Annotated[
        Path | None,
        typer.Option(
            help="Also write JSON here, and exit with 0.", rich_help_panel=_PREFLIGHT_PANEL
        ),
    ] = None,
    mount: Annotated[
        list[str] | None,
        typer.Option(
            metavar="POD_PATH=LOCAL_PATH",
            help="The local path of a directory that the pod mounts.",
            rich_help_panel=_PREFLIGHT_PANEL,
        ),
    ] = None,
    files_only: Annotated[
        bool,
        typer.Option("--files-only", help="Skip memory sizing.", rich_help_panel=_PREFLIGHT_PANEL),
    ] = False,
    pin: Annotated[
        bool,
        typer.Option(
            "--pin",
            help="Report the mounts' commit or fingerprint.",
            rich_help_panel=_PREFLIGHT_PANEL,
        ),
    ] = False,
    previous_check: Annotated[
        datetime | None,
        typer.Option(
            formats=["%Y-%m-%dT%H:%M:%S%z"],
            metavar="TIME",
            help="With --pin, reject shards of which only some were written after this time.",
            rich_help_panel=_PREFLIGHT_PANEL,
        ),
    ] = None,
    custom_image: Annotated[
        bool,
        typer.Option("--custom-image", help="Allow a GPU that the project's image cannot use."),
    ] = False,
) -> None:
    """Describe a model and check whether it fits a GPU type. Exits with 1 if it cannot serve."""
    if (count or gpu_memory) and not gpu:
        raise typer.BadParameter("--count and --gpu-memory require --gpu TYPE")

    from llm_core.settings.sources import convert_model_path_to_flag
    from llm_core.sizing.gpus import resolve_gpu_type
    from llm_core.sizing.inspection import InspectionRequest, inspect_model
    from llm_core.sizing.pinning import inspect_and_pin

    request = InspectionRequest(
        args=[*convert_model_path_to_flag(args or []), *context.meta[_ENGINE_FLAGS_KEY]],
        environ=os.environ,
        gpu=resolve_gpu_type(gpu, gpu_memory or ()) if gpu else None,
        gpu_count=count,
        files_only=files_only,
        custom_image=custom_image,
        mounts=dict(pair.partition("=")[::2] for pair in mount or ()),
    )
    result = inspect_and_pin(request, previous_check) if pin else inspect_model(request)
    if as_json:
        print(result.model_dump_json(indent=2))
    else:
        _print_report(result)
    if report:
        try:
            report.write_bytes(result.to_termination_message())
        except OSError as error:
            raise typer.BadParameter(f"cannot write --report={report}: {error.strerror}") from None
    elif result.fits is False or result.parameters is None:
        raise typer.Exit(1)


def _print_report(report: "InspectionReport") -> None:
    from llm_core.sizing.report import format_parameter_count

    if report.parameters is None:
        print_to_stderr(f"error: {report.message}")
        return
    fields = {
        "Architecture": report.architecture,
        "Parameters": format_parameter_count(report.parameters),
        "Context": f"{report.model_context:,} tokens" if report.model_context else None,
        "Adapters": str(report.adapters or ""),
        "Quantization": report.quantization,
    }
    if memory := report.memory:
        per_gpu_suffix = " on each GPU" if memory.usable is not None else ""
        fields |= {
            "Weights": format_gib(memory.weights) + per_gpu_suffix,
            "Cache": f"{format_gib(memory.cache)} for {memory.cache_tokens:,} tokens",
            "Overhead": format_gib(memory.overhead),
            "Usable": format_gib(memory.usable) if memory.usable else None,
        }
    if report.kv_offload_bytes:
        fields["KV offload"] = f"{format_gib(report.kv_offload_bytes)} of host memory for each pod"
    suggested_settings = " ".join(map("=".join, report.suggested_settings.items()))
    print_fields(fields | {"Suggested": suggested_settings, "Verdict": report.message})
    if report.remedies:
        print("It would fit with:", *report.remedies, sep="\n  ")
