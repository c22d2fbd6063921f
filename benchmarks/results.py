"""Benchmark samples, and their comparison with a baseline and a target."""

import statistics
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

HEADINGS = ["benchmark", "workload", "unit", "llmservice", "baseline", "times better", "target"]


@dataclass(frozen=True)
class Samples:
    name: str
    values: Sequence[float]  # one for each round

    def __str__(self) -> str:
        median = _format_number(statistics.median(self.values))
        if len(self.values) == 1:
            return median
        return f"{median} ({_format_number(min(self.values))}–{_format_number(max(self.values))})"


@dataclass(frozen=True)
class BenchmarkResult:
    workload_name: str
    unit: str
    ours: Samples
    baseline: Samples
    target: float
    is_lower_better: bool = False

    @property
    def ratios(self) -> Samples:
        """The speedup in each round. Pairing by round cancels drift in the machine's speed."""
        pairs = zip(self.ours.values, self.baseline.values, strict=True)
        return Samples("", [b / a if self.is_lower_better else a / b for a, b in pairs])

    @property
    def is_met(self) -> bool:
        return statistics.median(self.ratios.values) >= self.target

    def format_cells(self) -> list[str]:
        """Return the unit, both sides' samples, their ratio, and whether the target is met."""
        baseline = f"{self.baseline.name}: {self.baseline}"
        verdict = f"{self.target:.3g}, {'met' if self.is_met else '**missed**'}"
        return [self.unit, str(self.ours), baseline, str(self.ratios), verdict]


def order_for_round[T](contenders: Iterable[T], round_index: int) -> list[T]:
    """Reverse the order in every other round, so that drift favours no contender."""
    return list(contenders)[:: -1 if round_index % 2 else 1]


def format_row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 999.5 else f"{value:.3g}"


def report_progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
