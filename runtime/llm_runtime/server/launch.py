"""Starts the runtime. Cheap validation runs before any slow import or engine process."""

import contextlib
import os
import socket
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from llm_core.http.api_keys import ApiKeyStore
from llm_core.http.listener import open_listener
from llm_core.logs import configure_logging
from llm_core.model_files import model_directory
from llm_core.model_files.file_record import load_file_record
from llm_core.model_files.fingerprint import verify_fingerprint
from llm_core.settings import Settings
from llm_core.sizing.quantization import CheckpointInfo, may_load_smoothquant
from llm_runtime import hardware
from llm_runtime.distributed.leader import LeaderWorker
from llm_runtime.distributed.rendezvous import get_group_secret
from llm_runtime.engines import import_engine_package
from llm_runtime.engines.worker import EngineWorker, assign_devices
from llm_runtime.engines.worker_supply import WorkerSupply
from llm_runtime.model.model_files import ModelFiles, find_local_model_files

if TYPE_CHECKING:
    from llm_runtime.model.provider import ModelProvider
    from llm_runtime.server.lifecycle import BackgroundTask


def launch_runtime(settings: Settings) -> None:
    """Start the engine processes and serve until shutdown, as the API server or as a follower."""
    configure_logging()
    load_file_record(os.environ)
    verify_fingerprint(os.environ)  # first, so that a partial copy is reported as a change
    engine = import_engine_package(settings.engine)
    engine.validate_settings(settings)
    if settings.num_nodes > 1:
        get_group_secret(settings)  # fails before any process starts
    # A model from the Hub is validated by the engine process, after the download.
    files = None
    if settings.model_repository:
        model_directory.list_file_names(Path(settings.model_repository).expanduser())
    elif files := find_local_model_files(settings):
        engine.validate_model(settings, CheckpointInfo.from_directory(files.base_directory))
    if template := (files.settings if files else settings).conv_template:
        from llm_runtime.prompts.prompt_builder import validate_template_name

        validate_template_name(template)
    keys_directory = Path(settings.api_keys_dir) if settings.api_keys_dir else None
    keys = ApiKeyStore([key.get_secret_value() for key in settings.api_keys], keys_directory)
    gpus = hardware.list_visible_gpus()
    assignment = assign_devices(settings, gpus, hardware.get_cpu_count())

    with contextlib.ExitStack() as exit_stack:
        ports = {"LISTEN_PORT": settings.port, "PUBLIC_PORT": settings.public_port}
        listeners = [
            exit_stack.enter_context(
                open_listener(settings.host, port, f"LISTEN_HOST or {variable}")
            )
            for variable, port in ports.items()
            if port is not None
        ]
        if settings.model_repository:
            supply = _start_supply(settings, assignment.environments[0], exit_stack)
            _serve_repository(
                settings, keys, supply, gpus, assignment.tensor_parallel_size, listeners
            )
            return
        supplies: list[WorkerSupply] = []
        workers: list[EngineWorker] = []
        for environment in assignment.environments:
            if settings.num_nodes == 1:
                supplies.append(_start_supply(settings, environment, exit_stack))
                workers.append(supplies[-1].take_worker())
            else:
                workers.append(_start_group_worker(settings, environment, exit_stack))
                exit_stack.callback(workers[-1].stop)
        if files:
            _prefetch_weights(files)

        if settings.node_rank:
            _run_follower(settings, files, workers[0], listeners)
        else:
            _serve_model(
                settings, files, keys, workers, supplies, assignment.tensor_parallel_size, listeners
            )


def _prefetch_weights(files: ModelFiles) -> None:
    from llm_runtime.weight_loading.prefetch import start_prefetch  # needs the runtime extra

    smoothquant_path = files.base_directory / model_directory.SMOOTHQUANT_FILE
    if may_load_smoothquant(files.settings.quantization) and smoothquant_path.exists():
        start_prefetch([smoothquant_path])
    else:
        start_prefetch(model_directory.list_weight_files(files.base_directory))


def _start_supply(
    settings: Settings, environment: dict[str, str], exit_stack: contextlib.ExitStack
) -> WorkerSupply:
    supply = WorkerSupply(settings.engine, environment)
    exit_stack.callback(supply.stop_workers)
    return supply


def _start_group_worker(
    settings: Settings, environment: dict[str, str], exit_stack: contextlib.ExitStack
) -> EngineWorker:
    if settings.node_rank:
        return EngineWorker(settings.engine, environment)
    rendezvous_listener = exit_stack.enter_context(
        open_listener(settings.host, settings.leader_port, "LEADER_PORT")
    )
    return LeaderWorker(settings, environment, rendezvous_listener)


def _serve_model(
    settings: Settings,
    files: ModelFiles | None,
    keys: ApiKeyStore,
    workers: list[EngineWorker],
    supplies: list[WorkerSupply],
    tensor_parallel_size: int,
    listeners: list[socket.socket],
) -> None:
    # Imported late, so that these imports run in parallel with the engine process's.
    from llm_runtime.model.manager import ModelManager

    manager = ModelManager(settings, files, keys, workers, tensor_parallel_size, supplies)
    background_tasks: list[BackgroundTask] = []
    if isinstance(leader := workers[0], LeaderWorker):
        background_tasks.append(partial(leader.drain_when_rank_leaves, manager.drain))
    _run_api_server(manager, listeners, *background_tasks)


def _serve_repository(
    settings: Settings,
    keys: ApiKeyStore,
    workers: WorkerSupply,
    gpus: list[str],
    tensor_parallel_size: int,
    listeners: list[socket.socket],
) -> None:
    from llm_runtime.repository.device_memory import DeviceMemory
    from llm_runtime.repository.manager import RepositoryManager

    memory = DeviceMemory.detect(settings, gpus, tensor_parallel_size)
    _run_api_server(RepositoryManager(settings, keys, memory, workers), listeners)


def _run_api_server(
    manager: "ModelProvider", listeners: list[socket.socket], *background_tasks: "BackgroundTask"
) -> None:
    from llm_core.http.cors import add_cors
    from llm_core.telemetry.middleware import add_telemetry
    from llm_runtime.api.app import create_app
    from llm_runtime.server.lifecycle import run_server

    app = add_cors(create_app(manager), manager.settings.allowed_origins)
    with add_telemetry(app, "llmservice-runtime") as root_app:
        run_server(manager, root_app, listeners, manager.keys.watch_directory, *background_tasks)


def _run_follower(
    settings: Settings,
    files: ModelFiles | None,
    worker: EngineWorker,
    listeners: list[socket.socket],
) -> None:
    from llm_runtime.distributed.follower import FollowerNode
    from llm_runtime.server.lifecycle import run_server

    follower = FollowerNode(settings, files, worker)
    run_server(follower, follower.create_app(), listeners)
