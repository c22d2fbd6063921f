"""Small random models, an in-process engine, and reference results from transformers."""

import itertools
from collections import defaultdict
from dataclasses import dataclass, field

import torch
import transformers

from llm_core.settings import Settings
from llm_runtime.engines.deepspeed.loading import load_engine
from llm_runtime.engines.interface import AdapterRef, EngineConfig, EngineRequest, SamplingOptions

VOCABULARY_SIZE = 256
_LLAMA_CONFIG = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 1024,
}
_CONFIG_BY_MODEL_TYPE = {
    "mistral": _LLAMA_CONFIG | {"sliding_window": 24},
    "gemma2": _LLAMA_CONFIG
    | {"sliding_window": 24, "attn_logit_softcapping": 0.5, "tie_word_embeddings": False},
    "gpt2": {"n_embd": 64, "n_head": 4, "n_layer": 2},
    "mpt": {"d_model": 64, "n_heads": 4, "n_layers": 2, "max_seq_len": 128},
    "bloom": {"hidden_size": 64, "n_head": 4, "n_layer": 2},
    "falcon": {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2, "alibi": True},
    "rwkv": {"hidden_size": 64, "num_hidden_layers": 4, "rescale_every": 2},
    "mamba": {"hidden_size": 64, "num_hidden_layers": 2},
    "t5": {"d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 2, "num_heads": 4},
    "bart": {"d_model": 64, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 64},
}
_TOKEN_CONFIG = {
    "vocab_size": VOCABULARY_SIZE,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_request_ids = itertools.count(1)


def create_small_model(model_type, **config_overrides):
    """Create a float32 model whose weights are exact in 16 bits, like a published checkpoint's."""
    torch.manual_seed(0)
    config_values = (
        _TOKEN_CONFIG | _CONFIG_BY_MODEL_TYPE.get(model_type, _LLAMA_CONFIG) | config_overrides
    )
    config = transformers.AutoConfig.for_model(
        model_type, decoder_start_token_id=0, **config_values
    )
    auto_class_name = (
        "AutoModelForSeq2SeqLM" if config.is_encoder_decoder else "AutoModelForCausalLM"
    )
    model = getattr(transformers, auto_class_name).from_config(config)
    for parameter in model.parameters():  # many start as zeros or ones, which would hide mistakes
        parameter.data = (parameter.data + 0.1 * torch.randn_like(parameter)).bfloat16().float()
    return model.eval()


def load_engine_from_directory(directory, *, adapters=(), **settings):
    settings = Settings(**{"engine": "deepspeed", "dtype": "float32"} | settings)
    engine_config = EngineConfig(
        settings=settings.model_dump(mode="json"),
        model_directory=str(directory),
        tokenizer_directory=str(directory),
        chat_template="",
        adapters={path.name: str(path) for path in adapters},
        tensor_parallel_size=1,
    )
    return load_engine(engine_config)


def create_engine_for_model(model, directory, **options):
    model.save_pretrained(directory)
    return load_engine_from_directory(directory, **options)


def build_prompt(length, seed=0):
    generator = torch.Generator().manual_seed(seed + length)
    return torch.randint(10, VOCABULARY_SIZE, (length,), generator=generator).tolist()


def build_request(token_ids, max_tokens=8, *, adapter=None, **sampling):
    sampling = SamplingOptions(max_tokens, **{"logprobs": 0} | sampling)
    adapter = adapter and AdapterRef.from_directory(adapter.name, adapter)
    return EngineRequest(token_ids, sampling, adapter=adapter, id=next(_request_ids))


@dataclass
class CollectedOutputs:
    outputs: list = field(default_factory=list)

    @property
    def token_ids(self):
        return [token for output in self.outputs for token in output.token_ids]

    @property
    def logprobs(self):
        return [
            token_logprobs.logprob for output in self.outputs for token_logprobs in output.logprobs
        ]


def run_requests(engine, requests, *, steps_between=0):
    """Add the requests `steps_between` steps apart, and return the outputs of each."""
    results = defaultdict(CollectedOutputs)

    def run_step():
        for output in engine.step().outputs:
            results[output.id].outputs.append(output)

    for request in requests:
        engine.add(engine.prepare(request))
        for _ in range(steps_between):
            run_step()
    while engine.has_work():
        run_step()
    return [results[request.id] for request in requests]


@torch.no_grad()
def compute_reference_logprobs(model, token_ids, completion_token_ids):
    """Return full-vocabulary logprobs at each completion token, with no cache or padding."""
    if model.config.is_encoder_decoder:
        inputs = {"input_ids": token_ids, "decoder_input_ids": [0, *completion_token_ids[:-1]]}
    else:
        inputs = {"input_ids": token_ids + completion_token_ids[:-1]}
    tensors = {name: torch.tensor([ids]) for name, ids in inputs.items()}
    return model(**tensors, use_cache=False).logits[0, -len(completion_token_ids) :].log_softmax(-1)


def assert_matches_greedy_reference(model, requests, results, tolerance=2e-3):
    for request, result in zip(requests, results, strict=True):
        assert len(result.token_ids) == request.sampling.max_tokens
        reference_logprobs = compute_reference_logprobs(model, request.token_ids, result.token_ids)
        for expected in (
            reference_logprobs.amax(-1),
            reference_logprobs[range(len(reference_logprobs)), result.token_ids],
        ):
            actual = torch.tensor(result.logprobs)
            torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)
