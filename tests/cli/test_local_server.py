import subprocess
import sys

import psutil

from tests.support.servers import has_exited, wait_until

PARENT_PROGRAM = """
import sys
from llm_cli.local_server import LocalServer

with LocalServer(["--model-path", sys.argv[1]]) as server:
    print(server.url, flush=True)
    input()
"""


def test_server_and_engine_exit_when_parent_is_killed(smollm):
    command = [sys.executable, "-c", PARENT_PROGRAM, smollm]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline().startswith(b"http://127.0.0.1:")
        descendants = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
    assert len(descendants) >= 2
    wait_until(lambda: all(map(has_exited, descendants)))
