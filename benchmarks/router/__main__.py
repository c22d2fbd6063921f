import argparse
import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path

from benchmarks.results import BenchmarkResult, format_row
from benchmarks.router import scenarios
from benchmarks.router.cost_model import fit_step_costs
from benchmarks.router.simulated_engine import StepCosts
from benchmarks.router.traffic import TRAFFIC_PATTERNS
from llm_core.settings import Settings
from llm_runtime.model.model_files import find_model_files

_COSTS_PATH = Path(__file__).with_name("costs.json")
_PARTS = ["fit", "simulated", "real", "overhead", "logging"]


def main() -> None:
    parser = argparse.ArgumentParser(
        "benchmarks.router", description="`real`, `overhead` and `logging` need an idle machine."
    )
    parser.add_argument(
        "parts", nargs="+", choices=_PARTS, help=f"`fit_step_costs` rewrites {_COSTS_PATH.name}"
    )
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 10))
    parser.add_argument("--replicas", type=int, nargs="+", default=[8, 64], help="simulated ones")
    parser.add_argument(
        "--traffic", nargs="+", choices=TRAFFIC_PATTERNS, default=list(TRAFFIC_PATTERNS)
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    for result in _run_scenarios(args):
        print(format_row([result.workload_name, *result.format_cells()]), flush=True)


def _run_scenarios(args: argparse.Namespace) -> Iterator[BenchmarkResult]:
    def download_model() -> Path:
        return find_model_files(Settings(model_path=args.model), download=True).base_directory

    if "fit" in args.parts:
        fitted = {
            name: round(cost, 5)
            for name, cost in dataclasses.asdict(fit_step_costs(download_model())).items()
        }
        _COSTS_PATH.write_text(json.dumps(fitted) + "\n")
    if "simulated" in args.parts:
        costs = StepCosts(**json.loads(_COSTS_PATH.read_text()))
        for replicas in args.replicas:
            for name in args.traffic:
                yield from scenarios.measure_simulated_replicas(
                    TRAFFIC_PATTERNS[name], replicas, costs, args.rounds
                )
    if "real" in args.parts:
        yield from scenarios.measure_real_replicas(download_model(), args.rounds)
    if "overhead" in args.parts:
        yield from scenarios.measure_router_overhead(args.rounds)
    if "logging" in args.parts:
        yield scenarios.measure_logging_overhead(args.rounds)


main()
