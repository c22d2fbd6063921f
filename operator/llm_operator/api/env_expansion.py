"""Expands `$(NAME)` references in a container's env and args as the kubelet does."""

import re
from collections.abc import Sequence

from llm_operator.api.container import EnvVar
from llm_operator.errors import SpecError

_VARIABLE_REFERENCE = re.compile(r"\$\$|\$\(([^)$]*)\)")
_FLAG_WITHOUT_VALUE = re.compile("--[^=]+")
# Linux's usual ARG_MAX. Each variable can double the previous one, so growth is exponential.
_MAX_EXPANDED_LENGTH = 2 * 1024 * 1024


def escape_variable_references(text: str) -> str:
    """Escape `text` so that the kubelet expands nothing in it."""
    return text.replace("$", "$$")


def find_variable_references(text: str) -> set[str]:
    return set(filter(None, _VARIABLE_REFERENCE.findall(text)))


def expand_env_and_args(
    env: Sequence[EnvVar], raw_args: Sequence[str]
) -> tuple[dict[str, str], list[str]]:
    """Return the expanded env and args, omitting those that depend on a `valueFrom`."""
    expander = _VariableExpander()
    for variable in env:
        if (
            variable.value_from is None
            and (value := expander.expand(variable.value or "")) is not None
        ):
            expander.variables[variable.name] = value

    args: list[str] = []
    for raw_arg in raw_args:
        if (expanded := expander.expand(raw_arg)) is not None:
            args.append(expanded)
        elif args and _FLAG_WITHOUT_VALUE.fullmatch(args[-1]) and not raw_arg.startswith("--"):
            args.pop()  # drop the flag together with its value
    return expander.variables, args


class _VariableExpander:
    def __init__(self) -> None:
        self.variables: dict[str, str] = {}
        self._expanded_length = 0

    def expand(self, text: str) -> str | None:
        try:
            return _VARIABLE_REFERENCE.sub(self._resolve_reference, text)
        except KeyError:
            return None

    def _resolve_reference(self, reference: re.Match[str]) -> str:
        value = "$" if reference[1] is None else self.variables[reference[1]]
        self._expanded_length += len(value)
        if self._expanded_length > _MAX_EXPANDED_LENGTH:
            raise SpecError("spec.env or spec.args: the $(NAME) references expand to over 2 MiB")
        return value
