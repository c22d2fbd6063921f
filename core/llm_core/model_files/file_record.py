"""The record of its files that a pod's init container leaves for the server and the operator.

It stands in for preflight's fingerprint in a version that has none.
"""

import re
from collections.abc import MutableMapping
from pathlib import Path

from llm_core.model_files.file_io import read_optional_json

# The path of a JSON object that holds the variables of `fingerprint`.
RECORD_VARIABLE = "LLMSERVICE_FILES_RECORD"

_REPORT_PREFIX = "fingerprint: "


def load_file_record(environ: MutableMapping[str, str]) -> None:
    """Add the recorded variables to `environ`, if there is a record."""
    if path := environ.get(RECORD_VARIABLE):
        environ.update(read_optional_json(Path(path)))


def format_fingerprint_report(fingerprint: str) -> str:
    return _REPORT_PREFIX + fingerprint


def parse_fingerprint_report(termination_message: str) -> str | None:
    match = re.fullmatch(f"{_REPORT_PREFIX}([0-9a-z-]+)", termination_message)
    return match[1] if match else None
