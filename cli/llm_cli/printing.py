"""Terminal output. Control characters are escaped because the text is untrusted."""

import sys
from collections.abc import Mapping, Sequence

from llm_core.errors import escape_unprintable


def print_fields(fields: Mapping[str, str | None]) -> None:
    """Print the non-empty `fields` as aligned `name: value` lines."""
    non_empty_fields = {name: value for name, value in fields.items() if value}
    print_table([(f"{name}:", value) for name, value in non_empty_fields.items()], column_gap=1)


def print_table(rows: Sequence[Sequence[str]], column_gap: int = 3) -> None:
    """Print `rows` in left-aligned columns."""
    cells = [list(map(escape_unprintable, row)) for row in rows]
    widths = [max(map(len, column)) + column_gap for column in zip(*cells, strict=True)]
    for row in cells:
        print("".join(map(str.ljust, row, widths)).rstrip())


def print_to_stderr(text: str) -> None:
    print(escape_unprintable(text), file=sys.stderr)
