"""A response of Claude's with signed thinking between its tool calls."""

from tests.gateway.hosted.fake_provider import FORMATS, ResponseScript

CLAUDE = FORMATS["anthropic"]
CLAUDE_BLOCKS = [
    {"type": "thinking", "thinking": "Two cities.", "signature": "c2ln"},
    {"type": "text", "text": "One moment."},
    {"type": "tool_use", "id": "a", "name": "weather", "input": {"in": "Oslo"}},
    {"type": "redacted_thinking", "data": "ZGF0YQ"},
    {"type": "thinking", "thinking": "", "signature": "bmV4dA"},
    {"type": "tool_use", "id": "b", "name": "weather", "input": {}},
]


def encode_claude_blocks():
    return [
        *CLAUDE.encode_content_events(ResponseScript(text_chunks=[])),
        *CLAUDE.encode_block(
            0,
            {"type": "thinking", "thinking": "", "signature": ""},
            {"type": "thinking_delta", "thinking": "Two "},
            {"type": "thinking_delta", "thinking": "cities."},
            {"type": "signature_delta", "signature": "c2ln"},
        ),
        *CLAUDE.encode_block(1, {"type": "text"}, {"type": "text_delta", "text": "One moment."}),
        *CLAUDE.encode_block(
            2,
            CLAUDE_BLOCKS[2] | {"input": {}},
            {"type": "input_json_delta", "partial_json": '{"in": "Oslo"}'},
        ),
        *CLAUDE.encode_block(3, CLAUDE_BLOCKS[3]),
        *CLAUDE.encode_block(
            4, {"type": "thinking"}, {"type": "signature_delta", "signature": "bmV4dA"}
        ),
        *CLAUDE.encode_block(5, CLAUDE_BLOCKS[5]),
        *CLAUDE.encode_final_events(ResponseScript(), {}, "tool_use"),
    ]
