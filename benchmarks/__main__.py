import argparse
from pathlib import Path

from benchmarks.results import HEADINGS, format_row, report_progress
from benchmarks.scenarios import SCENARIOS
from benchmarks.servers import STOCK_VARIANTS
from benchmarks.testbed import Testbed
from llm_core.settings import Settings
from llm_runtime.model.model_files import find_model_files

_MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]


def main() -> None:
    parser = argparse.ArgumentParser("benchmarks", description="Run on an otherwise idle machine.")
    parser.add_argument("names", nargs="*", choices=SCENARIOS, help="default: all")
    parser.add_argument("--model", action="append", help="a directory or hub id; may repeat")
    parser.add_argument("--stock", action="append", choices=STOCK_VARIANTS, help="variants to try")
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 5))
    parser.add_argument("--tuning", action="store_true", help="use the tuning split of the prompts")
    args = parser.parse_args()

    rows: dict[str, list[str]] = {name: [] for name in args.names or SCENARIOS}
    for model_index, model in enumerate(args.model or _MODELS):
        names = [name for name in rows if SCENARIOS[name].runs_on_every_model or model_index == 0]
        model_directory = find_model_files(Settings(model_path=model), download=True).base_directory
        testbed = Testbed(model_directory, round_count=args.rounds, is_tuning=args.tuning)
        try:
            workloads = dict.fromkeys(w for name in names for w in SCENARIOS[name].stock_workloads)
            testbed.select_stock_variants(list(workloads), args.stock or list(STOCK_VARIANTS))
            for name in names:
                for result in SCENARIOS[name].measure(testbed):
                    workload = f"{result.workload_name}, {Path(model).name}"
                    rows[name].append(format_row([f"`{name}`", workload, *result.format_cells()]))
                    report_progress(rows[name][-1])
        finally:
            testbed.stop_all_servers()

    print(format_row(HEADINGS), format_row(["---"] * len(HEADINGS)), sep="\n")
    for scenario_rows in rows.values():
        print(*scenario_rows, sep="\n")


main()
