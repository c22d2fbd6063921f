import torch

from llm_runtime.engines.vllm.lazy_compile import defer_compile_decorators


def test_deferred_function_compiles_once_on_first_call(monkeypatch):
    compiled_options, upstream_compile = [], torch.compile

    def record_compile(function, **options):
        compiled_options.append(options)
        return upstream_compile(function, **options)

    monkeypatch.setattr(torch, "compile", record_compile)
    with defer_compile_decorators():

        @torch.compile(backend="eager")
        def double(x):
            return 2 * x

    assert torch.compile is record_compile
    enclosing = upstream_compile(lambda x: double(x) + 1, backend="eager", fullgraph=True)
    assert enclosing(torch.ones(1)).item() == 3
    assert compiled_options == []
    assert [double(torch.ones(1)).item() for _ in range(2)] == [2, 2]
    assert compiled_options == [{"backend": "eager"}]
