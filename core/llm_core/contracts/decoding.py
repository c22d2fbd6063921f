"""Decodes the JSON records in annotations, which anyone with access to the object may edit."""

from collections.abc import Mapping

import msgspec


def decode_or_none[T](text: str, struct_type: type[T]) -> T | None:
    """Decode `text` as `struct_type`. Return None if it is malformed."""
    try:
        return msgspec.json.decode(text, type=struct_type)
    except (ValueError, RecursionError):
        return None


def parse_lease_reports[T](
    annotations: Mapping[str, str], prefix: str, report_type: type[T]
) -> dict[str, T]:
    """Parse the reports under `prefix`, keyed by router pod name. A malformed report is empty."""
    return {
        name.removeprefix(prefix): decode_or_none(text, report_type) or report_type()
        for name, text in annotations.items()
        if name.startswith(prefix)
    }
