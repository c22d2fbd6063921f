"""Background processes that outlive the command that starts them."""

import socket
import subprocess
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.support.paths import REPOSITORY_ROOT
from tests.support.shell import CommandArg, wait_for


@dataclass(frozen=True)
class DaemonManager:
    """Starts and stops daemons. Each has a log file and a PID file in `directory`."""

    directory: Path

    def start(
        self,
        name: str,
        *command: CommandArg,
        cwd: Path = REPOSITORY_ROOT,
        stdin: socket.socket | None = None,
    ) -> int:
        self.directory.mkdir(parents=True, exist_ok=True)
        with self.get_log_path(name).open("ab") as log:
            process = subprocess.Popen(
                command,
                stdin=stdin.fileno() if stdin else subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=cwd,
                start_new_session=True,
            )
        (self.directory / f"{name}.pid").write_text(_get_process_identity(process.pid))
        return process.pid

    def get_log_path(self, name: str) -> Path:
        return self.directory / f"{name}.log"

    def get_pid(self, name: str) -> int | None:
        """Return the daemon's PID, or None if it has exited or the PID was reused."""
        try:
            identity = (self.directory / f"{name}.pid").read_text()
            pid = int(identity.split()[0])
            return pid if _get_process_identity(pid) == identity and not _has_exited(pid) else None
        except (OSError, psutil.Error):
            return None

    def are_all_running(self) -> bool:
        return bool(self._list_names()) and all(map(self.get_pid, self._list_names()))

    def stop(self, name: str) -> None:
        if pid := self.get_pid(name):
            psutil.Process(pid).kill()
            wait_for(f"{name} to exit", lambda: not self.get_pid(name))

    def stop_all(self) -> None:
        for name in self._list_names():
            self.stop(name)

    def _list_names(self) -> list[str]:
        return [pid_file.stem for pid_file in self.directory.glob("*.pid")]


def _has_exited(pid: int) -> bool:
    """Check for exit. A zombie's remaining threads may still hold its ports and files."""
    process = psutil.Process(pid)
    return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1


def _get_process_identity(pid: int) -> str:
    """Return the PID, start tick and boot ID, which stay unique despite PID reuse.

    Unlike a start time, they are unaffected by clock changes.
    """
    start_ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19]
    return f"{pid} {start_ticks} {Path('/proc/sys/kernel/random/boot_id').read_text().strip()}"
