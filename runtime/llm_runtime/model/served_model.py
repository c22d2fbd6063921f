"""The API layer's view of a loaded model."""

import time
from dataclasses import dataclass, field, replace

from llm_core.errors import ModelNotFoundError, RequestError, UnavailableError
from llm_core.openai.tasks import Task, build_wrong_task_error
from llm_runtime.engines.interface import AdapterRef, EngineInfo, OutputParserFactory
from llm_runtime.engines.pool import WorkerPool
from llm_runtime.metrics import RuntimeMetrics
from llm_runtime.model.model_files import ModelFiles
from llm_runtime.model.sampling_defaults import SamplingDefaults
from llm_runtime.output_processing.detokenizer import Vocabulary
from llm_runtime.prompts.prompt_builder import PromptBuilder
from llm_runtime.prompts.text_pairs import TruncationSide, truncate

# Typical text has about 4. The bound avoids tokenizing megabytes only to reject them.
_MAX_CHARACTERS_PER_TOKEN = 32


@dataclass(frozen=True)
class ServedModel:
    files: ModelFiles
    engine_info: EngineInfo
    prompt_builder: PromptBuilder
    vocabulary: Vocabulary
    parser_factory: OutputParserFactory | None
    pool: WorkerPool
    metrics: RuntimeMetrics
    fingerprint: str
    sampling_defaults: dict[str, SamplingDefaults]  # for each of `names`
    created: int = field(default_factory=lambda: int(time.time()))
    adapter_errors: dict[str, str] = field(default_factory=dict)  # why each listed one is absent
    listed_adapters: frozenset[str] = frozenset()  # the names in ADAPTERS_FILE, loaded or not
    removed_adapters: frozenset[str] = frozenset()  # the names that it had earlier

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([self.files.name, *self.files.adapters]))

    def add_listed_adapter(self, name: str) -> "ServedModel":
        """Return a copy that never resolves `name` to the base model."""
        return replace(self, listed_adapters=self.listed_adapters | {name})

    def resolve_name(self, requested_name: str | None) -> tuple[str, AdapterRef | None]:
        """Return the model name for the response, and the adapter to apply, if any."""
        if error := self.adapter_errors.get(requested_name or ""):
            raise RequestError(error, param="model")
        name = requested_name if requested_name in self.files.adapters else self.files.name
        # A single model accepts any name. With adapters, a typo would select the wrong model.
        is_exact = (
            self.files.settings.adapter
            or self.listed_adapters
            or requested_name in self.removed_adapters
        )
        if is_exact and requested_name not in (None, "", "model", name, *self.files.aliases):
            if requested_name in self.listed_adapters:  # a router then tries another replica
                raise UnavailableError(
                    f"the adapter {requested_name} is not loaded yet; try again shortly, or check "
                    "the service's status",
                    param="model",
                )
            names = " or ".join(self.names)
            raise ModelNotFoundError(f"the requested model was not found; use {names}")
        return name, self.files.adapters.get(name)

    def require_task(self, task: Task) -> None:
        if self.engine_info.task != task:
            raise build_wrong_task_error(self.files.name, self.engine_info.task, task)

    def clip_text(self, text: str, side: TruncationSide | None) -> str:
        """Drop the characters that truncation to the context is certain to drop."""
        return truncate(text, self.engine_info.context_length * _MAX_CHARACTERS_PER_TOKEN, side)

    def validate_text_length(self, character_count: int, param: str) -> None:
        context_length = self.engine_info.context_length
        if character_count > context_length * _MAX_CHARACTERS_PER_TOKEN:
            raise _build_context_length_error(
                f"{character_count} characters", context_length, param
            )

    def validate_prompt(self, token_ids: list[int], param: str) -> None:
        min_completion_tokens = 1 if self.engine_info.task == "generate" else 0
        max_length = self.engine_info.context_length - min_completion_tokens
        if len(token_ids) > max_length:
            raise _build_context_length_error(
                f"{len(token_ids)} tokens > {max_length} maximum",
                self.engine_info.context_length,
                param,
            )
        if not token_ids:
            raise RequestError(f"{param} is empty", param=param)
        self.validate_token_ids(token_ids, param)

    def validate_token_ids(self, token_ids: list[int], param: str) -> None:
        vocabulary_size = self.engine_info.vocabulary_size
        if token_ids and not (min(token_ids) >= 0 and max(token_ids) < vocabulary_size):
            raise RequestError(
                f"{param} has a token id outside 0 to {vocabulary_size - 1}", param=param
            )

    def encode_prompt(
        self, prompt: str | list[int], param: str, add_special_tokens: bool | None
    ) -> list[int]:
        """Return the token ids of a text. Token ids are returned unchanged."""
        if not isinstance(prompt, str):
            return prompt
        self.validate_text_length(len(prompt), param)
        return self.prompt_builder.encode(
            prompt, add_special_tokens=add_special_tokens is not False
        )


def _build_context_length_error(length: str, context_length: int, param: str) -> RequestError:
    """Clients match OpenAI's or Anthropic's phrase to fall back or to compact the conversation."""
    return RequestError(
        f"prompt is too long: {length}. This model's maximum context length is {context_length} "
        "tokens; shorten the prompt",
        param=param,
        code="context_length_exceeded",
    )
