"""The `llmservice quantize` subcommand."""

import signal
from pathlib import Path
from typing import Annotated

import typer

from llm_cli.extras import require_extra


def quantize(
    model_directory: Annotated[
        Path, typer.Argument(help="A model directory. Its existing files are not modified.")
    ],
    calibration: Annotated[
        Path | None,
        typer.Option(help="UTF-8 text typical of your requests.", show_default="built-in text"),
    ] = None,
    trust_remote_code: Annotated[
        bool,
        typer.Option(
            "--trust-remote-code",
            envvar="TRUST_REMOTE_CODE",
            help="Run the code in the model's directory.",
        ),
    ] = False,
) -> None:
    """Write a SmoothQuant checkpoint into a model's directory."""
    from rich.console import Console
    from rich.progress import Progress, TaskID

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # run cleanup, as on Ctrl-C
    tasks_by_stage: dict[str, TaskID] = {}
    with (
        require_extra("vllm, deepspeed or cpu"),
        Progress(console=Console(stderr=True)) as progress,
    ):
        from llm_runtime.quantization.quantize import quantize_model

        def report_progress(stage: str, completed: int, total: int) -> None:
            if stage not in tasks_by_stage:
                tasks_by_stage[stage] = progress.add_task(stage, total=total)
            progress.update(tasks_by_stage[stage], completed=completed)

        result = quantize_model(
            model_directory, calibration, report_progress, trust_remote_code=trust_remote_code
        )

    perplexity_before, perplexity_after = result.perplexity_before, result.perplexity_after
    min_strength, max_strength = min(result.alphas), max(result.alphas)
    print(
        f"Quantized {result.layer_count} layers, "
        f"at strengths from {min_strength} to {max_strength}."
    )
    print(
        f"Perplexity on held-out text: {perplexity_before:.2f} before, "
        f"{perplexity_after:.2f} after ({perplexity_after / perplexity_before - 1:+.1%})."
    )
    print(f"Wrote {result.path}. Serve it with QUANTIZATION=smoothquant.")
