"""Generates text from the settings table: allowed values, `--help` and the reference page."""

import re
import sys
import textwrap
from functools import cache
from pathlib import Path
from typing import Any

from llm_core.settings.table import SETTING_INFO, Settings, get_flag_name

_TABLE_PATTERN = re.compile(r"^\| flag \| variable .*(\n\|.*)*", re.MULTILINE)
_ENGINE_TITLES = {"vllm": "vLLM", "deepspeed": "DeepSpeed"}


@cache
def _get_field_schemas() -> dict[str, Any]:
    properties = Settings.model_json_schema()["properties"]
    return {name: schema.get("anyOf", [schema])[0] for name, schema in properties.items()}


def describe_allowed_values(name: str) -> str:
    """Describe a setting's allowed values, as a phrase that completes "use …"."""
    if value_description := SETTING_INFO[name].value_description:
        return value_description
    match _get_field_schemas()[name]:
        case {"enum": [*others, last]}:
            return f"{', '.join(others)} or {last}"
        case {"type": "boolean"}:
            return "0, 1, true or false"
        case {"type": "integer" | "number" as json_type} as bounds:
            noun = "an integer" if json_type == "integer" else "a number"
            low = f"from {bounds['minimum']}" if "minimum" in bounds else "above 0"
            high = bounds.get("maximum", 2**31)
            return f"{noun} {low}" + (f" up to {high}" if high < 2**30 else "")
    return "text"


def _describe_default(name: str) -> str:
    value = Settings.model_fields[name].default
    if value in (None, (), {}):
        return SETTING_INFO[name].default_description
    return str(int(value) if isinstance(value, bool) else value)


def _describe_setting(name: str) -> str:
    info = SETTING_INFO[name]
    return info.description + (
        f" {_ENGINE_TITLES[info.only_engine]} only." if info.only_engine else ""
    )


def format_help() -> str:
    lines = [
        "usage: run [FLAG …] [-- VLLM_FLAG …]",
        "",
        "Serves one model with the OpenAI API. A flag overrides its variable, which overrides",
        "ti_model_config.json in the model directory.",
    ]
    for name, info in SETTING_INFO.items():
        text = (
            f"{_describe_setting(name)} Takes {describe_allowed_values(name)}. "
            f"Default: {_describe_default(name)}."
        )
        lines += ["", f"  {get_flag_name(name)}, {info.env_var}"]
        lines += textwrap.wrap(text, 88, initial_indent=" " * 6, subsequent_indent=" " * 6)
    return "\n".join(lines)


def replace_settings_table(page: str) -> str:
    return _TABLE_PATTERN.sub(lambda _: _format_markdown_table(), page)


def _format_markdown_table() -> str:
    rows = [["flag", "variable", "values", "default", "meaning"], ["---"] * 5]
    rows += [
        [
            f"`{get_flag_name(name)}`",
            f"`{info.env_var}`",
            describe_allowed_values(name),
            _describe_default(name),
            _describe_setting(name),
        ]
        for name, info in SETTING_INFO.items()
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(replace_settings_table(path.read_text()))
