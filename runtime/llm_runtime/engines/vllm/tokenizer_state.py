"""The parts of a vLLM engine that depend on the model's tokenizer."""

from collections import OrderedDict
from typing import NamedTuple, Self

from msgspec import UNSET
from vllm.config import VllmConfig
from vllm.v1.engine.core import EngineCore
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.structured_output import StructuredOutputManager

from llm_core.errors import RequestError
from llm_runtime.engines.interface import EngineConfig, SamplingOptions
from llm_runtime.engines.vllm.grammar_cache import isolate_grammar_caches
from llm_runtime.engines.vllm.grammar_validator import GrammarValidator
from llm_runtime.engines.vllm.swapping.staging import clear_path_caches, derive_config

_MAX_CACHED_STATES = 32


class TokenizerState(NamedTuple):
    input_processor: InputProcessor
    grammar_validator: GrammarValidator
    grammar_manager: StructuredOutputManager  # holds the compiled grammars

    @classmethod
    def create(cls, config: VllmConfig, grammar_manager: StructuredOutputManager) -> Self:
        input_processor = InputProcessor(config)
        grammar_validator = GrammarValidator(config, input_processor.tokenizer)
        isolate_grammar_caches(grammar_manager)
        return cls(input_processor, grammar_validator, grammar_manager)


class TokenizerStateCache:
    """The active model's state, and those of the models whose weights are in host memory."""

    def __init__(self, core: EngineCore, engine_config: EngineConfig) -> None:
        self._core = core
        self.active = TokenizerState.create(core.vllm_config, core.structured_output_manager)
        self._states = OrderedDict({_get_key(engine_config): self.active})
        self._initial_reasoning_markers = self._decode_reasoning_markers()

    def resolve_thinking_budget(self, sampling: SamplingOptions) -> int | None:
        """Return the budget for vLLM's sampler, which has only the first model's marker ids."""
        budget, hint = sampling.thinking_token_budget, sampling.thinking_budget_hint
        if budget is UNSET:
            return hint if hint is not UNSET and self._has_initial_reasoning_markers() else None
        if not self._has_initial_reasoning_markers():
            raise RequestError(
                "this model shares an engine with one whose reasoning markers have other token "
                "ids; remove thinking_token_budget, or serve the model outside the repository",
                param="thinking_token_budget",
            )
        return budget

    def activate(self, engine_config: EngineConfig) -> None:
        key, core = _get_key(engine_config), self._core
        if key not in self._states:
            clear_path_caches()
            config = derive_config(core.vllm_config, engine_config)
            self._states[key] = TokenizerState.create(config, StructuredOutputManager(config))
        self._states.move_to_end(key)
        if len(self._states) > _MAX_CACHED_STATES:
            self._states.popitem(last=False)
        self.active = self._states[key]
        for owner in (core, core.scheduler):
            vars(owner)["structured_output_manager"] = self.active.grammar_manager

    def drop(self, weights_or_model_key: str) -> None:
        for key in [key for key in self._states if weights_or_model_key in key]:
            del self._states[key]

    def _has_initial_reasoning_markers(self) -> bool:
        markers = self._decode_reasoning_markers()
        return bool(markers) and markers == self._initial_reasoning_markers

    def _decode_reasoning_markers(self) -> str:
        config = self._core.vllm_config.reasoning_config
        if not (config and config.enabled):
            return ""
        start_ids, end_ids = config.reasoning_start_token_ids, config.reasoning_end_token_ids
        tokenizer = self.active.input_processor.get_tokenizer()
        return str(tokenizer.decode([*(start_ids or ()), *(end_ids or ())]))


def _get_key(engine_config: EngineConfig) -> tuple[str, str]:
    return engine_config.weights_key, engine_config.model_key
