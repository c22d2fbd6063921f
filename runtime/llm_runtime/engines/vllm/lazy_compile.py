"""Defers the `@torch.compile` decorators that run while vLLM is imported.

The first of them imports Inductor, which is a fifth of all the import time, for functions that
most models never call.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from functools import cache, partial, wraps
from typing import Any

import torch


@contextlib.contextmanager
def defer_compile_decorators() -> Iterator[None]:
    """Make the functions that are decorated within the block compile when first called."""
    upstream_compile = torch.compile

    def compile_on_first_call(function: Callable[..., Any] | None = None, **options: Any) -> Any:
        if function is None:
            return partial(compile_on_first_call, **options)
        if not inspect.isfunction(function):
            return upstream_compile(function, **options)
        get_compiled = cache(partial(upstream_compile, function, **options))

        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            # An enclosing compilation inlines the function, as it would a compiled one.
            return (function if torch.compiler.is_compiling() else get_compiled())(*args, **kwargs)

        return call

    torch.compile = compile_on_first_call
    try:
        yield
    finally:
        torch.compile = upstream_compile
