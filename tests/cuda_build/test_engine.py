"""The engine on vLLM's real configuration, input processor and scheduler."""

import json
from collections import defaultdict
from typing import get_args

import pytest
import torch
import transformers
from vllm.config import CompilationMode, CUDAGraphMode
from vllm.config.lora import MaxLoRARanks
from vllm.utils.system_utils import get_mp_context
from vllm.v1.structured_output.backend_xgrammar import XgrammarBackend

from llm_core.errors import ModelError, RequestError
from llm_core.model_files.lora import VLLM_RANKS
from llm_runtime.engines.interface import (
    NON_FINITE_FAILURE,
    AdapterRef,
    EngineRequest,
    Grammar,
    SamplingOptions,
    TokenFilter,
)
from llm_runtime.engines.vllm.configuration import build_vllm_config
from tests.cuda_build import fake_platform
from tests.cuda_build.engine_builders import (
    build_engine_config,
    build_fake_vllm_config,
    load_fake_engine,
)
from tests.cuda_build.fake_executor import NAN_TOKEN_ID, FakeWorker, get_logprob
from tests.runtime.families import source_checkpoints
from tests.support.generated_models import write_generated_model
from tests.support.tiny_models import load_reference_model, save_adapter

MODES = {
    "default": {},
    "eager": {"ENFORCE_EAGER": "1"},
    "compiled": {"ENFORCE_EAGER": "0"},
    "ifq": {"QUANTIZATION": "ifq"},
    "ifq_nf4": {"QUANTIZATION": "ifq_nf4"},
    "fp8": {"QUANTIZATION": "fp8"},
    "smoothquant": {"QUANTIZATION": "smoothquant"},
    "lookahead": {"USE_LOOKAHEAD": "1"},
    "lookahead-eager": {"USE_LOOKAHEAD": "1", "ENFORCE_EAGER": "1"},
    "offload": {"KV_OFFLOAD_GIB": "0.01"},
}


def run_requests(engine, requests):
    """Return each request's outputs, and all the steps."""
    for request_id, request in enumerate(requests):
        request.id = request_id
        engine.add(engine.prepare(request))
    outputs, steps = defaultdict(list), []
    while engine.has_work():
        steps.append(engine.step())
        assert len(steps) < 20_000, "the requests never finish"
        for output in steps[-1].outputs:
            outputs[output.id].append(output)
    return [outputs[request.id] for request in requests], steps


def join_token_ids(outputs):
    return [token_id for output in outputs for token_id in output.token_ids]


@pytest.fixture
def select_model(model_directory, smoothquant_directory):
    directories = {"smoothquant": smoothquant_directory}
    return lambda variables: directories.get(variables.get("QUANTIZATION"), model_directory)


@pytest.mark.parametrize("variables", MODES.values(), ids=MODES)
def test_engine_generates_in_every_mode(select_model, variables):
    engine = load_fake_engine(select_model(variables), **variables)
    requests = [
        EngineRequest([300] * 40, SamplingOptions(20)),
        EngineRequest([400], SamplingOptions(20, temperature=1, logprobs=1, logit_bias={5: 1})),
        EngineRequest([500], SamplingOptions(20, stop_token_ids=(503,))),
    ]
    (greedy, sampled, stopped), steps = run_requests(engine, requests)

    assert (engine.info.device, engine.info.context_length) == ("cuda", 1024)
    assert (join_token_ids(greedy), greedy[-1].finish_reason) == ([*range(301, 321)], "length")
    assert (join_token_ids(stopped), stopped[-1].finish_reason) == ([501, 502, 503], "stop")
    assert greedy[0].prompt_tokens == 40
    assert not any(output.logprobs for output in greedy + stopped)
    logprobs = [entry.logprob for output in sampled for entry in output.logprobs]
    assert logprobs == [get_logprob(token_id) for token_id in range(401, 421)]
    assert max(step.cache_usage for step in steps) > 0
    accepted_count = sum(step.accepted_count for step in steps)
    assert (accepted_count > 0) == ("USE_LOOKAHEAD" in variables)
    assert sum(step.drafted_count for step in steps) == accepted_count
    assert engine._core.async_scheduling

    (repeated,), _ = run_requests(engine, [EngineRequest([300] * 40, SamplingOptions(1))])
    assert repeated[0].cached_tokens == 32
    for salt, expected_count in [("a", 0), ("b", 0), ("a", 32)]:
        (salted,), _ = run_requests(
            engine, [EngineRequest([300] * 40, SamplingOptions(1), cache_salt=salt)]
        )
        assert salted[0].cached_tokens == expected_count


def test_engine_passes_logprob_token_ids_and_watermarking_to_vllm(model_directory):
    engine = load_fake_engine(model_directory)
    sampling = SamplingOptions(1, logprobs=5, logprob_token_ids=[7], watermarking=False)
    params = engine.prepare(EngineRequest([300], sampling)).sampling_params
    assert (params.logprobs, params.logprob_token_ids, params.watermarking) == (None, [7], False)
    requests = [
        EngineRequest([300], sampling),
        EngineRequest([400], SamplingOptions(1, logprobs=0)),
    ]
    results, _ = run_requests(engine, requests)
    assert [len(output.logprobs[0].top_logprobs) for (output,) in results] == [1, 0]


def test_engine_continues_resumed_output(model_directory):
    engine = load_fake_engine(model_directory)
    for _ in range(2):  # the second time, the cache hit extends past the prompt
        request = EngineRequest([300], SamplingOptions(42), resumed_token_ids=[*range(400, 440)])
        (outputs,), _ = run_requests(engine, [request])
        assert (join_token_ids(outputs), outputs[0].prompt_tokens) == ([440, 441], 1)

    tokenizer = transformers.AutoTokenizer.from_pretrained(model_directory)
    request = EngineRequest(
        [300],
        SamplingOptions(2),
        grammar=Grammar("regex", "12"),
        resumed_token_ids=tokenizer.encode("1", add_special_tokens=False),
    )
    (outputs,), _ = run_requests(engine, [request])
    assert tokenizer.decode(join_token_ids(outputs)) == "2"


def test_engine_enforces_json_schema(model_directory):
    engine = load_fake_engine(model_directory)
    schema = {"type": "object", "properties": {"n": {"enum": [7]}}, "required": ["n"]}
    sampling, grammar = (
        SamplingOptions(50, stop_token_ids=(2,)),
        Grammar("json", json.dumps(schema)),
    )
    (outputs,), _ = run_requests(engine, [EngineRequest([300], sampling, grammar=grammar)])
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_directory)
    assert json.loads(tokenizer.decode(join_token_ids(outputs)[:-1])) == {"n": 7}

    with pytest.raises(RequestError) as error:
        engine.prepare(
            EngineRequest([300], sampling, grammar=Grammar("json", '{"type": "unknown"}'))
        )
    assert error.value.param == "response_format"


def test_grammar_caches_are_isolated_by_cache_salt(model_directory, monkeypatch):
    engine, cache_sizes = load_fake_engine(model_directory), []
    compile_grammar = XgrammarBackend.compile_grammar

    def record_cache_size(backend, *args, **kwargs):
        compilers = backend.compiler, backend.full_vocab_compiler
        cache_sizes.append(sum(compiler.get_cache_size_bytes() for compiler in compilers))
        return compile_grammar(backend, *args, **kwargs)

    monkeypatch.setattr(XgrammarBackend, "compile_grammar", record_cache_size)
    sampling = SamplingOptions(5, stop_token_ids=(2,))
    for salt, kind, source in [
        ("a", "json", '{"type": "integer"}'),
        ("b", "grammar", 'start: "5"'),  # Lark has a compiler of its own
        ("c", "json", '{"type": "integer"}'),
        ("b", "grammar", 'start: "5"'),
    ]:
        request = EngineRequest([300], sampling, grammar=Grammar(kind, source), cache_salt=salt)
        run_requests(engine, [request])
    assert list(map(bool, cache_sizes)) == [False, False, False, True]

    grammar = Grammar("json", '{"type": "array", "uniqueItems": true}')
    with pytest.raises(RequestError, match="uniqueItems"):
        engine.prepare(EngineRequest([300], sampling, grammar=grammar))
    filtered = SamplingOptions(5, token_filter=TokenFilter([7, 8], [[7, 7]]))
    params = engine.prepare(EngineRequest([300], filtered)).sampling_params
    assert (params.allowed_token_ids, params.bad_words_token_ids) == ([7, 8], [[7, 7]])


def test_engine_enforces_regex_as_first_request(model_directory):
    request = EngineRequest(
        [300], SamplingOptions(50, stop_token_ids=(2,)), grammar=Grammar("regex", "[5-9]{3}")
    )
    (outputs,), _ = run_requests(load_fake_engine(model_directory), [request])
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_directory)
    assert tokenizer.decode(join_token_ids(outputs)[:-1]) == "555"


def test_engine_logs_measured_memory(model_directory, caplog):
    with caplog.at_level("INFO", "llm_runtime"):
        load_fake_engine(model_directory)
    assert "0.02 GiB of cache and 3.0 GiB of overhead" in caplog.text


def test_engine_explains_cache_too_small_for_context(model_directory, monkeypatch):
    monkeypatch.setattr(FakeWorker, "determine_available_memory", lambda _: 2**16)
    with pytest.raises(ModelError, match=r"out of memory.*a smaller MAX_MODEL_LEN") as error:
        load_fake_engine(model_directory, MAX_MODEL_LEN="1024")
    assert "gpu_memory_utilization" not in str(error.value)


def test_engine_fails_only_request_with_nan_logits(model_directory):
    requests = [
        EngineRequest([NAN_TOKEN_ID], SamplingOptions(5)),
        EngineRequest([300], SamplingOptions(5)),
    ]
    (failed, valid), _ = run_requests(load_fake_engine(model_directory), requests)
    assert [output.failure for output in failed] == [NON_FINITE_FAILURE]
    assert join_token_ids(valid) == [*range(301, 306)]


@pytest.mark.parametrize(
    "variables",
    [*MODES.values(), MODES["lookahead"] | {"NUM_SPECULATIVE_TOKENS": "64"}],
    ids=[*MODES, "long-drafts"],
)
def test_engine_routes_requests_to_adapters(select_model, model_directory, tmp_path, variables):
    save_adapter(
        load_reference_model(model_directory), tmp_path / "tuned", seed=1, base=str(model_directory)
    )
    engine = load_fake_engine(
        select_model(variables), adapters={"tuned": str(tmp_path / "tuned")}, **variables
    )
    adapter = AdapterRef.from_directory("tuned", tmp_path / "tuned")
    logprob_sampling = SamplingOptions(2, logprobs=0, score_prompt=True)
    run_requests(
        engine,
        [
            EngineRequest([300], logprob_sampling, adapter=adapter),
            EngineRequest([300], SamplingOptions(2)),
        ],
    )
    worker = engine._core.model_executor.worker
    assert worker.adapter_names == [adapter.key]
    assert worker.adapter_names_by_request == {"0": adapter.key, "1": None}
    assert not worker.config.lora_config.enable_embedding_modules


def test_engine_loads_adapters_on_demand_within_its_limits(model_directory, tmp_path):
    def save(name, rank=4, **config):
        model = load_reference_model(model_directory)
        save_adapter(model, tmp_path / name, seed=1, base="", rank=rank)
        path = tmp_path / name / "adapter_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | config))
        return AdapterRef.from_directory(name, path.parent)

    engine = load_fake_engine(model_directory, MAX_LORA_RANK="8")
    with pytest.raises(ModelError, match="MAX_LORA_RANK=16"):
        engine.load_adapter(save("wide", rank=9))
    with pytest.raises(ModelError, match="adapts embed_tokens or lm_head"):
        engine.load_adapter(save("head", target_modules=["lm_head"]))
    engine.load_adapter(adapter := save("tuned"))
    run_requests(engine, [EngineRequest([300], SamplingOptions(2), adapter=adapter)])
    assert engine._core.model_executor.worker.adapter_names == [adapter.key]
    assert get_args(MaxLoRARanks) == VLLM_RANKS


def test_running_request_keeps_its_adapter_loaded(model_directory, tmp_path):
    engine = load_fake_engine(model_directory, MAX_LORA_RANK="8")
    save_adapter(load_reference_model(model_directory), tmp_path / "tuned", seed=1, base="")
    lora_ids = []
    for version in range(4):
        (tmp_path / "tuned/version.txt").write_text(str(version))
        engine.load_adapter(adapter := AdapterRef.from_directory("tuned", tmp_path / "tuned"))
        lora_ids.append(engine._adapter_store.build_request(adapter).lora_int_id)
        if version == 0:
            engine.add(engine.prepare(EngineRequest([300], SamplingOptions(20), adapter=adapter)))
        engine.step()
    # The first version is running, and the third is the previous one.
    assert engine._core.model_executor.worker.removed_lora_ids == [lora_ids[1]]


def test_adapter_of_output_head_enables_embedding_modules(model_directory, tmp_path):
    save_adapter(
        load_reference_model(model_directory), tmp_path / "tuned", seed=1, base=str(model_directory)
    )
    path = tmp_path / "tuned/adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"target_modules": ["lm_head"]}))
    config = build_fake_vllm_config(model_directory, adapters={"tuned": str(path.parent)})
    assert config.lora_config.enable_embedding_modules


@pytest.mark.parametrize("family", ["baichuan2-13b", "qwen", "chatglm3"])
def test_engine_serves_mapped_family(tmp_path, family):
    engine = load_fake_engine(
        source_checkpoints.write_checkpoint(family, tmp_path / family), MAX_MODEL_LEN="64"
    )
    (outputs,), _ = run_requests(engine, [EngineRequest([100], SamplingOptions(3))])
    assert join_token_ids(outputs) == [101, 102, 103]


@pytest.mark.parametrize(
    ("flags", "variables", "expected_compilation", "expected_graphs"),
    [
        ([], {}, CompilationMode.NONE, CUDAGraphMode.FULL_DECODE_ONLY),
        ([], {"ENFORCE_EAGER": "1"}, CompilationMode.NONE, CUDAGraphMode.NONE),
        (
            [],
            {"ENFORCE_EAGER": "0"},
            CompilationMode.VLLM_COMPILE,
            CUDAGraphMode.FULL_AND_PIECEWISE,
        ),
        (["--enforce-eager"], {}, CompilationMode.NONE, CUDAGraphMode.NONE),
        (["-O3"], {}, CompilationMode.VLLM_COMPILE, CUDAGraphMode.FULL_AND_PIECEWISE),
        (["-cc.mode=3"], {}, CompilationMode.VLLM_COMPILE, CUDAGraphMode.FULL_AND_PIECEWISE),
        (["--cudagraph-capture-sizes=4"], {}, CompilationMode.NONE, CUDAGraphMode.FULL_DECODE_ONLY),
    ],
)
def test_enforce_eager_selects_compilation_and_graphs(
    model_directory, flags, variables, expected_compilation, expected_graphs
):
    compilation = build_fake_vllm_config(model_directory, *flags, **variables).compilation_config
    assert (compilation.mode, compilation.cudagraph_mode) == (expected_compilation, expected_graphs)


@pytest.mark.parametrize(
    ("capability", "expected_dtype"),
    [(fake_platform.A10, torch.bfloat16), (fake_platform.T4, torch.float16)],
)
def test_bfloat16_checkpoint_keeps_dtype_where_supported(
    model_directory, monkeypatch, capability, expected_dtype
):
    monkeypatch.setattr(fake_platform.device, "capability", capability)
    assert build_fake_vllm_config(model_directory).model_config.dtype is expected_dtype


@pytest.mark.parametrize(
    ("capability", "flags", "is_adaptive"),
    [
        (fake_platform.H100, [], True),
        (fake_platform.A10, [], False),
        (fake_platform.H100, ["--enforce-eager"], False),
        (fake_platform.H100, ["-O0"], False),
        (fake_platform.H100, ["-cc.cudagraph_mode=NONE"], False),
        (
            fake_platform.H100,
            ["--pipeline-parallel-size=2", "--distributed-executor-backend=mp"],
            False,
        ),
    ],
)
def test_lookahead_is_adaptive_where_supported(
    model_directory, monkeypatch, capability, flags, is_adaptive
):
    monkeypatch.setattr(fake_platform.device, "capability", capability)
    speculative_config = build_fake_vllm_config(
        model_directory, *flags, USE_LOOKAHEAD="1"
    ).speculative_config
    assert (speculative_config.method, speculative_config.num_speculative_tokens) == ("suffix", 8)
    assert speculative_config.enable_adaptive_verification == is_adaptive
    assert speculative_config.uses_dynamic_speculative_decoding() != is_adaptive


@pytest.mark.parametrize("is_shared", [False, True])
def test_suffix_corpus_is_enabled_only_with_shared_cache(model_directory, is_shared):
    variables = MODES["lookahead"] | ({"SHARE_CACHE_ACROSS_KEYS": "1"} if is_shared else {})
    speculative_config = build_fake_vllm_config(model_directory, **variables).speculative_config
    assert (speculative_config.suffix_decoding_max_cached_requests != 0) == is_shared


@pytest.mark.parametrize("draft_length", ["1", "2", "3", "64"])
def test_fixed_draft_schedule_accepts_every_length(model_directory, draft_length):
    variables = MODES["lookahead-eager"] | {"NUM_SPECULATIVE_TOKENS": draft_length}
    (outputs,), _ = run_requests(
        load_fake_engine(model_directory, **variables), [EngineRequest([300], SamplingOptions(100))]
    )
    assert max(len(output.token_ids) for output in outputs) == int(draft_length) + 1


def test_fp8_selects_online_quantization_of_vllm(model_directory):
    dtype = build_fake_vllm_config(
        model_directory, QUANTIZATION="fp8"
    ).quant_config.args.linear.weight.dtype
    assert (dtype.is_floating_point, dtype.itemsize) == (True, 1)


def test_kv_offload_pins_host_memory_in_background(model_directory):
    transfer = build_fake_vllm_config(model_directory, KV_OFFLOAD_GIB="2").kv_transfer_config
    assert transfer.kv_connector == "OffloadingConnector"
    assert transfer.kv_connector_extra_config == {"async_init": True, "cpu_bytes_to_use": 2**31}


def test_ranks_are_spawned_with_seed_of_engine_config(tmp_path):
    engine_config = build_engine_config(write_generated_model(tmp_path), rank_count=2)
    config = build_vllm_config(engine_config)
    assert (config.parallel_config.world_size, config.model_config.seed) == (2, engine_config.seed)
    assert get_mp_context().get_start_method() == "spawn"
