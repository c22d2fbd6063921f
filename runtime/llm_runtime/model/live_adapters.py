"""Keeps a served model's LoRA adapters equal to ADAPTERS_FILE and to the adapters' own files.

A new or changed adapter is published only after the engines have loaded it. Each request holds the
`ServedModel` that admitted it, so it finishes on the adapter that it started with.
"""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import msgspec

from llm_core.errors import LLMServiceError, ModelError, SettingError, TooManyRequestsError
from llm_core.model_files import model_directory
from llm_core.model_files.file_io import read_json
from llm_core.model_files.fingerprint import list_model_files, verify_fingerprint
from llm_runtime.engines.interface import AdapterRef
from llm_runtime.model.engine_supervisor import EngineSupervisor
from llm_runtime.model.sampling_defaults import load_sampling_defaults
from llm_runtime.model.served_model import ServedModel

log = logging.getLogger(__name__)

POLL_SECONDS = 2.0
_EMPTY_FILE_POLL_SECONDS = 0.1
_RETRY_SECONDS = 30.0


class _DirectoryState(NamedTuple):
    path: str
    file_stats: list[tuple[str, int, int, int]]


class _Attempt(NamedTuple):
    state: _DirectoryState
    retry_time: float | None  # None after a success


def read_adapters_file(path: str) -> dict[str, str | None]:
    """Return each adapter's directory, or None while it is being downloaded."""
    try:
        return msgspec.convert(read_json(Path(path)), dict[str, str | None])
    except (ModelError, msgspec.ValidationError) as error:
        raise SettingError(f"ADAPTERS_FILE must map names to directories: {error}") from None


async def wait_for_adapters_file(path: str) -> dict[str, str]:
    """Return the directories once the file is not empty, as it is until a pod has its list."""
    while await asyncio.to_thread(_is_empty_file, Path(path)):  # noqa: ASYNC110
        await asyncio.sleep(_EMPTY_FILE_POLL_SECONDS)
    paths = await asyncio.to_thread(read_adapters_file, path)
    return {name: directory for name, directory in paths.items() if directory is not None}


def _is_empty_file(path: Path) -> bool:
    with suppress(OSError):  # `read_adapters_file` reports the cause
        # In an empty directory, a pod's sidecar has yet to create the file.
        return path.stat().st_size == 0 if path.exists() else not any(path.parent.iterdir())
    return False


class AdapterWatcher:
    def __init__(
        self,
        model: ServedModel,
        path: str,
        engines: EngineSupervisor,
        publish: Callable[[ServedModel], None],
    ) -> None:
        self.model = model
        self._path = path
        self._engines = engines
        self._publish = publish
        self._startup_adapters = model.files.adapters
        self._previous_states: dict[str, _DirectoryState] | None = None
        self._planned_states: dict[str, _DirectoryState] = {}  # those that need no restart
        self._restart_time: float | None = None
        self._attempts: dict[str, _Attempt] = {}

    async def run(self) -> None:
        """Publish the model, at first and after each poll."""
        await self._load_startup_adapters()
        while True:
            await self.poll()
            self._publish(self.model)
            await asyncio.sleep(POLL_SECONDS)

    async def poll(self) -> None:
        try:
            names, states = await asyncio.to_thread(self._read_list)
        except SettingError as error:
            if self._previous_states is None:
                raise
            if self._previous_states:
                log.warning("Keeping the current adapters: %s", error)
            self._previous_states = {}
            return
        previous_states = states if self._previous_states is None else self._previous_states
        self._previous_states = states
        for name in self._attempts.keys() - states.keys():
            del self._attempts[name]
            await self._set_adapter(name, None)
        self._set_listed_names(names)
        # Files that changed since the previous poll may still be being copied.
        due_states = {
            name: state
            for name, state in states.items()
            if state == previous_states.get(name) and self._needs_attempt(name, state)
        }
        if due_states or states != self._planned_states or self._restart_time is not None:
            await self._apply_changes(states, due_states, is_settled=states == previous_states)

    async def _apply_changes(
        self,
        states: dict[str, _DirectoryState],
        due_states: dict[str, _DirectoryState],
        *,
        is_settled: bool,
    ) -> None:
        if await self._engines.needs_restart(_get_directories(states)):
            if self._restart_time is None:
                self._restart_time = time.monotonic() + await self._engines.read_restart_delay()
            if not is_settled or time.monotonic() < self._restart_time:
                return
            self._publish(self.model)
            if await self._engines.prepare_restart():
                await self._restart_engines(states)
                due_states = {}
        self._planned_states, self._restart_time = states, None
        for name, state in due_states.items():
            await self._attempt_load(name, state)

    async def _restart_engines(self, states: dict[str, _DirectoryState]) -> None:
        """The requests that arrive meanwhile wait, and then get the new adapters."""
        async with self._engines.restart(_get_directories(states)) as model:
            self.model = replace(
                model,
                created=self.model.created,
                listed_adapters=self.model.listed_adapters,
                removed_adapters=self.model.removed_adapters,
            )
            await self._load_startup_adapters()
            for name, state in states.items():
                await self._attempt_load(name, state)
            # The base model must not respond for an adapter that was listed meanwhile.
            with suppress(SettingError):
                names, _ = await asyncio.to_thread(self._read_list)
                self._set_listed_names(names)
            self._publish(self.model)

    def _set_listed_names(self, names: Collection[str]) -> None:
        known_names = self.model.listed_adapters | self.model.removed_adapters
        self.model = replace(
            self.model,
            listed_adapters=frozenset(names),
            removed_adapters=known_names.difference(names),
        )

    async def _load_startup_adapters(self) -> None:
        for adapter in self._startup_adapters.values():
            await self._engines.load_adapter(adapter)

    def _read_list(self) -> tuple[list[str], dict[str, _DirectoryState]]:
        """Return all listed names, and the state of each adapter that has a directory."""
        reserved_names = {"model", self.model.files.name, *self._startup_adapters}
        paths = read_adapters_file(self._path)
        if conflicts := paths.keys() & reserved_names:
            raise SettingError(f"ADAPTERS_FILE: the name {min(conflicts)} is taken; rename it")
        states = {
            name: _read_directory_state(path) for name, path in paths.items() if path is not None
        }
        return list(paths), states

    def _needs_attempt(self, name: str, state: _DirectoryState) -> bool:
        attempt = self._attempts.get(name)
        if attempt is None or attempt.state != state:
            return True
        return attempt.retry_time is not None and attempt.retry_time <= time.monotonic()

    async def _attempt_load(self, name: str, state: _DirectoryState) -> None:
        current = self.model.files.adapters.get(name)
        is_overwritten = current is not None and current.path == state.path
        try:
            if is_overwritten:  # if the base model is too, the adapter belongs to the next version
                await asyncio.to_thread(verify_fingerprint, os.environ)
            adapter = await asyncio.to_thread(_check_adapter, name, Path(state.path))
            await self._engines.validate_adapter(adapter)
            await self._engines.load_adapter(adapter)
            await self._set_adapter(name, adapter)
        except TooManyRequestsError:
            return  # the request queue is full, so the next poll tries again
        except LLMServiceError as error:
            self._attempts[name] = _Attempt(state, time.monotonic() + _RETRY_SECONDS)
            log.warning("Adapter %s was not updated: %s", name, error)
            # A failed copy over a working adapter keeps it. Another directory's must not serve.
            if not is_overwritten:
                await self._set_adapter(name, None, str(error))
        else:
            self._attempts[name] = _Attempt(state, None)

    async def _set_adapter(self, name: str, adapter: AdapterRef | None, error: str = "") -> None:
        model = self.model
        adapters, defaults = dict(model.files.adapters), dict(model.sampling_defaults)
        errors = dict(model.adapter_errors)
        for entries in (adapters, defaults, errors):
            entries.pop(name, None)
        if adapter:
            adapters[name] = adapter
            files = replace(model.files, adapters={name: adapter})
            defaults[name] = (await asyncio.to_thread(load_sampling_defaults, files))[name]
        if error:
            errors[name] = error
        self.model = replace(
            model,
            files=replace(model.files, adapters=adapters),
            sampling_defaults=defaults,
            adapter_errors=errors,
        )


def _get_directories(states: dict[str, _DirectoryState]) -> dict[str, str]:
    return {name: state.path for name, state in states.items()}


def _read_directory_state(path: str) -> _DirectoryState:
    directory, file_stats = Path(os.path.abspath(path)), []  # noqa: PTH100 (also normalizes)
    with suppress(OSError, ValueError):  # `_check_adapter` reports the cause
        for file in list_model_files(directory):
            stat = file.stat()
            file_stats.append((file.name, stat.st_size, stat.st_mtime_ns, stat.st_ino))
    return _DirectoryState(str(directory), file_stats)


def _check_adapter(name: str, directory: Path) -> AdapterRef:
    try:
        model_directory.check_adapter(directory)
        return AdapterRef.from_directory(name, directory)
    except (OSError, ValueError) as error:
        raise ModelError(f"{directory} cannot be read: {error}") from None
