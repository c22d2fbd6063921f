"""A real Llama checkpoint that generates known reasoning, text and tool calls.

Its layers add nothing to the embeddings, and its output head maps each token of a script to the
next. The chat template ends the prompt with the first token of the script for that conversation.
"""

import itertools
import json

import torch
from tokenizers import AddedToken, Tokenizer

from benchmarks.gpu.synthetic_model import write_tokenizer
from tests.support.tiny_models import create_tiny_model

API_KEY = "scripted-key"
FILE_NAME, FILE_CONTENT = "note.txt", "tangerine-42"
REASONING, PREAMBLE = "The note has the answer.", "Reading the note."
GREETING, SUCCESS, FAILURE = "Hello there, 世界!", "The tool worked.", "No result arrived."
PATCH = f'*** Begin Patch\n*** Add File: copy.txt\n+"{FILE_CONTENT}"\n*** End Patch'

_HIDDEN_SIZE, _BASE_VOCABULARY_SIZE, _VOCABULARY_SIZE, _EOS_ID = 128, 1024, 1152, 2


def _split_tool_call(name, arguments):
    """Return a call as three tokens that no other script has."""
    text = json.dumps(arguments)
    head = f'<tool_call>\n{{"name": "{name}", "arguments": '
    return [head, text[:14], text[14:] + "}\n</tool_call>"]


_SCRIPTS = {
    "greeting": ["Hello", " there,", " 世界!"],
    "success": ["The tool", " worked."],
    "failure": ["No result", " arrived."],
    "exec_command": [
        *("The note", " has the answer.", "</think>", "Reading", " the note."),
        *_split_tool_call("exec_command", {"cmd": f"cat {FILE_NAME}", "login": False}),
    ],
    "apply_patch": _split_tool_call("apply_patch", {"input": PATCH}),
    "read": _split_tool_call("read", {"filePath": FILE_NAME}),
}
# Only the end of each message is rendered, which keeps an agent's prompts short.
_TEMPLATE = """\
{%- set last = messages[-1] -%}
{%- set names = (tools or []) | map(attribute="function.name") | list -%}
{{ names | join(" ") }}
{%- for message in messages -%}
<|im_start|>{{ message.role }}
{{ message.content[-80:] }}
{%- for call in message.tool_calls or [] %} {{ call.function.name }}{% endfor %}<|im_end|>
{%- endfor -%}
<|im_start|>assistant
{# <tool_call> and enable_thinking select the parsers. #}
{%- if last.role == "tool" -%}
  {%- set has_call = messages[-2].tool_calls[0].id == last.tool_call_id -%}
  {%- if has_call and ("FILE_CONTENT" in last.content or "A copy.txt" in last.content) -%}
    <think></think><|success|>
  {%- else -%}<think></think><|failure|>{%- endif -%}
{%- elif "apply_patch" in names -%}<think></think><|apply_patch|>
{%- elif "exec_command" in names -%}<think><|exec_command|>
{%- elif "read" in names -%}<think></think><|read|>
{%- else -%}<think></think><|greeting|>{%- endif -%}""".replace("FILE_CONTENT", FILE_CONTENT)


def write_scripted_model(directory):
    scripts = [[f"<|{name}|>", *texts] for name, texts in _SCRIPTS.items()]
    texts = ["<think>", *itertools.chain.from_iterable(scripts)]
    assert len(texts) == len(set(texts))
    write_tokenizer(directory, _BASE_VOCABULARY_SIZE)
    tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in texts])
    tokenizer.save(str(directory / "tokenizer.json"))
    (directory / "chat_template.jinja").write_text(_TEMPLATE)

    model = create_tiny_model(
        "llama",
        vocab_size=_VOCABULARY_SIZE,
        hidden_size=_HIDDEN_SIZE,
        num_hidden_layers=1,
        max_position_embeddings=2048,
    ).requires_grad_(False)
    for parameter in model.parameters():
        parameter.zero_()
    model.model.norm.weight.fill_(1)
    transitions = [
        pair
        for script in scripts
        for pair in itertools.pairwise([*map(tokenizer.token_to_id, script), _EOS_ID])
    ]
    with torch.no_grad():
        for dimension, (token_id, next_id) in enumerate(transitions):
            model.model.embed_tokens.weight[token_id, dimension] = 1
            model.lm_head.weight[next_id, dimension] = 10
    model.save_pretrained(directory)
    return directory
