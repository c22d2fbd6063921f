"""Reads and writes YAML with kubectl's semantics, and limits the size of its input."""

import re
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple

import yaml

from llm_core.units import MIB
from llm_operator.errors import SpecError
from llm_operator.kube.kinds import KubeObject

_MAX_FILE_BYTES = 4 * MIB
_MAX_DEPTH = 64
# These two limits apply after alias expansion.
_MAX_VALUES = 500_000
_MAX_CHARACTERS = 64 * MIB
# Other strings are quoted: kubectl parses y, 1e3 and 0o7 as non-strings, and PyYAML does not.
_PLAIN_SCALAR_PATTERN = re.compile(r"(?![yYnN]$)(--)?[A-Za-z/][ -~]*")
_SYNTAX_HINTS = {
    rb"(?m)^ *\t": "indent with spaces, not tabs",
    rb"(?m)^```": "remove the ``` lines",
    "\N{NO-BREAK SPACE}".encode(): "replace the no-break spaces here with plain ones",
    "\N{FULLWIDTH COLON}".encode(): "replace the full-width colon here with a plain one",
}


class _Loader(yaml.CSafeLoader):
    def construct_document(self, node: yaml.Node) -> Any:
        _reject_duplicate_keys(node)  # before << merges, which may repeat a key
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Convert keys to strings and drop null values, as the API server does."""
        mapping = super().construct_mapping(node, deep)
        return {str(key): value for key, value in mapping.items() if value is not None}


class _Dumper(yaml.CSafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_string(self, text: str) -> yaml.ScalarNode:
        style = None if _PLAIN_SCALAR_PATTERN.fullmatch(text) else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", str(text), style)


for _tag in ("timestamp", "value", "binary"):  # JSON has none of these
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node.value)
_Dumper.add_representer(str, _Dumper.represent_string)
_Dumper.add_multi_representer(str, _Dumper.represent_string)


def read_documents(file: BinaryIO) -> list[Any]:
    """Parse the non-empty documents of `file`. Raises SpecError if it is invalid or too large."""
    content = file.read(_MAX_FILE_BYTES + 1)
    if len(content) > _MAX_FILE_BYTES:
        raise SpecError(f"the file is over {_MAX_FILE_BYTES // MIB} MiB; split it")
    try:
        _validate_expanded_size(yaml.parse(content, _Loader))
        return [document for document in yaml.load_all(content, _Loader) if document is not None]
    except yaml.MarkedYAMLError as error:
        raise SpecError(_format_yaml_error(error, content)) from None
    except yaml.reader.ReaderError as error:
        raise SpecError(f"byte {error.position}: {error.reason}; save it as UTF-8") from None
    except RecursionError:
        raise SpecError(f"aliases are nested more than {_MAX_DEPTH} deep") from None
    except (ValueError, LookupError) as error:  # a number of thousands of digits, or a wrong tag
        raise SpecError(f"a value cannot be read: {error}") from None


def dump_documents(objects: Iterable[KubeObject]) -> str:
    return yaml.dump_all(objects, Dumper=_Dumper, sort_keys=False, explicit_start=True, width=100)


class _ExpandedSize(NamedTuple):
    values: int
    characters: int


def _validate_expanded_size(events: Iterator[yaml.Event]) -> None:
    """Check the depth and size limits on the parser's events, before any object is constructed.

    A few lines of aliases can expand to billions of values.
    """
    values = characters = 0
    size_by_anchor: dict[str | None, _ExpandedSize] = {}
    open_collections: list[tuple[str | None, _ExpandedSize]] = []
    for event in events:
        event_size = _ExpandedSize(0, 0)
        if isinstance(event, yaml.ScalarEvent):
            event_size = size_by_anchor[event.anchor] = _ExpandedSize(1, len(event.value))
        elif isinstance(event, yaml.AliasEvent):
            event_size = size_by_anchor.get(event.anchor, event_size)
        elif isinstance(event, yaml.CollectionStartEvent):
            event_size = _ExpandedSize(1, 0)
            open_collections.append((event.anchor, _ExpandedSize(values, characters)))
            # Until the collection ends, an alias to it is recursive and must exceed the limit.
            size_by_anchor[event.anchor] = _ExpandedSize(_MAX_VALUES, 0)
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start_size = open_collections.pop()
            size_by_anchor[anchor] = _ExpandedSize(
                values - start_size.values, characters - start_size.characters
            )
        values += event_size.values
        characters += event_size.characters
        if len(open_collections) > _MAX_DEPTH:
            raise SpecError(f"the file is nested more than {_MAX_DEPTH} deep")
        if values > _MAX_VALUES:
            raise SpecError(f"the file has more than {_MAX_VALUES:,} values after alias expansion")
        if characters > _MAX_CHARACTERS:
            raise SpecError(f"the file is over {_MAX_CHARACTERS // MIB} MiB after alias expansion")


def _reject_duplicate_keys(node: yaml.Node) -> None:
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _reject_duplicate_keys(item)
    elif isinstance(node, yaml.MappingNode):
        seen_keys = set()
        for key, value in node.value:
            if isinstance(key, yaml.ScalarNode):  # the constructor rejects other keys
                if key.value in seen_keys:
                    problem = f"duplicate key {key.value}"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen_keys.add(key.value)
            _reject_duplicate_keys(value)


def _format_yaml_error(error: yaml.MarkedYAMLError, content: bytes) -> str:
    if not (mark := error.problem_mark):
        return str(error)
    # The parser often reports a syntax error one or two lines after its cause.
    lines = b"\n".join(content.splitlines()[max(0, mark.line - 2) : mark.line + 1])
    hint = next(
        (f"; {fix}" for pattern, fix in _SYNTAX_HINTS.items() if re.search(pattern, lines)), ""
    )
    return f"line {mark.line + 1}, column {mark.column + 1}: {error.problem}{hint}"
