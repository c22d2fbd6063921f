"""The description of how a family's checkpoint maps to Llama or Qwen2."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from llm_core.errors import ModelError
from llm_core.model_files.file_io import read_optional_json
from llm_core.model_files.model_directory import CONFIG_FILE

# Fused layer name -> target layer name -> the rows of the fused weight that belong to it.
type FusedLayerRows = Mapping[str, Mapping[str, Sequence[int]]]

_COMMON_CONFIG_KEYS = (
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
    "quantization_config",
    "torch_dtype",
    "dtype",
)


@dataclass(frozen=True)
class FamilyMapping:
    config: dict[str, Any]  # a transformers Llama or Qwen2 config
    renames: Mapping[str, str] = field(default_factory=dict)  # substrings, replaced in order
    fused_layers: FusedLayerRows = field(default_factory=dict)
    should_normalize_lm_head: bool = False
    template: str | None = None  # the built-in chat template that the model's files imply


@dataclass(frozen=True)
class SourceCheckpoint:
    """A model directory in its original, unmapped format."""

    directory: Path
    config: Mapping[str, Any]
    max_model_len: int | None  # MAX_MODEL_LEN, if set

    @property
    def generation_config(self) -> dict[str, Any]:
        return read_optional_json(self.directory / "generation_config.json")

    def get_positive_int(self, *keys: str, default: int | None = None) -> int:
        """Return the value of the first of `keys` that is set, or else `default`."""
        key = next((key for key in keys if self.config.get(key) is not None), keys[0])
        value = default if self.config.get(key) is None else self.config[key]
        if type(value) is not int or value < 1:
            raise ModelError(
                f"{self.directory / CONFIG_FILE} needs {key} to be a positive integer, "
                f"not {value!r}"
            )
        return value

    def get_positive_float(self, key: str, default: float) -> float:
        value = default if self.config.get(key) is None else self.config[key]
        if type(value) not in (int, float) or not value > 0:
            raise ModelError(
                f"{self.directory / CONFIG_FILE} needs {key} to be a positive number, not {value!r}"
            )
        return float(value)

    def get_passthrough_config(self, *keys: str) -> dict[str, Any]:
        """Return the entries for `keys` and for the keys common to all families, where present."""
        return {
            key: self.config[key] for key in (*_COMMON_CONFIG_KEYS, *keys) if key in self.config
        }

    def require_values(self, **expected_values: Any) -> None:
        """Reject options that no published model changes, and that the mapping would ignore."""
        for key, value in expected_values.items():
            if self.config.get(key, value) != value:
                raise ModelError(
                    f"{self.directory / CONFIG_FILE} sets {key} to {self.config[key]!r}; "
                    f"this family loads only with {value!r}"
                )

    def search_remote_code(self, pattern: str, *, default: bool, module: str = "modeling") -> bool:
        """Search the model's Python source for `pattern`, or return `default` if it is absent.

        Some variants differ only in that code. It is read as text and never executed.
        """
        path = self.directory / f"{module}_{self.config['model_type']}.py"
        try:
            code = path.read_text(errors="replace")
        except OSError:
            return default
        return bool(re.search(pattern, code)) if "class " in code else default


def build_row_ranges(**row_counts: int) -> dict[str, range]:
    """Build the row range of each layer in a weight that concatenates them in order."""
    rows, start = {}, 0
    for name, row_count in row_counts.items():
        rows[name] = range(start, start + row_count)
        start += row_count
    return rows
