"""The settings that routers inherit from model pods: keys, CORS, moderation, proxy and tracing."""

from collections.abc import Sequence
from typing import NamedTuple

from llm_core.settings.table import SETTING_INFO, get_flag_name
from llm_operator.api.env_expansion import find_variable_references
from llm_operator.api.spec import LLMServiceSpec
from llm_operator.kube.kinds import KubeObject
from llm_operator.manifests.runtime_settings import API_KEYS_PATH

_API_KEYS_DIR_VARIABLE = SETTING_INFO["api_keys_dir"].env_var
_INHERITED_SETTINGS = ("api_keys", "allowed_origins", "moderation_url", "moderation_api_key")
_INHERITED_VARIABLES = {SETTING_INFO[name].env_var for name in _INHERITED_SETTINGS}
_PROXY_VARIABLES = {"HTTPS_PROXY", "HTTP_PROXY", "NO_PROXY"}  # in either letter case
_TRACING_PREFIX = "OTEL_"


class InheritedSettings(NamedTuple):
    flags: list[str]
    env: list[KubeObject]
    env_from: list[KubeObject]


def get_inherited_settings(spec: LLMServiceSpec, model_container: KubeObject) -> InheritedSettings:
    """Extract the router's settings from `model_container`, which has `podTemplate` merged in."""
    args = _get_runtime_args(spec, model_container)
    flags = [
        f"{get_flag_name(name)}={value}"
        for name in _INHERITED_SETTINGS
        if (value := _get_flag_value(name, args))
    ]

    required_names = _INHERITED_VARIABLES.union(*map(find_variable_references, flags))
    env: list[KubeObject] = []
    for variable in reversed(model_container["env"]):  # each can refer only to those before it
        name, value = variable["name"], variable.get("value", "")
        is_unset = name in _INHERITED_VARIABLES and not (value.strip() or variable.get("valueFrom"))
        is_proxy = name.upper() in _PROXY_VARIABLES  # for a hosted fallback, and for moderation
        is_inherited = name in required_names or is_proxy or name.startswith(_TRACING_PREFIX)
        if is_inherited and not is_unset and name != _API_KEYS_DIR_VARIABLE:
            env.insert(0, variable)
            required_names |= find_variable_references(value)
    if spec.has_api_keys:
        env.insert(0, {"name": _API_KEYS_DIR_VARIABLE, "value": API_KEYS_PATH})
    # Any envFrom source may contain API keys, and only the kubelet can read it.
    return InheritedSettings(flags, env, model_container.get("envFrom", []))


def has_unmounted_keys_directory(spec: LLMServiceSpec, model_container: KubeObject) -> bool:
    """Return whether the runtime reads API keys from a directory that routers do not mount."""
    variables = (var for var in model_container["env"] if var["name"] == _API_KEYS_DIR_VARIABLE)
    directories = [
        _get_flag_value("api_keys_dir", _get_runtime_args(spec, model_container)),
        *(var.get("valueFrom") or var.get("value") for var in variables),
    ]
    mounted_directory = API_KEYS_PATH if spec.has_api_keys else None
    return spec.uses_runtime and any(
        directory and directory != mounted_directory for directory in directories
    )


def _get_runtime_args(spec: LLMServiceSpec, model_container: KubeObject) -> list[str]:
    return (
        [*model_container.get("command", [])[1:], *model_container.get("args", [])]
        if spec.uses_runtime
        else []
    )


def _get_flag_value(setting: str, args: Sequence[str]) -> str | None:
    """Return the last value that `args` gives `setting`, with `$(NAME)` references unexpanded."""
    last_value = None
    for arg, next_arg in zip(args, [*args[1:], ""], strict=False):
        if arg == "--":
            break  # the remaining arguments go to the engine
        flag_name, has_value, value = arg.partition("=")
        if flag_name.replace("_", "-") == get_flag_name(setting):
            last_value = value if has_value else next_arg
    return last_value
