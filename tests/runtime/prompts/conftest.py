"""Fixtures for model directories that contain only a tokenizer, either real or synthetic."""

import json
import shutil
from functools import cache
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, trainers
from tokenizers.pre_tokenizers import Metaspace
from tokenizers.processors import TemplateProcessing

from llm_core import plugins
from llm_runtime.prompts import model_adapters, registry
from llm_runtime.prompts.prompt_builder import load_prompt_builder

HUB_REPOSITORIES = {
    "smollm": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "t5": "google/flan-t5-small",
    "bert": "intfloat/e5-small-v2",
}
TOKENIZER_FILES = ["config.json", "generation_config.json", "tokenizer*.json", "special_tokens*"]
CORPUS = ["the user asks and the assistant answers: hello world\n", "<reserved_106> [INST] </s>"]


@cache
def download_tokenizer_files(repository):
    snapshot = Path(snapshot_download(repository, allow_patterns=TOKENIZER_FILES))
    return [file for pattern in TOKENIZER_FILES for file in snapshot.glob(pattern)]


@cache
def build_sentencepiece_style_tokenizer(tokenizer_kind):
    """Build a Llama-style tokenizer: a BOS prefix, `▁` for spaces, and byte fallback."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = Metaspace()
    reserved_tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(special_tokens=reserved_tokens, show_progress=False)
    tokenizer.train_from_iterator(CORPUS, trainer)
    trained = json.loads(tokenizer.to_str())["model"]
    merges = [tuple(pair) for pair in trained["merges"]]
    tokenizer = Tokenizer(models.BPE(trained["vocab"], merges, byte_fallback=True))
    if tokenizer_kind == "legacy":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
    else:
        tokenizer.pre_tokenizer = Metaspace(prepend_scheme=tokenizer_kind, split=False)
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    special_tokens = ["<unk>", "<s>", "</s>", "<|system|>", "<|user|>", "<|assistant|>", "<|end|>"]
    tokenizer.add_special_tokens(
        [
            AddedToken(token, normalized=tokenizer_kind == "legacy", special=True)
            for token in special_tokens
        ]
    )
    tokenizer.add_tokens(["<think>", "</think>", "<|plain_marker|>"])
    tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


@pytest.fixture(scope="session")
def create_model_directory(tmp_path_factory):
    """Return a factory of tokenizer directories. `files` maps names to bytes or JSON values."""

    def create_directory(tokenizer_kind="first", *, name="model", chat_template=None, files=None):
        directory = tmp_path_factory.mktemp("models") / name
        directory.mkdir(parents=True)
        if tokenizer_kind in HUB_REPOSITORIES:
            for file in download_tokenizer_files(HUB_REPOSITORIES[tokenizer_kind]):
                shutil.copyfile(file, directory / file.name)
        else:
            build_sentencepiece_style_tokenizer(tokenizer_kind).save(
                str(directory / "tokenizer.json")
            )
            config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>"}
            (directory / "tokenizer_config.json").write_text(
                json.dumps(config | {"eos_token": "</s>"})
            )
        if chat_template:
            (directory / "chat_template.jinja").write_text(chat_template)
        for file, content in (files or {}).items():
            data = content if isinstance(content, bytes) else json.dumps(content).encode()
            (directory / file).write_bytes(data)
        return directory

    return create_directory


@pytest.fixture(scope="session")
def load_builder(create_model_directory):
    def load_builder(tokenizer_kind="first", *, template=None, model_id="unknown", **contents):
        directory = (
            tokenizer_kind
            if isinstance(tokenizer_kind, Path)
            else create_model_directory(tokenizer_kind, **contents)
        )
        return load_prompt_builder(
            directory,
            model_id=model_id,
            template=template,
            trust_remote_code=False,
            model_path=str(directory),
        )

    return load_builder


@pytest.fixture
def isolated_registries(monkeypatch):
    """Restore the template, adapter and model registries after the test."""
    monkeypatch.setattr(model_adapters, "_ADAPTERS", list(model_adapters._ADAPTERS))
    monkeypatch.setattr(registry, "_MODEL_INFO", {})
    plugins._get_pending_entry_points.cache_clear()
    yield
    registry._get_template_registry.cache_clear()
    plugins._get_pending_entry_points.cache_clear()
