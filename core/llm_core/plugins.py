"""Loads the entry points through which installed packages extend the project's tables."""

from functools import cache
from importlib.metadata import EntryPoint, entry_points

from llm_core.errors import SettingError


@cache
def _get_pending_entry_points(group: str) -> list[EntryPoint]:
    return sorted(entry_points(group=group), key=lambda entry: entry.name, reverse=True)


def load_plugins(group: str) -> None:
    """Import each entry point once, and call it if it is a function."""
    # Pop each entry before loading it: a plugin may look up a name, which re-enters this function.
    while _get_pending_entry_points(group):
        entry = _get_pending_entry_points(group).pop()
        try:
            if callable(loaded := entry.load()):
                loaded()
        except Exception as error:
            raise SettingError(
                f"the {group} entry point {entry.name} ({entry.value}) failed to load: "
                f"{error!r}; fix or uninstall its package"
            ) from error
