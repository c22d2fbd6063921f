"""The protocol between a pool's routers and its pods.

A pool's pod runs `run --model-repository ROOT` over the whole storage, and has no configuration for
any service. Each request carries its model's `ModelDescriptor` in `DESCRIPTOR_HEADER`, so adding,
changing or removing a service restarts nothing. A pod honours the header only together with the
router token (`router_contract.ROUTER_TOKEN_HEADER`), and otherwise responds with 403. Without the
header, the body's `model` selects a directory directly under ROOT.

With the header, every route responds as the model's own server would:

- The inference routes wait until the model is loaded. The body's `model` selects an adapter.
- `GET /v1/models` lists the model and its adapters, and loads nothing.
- Cache scopes and the prefix query are per model, so send the header with `/prefixes` too.
- The resume fingerprint is per model. It is in each response's headers and in `ModelStatus`, and
  not on `/ready`, which only says that the pod accepts requests.

A model that cannot be loaded gets a 503 with the code `LOAD_FAILED_CODE` and the reason as its
message. The pod stays healthy. If a pin's fingerprint differs from the files, the message is one
that `model_files.fingerprint.parse_mismatch` recognizes: other weights are never served. A router
then tries every other pod, and queues the request until the route has a new version.

Two routes exist only for pools, and need the router token like any other:

- `GET STATUS_PATH` returns a `PoolStatus` from memory, so it is cheap to poll.
- `POST LOAD_PATH`, with the header and no body, loads the model and its adapters. It returns the
  `ModelStatus`, or the error above. It retries a model that has failed, which requests do only
  after `FAILURE_RETRY_SECONDS`, or longer if an engine has repeatedly failed to load it or if
  the retry would stop another engine.
"""

import hashlib
from enum import StrEnum
from pathlib import PurePosixPath
from typing import Annotated
from urllib.parse import quote, unquote

import msgspec
from msgspec import Meta, Struct

from llm_core.errors import RequestError, UnavailableError

DESCRIPTOR_HEADER = "x-llmservice-model"
MAX_DESCRIPTOR_LENGTH = 32_768  # of the header's value
STATUS_PATH = "/pool/status"
LOAD_PATH = "/pool/load"
LOAD_FAILED_CODE = "model_load_failed"
FAILURE_RETRY_SECONDS = 30

# The `Settings` fields that may differ between the models of one pod. All others are the pool's.
PER_MODEL_SETTINGS = frozenset(
    {
        "conv_template",  # a name, or a Jinja file in the model's directory, by relative path
        "dtype",
        "ds_dtype",
        "seed",
        "max_model_len",
        "quantization",
        "use_lookahead",
        "num_speculative_tokens",
        "allowed_image_hosts",
    }
)

_UNQUOTED_CHARACTERS = '{}[]":,/'
_Name = Annotated[str, Meta(min_length=1)]


class ModelLoadError(UnavailableError):
    code = LOAD_FAILED_CODE


class FilesPin(Struct, frozen=True):
    """Requires `compute_fingerprint(directories)` to equal `fingerprint`."""

    directories: tuple[str, ...]
    fingerprint: str


class ModelDescriptor(Struct, frozen=True, rename="camel", omit_defaults=True):
    """One version of one service's model. Every directory is relative to the repository's root."""

    name: _Name  # the served name, which also selects the chat template, like MODEL_ID
    directory: str
    aliases: tuple[_Name, ...] = ()  # other values of the body's `model` that mean `name`
    base_directory: str | None = None  # required if `directory` holds a PEFT adapter
    adapters: dict[_Name, str] = {}  # each adapter's directory, by name
    pins: tuple[FilesPin, ...] = ()
    settings: dict[str, str] = {}  # by `PER_MODEL_SETTINGS` name, as text like a variable's value

    def __post_init__(self) -> None:
        pinned_directories = (directory for pin in self.pins for directory in pin.directories)
        for directory in (
            self.directory,
            self.base_directory or "",
            *self.adapters.values(),
            *pinned_directories,
        ):
            validate_relative_path(directory)
        if unsupported_names := self.settings.keys() - PER_MODEL_SETTINGS:
            raise ValueError(f"{min(unsupported_names)!r} is not a per-model setting")


class ModelState(StrEnum):
    LOADED = "loaded"  # on the device
    LOADING = "loading"  # requests are waiting for it
    CACHED = "cached"  # in host memory
    ON_DISK = "on_disk"
    FAILED = "failed"


class ModelStatus(Struct, frozen=True, rename="camel", omit_defaults=True):
    name: str
    state: ModelState
    requests: int = 0  # running, or waiting for the model to load
    resume_fingerprint: str | None = None  # known once the model has been loaded
    error: str | None = None  # the reason for FAILED


class PoolStatus(Struct, frozen=True):
    models: dict[str, ModelStatus]  # by `get_model_key`; a model that is absent is on disk


def validate_relative_path(path: str) -> None:
    """Raise ValueError if `path` names anything outside the directory that it is relative to."""
    if path.startswith("/") or ".." in PurePosixPath(path).parts or "\0" in path:
        raise ValueError(f"{path!r} is not a relative path without '..'")


def encode_descriptor(descriptor: ModelDescriptor) -> str:
    """Return the header's value: percent-encoded JSON, which is equal for equal descriptors."""
    return quote(msgspec.json.encode(descriptor, order="deterministic"), _UNQUOTED_CHARACTERS)


def decode_descriptor(header_value: str) -> ModelDescriptor:
    try:
        if len(header_value) > MAX_DESCRIPTOR_LENGTH:
            raise ValueError(f"it is longer than {MAX_DESCRIPTOR_LENGTH} characters")
        return msgspec.json.decode(unquote(header_value), type=ModelDescriptor)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"the header {DESCRIPTOR_HEADER} is invalid: {error}") from None


def get_model_key(header_value: str) -> str:
    """Return the key of a descriptor's entry in `PoolStatus.models`."""
    return hashlib.sha256(header_value.encode()).hexdigest()[:16]
