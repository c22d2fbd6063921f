"""Compiles each new grammar in a child process first, under CPU time and memory limits.

A schema of a few kilobytes can take the compiler hours and gigabytes. vLLM compiles in a thread,
which cannot be interrupted, and every other structured output request waits for it.
"""

import os
import resource
import signal
import warnings
from functools import cached_property
from typing import Any

import psutil
from vllm.v1.structured_output.backend_types import StructuredOutputOptions
from vllm.v1.structured_output.backend_xgrammar import XgrammarBackend

from llm_core.contracts.cache_scope import combine_scopes
from llm_runtime.engines.interface import Grammar
from llm_runtime.engines.vllm.environment import THREAD_STACK_BYTES

_CPU_TIME_LIMIT_SECONDS = 10
_TIMEOUT_SECONDS = 60
_MAX_CACHED_RESULTS = 4096
_MEMORY_LIMIT_BYTES = 512 * 2**20


class GrammarValidator:
    def __init__(self, config: Any, tokenizer: Any) -> None:
        self._config, self._tokenizer = config, tokenizer
        self._results: dict[str, bool] = {}  # least recently used first

    def is_within_limits(self, grammar: Grammar, cache_scope: str) -> bool:
        """Return whether `grammar` compiles within the limits. Each scope has its own results."""
        key = combine_scopes(cache_scope, grammar.kind, grammar.source)
        result = self._results.pop(key, None)
        if result is None:
            result = self._compile_in_subprocess(grammar)
        self._results[key] = result
        if len(self._results) > _MAX_CACHED_RESULTS:
            del self._results[next(iter(self._results))]
        return result

    @cached_property
    def _compiler(self) -> Any:
        vocabulary_size = self._config.model_config.get_vocab_size()
        return XgrammarBackend(self._config, self._tokenizer, vocabulary_size)

    def _compile_in_subprocess(self, grammar: Grammar) -> bool:
        compiler, kind = self._compiler, StructuredOutputOptions[grammar.kind.upper()]
        memory_limit = psutil.Process().memory_info().data + _MEMORY_LIMIT_BYTES
        if grammar.kind == "regex":  # vLLM compiles it in a new thread, whose stack counts as data
            memory_limit += THREAD_STACK_BYTES
        # The child runs only the compiler, so it needs no lock that another thread may hold.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            child_pid = os.fork()
        if child_pid:
            return os.waitpid(child_pid, 0)[1] == 0
        exit_status = 0  # also for an invalid grammar, which vLLM rejects with its own message
        try:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(
                resource.RLIMIT_CPU, (_CPU_TIME_LIMIT_SECONDS, _CPU_TIME_LIMIT_SECONDS)
            )
            resource.setrlimit(resource.RLIMIT_DATA, (memory_limit, memory_limit))
            signal.alarm(_TIMEOUT_SECONDS)
            compiler.compile_grammar(kind, grammar.source)
        except Exception as error:
            # vLLM's own timeout for a regex raises, but leaves the compiler's thread running.
            is_timeout = isinstance(error.__context__, TimeoutError)
            exit_status = is_timeout or isinstance(error, MemoryError) or "bad_alloc" in str(error)
        finally:
            os._exit(exit_status)
