"""Runs several models through a real engine, in forks of one process that has imported it.

Starting a server for each model would spend nearly all of its time on that import.
"""

import gc
import importlib
import json
import multiprocessing
import os
import subprocess
import sys
import traceback
from itertools import product
from pathlib import Path

from llm_core.settings import read_settings
from llm_runtime.engines import import_engine_package
from llm_runtime.engines.interface import AdapterRef, EngineConfig, EngineRequest, SamplingOptions

COMPLETION_LENGTH = 8
_PRELOADED_MODULES = {
    "vllm": [
        f"llm_runtime.engines.vllm.{name}"
        for name in ("cpu.worker", "mapped_families.model", "mapped_families.loaders")
    ],
    "deepspeed": [f"transformers.models.{name}.modeling_{name}" for name in ("llama", "qwen2")],
}


def run_jobs(engine, jobs, work_directory):
    """Run `jobs`. Each has `directory` and `prompts`, and optionally `settings` and `adapter`."""
    (work_directory / "jobs.json").write_text(json.dumps(jobs, default=str))
    command = [sys.executable, "-m", __name__, engine, work_directory]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    subprocess.run(command, check=True, cwd=Path(__file__).parents[3], env=environment)
    return json.loads((work_directory / "results.json").read_text())


def _run_job(job):
    variables = {"ENGINE": sys.argv[1], "DTYPE": "float32"} | job.get("settings", {})
    settings = read_settings([], variables).model_dump(mode="json", exclude={"api_keys"})
    adapters = {"tuned": job["adapter"]} if "adapter" in job else {}
    try:
        engine = load_engine(
            EngineConfig(settings, job["directory"], job["directory"], "", adapters, 1)
        )
        return {
            "context_length": engine.info.context_length,
            "completions": _generate_completions(engine, job),
        }
    except Exception as error:
        traceback.print_exc()
        return {"error": str(error)}


def _generate_completions(engine, job):
    """Submit all prompts at once, so that different lengths and adapters share a batch."""
    sampling = SamplingOptions(COMPLETION_LENGTH, logprobs=0, score_prompt=True)
    completions = []
    adapters = (
        [AdapterRef.from_directory("tuned", Path(job["adapter"]))] if "adapter" in job else []
    )
    for adapter, prompt in product([None, *adapters], job["prompts"]):
        engine.add(
            engine.prepare(EngineRequest(prompt, sampling, adapter=adapter, id=len(completions)))
        )
        completions.append({"token_ids": list(prompt), "logprobs": [], "adapted": bool(adapter)})
    while engine.has_work():
        for output in engine.step().outputs:
            assert not output.failure, output.failure
            logprobs = [*(output.prompt_logprobs or ()), *(output.logprobs or ())]
            completions[output.id]["token_ids"] += output.token_ids
            completions[output.id]["logprobs"] += [
                token_logprobs.logprob for token_logprobs in logprobs
            ]
    return completions


if __name__ == "__main__":
    load_engine = import_engine_package(sys.argv[1]).import_engine()
    for module in _PRELOADED_MODULES[sys.argv[1]]:
        importlib.import_module(module)
    gc.freeze()
    jobs = json.loads(Path(sys.argv[2], "jobs.json").read_text())
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        results = pool.map_async(_run_job, jobs.values(), chunksize=1).get(timeout=900)
    Path(sys.argv[2], "results.json").write_text(json.dumps(dict(zip(jobs, results, strict=True))))
