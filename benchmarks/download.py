"""The `download` benchmark: the download container against one HTTP stream, over a slow link.

It runs in its own network namespace, where a TUN device delays each packet. TCP is the kernel's,
with its default buffer sizes. The baseline neither verifies the file nor starts an interpreter.
"""

import argparse
import fcntl
import os
import queue
import shutil
import struct
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from pathlib import Path

from benchmarks.results import HEADINGS, BenchmarkResult, Samples, format_row, order_for_round
from e2e.pods.fake_hub import COMMIT, FakeHub
from llm_core.units import MIB

TARGET_SPEEDUP = 2

_DEVICE, _LOCAL_ADDRESS, _REMOTE_ADDRESS = "delay0", "192.0.2.1", "192.0.2.2"
_MTU = 65_000  # so that Python can forward a few hundred MB/s
_TUNSETIFF, _IFF_TUN_WITHOUT_HEADER = 0x400454CA, 0x1001
_REPOSITORY, _FILE_NAME = "team/model", "model.safetensors"


def start_delay_link(one_way_seconds: float) -> None:
    """Make _REMOTE_ADDRESS reach this namespace's own servers, with a delay in each direction."""
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH", _DEVICE.encode(), _IFF_TUN_WITHOUT_HEADER))
    for command in (
        f"address add {_LOCAL_ADDRESS}/24 dev {_DEVICE}",
        f"link set {_DEVICE} up mtu {_MTU} txqueuelen 10000",
    ):
        subprocess.run(["ip", *command.split()], check=True)
    packets = queue.SimpleQueue[tuple[float, bytes]]()

    def receive_packets() -> None:
        while packet := os.read(device, _MTU):
            packets.put((time.monotonic() + one_way_seconds, packet))

    def deliver_packets() -> None:
        while True:
            due_time, packet = packets.get()
            if (remaining_seconds := due_time - time.monotonic()) > 0:
                time.sleep(remaining_seconds)
            if packet[0] >> 4 == 4:  # swapping the IPv4 addresses keeps the checksums valid
                os.writev(device, [packet[:12], packet[16:20], packet[12:16], packet[20:]])

    for target in (receive_packets, deliver_packets):
        threading.Thread(target=target, daemon=True).start()


def copy_single_stream(endpoint: str, output_directory: Path) -> None:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with (
        opener.open(f"{endpoint}/{_REPOSITORY}/resolve/{COMMIT}/{_FILE_NAME}") as response,
        (output_directory / _FILE_NAME).open("wb") as file,
    ):
        shutil.copyfileobj(response, file, MIB)


def run_download_container(endpoint: str, output_directory: Path) -> None:
    arguments = [_REPOSITORY, str(output_directory), "--folder="]
    environ = {"HF_ENDPOINT": endpoint, "PYTHONPATH": os.environ.get("PYTHONPATH", "")}
    subprocess.run(
        [sys.executable, "-m", "llm_operator.download", *arguments], env=environ, check=True
    )


def measure_download(size_mib: int, rtt_ms: int, round_count: int) -> BenchmarkResult:
    os.unshare(os.CLONE_NEWNET)
    start_delay_link(rtt_ms / 2000)
    speeds = {run_download_container: list[float](), copy_single_stream: list[float]()}
    with tempfile.TemporaryDirectory() as source, FakeHub(("", 0), Path(source)) as hub:
        Path(source, _FILE_NAME).write_bytes(os.urandom(MIB) * size_mib)
        _ = hub.tree  # hashes the file before any timing
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        for round_index in range(round_count):
            for download in order_for_round(speeds, round_index):
                with tempfile.TemporaryDirectory() as output_directory:
                    start_time = time.monotonic()
                    download(f"http://{_REMOTE_ADDRESS}:{hub.server_port}", Path(output_directory))
                    speeds[download].append(size_mib / (time.monotonic() - start_time))
        hub.shutdown()
    return BenchmarkResult(
        f"one {size_mib} MiB file, {rtt_ms} ms round trip",
        "MiB/s",
        Samples("llmservice", speeds[run_download_container]),
        Samples("one stream", speeds[copy_single_stream]),
        TARGET_SPEEDUP,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size-mib", type=int, default=384)
    parser.add_argument("--rtt-ms", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    result = measure_download(options.size_mib, options.rtt_ms, options.rounds)
    cells = ["download", result.workload_name, *result.format_cells()]
    print(*map(format_row, [HEADINGS, ["---"] * len(HEADINGS), cells]), sep="\n")
    sys.exit(not result.is_met)


if __name__ == "__main__":
    main()
