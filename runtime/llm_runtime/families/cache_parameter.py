"""Finds the name under which a transformers model takes and returns its cache."""

import inspect
from typing import Any

# Newer releases of transformers use `cache`. RWKV uses `state`, and older Mamba `cache_params`.
_NAMES = ("cache", "state", "cache_params")
_DEFAULT_NAME = "past_key_values"


def find_cache_parameter(module: Any) -> str:
    parameters = inspect.signature(module.forward).parameters
    return next((name for name in _NAMES if name in parameters), _DEFAULT_NAME)
