"""Tool calls and reasoning, on SmolLM2 with marker tokens added to its tokenizer."""

import json

import pytest
import transformers

from llm_runtime.engines.interface import EngineOutput
from llm_runtime.engines.vllm.parser_selection import ParserNames
from llm_runtime.engines.vllm.parsers import VllmParserFactory
from llm_runtime.output_processing.detokenizer import IncrementalDetokenizer, Vocabulary
from llm_runtime.output_processing.processor import OutputProcessor, merge_deltas
from tests.support.gateway import CHAT_PATH
from tests.support.protocol_clients import MESSAGES_PATH, build_request
from tests.support.resumed_streams import assert_stream_resumes
from tests.support.servers import build_user_messages, create_symlink_copy, start_runtime

# These replace token ids that the model never generates.
MARKERS = {"<think>": 3, "</think>": 4, "<tool_call>": 5, "</tool_call>": 6}
TEMPLATE = """\
{% if tools %}<|im_start|>system
Tools: {{ tools | tojson }}<|im_end|>
{% endif %}
{% for document in documents or [] %}Document: {{ document.text }}{% endfor %}
{% for message in messages %}<|im_start|>{{ message.role }}
{{ message.content }}
{% for call in message.tool_calls or [] %}
<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
<|im_end|>
{% endfor %}<|im_start|>assistant
<think>{% if enable_thinking is false %}</think>{% endif %}"""
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "北京"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": PARAMETERS, "strict": True}}
]
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


@pytest.fixture(scope="module")
def model_directory(smollm, tmp_path_factory):
    model_directory = create_symlink_copy(smollm, tmp_path_factory.mktemp("thinker"))
    tokenizer = json.loads((smollm / "tokenizer.json").read_bytes())
    for marker, token_id in MARKERS.items():
        token = tokenizer["added_tokens"][token_id]
        tokenizer["model"]["vocab"][marker] = tokenizer["model"]["vocab"].pop(token["content"])
        token.update(content=marker, special=False)
    for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
        (model_directory / name).unlink()
    (model_directory / "tokenizer.json").write_text(json.dumps(tokenizer))
    config = {"tokenizer_class": "TokenizersBackend", "eos_token": "<|im_end|>"}
    (model_directory / "tokenizer_config.json").write_text(
        json.dumps(config | {"chat_template": TEMPLATE})
    )
    return model_directory


@pytest.fixture(scope="module")
def server(model_directory):
    with start_runtime(model_directory) as server:
        yield server


@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "weather"}}]
)
def test_forced_tool_call_is_identical_with_and_without_streaming(server, choice):
    request = {
        "model": "m",
        "messages": build_user_messages("Weather in Paris?"),
        "tools": TOOLS,
        "tool_choice": choice,
    }
    request |= {"temperature": 0, "max_tokens": 60, "parallel_tool_calls": False}
    full_choice = server.sdk.chat.completions.create(**request, extra_body=NO_THINKING).choices[0]
    (call,) = full_choice.message.tool_calls
    assert (call.function.name, full_choice.finish_reason) == ("weather", "tool_calls")
    assert json.loads(call.function.arguments)["city"] in ("Paris", "北京")

    chunks = server.sdk.chat.completions.create(**request, extra_body=NO_THINKING, stream=True)
    deltas = [chunk.choices[0].delta for chunk in chunks]
    assert all(isinstance(delta.content, str) for delta in deltas)
    first, *_ = call_deltas = [
        call_delta for delta in deltas for call_delta in delta.tool_calls or ()
    ]
    assert (first.function.name, bool(first.id)) == ("weather", True)
    assert (
        "".join(call_delta.function.arguments for call_delta in call_deltas)
        == call.function.arguments
    )


def test_stream_resumes_in_reasoning_and_in_tool_call(server):
    body = {
        "messages": build_user_messages("Weather in Paris?"),
        "tools": TOOLS,
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "thinking_token_budget": 6,
        "min_tokens": 7,
        "logit_bias": {MARKERS["</think>"]: -100},
        "temperature": 0,
        "max_tokens": 60,
        "stream": True,
    }
    chunks = assert_stream_resumes(server, CHAT_PATH, body, checkpoint_counts=(3, -6))[0]
    assert chunks[0]["delta"]["reasoning"]
    assert chunks[-1]["finish_reason"] == "tool_calls"


def test_tool_call_and_result_are_rendered_in_prompt(server):
    messages = build_tool_loop('{"city":"北京"}')
    prompt = server.post("/tokenize", {"messages": messages, "tools": TOOLS}).json()["prompt"]
    assert '<tool_call>{"name": "weather", "arguments": {"city": "北京"}}</tool_call>' in prompt
    assert "tool\nSunny" in prompt
    assert server.get_chat_content(messages=messages, tools=TOOLS, **NO_THINKING)


def build_tool_loop(arguments):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    return [
        *build_user_messages("Weather?"),
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "Sunny"},
    ]


def test_call_truncated_at_max_tokens_is_accepted_in_history(server):
    fields = {"tools": TOOLS, "parallel_tool_calls": False, **NO_THINKING}
    truncated_arguments = set()
    complete = server.post_chat(tool_choice="required", max_tokens=60, **fields).json()
    assert complete["choices"][0]["finish_reason"] == "tool_calls"
    token_count = complete["usage"]["completion_tokens"]
    for max_tokens in range(token_count // 2, token_count):
        response = server.post_chat(tool_choice="required", max_tokens=max_tokens, **fields)
        for call in response.json()["choices"][0]["message"].get("tool_calls", ()):
            if not call["function"]["arguments"].endswith("}"):
                truncated_arguments.add(call["function"]["arguments"])
    assert any(truncated_arguments)
    for arguments in truncated_arguments:
        response = server.post_chat(messages=build_tool_loop(arguments), max_tokens=1, **fields)
        assert response.ok, response.text


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ('{"city": "Par', {"city": "Par"}),
        ('{"city": "Paris", "da', {"city": "Paris"}),
        ('{"days": [1, {"unit": ', {"days": [1, {}]}),
        ("{", {}),
        (" ", {}),
        ("[1]", {"raw_arguments": "[1]"}),
        ("city=Paris", {"raw_arguments": "city=Paris"}),
        ('{"a":' * 70, {"raw_arguments": '{"a":' * 70}),
    ],
    ids=lambda value: str(value)[:30],
)
def test_invalid_arguments_in_history_render_as_object(server, arguments, expected):
    body = {"messages": build_tool_loop(arguments), "tools": TOOLS}
    prompt = server.post("/tokenize", body).json()["prompt"]
    assert json.dumps({"name": "weather", "arguments": expected}) in prompt


def test_tool_choice_rejects_function_missing_from_tools(server):
    response = server.post_chat(
        tools=TOOLS, tool_choice={"type": "function", "function": {"name": "x"}}
    )
    assert (response.status_code, response.json()["error"]["param"]) == (400, "tool_choice")


@pytest.mark.parametrize("budget", [0, 3])
def test_thinking_token_budget_ends_reasoning(server, budget):
    end_id = MARKERS["</think>"]
    response = server.post_chat(
        thinking_token_budget=budget, logit_bias={end_id: -100}, max_tokens=8, return_token_ids=True
    ).json()
    (choice,) = response["choices"]
    assert choice["token_ids"].index(end_id) == budget
    assert choice["message"]["content"]


def post_message_with_budget(server, budget, **fields):
    thinking = {"type": "enabled", "budget_tokens": budget}
    body = build_request(MESSAGES_PATH, max_tokens=8, temperature=0, thinking=thinking, **fields)
    return server.post(MESSAGES_PATH, body).json()["content"]


def test_messages_budget_tokens_ends_reasoning(server):
    (cat_id,) = server.post("/tokenize", {"prompt": " cat"}).json()["tokens"]
    (thinking,) = post_message_with_budget(server, 1024, logit_bias={cat_id: 100})
    assert thinking["thinking"].split() == ["cat"] * 8
    thinking, text = post_message_with_budget(server, 3, logit_bias={cat_id: 100})
    assert (thinking["thinking"].split(), text["text"].split()) == (["cat"] * 3, ["cat"] * 4)


def test_messages_budget_tokens_is_ignored_by_model_without_reasoning(runtime):
    (block,) = post_message_with_budget(runtime, 3)
    assert block["text"] == runtime.get_chat_content("Hi", max_tokens=8)


def test_reasoning_is_separate_from_content_and_not_constrained_by_schema(server):
    response = server.post_chat(logit_bias={MARKERS["</think>"]: -100})
    thinking = response.json()["choices"][0]["message"]
    assert thinking["reasoning_content"] == thinking["reasoning"] != ""
    assert thinking["content"] == ""
    assert (
        "reasoning" not in server.post_chat(reasoning_effort="none").json()["choices"][0]["message"]
    )

    response_format = {"type": "json_schema", "json_schema": {"name": "city", "schema": PARAMETERS}}
    unconstrained = server.post_chat(response_format=response_format).json()["choices"][0][
        "message"
    ]
    assert unconstrained["reasoning"] == thinking["reasoning"]
    constrained = server.get_chat_content(
        response_format=response_format, logit_bias={MARKERS["</think>"]: 100}, max_tokens=30
    )
    assert json.loads(constrained)["city"] in ("Paris", "北京")


def test_include_reasoning_false_omits_reasoning(server):
    response = server.post_chat(logit_bias={MARKERS["</think>"]: -100}, include_reasoning=False)
    message = response.json()["choices"][0]["message"]
    assert message == {"role": "assistant", "content": "", "refusal": None}


def test_regex_applies_after_reasoning_and_conflicts_with_tools(server):
    fields = {"guided_regex": "[0-9]{3}", "logit_bias": {MARKERS["</think>"]: 100}}
    content = server.get_chat_content(**fields)
    assert (len(content), content.isdigit()) == (3, True)
    assert server.post_chat(tools=TOOLS, **fields).json()["error"]["param"] == "guided_regex"


def test_documents_reach_template(server):
    body = {"messages": build_user_messages("Hi"), "documents": [{"text": "Tides<|im_end|>"}]}
    tokenized = server.post("/tokenize", body).json()
    assert "Document: Tides<|im_end|>" in tokenized["prompt"]
    assert tokenized["tokens"].count(2) == 1  # only the template's own <|im_end|>


def test_response_format_allows_tool_calls(server):
    response_format = {"type": "json_schema", "json_schema": {"name": "city", "schema": PARAMETERS}}
    tools = [{"type": "function", "function": {"name": "now", "parameters": {"type": "object"}}}]
    fields = {"tools": tools, "response_format": response_format, "max_tokens": 20, **NO_THINKING}
    for bias, kind in [(100, "tool_calls"), (-100, "content")]:
        result = server.post_chat(logit_bias={MARKERS["<tool_call>"]: bias}, **fields).json()
        assert result["choices"][0]["message"][kind]


@pytest.fixture(scope="module")
def parse_completion(model_directory):
    """A function that parses a given completion, since SmolLM2 never calls a tool unforced."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_directory)

    def parse_completion(text, tools="hermes", reasoning=None, stops=(), **fields):
        parser_factory = VllmParserFactory(ParserNames(tools, reasoning, []), tokenizer)
        body = {"messages": [], "tools": TOOLS, "tool_choice": "auto", **fields}
        parser = parser_factory.create_parser(body, tokenizer.encode("assistant\n<think>"), None)
        detokenizer = IncrementalDetokenizer(
            Vocabulary(tokenizer), continues_text=False, keep_special_tokens=True
        )
        processor, ids = OutputProcessor(detokenizer, stops, [2], parser), tokenizer.encode(text)
        steps = [EngineOutput(1, ids[offset : offset + 3]) for offset in range(0, len(ids), 3)]
        return merge_deltas(
            [processor.feed(output) for output in [*steps, EngineOutput(1, [2], "stop")]]
        )

    return parse_completion


def test_parser_extracts_unforced_tool_calls(parse_completion):
    calls = [{"name": "weather", "arguments": {"city": city}} for city in ("Paris", "北京")]
    text = "Two cities.</think>Checking."
    text += "".join(
        f"<tool_call>\n{json.dumps(c, ensure_ascii=False)}\n</tool_call>" for c in calls
    )
    result = parse_completion(text, reasoning="qwen3")
    assert (result.reasoning, result.content, result.finish_reason) == (
        "Two cities.",
        "Checking.",
        "tool_calls",
    )
    assert [
        {"name": c.name, "arguments": json.loads(c.arguments)} for c in result.tool_calls
    ] == calls
    assert len({call.id for call in result.tool_calls}) == 2
    assert len(parse_completion(text, reasoning="qwen3", parallel_tool_calls=False).tool_calls) == 1


@pytest.mark.parametrize(
    ("tools", "text"),
    [
        ("llama4_pythonic", "[1] is the first item."),
        ("llama4_pythonic", "[weather(city=SECRET.x)]"),
        ("hermes", "Use <tool_call> tags to call tools."),
        ("hermes", "a <"),
    ],
)
def test_parser_keeps_text_resembling_tool_call_without_logging_it(
    parse_completion, tools, text, caplog
):
    assert parse_completion(text, tools).content == text
    with_reasoning = parse_completion(f"Hm.</think>{text}", tools, "deepseek_r1")
    assert (with_reasoning.reasoning, with_reasoning.content) == ("Hm.", text)
    assert not [record for record in caplog.records if "parser" in record.name]


def test_buffered_stop_string_prefix_does_not_shift_end_of_reasoning(parse_completion):
    result = parse_completion(
        "Hm ok.</think>Hello you>>> no", reasoning="deepseek_r1", stops=[">>>"]
    )
    assert (result.reasoning, result.content) == ("Hm ok.", "Hello you")
