"""The init container that verifies the model files' fingerprint if the server does not.

With RECORD_VARIABLE it also records and reports the fingerprint. Its arguments are then the flags
of `run`, which select the files unless DIRECTORIES_VARIABLE does.
"""

import json
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from llm_core.contracts.container import TERMINATION_LOG
from llm_core.errors import LLMServiceError
from llm_core.model_files.file_record import RECORD_VARIABLE, format_fingerprint_report
from llm_core.model_files.fingerprint import (
    DIRECTORIES_VARIABLE,
    FINGERPRINT_VARIABLE,
    PinnedFiles,
    validate_fingerprint,
    verify_fingerprint,
)
from llm_core.settings import read_settings
from llm_core.sizing.pinning import resolve_pinned_files


def record_files(args: Sequence[str], environ: Mapping[str, str], report_path: Path) -> None:
    expected = environ.get(FINGERPRINT_VARIABLE)
    try:
        files = (
            PinnedFiles.from_environ(environ)
            if DIRECTORIES_VARIABLE in environ
            else resolve_pinned_files(read_settings(args, environ))
        )
    except LLMServiceError as error:
        if expected:
            raise
        # The server reports the cause, unless its own image has the files or accepts the flags.
        print(f"warning: the model files were not recorded: {error}", file=sys.stderr)
        return
    fingerprint = files.compute_fingerprint()
    validate_fingerprint(fingerprint, expected or fingerprint)
    report_path.write_text(format_fingerprint_report(fingerprint))
    with suppress(OSError):  # podTemplate can remove the scratch volume
        Path(environ[RECORD_VARIABLE]).write_text(json.dumps(files.to_environ(fingerprint)))


def main() -> None:
    try:
        if RECORD_VARIABLE in os.environ:
            record_files(sys.argv[1:], os.environ, Path(TERMINATION_LOG))
        else:
            verify_fingerprint(os.environ)
    except LLMServiceError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
