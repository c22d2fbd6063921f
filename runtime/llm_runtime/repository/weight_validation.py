"""Applies the safetensors library's header rules, before an engine is stopped for a model.

The library maps the file to read its header, so a truncation would kill the server with SIGBUS.
"""

import math
import re
from pathlib import Path
from typing import Any

from llm_core.errors import ModelError
from llm_core.model_files import model_directory

_DTYPE_PATTERN = re.compile(r"BOOL|(?:B?F|[IUC])(?P<bit_count>\d+)(?:_\w+)?")


def validate_weight_files(directory: Path) -> None:
    for path in model_directory.list_weight_files(directory):
        if path.suffix == ".safetensors" and (defect := _find_defect(path)):
            raise ModelError(f"{path} is corrupt: {defect}; copy it again")


def _find_defect(path: Path) -> str | None:
    header, offset = model_directory.read_safetensors_header(path), 0
    for name, tensor in sorted(header.tensors.items(), key=lambda item: item[1]["data_offsets"]):
        start, end = tensor["data_offsets"][0], tensor["data_offsets"][-1]
        if start != offset:
            return f"the tensor {name} starts at offset {start:,}, and not at {offset:,}"
        if _compute_bit_count(tensor) != 8 * (end - start):
            return (
                f"the dtype and shape of the tensor {name} do not match its {end - start:,} bytes"
            )
        offset = end
    if (size := path.stat().st_size) != header.file_size:
        return f"it has {size:,} bytes, and its header describes {header.file_size:,}"
    return None


def _compute_bit_count(tensor: dict[str, Any]) -> int | None:
    dtype, shape = _DTYPE_PATTERN.fullmatch(str(tensor.get("dtype"))), tensor.get("shape")
    if not (dtype and isinstance(shape, list) and all(isinstance(size, int) for size in shape)):
        return None
    return int(math.prod(shape)) * int(dtype["bit_count"] or 8)
