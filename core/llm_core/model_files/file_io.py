"""Reads a model's files, with errors that name the cause and the fix."""

import json
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from llm_core.errors import ModelError

_LFS_POINTER = b"version https://git-lfs"
MAX_JSON_BYTES = 128 * 2**20  # ten times the index of a model with a trillion parameters
# Hints for common mistakes in typed or pasted JSON, keyed by the text at the error position.
_JSON_ERROR_HINTS = {
    "```": "remove the ``` lines",
    r"//|/\*|#": "remove the comment, since JSON has none",
    "[“”‘’']": 'use plain double quotes (")',
    "[：，｛｝]": "replace this full-width mark with a plain one",
    r"[^\S \t\r\n]": "replace this no-break or wide space with a plain one",
}


@contextmanager
def open_model_file(path: Path) -> Iterator[BinaryIO]:
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait forever
            raise ModelError(f"{path} is not a file; copy it again")
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise ModelError(f"{path} is a Git LFS pointer, not the file; run git lfs pull")
            file.seek(0)
            yield file
    except OSError as error:
        raise build_read_error(path, error) from None


def check_readable(path: Path) -> None:
    with open_model_file(path):
        pass


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object from a file, with or without a byte-order mark."""
    with open_model_file(path) as file:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise ModelError(f"{path} is over the {MAX_JSON_BYTES >> 20} MiB limit for a JSON file")
        text = file.read()
    try:
        content = json.loads(text)
    except json.JSONDecodeError as error:
        position = f"line {error.lineno}, column {error.colno}"
        raise ModelError(
            f"{path} is not valid JSON at {position}: {_describe_json_error(error)}"
        ) from None
    except UnicodeDecodeError as error:
        raise ModelError(f"{path} is not UTF-8 at byte {error.start}; save it as UTF-8") from None
    except (RecursionError, ValueError):
        raise ModelError(f"{path} is nested too deeply or holds an oversized number") from None
    if not isinstance(content, dict):
        raise ModelError(f"{path} must hold a JSON object, in braces")
    return content


def validate_json_encoding(path: Path, display_name: str | None = None) -> None:
    """Raise unless the file is UTF-8 with no BOM, which transformers and vLLM require."""
    with open_model_file(path) as file:
        encoding = json.detect_encoding(file.read(4))
    if encoding != "utf-8":
        cause = (
            "starts with a byte-order mark" if encoding == "utf-8-sig" else f"is {encoding.upper()}"
        )
        raise ModelError(
            f"{display_name or path} {cause}, which the engine cannot parse; "
            "save it as UTF-8 without a BOM"
        )


def _describe_json_error(error: json.JSONDecodeError) -> str:
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if not rest:
        return "it ends unexpectedly" if before else "it is empty"
    if before.endswith(",") and rest[0] in "}]":
        return "remove the comma after the last entry"
    return next(
        (hint for pattern, hint in _JSON_ERROR_HINTS.items() if re.match(pattern, rest)), error.msg
    )


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if os.path.lexists(path) else {}


def build_read_error(path: Path, error: OSError) -> ModelError:
    if isinstance(error, PermissionError):
        return ModelError(f"{path} cannot be read: {_describe_permission_error(path)}")
    if not isinstance(error, FileNotFoundError):
        return ModelError(f"{path} cannot be read: {error.strerror}")
    if path.is_symlink():
        return ModelError(
            f"{path} is a dangling symlink ({path.readlink()}); a pod mounts only the model "
            "directory, so copy the files in, as `cp -L` does"
        )
    return ModelError(f"{path} is missing; copy it again")


def _describe_permission_error(path: Path) -> str:
    """Describe the owner and mode of `path`, or of the parent directory that blocks access."""
    user = f"user {os.geteuid()}:{os.getegid()}"
    for inaccessible_path in (path, *path.parents):
        with suppress(OSError):
            file_stat = inaccessible_path.stat()
            subject = "it" if inaccessible_path == path else inaccessible_path
            return (
                f"{subject} belongs to {file_stat.st_uid}:{file_stat.st_gid} "
                f"with mode {stat.S_IMODE(file_stat.st_mode):04o}, and this is {user}; "
                "run `chmod -R a+rX` on it, or run as its owner"
            )
    return f"{user} has no permission"
