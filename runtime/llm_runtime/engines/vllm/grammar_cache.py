"""Gives each cache scope its own grammar compiler, so timing reveals no other scope's schemas.

An xgrammar compiler caches whole grammars, and also single rules, which different grammars share.
Salting a grammar's source would therefore not isolate it.
"""

import copy
import threading
from collections import OrderedDict
from typing import Any

import xgrammar
from vllm import envs
from vllm.v1.structured_output.backend_xgrammar import XgrammarBackend

_MAX_SCOPES = 1024


class ScopedGrammarBackends:
    """One copy of vLLM's backend for each scope. All copies share one memory limit."""

    def __init__(self, limit_bytes: int) -> None:
        self._limit_bytes = limit_bytes
        self._backends = OrderedDict[str, Any]()  # least recently used first
        self._tokenizer_infos: dict[str, Any] = {}
        self._lock = threading.Lock()  # vLLM compiles in a thread pool

    def get_backend(self, shared_backend: Any, scope: str) -> Any:
        with self._lock:
            backend = self._backends.pop(scope, None) or self._copy_backend(shared_backend)
            self._backends[scope] = backend
            total_bytes = sum(map(_get_cache_bytes, self._backends.values()))
            while len(self._backends) > 1 and (
                total_bytes > self._limit_bytes or len(self._backends) > _MAX_SCOPES
            ):
                total_bytes -= _get_cache_bytes(self._backends.popitem(last=False)[1])
            return backend

    def _copy_backend(self, shared_backend: Any) -> Any:
        backend = copy.copy(shared_backend)
        for name, compiler in _get_compilers(shared_backend).items():
            if name not in self._tokenizer_infos:  # only a compiled grammar exposes it
                self._tokenizer_infos[name] = compiler.compile_regex("a").tokenizer_info
            scoped_compiler = xgrammar.GrammarCompiler(
                self._tokenizer_infos[name], cache_limit_bytes=self._limit_bytes
            )
            setattr(backend, name, scoped_compiler)
        return backend


def isolate_grammar_caches(manager: Any) -> None:
    """Make vLLM's `StructuredOutputManager` compile each request in the scope of its cache salt."""
    backends = ScopedGrammarBackends(envs.VLLM_XGRAMMAR_CACHE_MB << 20)
    create_grammar = manager._create_grammar

    def create_scoped_grammar(request: Any, backend: Any = None) -> Any:
        # 0.36 passes the backend, and 0.32 reads it from the manager.
        shared_backend = backend or manager.backend
        if not isinstance(shared_backend, XgrammarBackend):
            return create_grammar(request, backend) if backend else create_grammar(request)
        return backends.get_backend(shared_backend, request.cache_salt or "").compile_grammar(
            *request.structured_output_request.structured_output_key,
            stop_token_ids=request.sampling_params.all_stop_token_ids,
        )

    manager._create_grammar = create_scoped_grammar


def _get_compilers(backend: Any) -> dict[str, Any]:
    attributes = vars(backend).items()
    return {
        name: value for name, value in attributes if isinstance(value, xgrammar.GrammarCompiler)
    }


def _get_cache_bytes(backend: Any) -> int:
    return sum(compiler.get_cache_size_bytes() for compiler in _get_compilers(backend).values())
