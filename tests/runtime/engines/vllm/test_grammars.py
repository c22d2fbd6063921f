"""Grammar cache isolation and schema errors, with vLLM's own manager and checks."""

import json
from types import SimpleNamespace

import pytest
from transformers import AutoTokenizer
from vllm.config import VllmConfig
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.structured_output.backend_types import StructuredOutputOptions
from vllm.v1.structured_output.backend_xgrammar import XgrammarBackend

from llm_runtime.engines.interface import Grammar
from llm_runtime.engines.vllm import grammar_cache
from llm_runtime.engines.vllm.grammar_validator import GrammarValidator
from llm_runtime.engines.vllm.schema_support import describe_unsupported_keywords

SCHEMA = json.dumps({"type": "object", "properties": {"secret": {"type": "string"}}})


@pytest.fixture(scope="module")
def shared_backend(smollm):
    tokenizer = AutoTokenizer.from_pretrained(smollm)
    return XgrammarBackend(VllmConfig(), tokenizer, len(tokenizer))


def get_cache_bytes(backend):
    return grammar_cache._get_cache_bytes(backend)


def test_scopes_share_no_compiled_grammar(shared_backend, monkeypatch):
    manager = StructuredOutputManager.__new__(StructuredOutputManager)
    manager.backend = shared_backend
    grammar_cache.isolate_grammar_caches(manager)
    cache_sizes, compile_grammar = [], XgrammarBackend.compile_grammar

    def record_cache_size(backend, *args, **kwargs):
        cache_sizes.append(get_cache_bytes(backend))
        return compile_grammar(backend, *args, **kwargs)

    monkeypatch.setattr(XgrammarBackend, "compile_grammar", record_cache_size)
    for salt in ["alice", "bob", None, "alice"]:
        key = StructuredOutputOptions.JSON, SCHEMA
        request = SimpleNamespace(
            cache_salt=salt,
            structured_output_request=SimpleNamespace(structured_output_key=key),
            sampling_params=SimpleNamespace(all_stop_token_ids={2}),
        )
        assert manager._create_grammar(request).matcher.accept_string('{"secret":')
    assert list(map(bool, cache_sizes)) == [False, False, False, True]


def test_least_recently_used_scope_is_evicted_over_the_total_limit(shared_backend):
    def compile_schema(backends, scope):
        backend = backends.get_backend(shared_backend, scope)
        backend.compile_grammar(StructuredOutputOptions.JSON, SCHEMA)
        return backend

    scope_bytes = get_cache_bytes(compile_schema(grammar_cache.ScopedGrammarBackends(2**26), ""))
    backends = grammar_cache.ScopedGrammarBackends(10 * scope_bytes)
    first, *_, last = (compile_schema(backends, str(index)) for index in range(13))
    assert backends.get_backend(shared_backend, "12") is last
    assert backends.get_backend(shared_backend, "0") is not first


def test_validator_compiles_once_for_each_scope(monkeypatch):
    validator, compiled = GrammarValidator(None, None), []
    monkeypatch.setattr(validator, "_compile_in_subprocess", lambda item: not compiled.append(item))
    for scope, expected_count in [("alice", 1), ("alice", 1), ("bob", 2)]:
        assert validator.is_within_limits(Grammar("json", SCHEMA), scope)
        assert len(compiled) == expected_count


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ({"type": "array", "items": {}, "uniqueItems": True}, "uniqueItems at #/properties/a,"),
        ({"type": "array", "contains": {}, "uniqueItems": True}, "has uniqueItems at"),
        (
            {"anyOf": [{}, {"type": "number", "multipleOf": 2}]},
            "multipleOf at #/properties/a/anyOf/1",
        ),
        ({"type": "string", "format": "binary", "title": "A"}, 'format "binary" at'),
        ({"type": "string", "pattern": "a", "maxLength": 3}, "pattern together with maxLength"),
        ({"type": "string", "format": []}, "format [] at"),
        ({"allOf": [{}, {}]}, "has allOf at"),
    ],
)
def test_error_names_unsupported_keyword(schema, expected):
    source = json.dumps({"type": "object", "properties": {"n": {"type": "integer"}, "a": schema}})
    assert expected in describe_unsupported_keywords(Grammar("json", source))


def test_property_named_like_a_keyword_is_supported():
    source = json.dumps({"type": "object", "properties": {"uniqueItems": {"type": "boolean"}}})
    assert describe_unsupported_keywords(Grammar("json", source)) is None
