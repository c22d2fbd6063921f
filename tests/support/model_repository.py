"""Generated fine-tunes of one architecture, and a comparison with their standalone servers."""

import json
import random
import zlib
from concurrent.futures import ThreadPoolExecutor

import torch
from safetensors.torch import load_file, save_file

from tests.support.generated_models import write_generated_model

# Each spans several KV blocks, and every model gets the same ones.
PROMPTS = [random.Random(length).choices(range(300, 4000), k=length) for length in (5, 150, 300)]
_SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}


def write_fine_tune(directory, **config_overrides):
    """Write a model with a tied head. Every tensor depends on the directory's name."""
    write_generated_model(directory, **{"tie_word_embeddings": True} | config_overrides)
    generator = torch.Generator().manual_seed(zlib.crc32(directory.name.encode()))
    path = directory / "model.safetensors"
    tensors = {
        name: (tensor + 0.05 * torch.randn(tensor.shape, generator=generator)).to(tensor.dtype)
        for name, tensor in load_file(path).items()
    }
    path.unlink()  # the loaded tensors map it
    save_file(tensors, path, {"format": "pt"})
    return directory


def update_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def customize_frontend(directory):
    """Give a model other token ids, another template and other generation defaults."""
    model = json.loads((directory / "tokenizer.json").read_text())["model"]
    vocabulary = model["vocab"]
    vocabulary["{"], vocabulary["a"] = vocabulary["a"], vocabulary["{"]
    update_json(directory / "tokenizer.json", model=model)
    template = "{% for message in messages %}Q: {{ message.content }}{% endfor %} A:"
    update_json(directory / "tokenizer_config.json", chat_template=template)
    update_json(directory / "generation_config.json", max_new_tokens=5)


def generate_replies(server, name, salt=None, **options):
    """Return greedy replies that depend on the weights, tokenizer, template and defaults.

    A new `salt` avoids the prefix cache, whose hits change the rounding on a GPU.
    """
    chat = {"messages": [{"role": "user", "content": "a {chat}"}]}
    schema = {"name": "reply", "schema": _SCHEMA | {"additionalProperties": False}}
    response_format = {"type": "json_schema", "json_schema": schema}
    requests = [
        *(("/v1/completions", {"prompt": prompt, "max_tokens": 12}) for prompt in PROMPTS),
        ("/v1/chat/completions", chat | {"max_tokens": 12}),
        ("/v1/chat/completions", chat | {"max_tokens": 40, "response_format": response_format}),
    ]
    replies = []
    for path, body in requests:
        fields = {"model": name, "temperature": 0, "cache_salt": salt}
        response = server.post(path, body | fields, **options)
        assert response.ok, response.text
        replies.append(response.json()["choices"])
    return replies


def assert_concurrent_replies(server, expected_replies, callers_per_model):
    assert len(set(map(str, expected_replies.values()))) == len(expected_replies)
    names = list(expected_replies) * callers_per_model
    with ThreadPoolExecutor(len(names)) as pool:
        replies = list(pool.map(lambda name: generate_replies(server, name), names))
    assert replies == [expected_replies[name] for name in names]


def get_model_states(server, **options):
    return {
        card["id"]: card["state"] for card in server.get("/v1/models", **options).json()["data"]
    }


def count_loads(server, source):
    return server.get_metric("model_load_seconds_count", source=source)
