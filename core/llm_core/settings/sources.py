"""Reads settings: a flag overrides its variable, which overrides `ti_model_config.json`."""

import re
import shlex
from collections import deque
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from pydantic import ValidationError

from llm_core.errors import ModelError, SettingError, format_suggestion
from llm_core.model_files.file_io import read_json
from llm_core.settings.reference import describe_allowed_values
from llm_core.settings.table import SECRET_SETTINGS, SETTING_INFO, Settings, get_flag_name

MODEL_SETTINGS_FILE = "ti_model_config.json"
_MODEL_SETTINGS_KEYS = {"model_id": "model_id", "conv_template_name": "conv_template"}
_LOAD_8BIT = "load_8bit"  # FastChat's name for int8 weights
_BOOLEAN_FLAGS = {_LOAD_8BIT} | {
    name for name in SETTING_INFO if Settings.model_fields[name].annotation in (bool, bool | None)
}
_JOINED_ARGUMENT_PATTERN = re.compile(r"\s*(--[\w.-]+)\s+\S")
REPOSITORY_SETTINGS = ("max_loaded_models", "model_cache_gib", "model_time_slice")
_SINGLE_MODEL_SETTINGS = (
    "model_path",
    "model_id",
    "adapter",
    "adapters_file",
    "worker_num",
    "num_nodes",
)
_BOOLEAN_LITERALS = {"0", "1", "false", "true", "no", "yes", "off", "on", "f", "t", "n", "y"}


class _RawSetting(NamedTuple):
    source_name: str  # the flag or variable, as the user wrote it
    text: str


def read_settings(args: Sequence[str], environ: Mapping[str, str]) -> Settings:
    """Parse and validate the flags in `args` and the variables in `environ`."""
    raw_settings = {
        name: _RawSetting(info.env_var, text)
        for name, info in SETTING_INFO.items()
        if (text := environ.get(info.env_var, "").strip())
    }
    separator_index = args.index("--") if "--" in args else len(args)
    _reject_joined_arguments(args)
    raw_settings |= _read_flags(args[:separator_index])
    if load_8bit := raw_settings.pop(_LOAD_8BIT, None):
        on_deepspeed = "engine" in raw_settings and raw_settings["engine"].text == "deepspeed"
        name, mode = ("ds_dtype", "int8") if on_deepspeed else ("quantization", "ifq")
        raw_settings[name] = _RawSetting(load_8bit.source_name, mode)

    try:
        values = {name: value.text for name, value in raw_settings.items()}
        settings = Settings.model_validate({**values, "engine_args": args[separator_index + 1 :]})
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        label = (
            raw_settings[name].source_name
            if name in SECRET_SETTINGS
            else _format_raw_setting(raw_settings[name])
        )
        raise SettingError(f"{label} is not allowed; use {describe_allowed_values(name)}") from None
    _validate_engine_settings(settings, raw_settings)
    _validate_multi_node_settings(settings)
    _validate_repository_settings(settings, raw_settings)
    _reject_empty_api_keys(settings, environ)
    return settings


def apply_model_settings_file(settings: Settings, directory: Path) -> Settings:
    """Fill in, from the directory's `ti_model_config.json`, what flags and variables left unset."""
    path = directory / MODEL_SETTINGS_FILE
    if not path.exists():
        return settings
    updates = {}
    for key, value in read_json(path).items():
        if key not in _MODEL_SETTINGS_KEYS:
            known = " and ".join(_MODEL_SETTINGS_KEYS)
            raise ModelError(f"{path} has an unknown key {key!r}; its keys are {known}")
        if not isinstance(value, str | None):
            raise ModelError(f"{path}: {key} must be text in double quotes")
        if value and value.strip() and getattr(settings, _MODEL_SETTINGS_KEYS[key]) is None:
            updates[_MODEL_SETTINGS_KEYS[key]] = value.strip()
    return settings.model_copy(update=updates)


def resolve_served_name(settings: Settings) -> str:
    """Return the model's name in the API. Raise if an adapter's name conflicts with it."""
    name = settings.model_id or Path(settings.model_path).absolute().name
    if conflicts := settings.adapter.keys() & {name, "model"}:
        raise SettingError(f"ADAPTERS: {min(conflicts)} already names the served model; rename it")
    return name


def convert_model_path_to_flag(args: Sequence[str]) -> list[str]:
    """Rewrite the first positional argument, if any, as `--model-path`."""
    for index, (previous_arg, arg) in enumerate(pairwise(["", *args])):
        if not arg.startswith("-") and not _is_flag_value(previous_arg, arg):
            return [f"--model-path={arg}", *args[:index], *args[index + 1 :]]
    return list(args)


def _is_flag_value(previous_arg: str, arg: str) -> bool:
    if not previous_arg.startswith("--") or "=" in previous_arg:
        return False
    return _normalize_flag(previous_arg) not in _BOOLEAN_FLAGS or arg.lower() in _BOOLEAN_LITERALS


def _normalize_flag(flag_text: str) -> str:
    return flag_text.removeprefix("--").replace("-", "_")


def _reject_joined_arguments(args: Sequence[str]) -> None:
    """Reject a flag and its value in one string, a common mistake in a manifest's `args`."""
    for arg in args:
        if match := _JOINED_ARGUMENT_PATTERN.match(arg):
            flag = match[1]  # the value is not echoed, since it may be an API key
            raise SettingError(
                f"{flag} and the text after it are one argument; split them into separate "
                f"strings, or write {flag}=VALUE"
            )


def _read_flags(args: Sequence[str]) -> dict[str, _RawSetting]:
    raw_settings: dict[str, _RawSetting] = {}
    remaining_args = deque(args)
    while remaining_args:
        flag_text, has_value, text = remaining_args.popleft().partition("=")
        name = _parse_setting_name(flag_text)
        if not has_value and remaining_args and not remaining_args[0].startswith("--"):
            text = remaining_args.popleft()
        elif not has_value and name in _BOOLEAN_FLAGS:
            text = "true"
        if name == _LOAD_8BIT and text != "true":
            raise SettingError(f"{flag_text} takes no value")
        if not text.strip():
            raise SettingError(f"{flag_text} needs a value; use {describe_allowed_values(name)}")
        if name == "adapter" and name in raw_settings:
            text = f"{raw_settings[name].text},{text}"
        raw_settings[name] = _RawSetting(flag_text, text.strip())
    return raw_settings


def _parse_setting_name(flag_text: str) -> str:
    if not flag_text.startswith("-"):
        # Do not echo it: it may be an API key that a space separated from its list.
        raise SettingError("found a value where a flag should be; write --flag VALUE (see --help)")
    name = _normalize_flag(flag_text)
    if name in SETTING_INFO or name == _LOAD_8BIT:
        return name
    hint = format_suggestion(get_flag_name(name), map(get_flag_name, SETTING_INFO))
    raise SettingError(
        f"{shlex.quote(flag_text.split()[0])} is not a flag of run{hint}; "
        "see --help, and put vLLM's own flags after --"
    )


def _validate_engine_settings(settings: Settings, raw_settings: Mapping[str, _RawSetting]) -> None:
    for name, value in raw_settings.items():
        if name == "enforce_eager":
            continue  # the operator may set it when the image name does not identify the engine
        # TI-ONE's default is DS_DTYPE=float16, which a manifest may set on either image.
        field_default = Settings.model_fields[name].default
        default = (settings.dtype or "float16") if name == "ds_dtype" else field_default
        required_engine = SETTING_INFO[name].only_engine
        if required_engine not in (None, settings.engine) and getattr(settings, name) != default:
            raise SettingError(
                f"{_format_raw_setting(value)} is a setting of angel-{required_engine}, "
                f"and this is angel-{settings.engine}; remove it or change the image"
            )
    if settings.engine_args and settings.engine != "vllm":
        raise SettingError("flags after -- are for vLLM; remove them or use angel-vllm")


def _validate_multi_node_settings(settings: Settings) -> None:
    node_count = settings.num_nodes
    if settings.node_rank >= node_count:
        raise SettingError(
            f"NODE_RANK={settings.node_rank} is not a rank of NUM_NODES={node_count}; "
            "ranks start at 0"
        )
    if node_count == 1:
        return
    if settings.node_rank and not settings.leader_host:
        raise SettingError(f"NODE_RANK={settings.node_rank} needs LEADER_HOST, rank 0's address")
    if settings.worker_num > 1:
        raise SettingError(
            f"WORKER_NUM={settings.worker_num} cannot span {node_count} nodes; add replicas instead"
        )
    # vLLM's own flags may add pipeline stages, in which case vLLM validates the layout.
    if (settings.num_gpus or node_count) % node_count and not settings.engine_args:
        raise SettingError(
            f"TP={settings.num_gpus} is not divisible by NUM_NODES={node_count}; "
            f"use a multiple of {node_count}"
        )


def _validate_repository_settings(
    settings: Settings, raw_settings: Mapping[str, _RawSetting]
) -> None:
    names = _SINGLE_MODEL_SETTINGS if settings.model_repository else REPOSITORY_SETTINGS
    reason = "cannot be used with" if settings.model_repository else "needs"
    for name in names:
        if getattr(settings, name) != Settings.model_fields[name].default:
            raise SettingError(
                f"{_format_raw_setting(raw_settings[name])} {reason} MODEL_REPOSITORY; remove it"
            )


def _reject_empty_api_keys(settings: Settings, environ: Mapping[str, str]) -> None:
    """Raise if a key variable is empty: an empty Secret must not leave the public port open."""
    if not settings.public_port or settings.api_keys or settings.api_keys_dir:
        return
    for variable in (SETTING_INFO["api_keys"].env_var, SETTING_INFO["api_keys_dir"].env_var):
        if variable in environ:
            raise SettingError(f"{variable} is empty; give it a value, or remove it to use no keys")


def _format_raw_setting(raw_setting: _RawSetting) -> str:
    text = raw_setting.text if raw_setting.text.isprintable() else repr(raw_setting.text)
    return f"{raw_setting.source_name}={text}"
