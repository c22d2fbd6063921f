"""Carries the `extra_content` of a hosted model's tool calls, its signed reasoning, between turns.

Neither protocol has that field, and routers share no state. The value travels with the client, in
the opaque string that each protocol defines for encrypted reasoning.
"""

import base64

from msgspec import Raw

from llm_core.errors import RequestError
from llm_core.openai.parsing import parse_json
from llm_core.openai.protocol import encode_json

_PREFIX = "llmservice:"


def encode_signed_reasoning(call_id: str, extra_content: object) -> str:
    return _PREFIX + base64.b64encode(encode_json([call_id, extra_content])).decode()


def decode_signed_reasoning(value: str) -> dict[str, Raw]:
    """Return `extra_content` by call ID. Another server's value, or a damaged one, has none."""
    if not value.startswith(_PREFIX):
        return {}
    try:
        data = base64.b64decode(value.removeprefix(_PREFIX))
        # Raw, since the body's limit on JSON tokens has not counted those in base64.
        call_id, extra_content = parse_json(data.decode(), tuple[str, Raw])
    except (ValueError, RequestError):
        return {}
    return {call_id: extra_content}
