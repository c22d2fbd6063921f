import os
import pty
import select
import subprocess
import sys
from pathlib import Path

from tests.support.servers import wait_until

CHAT_COMMAND = [str(Path(sys.executable).with_name("llmservice")), "chat", "--temperature", "0"]


def run_chat(*args, stdin):
    return subprocess.run(
        [*CHAT_COMMAND, *args], input=stdin, capture_output=True, text=True, timeout=300
    )


def test_chat_keeps_history_until_cleared(runtime):
    args = [
        "--server",
        f"{runtime.url}/v1",
        "--system",
        "Be brief.",
        "--max-tokens",
        "4",
        "--debug",
    ]
    result = run_chat(*args, "--top_p", "0.9", stdin="One?\nTwo?\n/clear\nThree?\n")
    first, second, third = result.stderr.splitlines()
    assert r"system\nBe brief.<|im_end|>\n<|im_start|>user\nOne?" in first
    assert "One?" in second
    assert result.stdout.splitlines()[0] in second
    assert "Be brief." in third
    assert "One?" not in third


def test_chat_loads_local_model(smollm):
    result = run_chat("--model", str(smollm), stdin="What is the capital of France?\n")
    assert "Paris" in result.stdout


def test_chat_prints_one_line_errors(runtime):
    assert "does not exist" in run_chat("--model-path", "/no/such/model", stdin="").stderr
    rejected = run_chat("--server", runtime.url, stdin="Hi " * 9000 + "\n")
    assert rejected.returncode == 1
    [line] = rejected.stderr.splitlines()
    assert line.startswith("error: ")
    assert "maximum context length is 8192 tokens" in line


def test_chat_cancels_response_on_ctrl_c_and_recalls_line_on_up_arrow(runtime):
    controller_fd, terminal_fd = pty.openpty()
    # A run in the background has SIGINT ignored, and its children would inherit that.
    terminal_wrapper = ["env", "--default-signal=INT", "setsid", "--ctty", "--wait"]
    command = [*terminal_wrapper, *CHAT_COMMAND, "--server", runtime.url, "--debug"]
    process = subprocess.Popen(command, stdin=terminal_fd, stdout=terminal_fd, stderr=terminal_fd)
    screen = bytearray()

    def has_output(text, count=1):
        while select.select([controller_fd], [], [], 0)[0]:
            screen.extend(os.read(controller_fd, 4096))
        return screen.count(text) >= count

    try:
        cancelled_count = runtime.get_metric("requests_total", status="499")
        for turn, keys in enumerate([b"Write a very long story.\r", b"\x1b[A\r"], 1):
            wait_until(lambda turn=turn: has_output(b"\n> ", turn))
            os.write(controller_fd, keys)
            wait_until(lambda: runtime.get_metric("requests_running"))
            os.write(controller_fd, b"\x03")
            wait_until(
                lambda turn=turn: (
                    runtime.get_metric("requests_total", status="499") == cancelled_count + turn
                )
            )
        wait_until(lambda: has_output(b"\n> ", 3))
        assert has_output(rb"user\nWrite a very long story.", 2)
        os.write(controller_fd, b"\x04")
        assert process.wait(30) == 0
    finally:
        process.kill()
        os.close(controller_fd)
        os.close(terminal_fd)
