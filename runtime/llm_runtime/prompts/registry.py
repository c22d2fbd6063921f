"""The registries of chat templates and model descriptions.

Templates come from the built-in catalog. Installed packages add to both registries through the
`llmservice.models` entry point group, which is loaded on the first lookup.
"""

import tomllib
from collections.abc import Iterable
from dataclasses import replace
from difflib import get_close_matches
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from llm_core import plugins
from llm_core.errors import SettingError
from llm_runtime.prompts.conversation import Conversation
from llm_runtime.prompts.separator_styles import SeparatorStyle


def load_model_plugins() -> None:
    plugins.load_plugins("llmservice.models")


@cache
def _get_template_registry() -> dict[str, Conversation]:
    catalog = tomllib.loads(files(__package__).joinpath("catalog.toml").read_text("utf-8"))
    templates: dict[str, Conversation] = {}
    for name, entry in catalog.items():
        base = templates[entry.pop("like")] if "like" in entry else Conversation(name)
        if "sep_style" in entry:
            entry["sep_style"] = SeparatorStyle[entry["sep_style"]]
        if "roles" in entry:
            entry["roles"] = tuple(entry["roles"])
        templates[name] = replace(base, name=name, **entry)
    return templates


def register_conv_template(template: Conversation, override: bool = False) -> None:
    if template.name in _get_template_registry() and not override:
        raise SettingError(
            f"a template named {template.name} is already registered; "
            "choose another name, or pass override=True to replace it"
        )
    _get_template_registry()[template.name] = template


def list_template_names() -> list[str]:
    load_model_plugins()
    return sorted(_get_template_registry(), key=str.lower)


def get_conv_template(name: str) -> Conversation:
    """Return a copy of the template `name`, which the caller may modify."""
    names = list_template_names()
    if name not in names:
        names_by_lowercase = {known_name.lower(): known_name for known_name in names}
        close_matches = get_close_matches(name.lower(), names_by_lowercase, cutoff=0)
        raise SettingError(
            f"{name} is not a chat template; the nearest names are "
            f"{', '.join(names_by_lowercase[close_match] for close_match in close_matches)} "
            "(`llmservice templates` lists them all)"
        )
    return _get_template_registry()[name].copy()


class ModelInfo(NamedTuple):
    simple_name: str
    link: str = ""
    description: str = ""

    def __str__(self) -> str:
        return " - ".join(filter(None, self))


_MODEL_INFO: dict[str, ModelInfo] = {}


def _normalize_model_id(model_id: str) -> str:
    return model_id.rpartition("/")[2].lower()


def register_model_info(
    full_names: Iterable[str] | str, simple_name: str, link: str, description: str
) -> None:
    for name in [full_names] if isinstance(full_names, str) else full_names:
        _MODEL_INFO[_normalize_model_id(name)] = ModelInfo(simple_name, link, description)


def get_model_info(name: str) -> ModelInfo:
    """Look up a model id, ignoring case and owner. An unregistered id gets only its name."""
    load_model_plugins()
    return _MODEL_INFO.get(_normalize_model_id(name), ModelInfo(name))
