"""Parses JSON into typed structs, with errors that name the invalid field."""

import codecs
import itertools
import re

import msgspec

from llm_core.errors import RequestError, RequestTooLargeError

_MAX_JSON_TOKENS = 200_000
_JSON_TOKEN_PATTERN = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|[\[{,]', re.DOTALL)
_ERROR_PATH_PATTERN = re.compile(r" - at (?:`key` in )?`\$\.?(.*)`$")
_MISSING_FIELD_PATTERN = re.compile(r"missing required field `(.*?)`")


def validate_json_token_count(body: bytes | bytearray) -> None:
    """Reject a body of many tiny values, which takes about 20 times its size once parsed."""
    if len(body) > _MAX_JSON_TOKENS and any(
        itertools.islice(_JSON_TOKEN_PATTERN.finditer(body), _MAX_JSON_TOKENS, None)
    ):
        raise RequestTooLargeError(
            f"the body has over {_MAX_JSON_TOKENS:,} strings, brackets and commas"
        )


def parse_json[T](
    data: bytes | bytearray | str | msgspec.Raw, target_type: type[T], parent_field: str = ""
) -> T:
    """Decode `data`, or raise `RequestError`. `parent_field` is the enclosing field, if any."""
    if isinstance(data, bytes | bytearray) and data.startswith(codecs.BOM_UTF8):
        data = data.removeprefix(codecs.BOM_UTF8)
    try:
        # Not strict, since FastChat and vLLM accept "0.7" for 0.7 and clients rely on it.
        return msgspec.json.decode(data, type=target_type, strict=False)
    except msgspec.ValidationError as error:
        reason, *error_paths = _ERROR_PATH_PATTERN.split(str(error))
        path = [parent_field, *error_paths, *_MISSING_FIELD_PATTERN.findall(reason)]
        param = ".".join(filter(None, path)).replace(".[", "[")
        raise RequestError(f"{param or 'the body'}: {reason[:200]}", param=param or None) from None
    except RecursionError:
        reason = "it is nested too deeply"
    except UnicodeError:
        reason = "it is not UTF-8"
    except msgspec.DecodeError as error:
        reason = str(error).removeprefix("JSON is malformed: ")
    raise RequestError(
        f"{parent_field or 'the body'} is not valid JSON: {reason}", param=parent_field or None
    )
