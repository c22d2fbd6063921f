"""The `input-sizes` benchmark: each interface at 1x and 10x input, to find superlinear costs."""

import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import requests
import yaml
from playwright.sync_api import sync_playwright

from benchmarks import workloads
from benchmarks.commands import CLI_PATH, EXAMPLE_MANIFEST, time_command
from benchmarks.load_generator import run_chats
from benchmarks.model_shapes import CONFIGS, write_model
from benchmarks.quality import create_symlinked_copy
from benchmarks.results import Samples
from benchmarks.servers import Contender, ServerProcess, build_own_contender
from llm_core.settings import Settings
from llm_runtime.model.model_files import find_model_files

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SCALES = (1, 10)
_CHARACTERS_PER_TOKEN = 5
_RENDER_SCRIPT = """async (words) => {
    const { MarkdownView } = await import("./playground/markdown/view.js");
    const [view, started] = [new MarkdownView(), performance.now()];
    document.body.append(view.element);
    for (const word of words) {
        view.appendText(word + (word.endsWith(".") ? "\\n\\n" : " "));
        view.render();
    }
    view.element.offsetHeight;
    return (performance.now() - started) / 1000;
}"""

_corpus = " ".join(workloads.get_manual_passages(2000))
_start_offsets = iter(range(0, len(_corpus), 1000))


def _get_unique_text(token_count: int) -> str:
    """Return text that starts at a new offset, so that it misses the prefix cache."""
    start = next(_start_offsets)
    return _corpus[start : start + token_count * _CHARACTERS_PER_TOKEN]


def _measure_row(work: str, seconds: Callable[[int], float], round_count: int = 3) -> str:
    figures = (Samples("", [seconds(scale) for _ in range(round_count)]) for scale in _SCALES)
    return f"| {work} | {' | '.join(map(str, figures))} |"


def _time_first_token(url: str, scale: int) -> float:
    chat = {
        "messages": [{"role": "user", "content": _get_unique_text(200 * scale)}],
        "max_tokens": 1,
    }
    return run_chats(url, [chat], stream_count=1).first_token_seconds[0]


def _time_tokenize(url: str, scale: int) -> float:
    body, start_time = {"prompt": _get_unique_text(500 * scale)}, time.perf_counter()
    requests.post(f"{url}/tokenize", json=body, timeout=60).raise_for_status()
    return time.perf_counter() - start_time


def _measure_runtime(model: Path) -> Iterator[str]:
    for engine in ("deepspeed", "vllm"):
        server = ServerProcess(build_own_contender(model, f"--engine={engine}"))
        try:
            with server.resume():
                yield _measure_row(
                    f"First token, 200 tokens, {engine}", partial(_time_first_token, server.url)
                )
                if engine == "vllm":
                    yield from _measure_gateway(server.url)
        finally:
            server.stop()


def _measure_gateway(url: str) -> Iterator[str]:
    gateway = ServerProcess(Contender("gateway", (CLI_PATH, "gateway", f"--backend=model={url}")))
    try:
        with gateway.resume(), sync_playwright() as playwright:
            page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
            page.goto(gateway.url)
            yield _measure_row(
                "The page draws 500 words, one by one",
                lambda scale: page.evaluate(
                    _RENDER_SCRIPT, _get_unique_text(1000 * scale).split()[: 500 * scale]
                ),
            )
        with gateway.resume():
            yield _measure_row(
                "First token, 200 tokens, gateway", partial(_time_first_token, gateway.url)
            )
            yield _measure_row(
                "`/tokenize`, 500 tokens, gateway", partial(_time_tokenize, gateway.url)
            )
    finally:
        gateway.stop()


def _measure_commands(model: Path, work_directory: Path) -> Iterator[str]:
    def time_render(scale: int) -> float:
        service = yaml.safe_load(EXAMPLE_MANIFEST.read_text())
        copies = (service | {"metadata": {"name": f"s{n}"}} for n in range(10 * scale))
        (work_directory / "services.yaml").write_text(yaml.safe_dump_all(copies))
        return time_command([CLI_PATH, "render", str(work_directory / "services.yaml")])

    def time_inspect(scale: int) -> float:
        return time_command([CLI_PATH, "inspect", str(shapes[scale]), "--gpu=H200"])

    def time_quantize(scale: int) -> float:
        (work_directory / "text").write_text(_get_unique_text(1000 * scale))
        with create_symlinked_copy(model) as copy:
            return time_command(
                [CLI_PATH, "quantize", str(copy), f"--calibration={work_directory}/text"]
            )

    names = zip(_SCALES, ("Llama-2-7B", "Llama-2-70B"), strict=True)
    shapes = {scale: write_model(work_directory / name, CONFIGS[name]) for scale, name in names}
    yield _measure_row("`time_render`, 10 services", time_render)
    yield _measure_row("`time_inspect`, which is preflight's check, 7B", time_inspect)
    yield _measure_row("`time_quantize`, 1,000 tokens of calibration", time_quantize, round_count=1)


def main() -> None:
    model = find_model_files(Settings(model_path=_MODEL), download=True).base_directory
    print("| work | seconds | at ten times the size |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as work_directory:
        for rows in (_measure_runtime(model), _measure_commands(model, Path(work_directory))):
            for row in rows:
                print(row, flush=True)


if __name__ == "__main__":
    main()
