"""A file exactly at one of `render`'s limits is read, and one just above it is rejected."""

import io

import pytest

from llm_cli.yaml_io import read_documents
from llm_core.units import MIB
from llm_operator.errors import SpecError

THOUSAND_VALUES = f"- &a [{'0,' * 999}]\n"


@pytest.mark.parametrize(
    ("build_content", "limit", "message"),
    [
        (lambda n: "a: b\n#".ljust(n, "x"), 4 * MIB, "over 4 MiB"),
        (lambda n: "[" * n + "]" * n, 64, "nested more than 64 deep"),
        (
            lambda n: THOUSAND_VALUES + "- *a\n" * 498 + "- 0\n" * (n - 499_001),
            500_000,
            "more than 500,000 values",
        ),
        (lambda n: f"- &a {'x' * MIB}\n" + "- *a\n" * (n - 1), 64, "over 64 MiB"),
        (lambda n: f"- &a [{'x' * MIB}]\n" + "- *a\n" * (n - 1), 64, "over 64 MiB"),
    ],
    ids=["bytes", "levels", "values", "text", "text in a list"],
)
def test_read_documents_accepts_limit_and_rejects_one_more(build_content, limit, message):
    assert read_documents(io.BytesIO(build_content(limit).encode()))
    with pytest.raises(SpecError, match=message):
        read_documents(io.BytesIO(build_content(limit + 1).encode()))
