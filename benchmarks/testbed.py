"""Starts the contenders' servers for one model and measures them in alternating rounds."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from benchmarks.load_generator import ChatBody, run_chats
from benchmarks.results import Samples, order_for_round, report_progress
from benchmarks.servers import Contender, ServerProcess, build_stock_contender
from benchmarks.workloads import Workload

_WARM_UP_CHATS = [
    {"messages": [{"role": "user", "content": "Count: one, two, one, two, one"}], "max_tokens": 8}
    | {"temperature": temperature}
    for temperature in (0, 0.7)
]


MeasureFunction = Callable[[ServerProcess, Workload, list[ChatBody]], float]


def _measure_workload(server: ServerProcess, workload: Workload, chats: list[ChatBody]) -> float:
    return workload.compute_metric(run_chats(server.url, chats, workload.stream_count))


class Testbed:
    def __init__(self, model_directory: Path, *, round_count: int, is_tuning: bool) -> None:
        self.model_directory = model_directory
        self.round_count = round_count
        self.is_tuning = is_tuning
        self._servers: dict[Contender, ServerProcess] = {}
        self._remaining_batches: dict[Workload, Iterator[list[ChatBody]]] = {}
        self._fastest_stock: dict[Workload, Contender] = {}

    def select_stock_variants(self, workloads: Sequence[Workload], variants: Sequence[str]) -> None:
        """Select the fastest stock variant for each workload, using the unmeasured prompts."""
        best_speeds: dict[Workload, float] = {}
        for variant in variants if workloads else ():
            contender = build_stock_contender(self.model_directory, variant)
            for workload in workloads:
                if len(variants) == 1:
                    self._fastest_stock[workload] = contender
                    continue
                chats = next(workload.generate_batches(is_tuning=not self.is_tuning))[
                    : max(2, workload.stream_count)
                ]
                value = self._measure_once(contender, workload, chats, _measure_workload)
                speed = 1 / value if workload.measures_first_token else value
                if speed > best_speeds.get(workload, 0):
                    best_speeds[workload], self._fastest_stock[workload] = speed, contender
            self.stop_all_servers(keep=list(self._fastest_stock.values()))

    def get_fastest_stock(self, workload: Workload) -> Contender:
        return self._fastest_stock[workload]

    def measure_contenders(
        self,
        workload: Workload,
        *contenders: Contender,
        measure: MeasureFunction = _measure_workload,
    ) -> list[Samples]:
        values: dict[Contender, list[float]] = {contender: [] for contender in contenders}
        batches = self._remaining_batches.setdefault(
            workload, workload.generate_batches(is_tuning=self.is_tuning)
        )
        for round_index in range(self.round_count):
            chats = next(batches)
            for contender in order_for_round(contenders, round_index):
                values[contender].append(self._measure_once(contender, workload, chats, measure))
        return [Samples(contender.name, values[contender]) for contender in contenders]

    def start_server(self, contender: Contender, send_first_request: Callable[[str], None]) -> None:
        """Start a server that needs other first requests than one chat."""
        self._servers[contender] = server = ServerProcess(contender, send_first_request)
        with server.resume():
            run_chats(server.url, _WARM_UP_CHATS, stream_count=1)

    def stop_servers(self, *contenders: Contender) -> None:
        for contender in contenders:
            if server := self._servers.pop(contender, None):
                server.stop()

    def stop_all_servers(self, keep: Sequence[Contender] = ()) -> None:
        self.stop_servers(*(contender for contender in self._servers if contender not in keep))

    def _measure_once(
        self,
        contender: Contender,
        workload: Workload,
        chats: list[ChatBody],
        measure: MeasureFunction,
    ) -> float:
        is_new = contender not in self._servers
        if is_new:
            self._servers[contender] = ServerProcess(contender)
        server = self._servers[contender]
        with server.resume():
            if is_new:
                run_chats(server.url, _WARM_UP_CHATS, stream_count=1)
            value = measure(server, workload, chats)
        report_progress(f"{workload.name}: {contender.name}: {value:.3g}")
        return value
