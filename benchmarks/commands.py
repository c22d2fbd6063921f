"""The `commands` benchmark: wall time of the CLI commands that need no cluster."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.model_shapes import CONFIGS, write_model
from benchmarks.results import Samples

TARGET_SECONDS = 1

EXAMPLE_MANIFEST = Path(__file__).parents[1] / "examples/gpu.yaml"
CLI_PATH = str(Path(sys.executable).with_name("llmservice"))


def measure_commands(round_count: int) -> list[Samples]:
    with tempfile.TemporaryDirectory() as temporary_directory:
        model = str(write_model(Path(temporary_directory, "model"), CONFIGS["Llama-3.1-70B"]))
        # Each command with its expected exit code.
        commands = {
            "Python alone": ([sys.executable, "-c", "pass"], 0),
            "llmservice --help": ([CLI_PATH, "--help"], 0),
            "llmservice render": ([CLI_PATH, "render", str(EXAMPLE_MANIFEST)], 0),
            "llmservice inspect, 70B": ([CLI_PATH, "inspect", model, "--gpu=H100"], 0),
            "llmservice inspect, 70B, with recommendations": (
                [CLI_PATH, "inspect", model, "--gpu=A10", "--count=1"],
                1,
            ),
        }
        seconds = [
            [time_command(*each) for each in commands.values()] for _ in range(1 + round_count)
        ]
    by_command = zip(*seconds[1:], strict=True)  # the first round compiles the modules
    return [Samples(*each) for each in zip(commands, by_command, strict=True)]


def time_command(command: list[str], expected_exit_code: int = 0) -> float:
    start = time.perf_counter()
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != expected_exit_code or "Traceback" in result.stderr:
        sys.exit(f"{' '.join(command)} failed:\n{result.stderr}")
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    baseline, *commands = measure_commands(parser.parse_args().rounds)
    print(f"| command | seconds | under {TARGET_SECONDS} s |\n|---|---|---|")
    print(f"| {baseline.name} | {baseline} | |")
    for samples in commands:
        is_met = statistics.median(samples.values) < TARGET_SECONDS
        print(f"| {samples.name} | {samples} | {'met' if is_met else 'missed'} |")


if __name__ == "__main__":
    main()
