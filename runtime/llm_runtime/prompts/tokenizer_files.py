"""Loads the tokenizer, chat templates and special token ids from a model directory."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llm_core.errors import ModelError
from llm_core.model_files.architectures import build_remote_code_error
from llm_core.model_files.file_io import read_optional_json
from llm_runtime.families import find_family_mapping
from llm_runtime.prompts.model_adapters import BaseModelAdapter


@dataclass(frozen=True)
class TokenizerFiles:
    directory: Path
    tokenizer: Any
    config: dict[str, Any]
    generation_config: dict[str, Any]
    family_template: str | None  # the built-in template of a mapped family

    @classmethod
    def load(
        cls,
        directory: Path,
        adapter: BaseModelAdapter,
        trust_remote_code: bool,
        base_directory: Path | None = None,
    ) -> "TokenizerFiles":
        """Load the tokenizer and configuration from `directory`.

        If it holds a LoRA adapter with its own tokenizer, `base_directory` is the base model's.
        """
        if not directory.is_dir():
            raise ModelError(
                f"{directory} is not a directory; set MODEL_PATH to the model directory"
            )
        base_directory = base_directory or directory
        config, generation_config = (
            read_optional_json(base_directory / name) | read_optional_json(directory / name)
            for name in ("config.json", "generation_config.json")
        )
        mapping = find_family_mapping(base_directory)
        tokenizer = _load_tokenizer(directory, adapter, trust_remote_code)
        return cls(
            directory, tokenizer, config, generation_config, mapping.template if mapping else None
        )

    def read_chat_templates(self) -> list[str]:
        """Read the model's Jinja sources in priority order. Only a later one may support tools."""
        template_entries = [
            read_optional_json(self.directory / "chat_template.json").get("chat_template"),
            self.tokenizer.chat_template,
        ]
        sources = []
        for entry in template_entries:
            templates_by_name = entry if isinstance(entry, dict) else {"default": entry}
            sources += [templates_by_name.get("default"), templates_by_name.get("tool_use")]
        # transformers keeps the byte-order mark of a chat_template.jinja saved on Windows.
        return [source.removeprefix("\ufeff") for source in sources if source]

    def get_eos_token_ids(self) -> set[int]:
        ids = {self.tokenizer.eos_token_id} - {None}
        for config in (self.generation_config, self.config, self.config.get("text_config") or {}):
            ids.update(self.get_config_token_ids(config, "eos_token_id"))
        return ids

    def get_config_token_ids(self, config: dict[str, Any], key: str) -> list[int]:
        value = config.get(key)
        ids = [] if value is None else value if isinstance(value, list) else [value]
        if not all(isinstance(token_id, int) for token_id in ids):
            raise ModelError(f"{key} is {value!r} in {self.directory}; it must be an integer")
        return ids


def _load_tokenizer(directory: Path, adapter: BaseModelAdapter, trust_remote_code: bool) -> Any:
    options = {"local_files_only": True, "trust_remote_code": trust_remote_code}
    try:
        tokenizer = adapter.load_tokenizer(str(directory), options)
    except Exception as error:  # transformers has no common base exception
        if "trust_remote_code" in (cause := " ".join(str(error).split())):
            raise build_remote_code_error(f"the tokenizer in {directory}") from error
        raise ModelError(f"cannot load the tokenizer in {directory}: {cause}") from error
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ModelError(
            f"the tokenizer in {directory} ({type(tokenizer).__name__}) is written in Python, "
            "which is not supported; add a tokenizer.json to the directory"
        )
    # Given only a config.json, transformers creates a tokenizer with an empty vocabulary.
    if tokenizer.backend_tokenizer.get_vocab_size() <= len(tokenizer.added_tokens_decoder) + 1:
        raise ModelError(f"{directory} has no tokenizer; copy the model's tokenizer files into it")
    return tokenizer
