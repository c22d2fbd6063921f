"""The `llmservice templates` subcommand."""

from typing import Annotated

import typer

from llm_cli.extras import require_extra


def show_templates(
    name: Annotated[
        str | None, typer.Argument(help="A template's name or a Jinja file, to preview.")
    ] = None,
    system: Annotated[str | None, typer.Option(help="A system message for the preview.")] = None,
    model: Annotated[
        str | None, typer.Option(help="Show which template matches this model id.")
    ] = None,
) -> None:
    """List the chat templates, or preview one."""
    if name and model:
        raise typer.BadParameter("NAME and --model are mutually exclusive")
    if system is not None and not name:
        raise typer.BadParameter("--system requires a template NAME to preview")

    with require_extra("runtime"):
        from llm_runtime.prompts.preview import describe_match, list_templates, preview_template

    if name:
        print(preview_template(name, system))
    elif model:
        print(describe_match(model))
    else:
        for template, style, stop_strings in [("NAME", "STYLE", "STOPS AT"), *list_templates()]:
            print(f"{template:<31} {style:<23} {stop_strings}".rstrip())
