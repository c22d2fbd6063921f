"""The sampling values of a request that omits them, from the model's `generation_config.json`."""

import logging
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from llm_core.model_files.file_io import read_optional_json
from llm_runtime.model.model_files import ModelFiles

log = logging.getLogger(__name__)

_FILE_NAME = "generation_config.json"

# The file's values have the same ranges as a request's.
Temperature = Annotated[float, Meta(ge=0, le=2)]
TopP = Annotated[float, Meta(gt=0, le=1)]
TopK = Annotated[int, Meta(ge=-1, le=2**63 - 1)]
MinP = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
RepetitionPenalty = Annotated[float, Meta(ge=0.01, le=100)]
TokenCount = Annotated[int, Meta(ge=1, le=2**63 - 1)]


class SamplingDefaults(Struct, frozen=True):
    """Each field is a key of the file. Its default applies if the file has no valid value."""

    temperature: Temperature = 0.7
    top_p: TopP = 1.0
    top_k: TopK = 0
    min_p: MinP = 0.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: RepetitionPenalty = 1.0
    max_new_tokens: TokenCount | None = None
    skip_special_tokens: bool = True


def load_sampling_defaults(files: ModelFiles) -> dict[str, SamplingDefaults]:
    """Return the defaults by served name. An adapter's file overrides its base model's keys."""
    base = _read_defaults(files.base_directory / _FILE_NAME, SamplingDefaults())
    return {files.name: base} | {
        name: _read_defaults(Path(adapter.path, _FILE_NAME), base)
        for name, adapter in files.adapters.items()
    }


def _read_defaults(path: Path, fallback: SamplingDefaults) -> SamplingDefaults:
    config, values = read_optional_json(path), {}
    if config.get("do_sample") is False:
        config["temperature"] = 0
    for field in msgspec.structs.fields(SamplingDefaults):
        if (value := config.get(field.name)) is None:
            continue
        try:
            values[field.name] = msgspec.convert(value, field.type, strict=False)
        except msgspec.ValidationError as error:
            # Not fatal: the model can be served, and its directory is often read-only.
            log.warning("Ignoring %s=%r in %s: %s", field.name, value, path, error)
    return msgspec.structs.replace(fallback, **values)
