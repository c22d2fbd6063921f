"""Imports an engine once, then forks a runtime for each request on standard input, a socket.

Imports are most of the CPU time that a runtime with a small model takes to start. A forked runtime
runs the same entry points as an executed one, and has the same process tree and exit statuses.
"""

import asyncio
import atexit
import contextlib
import gc
import importlib
import os
import runpy
import signal
import socket
import subprocess
import sys
import threading
import traceback
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

from llm_runtime.engines import import_engine_package

# vLLM's ranks are not among these: a spawned rank must prepare itself, which tests should cover.
_FORKED_MODULES = {
    "llm_cli.local_server",
    "llm_runtime.engines.deepspeed.follower",
    "llm_runtime.engines.process",
}
_SERVER_MODULES = ["llm_runtime.api.app", "llm_runtime.model.manager"]


class ForkingPopen(subprocess.Popen):
    """Runs `python -P -m MODULE` in the forked child, without exec, for `_FORKED_MODULES`."""

    def __init__(self, args, *other_args, **options):
        match args:
            case [sys.executable, "-P", "-m", module, *arguments] if _can_fork(module):
                environment = dict(options.get("env") or os.environ)
                options["preexec_fn"] = partial(_run_module, module, arguments, environment)
        super().__init__(args, *other_args, **options)


def _can_fork(module):
    """Return False once the process is serving, since its other threads may hold locks."""
    is_serving = asyncio._get_running_loop() is not None
    is_main_thread = threading.current_thread() is threading.main_thread()
    return module in _FORKED_MODULES and is_main_thread and not is_serving


def _run_module(module, arguments, environment):
    """Run `module` as the interpreter would. `Popen` has set up the streams and process group."""
    exit_status = 1
    try:
        _reset_process_state(environment)
        sys.argv[1:] = arguments
        runpy.run_module(module, run_name="__main__", alter_sys=True)
        exit_status = 0
    except SystemExit as error:
        if isinstance(error.code, str):
            print(error.code, file=sys.stderr)
        else:
            exit_status = error.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        threading._shutdown()  # a thread that would block a real exit blocks this one too
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(exit_status)


def _reset_process_state(environment):
    """Discard what exec would."""
    null_descriptor = os.open(os.devnull, os.O_RDWR)
    for descriptor in [int(path.name) for path in Path("/proc/self/fd").iterdir()]:
        # Redirected instead of closed, since the parent's file objects still hold the numbers.
        with contextlib.suppress(OSError):
            if not os.get_inheritable(descriptor) and descriptor != null_descriptor:
                os.dup2(null_descriptor, descriptor, inheritable=False)
    os.close(null_descriptor)
    os.environ.clear()
    os.environ.update(environment)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)
    threading.stack_size(0)
    atexit._clear()
    sys.modules["torch"].seed()
    sys.modules["numpy"].random.seed()


def preload_modules(engine):
    """Import `engine` and the API server. Return the environment variables that this has set."""
    original_environment = dict(os.environ)
    gc.disable()
    import_engine_package(engine).import_engine()
    for name in _SERVER_MODULES:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    return dict(os.environ.items() - original_environment.items())


def serve_requests(engine):
    default_environment = preload_modules(engine)
    subprocess.Popen = ForkingPopen
    connection, client_socket = Connection(os.dup(0)), socket.socket(fileno=os.dup(0))
    processes = {}
    while True:
        match connection.recv():
            case {"poll": pid}:
                connection.send(processes[pid].poll())
            case {"spawn": options}:
                _, (stdin, log), _, _ = socket.recv_fds(client_socket, 1, 2)
                os.set_inheritable(stdin, False)
                os.set_inheritable(log, False)
                options["env"] = default_environment | options["env"]
                process = ForkingPopen(
                    **options, stdin=stdin, stdout=log, stderr=log, process_group=0
                )
                os.close(stdin)
                os.close(log)
                processes[process.pid] = process
                connection.send(process.pid)


if __name__ == "__main__":
    with contextlib.suppress(EOFError):  # the test process was killed
        serve_requests(sys.argv[1])
