import argparse
import multiprocessing
import tempfile
from pathlib import Path

from benchmarks.gpu.scenarios import BENCHMARKS
from benchmarks.gpu.synthetic_model import LLAMA_3_8B, write_model
from benchmarks.gpu.testbed import GpuTestbed
from benchmarks.results import HEADINGS, format_row
from llm_core.model_files.model_directory import CONFIG_FILE
from llm_runtime import hardware

_REQUIREMENTS = "Needs an idle GPU of 80 GiB or more, and 32 GiB in /dev/shm."


def main() -> None:
    parser = argparse.ArgumentParser("benchmarks.gpu", description=_REQUIREMENTS)
    parser.add_argument("names", nargs="*", help=f"default: all of {', '.join(BENCHMARKS)}")
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 5))
    parser.add_argument(
        "--model-directory",
        type=Path,
        default=Path(tempfile.gettempdir(), "llmservice-synthetic-8b"),
        help="where the generated model, 16 GB, is kept (default: %(default)s)",
    )
    args = parser.parse_args()
    if unknown := set(args.names) - set(BENCHMARKS):
        parser.error(f"there is no benchmark {unknown.pop()}; use {', '.join(BENCHMARKS)}")
    if not hardware.list_visible_gpus():
        parser.error("no NVIDIA GPU is visible")

    if not (args.model_directory / CONFIG_FILE).exists():
        # In a child process, so that this one holds no GPU memory.
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.apply(write_model, (args.model_directory, LLAMA_3_8B))
    testbed = GpuTestbed(args.model_directory, args.rounds)
    print(format_row(HEADINGS), format_row(["---"] * len(HEADINGS)), sep="\n")
    try:
        for name in args.names or BENCHMARKS:
            for result in BENCHMARKS[name](testbed):
                cells = [f"`{name}`", result.workload_name, *result.format_cells()]
                print(format_row(cells), flush=True)
    finally:
        testbed.stop_servers()


main()
